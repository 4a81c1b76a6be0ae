"""Wan's schedule says which frames each block sees, and what a new prompt refreshes. A block is the engine's chunk."""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from inference.core.run import Route
from inference.core.schedule import Clock, Planned, Retained, ReuseNeeds, Schedule
from inference.families.wan.settings import WanSampler


@dataclass(frozen=True, kw_only=True)
class WanSchedule(Schedule):
    """This schedule makes one block at a time. Its first step also carries the previous clean run, or the refresh."""

    sampler: WanSampler
    steerable: bool = False
    """Whether a new prompt may start at any block, so that all that its refresh needs must be kept."""
    sees_all: bool = False
    """Whether the window gives way to all the history that is kept."""

    @property
    def refines(self) -> bool:
        """Whether each block's last step is its clean pass. `steps` counts that one too."""
        return self.sampler.refining_noise > 0

    def sigmas(self, chunk: int, strength: float = 1) -> tuple[float, ...]:
        """Return the share of noise at each of a block's steps."""
        sigmas = self.sampler.sigmas(self.steps - self.refines, chunk == self.prefix_chunks, strength)
        return (*sigmas, self.sampler.refining_noise) if self.refines else sigmas

    def restyling_clock(self, chunk: int, strength: float) -> Clock:
        sigmas = self.sigmas(chunk, strength)
        return Clock((*(1 - sigma for sigma in sigmas), 1.0), len(sigmas), guided=False)

    @property
    def clock(self) -> Clock:
        return self.restyling_clock(self.prefix_chunks + 1, strength=1)

    def own_clock(self, chunk: int) -> Clock | None:
        if chunk == self.prefix_chunks and self.sampler.first_steps is not None:
            return self.restyling_clock(chunk, strength=1)
        return None

    @cached_property
    def _first_block_steps(self) -> int:
        return self.steps_of(self.prefix_chunks)

    def entry(self, chunk: int) -> int:
        blocks_before = chunk - self.prefix_chunks
        if blocks_before <= 0:
            return 0
        return self._first_block_steps + (blocks_before - 1) * self.steps

    def _block_at(self, step: int) -> int:
        if step < self._first_block_steps:
            return self.prefix_chunks
        return self.prefix_chunks + 1 + (step - self._first_block_steps) // self.steps

    def in_flight(self, step: int) -> range:
        block = self._block_at(step)
        return range(block, min(block + 1, self.chunks))

    def _stores_early(self, step: int) -> bool:
        """Return whether this step refines a block that a later one reads."""
        block = self.just_finished(step + 1)
        return self.refines and block is not None and block + 1 < self.chunks

    @property
    def _recent_frames(self) -> int | None:
        """The number of frames in the window without its sinks, or None if blocks see everything."""
        window = self.sampler.window_frames
        return None if window is None or self.sees_all else window - self.sampler.sinks

    @property
    def reach(self) -> int | None:
        recent, block = self._recent_frames, self.sampler.block_frames
        if recent is None:
            return None
        return math.ceil(recent / block) + math.ceil(self.sampler.sinks / block)

    def position(self, chunk: int) -> int:
        """Return the rotary position of a block's first frame."""
        return chunk * self.sampler.block_frames

    def _blocks(self, frames: range) -> range:
        block = self.sampler.block_frames
        return range(frames.start // block, math.ceil(frames.stop / block)) if frames else range(0)

    def refreshed(self, switch: int) -> range:
        """Return the frames that are run again before this block, under its new prompt."""
        sampler, end = self.sampler, switch * self.sampler.block_frames
        if sampler.window_frames is None or end <= sampler.window_frames:
            return range(end)
        lasting_sinks = sampler.sinks if sampler.global_sink else 0
        return range(end - sampler.window_frames + lasting_sinks, end)

    def next_refreshed(self, chunk: int) -> range:
        """Return the blocks that the first refresh after this block can cover."""
        if self.steerable:
            return self._blocks(self.refreshed(chunk + 1))
        passed = bisect_right(self.switches, chunk)
        if passed == len(self.switches):
            return range(0)
        return self._blocks(self.refreshed(self.switches[passed]))

    def _sinks(self, chunk: int) -> range:
        """Return the frames that are this block's sinks. Unless they are global, each refresh chooses new ones."""
        switch, first = self.last_switch(chunk), 0
        if switch is not None and not self.sampler.global_sink:
            first = self.refreshed(switch).start
        return range(first, first + self.sampler.sinks)

    def _window_frames(self, chunk: int) -> tuple[range, ...]:
        """Return the sinks and the recent frames that a block sees under a window. Neither has a frame of the other."""
        assert self._recent_frames is not None
        start, sinks = chunk * self.sampler.block_frames, self._sinks(chunk)
        recent = max(sinks.stop, start + self.sampler.block_frames - self._recent_frames)
        return range(sinks.start, min(sinks.stop, start)), range(min(recent, start), start)

    def route(self, chunk: int, kind: str) -> Route:
        frames = None if self._recent_frames is None else self._window_frames(chunk)
        return Route(chunk, kind, range(chunk), frames=frames)

    def _storing_route(self, chunk: int) -> Route:
        """Return the run that writes a finished block's K/V."""
        if chunk + 1 not in self.switches:
            return self.route(chunk, "clean")
        span, sampler = self.refreshed(chunk + 1), self.sampler
        seen = range(span.start)
        if not self.sees_all:
            lasting_sinks = sampler.sinks if sampler.global_sink else 0
            seen = seen[:lasting_sinks]
        return Route(chunk, "refresh", self._blocks(seen), frames=(seen,), span=span)

    def _after_finishing(self, block: int, needs: ReuseNeeds, retained: Retained) -> Route | None:
        """Return the run that the next block's first step makes for a finished block, if anything reads its K/V."""
        route = self._storing_route(block)
        if route.span is None:
            is_wanted = needs.clean_runs and not self.refines and block in retained
            return route if is_wanted else None
        if any(chunk in retained for chunk in self._blocks(route.span)):
            return replace(route, stores=not self.refines)
        return None

    def plan(self, step: int, running: Collection[int], needs: ReuseNeeds) -> list[Planned]:
        planned, finished = [], self.just_finished(step)
        if finished is not None and (route := self._after_finishing(finished, needs, self.retained(step))):
            planned.append(Planned(route, 0.0))
        is_last_step = self.just_finished(step + 1) is not None
        for chunk in running:
            if self.refines and is_last_step:
                route = replace(self.route(chunk, "clean"), stores=self._stores_early(step))
            else:
                route = replace(self.route(chunk, "text"), hold=is_last_step and not needs.clean_runs)
            planned.append(Planned(route, 1.0))
        return planned

    def prefix_plan(self) -> Iterator[tuple[Route, Retained]]:
        return ((self._storing_route(chunk), self._retained_from(chunk + 1)) for chunk in range(self.prefix_chunks))

    def _retained_from(self, chunk: int) -> Retained:
        """Return the blocks that this block and later ones read, and those that a refresh may make the sinks."""
        sampler = self.sampler
        if self._recent_frames is None:
            return Retained()
        first = self._window_frames(chunk)[-1].start // sampler.block_frames
        if sampler.sinks and not sampler.global_sink:
            # A refined block is stored before the next one begins, and that one may yet get a new prompt.
            is_undecided = self.refines and self.steerable
            if coming := self.next_refreshed(chunk - is_undecided):
                first = min(first, coming.start)
        return Retained(first, self._blocks(self._sinks(chunk)), sampler.sink_decay)

    def retained(self, step: int) -> Retained:
        return self._retained_from(self._block_at(step) + self._stores_early(step))

    def retained_after(self, step: int) -> Retained:
        """Return what this step retains, since a block's clean run is still to come and reads what the block did."""
        return self.retained(step)

    def stages(self) -> Iterator[tuple[int, int]]:
        total, margin = self.chunks - self.prefix_chunks, (self.reach or 0) + 2
        events = (0, *(switch - self.prefix_chunks for switch in self.switches))
        near = {stage for event in events for stage in range(max(0, event - margin), min(total, event + margin))}
        walked = sorted(near | {total - 1, total})
        return ((stage, after - stage) for stage, after in pairwise(walked))
