"""MAGI-1's schedule: its times, how far back each chunk sees, and the guidance passes that make up a step."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from inference.core.run import Pass, Route, RunKey
from inference.core.schedule import Clock, Planned, Retained, ReuseNeeds, Schedule
from inference.families.magi.settings import SamplerSettings

UNEVEN_STEPS = 12
PREFIX_REACH = 8
ALONE_WEIGHT = 0.3
"""The share of a nearly clean chunk's velocity that distilled weights take from a run that sees no other chunk."""


@dataclass(frozen=True, kw_only=True)
class MagiSchedule(Schedule):
    """This schedule has several chunks in flight, each of which takes one guidance pass or three."""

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

    def stand_ins(self, chunk: int) -> list[RunKey]:
        return [(chunk, "null" if self.guided else "text")]

    def pass_weights(self, step: int, chunk: int) -> dict[Pass, float]:
        """Return the weight of each pass in a chunk's velocity at this step."""
        sampler, own = self.sampler, step - self.entry(chunk)
        time = self.times[own]
        weights: dict[Pass, float]
        if self.guided:
            index = sum(start < time + 1e-7 for start in sampler.cfg_t_range) - 1
            history, text = sampler.prev_chunk_scales[index], sampler.text_scales[index]
            weights = {"text": text, "null": history - text, "alone": 1 - history}
        else:
            nearly_clean = time >= sampler.distill_nearly_clean_chunk_threshold - 1e-6
            alone = self.alone_run and nearly_clean and chunk == self.in_flight(step).start
            weights = {"text": 1 - ALONE_WEIGHT * alone, "alone": ALONE_WEIGHT * alone}
        if self.oldest_seen(chunk, own) == chunk:  # it sees nothing anyway, so one run serves for both
            twin: Pass = "null" if self.guided else "text"
            weights[twin], weights["alone"] = weights[twin] + weights["alone"], 0.0
        return weights

    @property
    def clock(self) -> Clock:
        """The times, with the steps at which the passes' weights change for a chunk in the middle of a video."""
        chunk = self.prefix_chunks + self.sampler.window_size
        weights = [self.pass_weights(self.entry(chunk) + own, chunk) for own in range(self.steps)]
        jumps = tuple(own for own in range(1, self.steps) if weights[own] != weights[own - 1])
        return Clock(self.times, self.stage_steps, self.guided, jumps)

    def _flying_route(self, step: int, chunk: int, kind: Pass, needs: ReuseNeeds) -> Route:
        """Return the route of one pass of a chunk that is in flight."""
        if kind == "alone":
            return Route(chunk, kind, hold=needs.runs_subsets, blind=True)
        oldest = self.oldest_seen(chunk, step - self.entry(chunk))
        first = self.in_flight(step).start
        neighbours: list[RunKey] = [(other, kind) for other in range(max(oldest, first), chunk)]
        finished = self.just_finished(step)
        if self.guided and kind == "text" and needs.clean_runs and finished is not None and finished >= oldest:
            first, neighbours = finished, [(finished, "clean_text"), *neighbours]
        hold = needs.runs_subsets or (needs.holds_kv and chunk < self.chunks - 1)
        return Route(chunk, kind, range(oldest, first), tuple(neighbours), hold)

    def plan(self, step: int, running: Collection[int], needs: ReuseNeeds) -> list[Planned]:
        """Return the runs of the chunks in `running`, and the clean runs that are due.

        Runs that nothing uses are left out.
        """
        weights = {chunk: self.pass_weights(step, chunk) for chunk in sorted(running)}
        for chunk, passes in weights.items():
            if passes["text"] and step - self.entry(chunk) in needs.unguided_steps:
                weights[chunk] = dict.fromkeys(passes, 0.0) | {"text": 1.0}
        finished = self.just_finished(step) if needs.clean_runs else None
        # With guidance, the prompt's pass sees a clean run of its own, so it goes before the stored one.
        order: tuple[Pass, ...] = ("clean", "text", "alone")
        if self.guided:
            order = ("clean_text", "text", "clean", "null", "alone")
        candidates = []
        for kind in order:
            if kind not in ("clean", "clean_text"):
                for chunk, passes in weights.items():
                    candidates.append(Planned(self._flying_route(step, chunk, kind, needs), passes[kind]))
            elif finished is not None:
                candidates.append(Planned(self.route(finished, kind), 0.0))

        kept: list[Planned] = []
        read: set[RunKey] = set()
        for route, weight in reversed(candidates):
            stored = route.kind == "clean" and route.chunk >= self.oldest_needed(step)
            read_later = route.hold and route.kind != "alone" and route.chunk < self.chunks - 1
            if weight or stored or read_later or route.key in read:
                kept.append(Planned(route, weight))
                read.update(route.neighbours)
        return kept[::-1]
