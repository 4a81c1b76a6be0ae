"""MotionCache: late in a chunk's denoising, tokens that move are run more often than tokens that do not."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.core.settings import MAX_STEPS
from inference.errors import require_number, require_whole, warn_if
from inference.reuse.drift import FlowCache, drift, movement
from inference.reuse.policy import Choice, Clock, Flight, Window


def motion_weights(latent: Tensor, before: Tensor | None, patch_size: int, still: float) -> Tensor:
    """[frames, token rows, token columns], from `still` for a frame's calmest token to 1 for its liveliest."""
    first = latent[:, :1] if before is None else before[:, -1:]
    motion = F.avg_pool2d(torch.diff(latent, dim=1, prepend=first).abs().mean(0), patch_size)
    low, high = motion.amin((1, 2), keepdim=True), motion.amax((1, 2), keepdim=True)
    return torch.where(high > low, still + (1 - still) * (motion - low) / (high - low), 1.0)


@dataclass(frozen=True, kw_only=True)
class MotionCache(FlowCache):
    """MotionCache (arXiv 2605.01725). Tokens start from the drift that their chunk has gathered so far."""

    threshold: float = 0.0065
    tokens_from_step: int = 25
    still_weight: float = 0.6
    runs_subsets = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole("reuse.tokens_from_step", self.tokens_from_step, 1, MAX_STEPS)
        require_number("reuse.still_weight", self.still_weight, 0, 1)

    def check(self, clock: Clock) -> None:
        super().check(clock)
        warn_if(
            self.tokens_from_step >= clock.steps,
            f"reuse.tokens_from_step={self.tokens_from_step} has no effect in {clock.steps} steps: MotionCache then "
            "skips only whole chunks, as FlowCache does. Lower it, or use more steps.",
        )

    def _tokens(self, flight: Flight, before: Tensor | None, window: Window) -> Choice:
        flight.notes["running"] = None
        if flight.step < self.tokens_from_step or self.is_forced(flight, window):
            return self.decide(flight, window)
        weights = motion_weights(flight.latent, before, window.patch_size, self.still_weight)
        gathered = flight.notes["drift"] + weights * drift(*movement(flight, window))
        runs = gathered >= self.threshold
        flight.notes["drift"] = gathered.masked_fill(runs, 0)
        flight.notes["running"] = runs.repeat_interleave(window.patch_size, 1).repeat_interleave(window.patch_size, 2)
        return runs

    def choose(self, window: Window) -> list[Choice]:
        before = [window.finished, *(flight.latent for flight in window.flights)]
        return [self._tokens(flight, latent, window) for flight, latent in zip(window.flights, before, strict=False)]

    def advance(self, flight: Flight, velocity: Tensor | None, clock: Clock) -> Tensor:
        notes, running = flight.notes, flight.notes["running"]
        if velocity is None or running is None:
            return super().advance(flight, velocity, clock)
        notes["size"] = torch.where(running, clock.size(flight.step), notes["size"])
        notes["increment"] = torch.where(running, notes["size"] * velocity, notes["increment"])
        return super().advance(flight, None, clock)

    def leftover_noise(self, flight: Flight) -> float:
        return 1 - float(torch.as_tensor(flight.notes["travelled"]).mean())
