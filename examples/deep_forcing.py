"""Deep Forcing (arXiv 2512.05081): half the window is sinks, and the middle keeps the tokens that are attended to.

Here each head chooses its own tokens, by the queries of the newest frame alone, and it chooses at every chunk.
"""

from dataclasses import dataclass

import torch

from inference.kv.policy import Candidates, Kept, Policy


@dataclass(frozen=True, kw_only=True)
class DeepForcing(Policy):
    """Keeps deep sinks, the newest chunk, and the best of what lies between. The older parts move up in time."""

    budget: float | str | None = 3

    def choose_kept(self, tokens: Candidates) -> Kept | None:
        heads, length = tokens.positions.shape
        if length <= tokens.keep:
            return None
        assert tokens.queries is not None
        size = tokens.frame_tokens
        sinks = tokens.keep // size // 2 * size
        recent = min(tokens.geometry.chunk_tokens, (tokens.keep - sinks) // size * size)
        chosen = tokens.keep - sinks - recent

        queries = tokens.queries.float().reshape(heads, -1, tokens.geometry.head_size)
        logits = queries @ tokens.keys.float().mT * tokens.geometry.head_size**-0.5
        received = logits.softmax(2).sum(1)
        received[:, :sinks] = torch.inf
        received[:, length - recent :] = torch.inf
        kept = torch.zeros_like(received, dtype=torch.bool).scatter(1, received.topk(tokens.keep).indices, True)

        # The chosen tokens fill the frames just before the recent ones, and the sinks those before them.
        first_recent = tokens.frames[0, -1] + 1 - recent // size
        place = kept.cumsum(1) - 1
        frames = first_recent - (chosen + size - 1) // size + (place - sinks) // size
        frames[:, length - recent :] = tokens.frames[:, length - recent :]
        return Kept(kept, frames=frames)
