"""Dummy Forcing (arXiv 2601.20499): some heads hardly look at the past, so they need almost none of it.

Here there are two classes of heads, not three, and each layer has the same share of idle ones. Forcing-KV (arXiv
2605.09681) and Pyramid Forcing (arXiv 2605.13111) sort heads in similar ways.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from inference.kv.policy import Candidates, Kept, Policy


@dataclass(frozen=True, kw_only=True)
class DummyForcing(Policy):
    """Sorts the heads once in each video. The idle ones keep the last frame, and the others a sliding window."""

    budget: float | str | None = 3
    idle_share: float = 0.5

    @property
    def adds_bias(self) -> bool:
        return True  # heads with fewer tokens are padded while they are read

    def _idle_heads(self, tokens: Candidates) -> Tensor:
        """Return the mask of the heads whose newest queries attend most to their own frame."""
        assert tokens.queries is not None
        heads, _, size = tokens.keys.shape
        queries = tokens.queries.float().reshape(heads, -1, size)
        weights = (queries @ tokens.keys.float().mT * size**-0.5).softmax(2)
        own_share = weights[..., -tokens.frame_tokens :].sum(2).mean(1)
        idle = own_share.topk(int(heads * self.idle_share)).indices
        return torch.zeros_like(own_share, dtype=torch.bool).scatter(0, idle, True)

    def choose_kept(self, tokens: Candidates) -> Kept:
        age = tokens.positions.max() - tokens.positions
        has_a_past = tokens.positions.shape[1] > tokens.geometry.chunk_tokens
        if "idle" not in tokens.notes and has_a_past:
            tokens.notes["idle"] = self._idle_heads(tokens)
        if "idle" not in tokens.notes:
            return Kept(age < tokens.keep)
        allowed = torch.where(tokens.notes["idle"], min(tokens.frame_tokens, tokens.keep), tokens.keep)
        return Kept(age < allowed[:, None])
