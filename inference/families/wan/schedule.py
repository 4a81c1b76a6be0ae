"""Which frames each block sees, and what a change of prompt refreshes. A block is the engine's chunk."""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from inference.core.run import Route
from inference.core.schedule import Clock, Planned, Retained, ReuseNeeds, Schedule
from inference.families.wan.settings import WanSampler


@dataclass(frozen=True, kw_only=True)
class WanSchedule(Schedule):
    """One block at a time. Its first step also carries the clean run of the block before, or the refresh."""

    sampler: WanSampler
    steerable: bool = False
    """Whether a new prompt may start at any block, so that all that its refresh needs must be kept."""
    sees_all: bool = False
    """Whether the window gives way to all the history that is kept."""

    @property
    def sigmas(self) -> tuple[float, ...]:
        return self.sampler.sigmas(self.steps)

    @property
    def clock(self) -> Clock:
        return Clock((*(1 - sigma for sigma in self.sigmas), 1.0), self.stage_steps, guided=False)

    @property
    def _recent_frames(self) -> int | None:
        """The window without its sinks; None if blocks see everything."""
        window = self.sampler.window_frames
        return None if window is None or self.sees_all else window - self.sampler.sink_frames

    @property
    def reach(self) -> int | None:
        recent, block = self._recent_frames, self.sampler.block_frames
        return None if recent is None else math.ceil(recent / block) + math.ceil(self.sampler.sink_frames / block)

    def _blocks(self, frames: range) -> range:
        block = self.sampler.block_frames
        return range(frames.start // block, math.ceil(frames.stop / block)) if frames else range(0)

    def refreshed(self, switch: int) -> range:
        """The frames that are run again before this block, under its new prompt."""
        sampler, end = self.sampler, switch * self.sampler.block_frames
        if sampler.window_frames is None or end <= sampler.window_frames:
            return range(end)
        return range(end - sampler.window_frames + sampler.global_sink * sampler.sink_frames, end)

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
        return range(first, first + self.sampler.sink_frames)

    def _seen(self, chunk: int) -> tuple[range, range]:
        """The sinks and the recent frames that a block sees under a window. Neither has a frame of the other."""
        assert self._recent_frames is not None
        start, sinks = chunk * self.sampler.block_frames, self._sinks(chunk)
        recent = max(sinks.stop, start + self.sampler.block_frames - self._recent_frames)
        return range(sinks.start, min(sinks.stop, start)), range(min(recent, start), start)

    def route(self, chunk: int, kind: str) -> Route:
        return Route(chunk, kind, range(chunk), frames=None if self._recent_frames is None else self._seen(chunk))

    def _storing(self, chunk: int) -> Route:
        """The run that writes a finished block's K/V."""
        if chunk + 1 not in self.switches:
            return self.route(chunk, "clean")
        span, sampler = self.refreshed(chunk + 1), self.sampler
        seen = range(span.start if self.sees_all else min(span.start, sampler.global_sink * sampler.sink_frames))
        return Route(chunk, "refresh", self._blocks(seen), frames=(seen,), span=span)

    def plan(self, step: int, running: Collection[int], needs: ReuseNeeds) -> list[Planned]:
        planned, finished = [], self.just_finished(step)
        if finished is not None:
            route, retained = self._storing(finished), self.retained(step)
            written = [finished] if route.span is None else self._blocks(route.span)
            if (needs.clean_runs or route.span) and any(chunk in retained for chunk in written):
                planned.append(Planned(route, 0.0))
        hold = not needs.clean_runs and (step + 1) % self.steps == 0
        return planned + [Planned(replace(self.route(chunk, "text"), hold=hold), 1.0) for chunk in running]

    def prefix_plan(self) -> Iterator[tuple[Route, Retained]]:
        return ((self._storing(chunk), self._read_from(chunk + 1)) for chunk in range(self.prefix_chunks))

    def _read_from(self, chunk: int) -> Retained:
        """By this block and later ones. Blocks that a refresh will make the sinks must be there to be rewritten."""
        if self._recent_frames is None:
            return Retained()
        first = self._seen(chunk)[1].start // self.sampler.block_frames
        if self.sampler.sink_frames and not self.sampler.global_sink and (coming := self.next_refreshed(chunk)):
            first = min(first, coming.start)
        return Retained(first, self._blocks(self._sinks(chunk)))

    def retained(self, step: int) -> Retained:
        return self._read_from(self.prefix_chunks + step // self.steps)

    def retained_after(self, step: int) -> Retained:
        """A block's clean run is still to come after its last step, and reads what the block did."""
        return self.retained(step)

    def stages(self) -> Iterator[tuple[int, int]]:
        total, margin = self.chunks - self.prefix_chunks, (self.reach or 0) + 2
        events = (0, *(switch - self.prefix_chunks for switch in self.switches))
        near = {stage for event in events for stage in range(max(0, event - margin), min(total, event + margin))}
        return ((stage, after - stage) for stage, after in pairwise(sorted(near | {total - 1, total})))
