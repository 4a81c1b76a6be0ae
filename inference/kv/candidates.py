"""What a scorer is shown at a cut."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from inference.core.cost import Tally
from inference.core.geometry import Geometry
from inference.core.run import Notes
from inference.core.settings import Settings


@dataclass(frozen=True, eq=False)
class Candidates:
    """One layer's history when it is over the budget. Each head has its own tokens, oldest first."""

    keys: Tensor
    """[KV heads, tokens, head size], rotated."""
    values: Tensor
    positions: Tensor
    """[KV heads, tokens]: each token's index in the whole video, in the order frame, row, column."""
    queries: Tensor | None
    """[query heads, `query_tokens`, head size]: the last rotated queries of the latest run."""
    keep: int
    """How many tokens each head will keep."""
    settings: Settings
    layer: int = 0
    chunk: int = 0
    """The chunk that is being stored, whose tokens are the last ones."""
    step: int = 0
    """The global step."""
    tally: Tally = field(default_factory=Tally)
    """A scorer may add its own work to `tally.flops`."""
    bias: Tensor | None = None
    """[KV heads, 1, tokens]: what is added to the logits. Padding, whose scores are ignored, has a very low one."""
    notes: Notes = field(default_factory=dict)
    """The method keeps here what it remembers of this video, in this layer."""

    def copy(self) -> "Candidates":
        """Return the same candidates in tensors of their own. The notes and the tally are shared."""
        tensors = {name: value.clone() for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]

    @property
    def geometry(self) -> Geometry:
        return self.settings.geometry

    @property
    def frame_tokens(self) -> int:
        return self.geometry.frame_tokens


class Absorbed(NamedTuple):
    """What a cut's survivors become by taking in tokens that go."""

    changed: Tensor
    """[KV heads, survivors]. The others are read only where this is true."""
    values: Tensor
    log_sizes: Tensor
    keys: Tensor | None = None
    """None if the survivors keep their own."""


def best(scores: Tensor, count: int) -> Tensor:
    """Each row's indices of the `count` highest scores, in order of index. Of equal scores, the newer wins."""
    return scores.argsort(dim=1, stable=True)[:, -count:].sort(dim=1).values


def gather(tensor: Tensor, indices: Tensor) -> Tensor:
    """[heads, tokens, ...] at each head's own indices."""
    return tensor[torch.arange(len(tensor), device=tensor.device)[:, None], indices]
