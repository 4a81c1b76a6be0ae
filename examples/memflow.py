"""MemFlow (arXiv 2512.14699): an archive of past frames, from which the prompt picks a few for each chunk.

Here nothing is trained, a frame stands as its mean key, and whole frames are read. LongLive-RAG (arXiv 2606.02553)
picks frames by their likeness to the newest ones instead.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inference.kv.policy import Candidates, Policy, View


@dataclass(frozen=True, kw_only=True)
class MemFlow(Policy):
    """Reads the newest chunk, and fills the rest of the budget with the frames that are most like the prompt."""

    budget: float | str | None = 3
    positions: str | None = "slot"
    archive_chunks: int = 100

    def limit_tokens(self, settings: Any) -> int:
        return self.archive_chunks * settings.geometry.chunk_tokens

    def note_chunk(self, tokens: Candidates) -> None:
        means = tokens.unrotated_keys().unflatten(1, (-1, tokens.frame_tokens)).mean(2)
        if "means" in tokens.notes:
            means = torch.cat([tokens.notes["means"], means], dim=1)
        tokens.notes["means"] = means[:, -(tokens.keep // tokens.frame_tokens) :]

    def choose_read(self, view: View) -> Tensor | None:
        if view.held <= view.budget:
            return None
        size = view.geometry.frame_tokens
        means = view.notes["means"][:, : view.held // size]
        relevance = torch.zeros(means.shape[1], device=means.device)
        if view.prompt_keys is not None:
            prompt = view.prompt_keys.float().mean(1, keepdim=True)
            relevance = torch.cosine_similarity(means, prompt, dim=2).mean(0)
        relevance[-view.geometry.chunk_frames :] = torch.inf
        frames = relevance.topk(view.budget // size).indices
        return (frames[:, None] * size + torch.arange(size, device=frames.device)).reshape(1, -1)
