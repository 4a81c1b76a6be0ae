"""`kv=novelty`: keep the newest tokens, and of the rest those that nothing newer can stand in for."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.config.settings import Settings, require
from inference.kv.eviction import Candidates, Evicting
from inference.kv.importance import block_rows


def novelty(vectors: Tensor) -> Tensor:
    """[heads, tokens]: one less each vector's largest cosine with a later one, about the head's mean."""
    heads, length, _ = vectors.shape
    nearest = vectors.new_empty(heads, length, dtype=torch.float32)
    rows = min(length, block_rows(vectors, length))
    not_later = torch.ones(rows, rows, dtype=torch.bool, device=vectors.device).tril()
    for found, own in zip(nearest, vectors, strict=True):
        unit = F.normalize(own.float() - own.float().mean(0), dim=1).to(vectors.dtype)
        for start in range(0, length, rows):
            cosines = unit[start : start + rows] @ unit[start:].T
            size = len(cosines)
            cosines[:, :size].masked_fill_(not_later[:size, :size], -1)
            found[start : start + rows] = cosines.amax(1)
    return 1 - nearest


@dataclass(frozen=True, kw_only=True)
class Novelty(Evicting):
    """This project's own. It needs no queries, so it can keep what no chunk has looked for yet."""

    recent: float = 0.5
    """The share of the budget that goes to the newest tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        valid = isinstance(self.recent, int | float) and 0 <= self.recent <= 1
        require(valid, f"kv.recent={self.recent} must be a share from 0 to 1, such as 0.5.")

    def query_tokens(self, settings: Settings) -> int:
        return 0

    def score(self, tokens: Candidates) -> Tensor:
        scores = novelty(tokens.values)
        scores[:, scores.shape[1] - int(self.recent * tokens.keep) :] = torch.inf
        return scores
