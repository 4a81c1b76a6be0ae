"""Infinity-RoPE (arXiv 2511.20649): frames are numbered by their slot, and a new prompt flushes the cache.

The paper's scene cuts, which jump in time, are left out. Causal Wan still refreshes what the flush keeps.
"""

from dataclasses import dataclass

from inference.kv.policy import Candidates, Kept, Policy


@dataclass(frozen=True, kw_only=True)
class InfinityRope(Policy):
    """Keeps the sinks and the newest frames. At a new prompt it keeps only the sinks and the last frame."""

    budget: float | str | None = 3
    positions: str | None = "slot"
    sink_frames: int = 1

    def choose_kept(self, tokens: Candidates) -> Kept:
        recent_frames = tokens.keep // tokens.frame_tokens - self.sink_frames
        if tokens.new_prompt:
            recent_frames = 1
        frames = tokens.frames
        is_sink = frames < frames.min() + self.sink_frames
        is_recent = frames > frames.max() - recent_frames
        return Kept(is_sink | is_recent)
