"""MemRoPE (arXiv 2603.12513): what leaves the window lives on in a slow and a fast moving average.

Here each average is one frame, averaged token by token, and it starts as the frame whose place it takes.
"""

from dataclasses import dataclass

import torch

from inference.kv.policy import Candidates, Kept, Policy


@dataclass(frozen=True, kw_only=True)
class MemRope(Policy):
    """Keeps the sinks, then one frame for each average, then the newest frames."""

    budget: float | str | None = 3
    positions: str | None = "slot"
    sink_frames: int = 3
    slow_rate: float = 0.01
    fast_rate: float = 0.1

    def choose_kept(self, tokens: Candidates) -> Kept | None:
        size, length = tokens.frame_tokens, tokens.positions.shape[1]
        leaving = length // size - tokens.keep // size
        if leaving <= 0:
            return None
        rates = {self.sink_frames: self.slow_rate, self.sink_frames + 1: self.fast_rate}
        first_leaving = self.sink_frames + len(rates)

        # Keys are averaged without their rotation in time, since each frame's is different.
        keys, values = tokens.unrotated_keys(), tokens.values.float()
        for vectors in (keys, values):
            by_frame = vectors.unflatten(1, (-1, size))
            for average, rate in rates.items():
                for frame in range(first_leaving, first_leaving + leaving):
                    by_frame[:, average].lerp_(by_frame[:, frame], rate)

        place = torch.arange(length, device=keys.device) // size
        is_average = (place >= self.sink_frames) & (place < first_leaving)
        stays = (place < first_leaving) | (place >= first_leaving + leaving)
        return Kept(stays, rewritten=is_average, keys=keys, values=values)
