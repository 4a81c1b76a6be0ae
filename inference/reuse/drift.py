"""Policies that skip a chunk while its embedded tokens have drifted little since it last ran."""

from dataclasses import dataclass

from torch import Tensor

from inference.core.settings import MAX_STEPS
from inference.errors import require, require_whole, warn_if
from inference.reuse.policy import Choice, Clock, Flight, Notes, ReusePolicy, Window


def movement(flight: Flight, window: Window) -> tuple[float, float]:
    """mean|E - E'| and mean|E'|, over the chunk's embedded tokens at this step and the one before."""
    before = window.embed(flight.notes["previous"])
    return (window.embed(flight.latent) - before).abs().mean().item(), before.abs().mean().item()


def drift(change: float, size: float) -> float:
    return change / (size + 1e-8)


@dataclass(frozen=True, kw_only=True)
class DriftPolicy(ReusePolicy):
    """A skipped chunk repeats its last increment, not rescaled to the current step's size.

    A multistep solver needs a velocity, so under one the chunk repeats its last velocity.
    """

    threshold: float = 0.015
    warmup_steps: int = 5
    clean_runs: bool = False
    alone_runs: bool = False

    def __post_init__(self) -> None:
        valid = isinstance(self.threshold, int | float) and self.threshold >= 0
        require(valid, f"reuse.threshold={self.threshold} must be a number of 0 or more, such as 0.015.")
        require_whole("reuse.warmup_steps", self.warmup_steps, 0, MAX_STEPS)

    def check(self, clock: Clock) -> None:
        warn_if(
            self.warmup_steps >= clock.steps,
            f"With reuse.warmup_steps={self.warmup_steps}, skipping has little or no effect in {clock.steps} steps. "
            "Lower it, or use more steps.",
        )

    def accumulate(self, notes: Notes, amount: float | None) -> bool:
        """Whether to run, which zeroes the accumulator. None forces a run."""
        runs = amount is None or notes["drift"] + amount >= self.threshold
        notes["drift"] = 0.0 if runs else notes["drift"] + amount
        return runs

    def advance(self, flight: Flight, velocity: Tensor | None, clock: Clock) -> Tensor:
        notes = flight.notes
        if velocity is not None:
            notes["size"] = clock.size(flight.step)
            notes["increment"] = notes["size"] * velocity
        elif clock.multistep:
            notes["increment"] = notes["increment"] * (clock.size(flight.step) / notes["size"])
            notes["size"] = clock.size(flight.step)
        notes["previous"] = flight.latent
        notes["travelled"] = notes.get("travelled", 0.0) + notes["size"]
        return flight.latent + notes["increment"]

    def leftover_noise(self, flight: Flight) -> float:
        return 1 - float(flight.notes["travelled"])


@dataclass(frozen=True, kw_only=True)
class FlowCache(DriftPolicy):
    """FlowCache (arXiv 2602.10825): an accumulator and a decision for each chunk."""

    def is_forced(self, flight: Flight, window: Window) -> bool:
        return flight.step < max(1, self.warmup_steps) or window.is_last_step

    def decide(self, flight: Flight, window: Window) -> bool:
        forced = self.is_forced(flight, window)
        return self.accumulate(flight.notes, None if forced else drift(*movement(flight, window)))

    def choose(self, window: Window) -> list[Choice]:
        return [self.decide(flight, window) for flight in window.flights]


@dataclass(frozen=True, kw_only=True)
class TeaCache(DriftPolicy):
    """TeaCache as FlowCache's baseline has it: one accumulator for the window, and no fitted rescaling."""

    def choose(self, window: Window) -> list[Choice]:
        moved = [movement(flight, window) for flight in window.flights if flight.step]
        forced = not moved or window.step < self.warmup_steps or window.is_last_step
        runs = self.accumulate(window.notes, None if forced else drift(*map(sum, zip(*moved, strict=True))))
        return [runs or flight.step == 0 for flight in window.flights]
