"""`kv=novelty`: keep the newest tokens, and of the rest those that nothing newer can stand in for."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.core.settings import Settings
from inference.errors import require
from inference.kernels.products import linear
from inference.kv.eviction import Candidates, Evicting
from inference.kv.importance import block_rows

OUT_OF_SIGHT = 0.3
"""The weight of being unlike the newest chunk. It keeps a hidden object's tokens although they resemble each other."""


def novelty(vectors: Tensor, newest: int, out_of_sight: float = OUT_OF_SIGHT) -> Tensor:
    """Return each vector's distance from the nearest later one, plus a share of that from the nearest of the `newest`.

    A distance is one less the cosine, about the head's mean. The result is [heads, tokens].
    """
    heads, length, _ = vectors.shape
    to_later, to_newest = vectors.new_empty(2, heads, length, dtype=torch.float32)
    rows = min(length, block_rows(vectors, length))
    not_later = torch.ones(rows, rows, dtype=torch.bool, device=vectors.device).tril()
    for head, own in enumerate(vectors):
        unit = F.normalize(own.float() - own.float().mean(0), dim=1).to(vectors.dtype)
        for start in range(0, length, rows):
            cosines = linear(unit[start : start + rows], unit[start:])
            size = len(cosines)
            to_newest[head, start : start + rows] = cosines[:, -newest:].amax(1)
            cosines[:, :size].masked_fill_(not_later[:size, :size], -1)
            to_later[head, start : start + rows] = cosines.amax(1)
    return 1 - to_later + out_of_sight * (1 - to_newest)


@dataclass(frozen=True, kw_only=True)
class Novelty(Evicting):
    """This project's own method. It needs no queries, so it can keep what no chunk has looked for yet."""

    recent: float = 0.5
    """The share of the budget that goes to the newest tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        valid = isinstance(self.recent, int | float) and 0 <= self.recent <= 1
        require(valid, f"kv.recent={self.recent} must be a share from 0 to 1, such as 0.5.")

    def query_tokens(self, settings: Settings) -> int:
        return 0

    def distinctness(self, tokens: Candidates) -> Tensor:
        return novelty(tokens.values, tokens.geometry.chunk_tokens)

    def score(self, tokens: Candidates) -> Tensor:
        scores = self.distinctness(tokens)
        scores[:, scores.shape[1] - int(self.recent * tokens.keep) :] = torch.inf
        return scores
