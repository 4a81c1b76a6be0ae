"""`kv=digest`: what `novelty` keeps, with the tokens that go merged into it, at 8 bits."""

from dataclasses import dataclass

from torch import Tensor

from inference.kv.candidates import Candidates
from inference.kv.merge import Merge
from inference.kv.novelty import novelty


@dataclass(frozen=True, kw_only=True)
class Digest(Merge):
    """This project's own. Making room for old tokens costs `novelty` the recent ones that an ordinary video reads.
    Those that go first have a near twin, so merged into it they keep their weight; and 8 bits make room for more.
    """

    threshold: float = 0.95
    bits: int | None = 8

    def distinctness(self, tokens: Candidates) -> Tensor:
        return novelty(tokens.values, tokens.geometry.chunk_tokens)
