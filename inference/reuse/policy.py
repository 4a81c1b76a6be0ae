"""The interface of a reuse policy: which runs to skip, and what stands in for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

Notes = dict[str, Any]
"""A policy's memory. It is saved with a run's state, so it holds tensors, numbers and lists of them."""

Choice = bool | Tensor
"""Run the chunk, skip it, or run the tokens of a boolean mask [frames, token rows, token columns]."""


@dataclass(frozen=True)
class Clock:
    times: tuple[float, ...]
    """t at each of a chunk's own steps, and 1 after the last."""
    stage_steps: int
    guided: bool
    jumps: tuple[int, ...] = ()
    """The own steps at which the guidance changes, so that the velocity is not continuous."""

    @property
    def steps(self) -> int:
        return len(self.times) - 1

    def size(self, step: int) -> float:
        return self.times[step + 1] - self.times[step]


@dataclass(eq=False)
class Flight:
    """A chunk that is being denoised."""

    chunk: int
    latent: Tensor
    step: int = 0
    notes: Notes = field(default_factory=dict)


@dataclass(frozen=True)
class Window:
    """What a policy decides on."""

    flights: Sequence[Flight]
    """Oldest first."""
    finished: Tensor | None
    """The latent of the chunk before them."""
    step: int
    is_last_step: bool
    clock: Clock
    embed: Callable[[Tensor], Tensor]
    patch_size: int
    notes: Notes
    """For what belongs to no single chunk."""


@dataclass(frozen=True, kw_only=True)
class ReusePolicy:
    """Holds settings only; what it remembers goes in the notes, so one policy serves any number of calls."""

    clean_runs: bool = True
    """If off, the K/V of a chunk's last run become the stored ones."""
    alone_runs: bool = True
    """If off, the distilled models' alone run is dropped whatever `alone_run` says."""

    def choose(self, window: Window) -> list[Choice]:
        """One choice for each flight. A chunk must be run at its step 0."""
        raise NotImplementedError

    def advance(self, flight: Flight, velocity: Tensor | None, clock: Clock) -> Tensor:
        """The latent after this step; `velocity` is None if it was skipped. By default the last one is kept."""
        if velocity is not None:
            flight.notes["velocity"] = velocity
        return flight.latent + clock.size(flight.step) * flight.notes["velocity"]

    def check(self, clock: Clock) -> None:
        """Raise `InputError` if the policy cannot work with this schedule."""

    def holds_kv(self, clock: Clock) -> bool:
        """Whether a chunk may run while an older one is skipped, so that K/V in flight must be kept."""
        return True

    @property
    def runs_subsets(self) -> bool:
        """Whether `choose` may return masks."""
        return False

    def leftover_noise(self, flight: Flight) -> float:
        """The share of the way from noise to video that a finished chunk did not travel."""
        return 0.0


@dataclass(frozen=True, kw_only=True)
class NoReuse(ReusePolicy):
    """The exact sampler."""

    def choose(self, window: Window) -> list[Choice]:
        return [True] * len(window.flights)

    def holds_kv(self, clock: Clock) -> bool:
        return False
