"""MAGI-1's times, and how far back each chunk sees."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from inference.core.run import Route, RunKey
from inference.core.schedule import Retained, Schedule
from inference.families.magi.settings import SamplerSettings

UNEVEN_STEPS = 12
PREFIX_REACH = 8


@dataclass(frozen=True, kw_only=True)
class MagiSchedule(Schedule):
    sampler: SamplerSettings
    sees_all: bool = False
    """Whether the reach list gives way to all the history that is kept."""
    alone_run: bool = True

    @property
    def guided(self) -> bool:
        return self.sampler.cfg_number == 3

    @property
    def reach(self) -> int | None:
        return max(*self._reaches, self.sampler.clean_chunk_kvrange) if self._reaches else None

    @property
    def _reaches(self) -> list[int]:
        return [] if self.sees_all else self.sampler.noise2clean_kvrange

    @property
    def _strides(self) -> tuple[int, int, int]:
        return (1, 1, 2) if self.sampler.shortcut_mode == "16,16,8" else (2, 1, 1)

    @cached_property
    def times(self) -> tuple[float, ...]:
        """The time at each own step, and 1 after the last. They are fp32 values."""
        strides = self._strides * 4 if self.steps == UNEVEN_STEPS else (1,) * self.steps
        u = np.array([0, *accumulate(strides)], dtype=np.float32) / np.float32(sum(strides))
        return tuple((u * u / (3 - 2 * u * u)).tolist())

    def delta(self, step: int) -> float | None:
        """Return the step size that distilled weights are told. Clean runs are told step 0's."""
        if self.guided:
            return None
        if self.steps == UNEVEN_STEPS:
            return 8 / self._strides[step % self.stage_steps % 3]
        return self.steps / 2

    def oldest_seen(self, chunk: int, own: int) -> int:
        """Return the oldest chunk that a chunk sees at one of its own steps."""
        reaches = self._reaches
        if not reaches:
            return 0
        steps_per_reach = self.steps // len(reaches)
        return max(0, chunk + 1 - reaches[own // steps_per_reach])

    def oldest_seen_clean(self, chunk: int) -> int:
        """Return the oldest chunk that a chunk's clean run sees."""
        reach, reaches = self.sampler.clean_chunk_kvrange, self._reaches
        if not reaches and chunk >= self.prefix_chunks:
            return 0
        if reach == -1:
            reach = reaches[-1] if reaches else PREFIX_REACH
        return max(0, chunk + 1 - reach)

    def oldest_needed(self, step: int) -> int:
        """Return the oldest chunk that this step or a later one reads. A finished chunk's clean run may read more."""
        flying = self.in_flight(step)
        needed = [flying.start]
        for chunk in range(flying.start, min(flying.stop + 1, self.chunks)):
            first = max(0, step - self.entry(chunk))
            span = self.steps // (len(self._reaches) or 1)
            needed += [self.oldest_seen(chunk, own) for own in range(first // span * span, self.steps, span)]
            if chunk < self.chunks - 1:
                needed.append(self.oldest_seen_clean(chunk))
        return min(needed)

    def retained(self, step: int) -> Retained:
        return Retained(self.oldest_needed(step))

    def retained_after(self, step: int) -> Retained:
        first = self.oldest_needed(step + 1)
        finished = self.just_finished(step + 1)
        if finished is not None:
            first = min(first, self.oldest_seen_clean(finished))
        return Retained(first)

    def route(self, chunk: int, kind: str) -> Route:
        """Return the route of a clean run."""
        return Route(chunk, kind, history=range(self.oldest_seen_clean(chunk), chunk))

    def prefix_plan(self) -> Iterator[tuple[Route, Retained]]:
        """Yield the clean runs of only those prefix chunks that a later run reads, directly or through another."""
        needed = first = self.oldest_needed(0)
        while first < self.prefix_chunks and self.oldest_seen_clean(first) < first:
            first = self.oldest_seen_clean(first)
        for chunk in range(first, self.prefix_chunks):
            yield self.route(chunk, "clean"), Retained(min(needed, self.oldest_seen_clean(chunk + 1)))

    def stand_in(self, chunk: int) -> RunKey:
        return chunk, "null" if self.guided else "text"
