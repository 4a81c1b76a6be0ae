"""Staggered blocks, in segments that each start afresh from the end of the one before. A block is a chunk."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from inference.core.run import Route, RunKey
from inference.core.schedule import Clock, Planned, Retained, ReuseNeeds, Schedule
from inference.families.skyreels.settings import SkyReelsSampler
from inference.families.skyreels.solver import noise_levels

PASSES = ("text", "null")
"""The pass of each lane: with the prompt, and with the negative prompt."""
SHOWN = ("shown_text", "shown_null")
"""The pass of each lane for a finished block that is run again at each step, since the overlap has fresh noise."""


class Segment(NamedTuple):
    """The blocks that share positions and a history: the overlap, which is finished already, and the new ones."""

    overlap: range
    new: range
    steps: range

    @property
    def first_block(self) -> int:
        return self.overlap.start


@dataclass(frozen=True, kw_only=True)
class GuidedSchedule(Schedule):
    """The part that both of SkyReels-V2's modes have: the sampler's keys, and the times of its solver."""

    sampler: SkyReelsSampler

    @cached_property
    def clock(self) -> Clock:
        times = tuple(1 - level for level in noise_levels(self.steps, self.sampler.shift))
        return Clock(times, self.stage_steps, guided=self.lanes > 1, multistep=True)


@dataclass(frozen=True, kw_only=True)
class SkyReelsSchedule(GuidedSchedule):
    """Each block is `ar_step` steps behind the one before it, and sees all the earlier blocks of its segment."""

    @property
    def stage_steps(self) -> int:
        return min(self.sampler.ar_step, self.steps)

    @property
    def reach(self) -> int:
        return self.sampler.segment_blocks

    @property
    def _later_blocks(self) -> int:
        """The number of new blocks in a segment that has an overlap."""
        return self.sampler.segment_blocks - self.sampler.overlap_blocks

    @property
    def _first_blocks(self) -> int:
        """The number of new blocks in the first segment, which has an overlap only if it continues a clip."""
        return self._later_blocks if self.prefix_chunks else self.sampler.segment_blocks

    def _steps_for(self, blocks: int) -> int:
        return (blocks - 1) * self.stage_steps + self.steps

    def _segment(self, index: int) -> Segment:
        start, blocks, first_step = self.prefix_chunks, self._first_blocks, 0
        if index:
            start += blocks + (index - 1) * self._later_blocks
            first_step = self._steps_for(blocks) + (index - 1) * self._steps_for(self._later_blocks)
            blocks = self._later_blocks
        overlap = range(max(0, start - self.sampler.overlap_blocks), start)
        new = range(start, min(start + blocks, self.chunks))
        return Segment(overlap, new, range(first_step, first_step + self._steps_for(len(new))))

    def _index_of(self, chunk: int) -> int:
        """Return the index of the segment in which this block is new."""
        return max(0, 1 + (chunk - self.prefix_chunks - self._first_blocks) // self._later_blocks)

    def segment_at(self, step: int) -> Segment:
        after_the_first = step - self._steps_for(self._first_blocks)
        return self._segment(max(0, 1 + after_the_first // self._steps_for(self._later_blocks)))

    def entry(self, chunk: int) -> int:
        segment = self._segment(self._index_of(chunk))
        return segment.steps.start + (chunk - segment.new.start) * self.stage_steps

    def in_flight(self, step: int) -> range:
        segment = self.segment_at(step)
        elapsed = step - segment.steps.start
        finished = max(0, 1 + (elapsed - self.steps) // self.stage_steps)
        return segment.new[finished : 1 + elapsed // self.stage_steps]

    def restarts(self, step: int) -> bool:
        return step == self.segment_at(step).steps.start

    def retained(self, step: int) -> Retained:
        return Retained(self.segment_at(step).first_block)

    def retained_after(self, step: int) -> Retained:
        return self.retained(step)

    def stand_ins(self, chunk: int) -> list[RunKey]:
        return [(chunk, kind) for kind in PASSES[: self.lanes]]

    def prefix_plan(self) -> Iterator[tuple[Route, Retained]]:
        """Yield nothing: a clip is the first segment's overlap, so step 0 runs it."""
        return iter(())

    def _clean_runs(self, step: int, needs: ReuseNeeds) -> list[Planned]:
        """Return the runs that store the overlap at a segment's start, or the block that has just finished."""
        segment, finished = self.segment_at(step), self.just_finished(step)
        blocks = range(0)
        if self.restarts(step):
            blocks = segment.overlap
        elif finished is not None and needs.clean_runs:
            blocks = range(finished, finished + 1)
        return [
            Planned(Route(block, "clean", range(segment.first_block, block), lane=lane), 0.0)
            for lane in range(self.lanes)
            for block in blocks
        ]

    def plan(self, step: int, running: Collection[int], needs: ReuseNeeds) -> list[Planned]:
        segment, flying, scale = self.segment_at(step), self.in_flight(step), self.sampler.text_scale
        finished = range(segment.first_block, flying.start)
        # Fresh noise on the overlap changes the K/V of every block after it too. Without clean runs it is drawn once.
        if segment.overlap and self.sampler.addnoise_condition and needs.clean_runs:
            planned, stored, shown = [], range(0), finished
        else:
            planned, stored, shown = self._clean_runs(step, needs), finished, range(0)

        # A block's negative pass reads those of the blocks before it, so they are guided whenever it is.
        wants_guidance = [block for block in running if step - self.entry(block) not in needs.unguided_steps]
        guided = [block for block in running if self.lanes > 1 and block <= max(wants_guidance, default=-1)]
        text_weights = {block: scale if block in guided else 1.0 for block in running}
        for lane, weights in enumerate((text_weights, dict.fromkeys(guided, 1 - scale))):
            if not weights:
                continue
            seen: list[RunKey] = []
            for block in shown:
                planned.append(Planned(Route(block, SHOWN[lane], neighbours=tuple(seen), lane=lane), 0.0))
                seen.append((block, SHOWN[lane]))
            for block in flying:
                if block in weights:
                    route = Route(block, PASSES[lane], stored, tuple(seen), hold=needs.holds_kv, lane=lane)
                    planned.append(Planned(route, weights[block]))
                seen.append((block, PASSES[lane]))
        return planned

    def stretches(self) -> Iterator[tuple[range, int]]:
        """Yield the first segment, one that stands for all those in the middle, and the last."""
        last = self._index_of(self.chunks - 1)
        yield self._segment(0).steps, 1
        if last > 1:
            yield self._segment(1).steps, last - 1
        if last > 0:
            yield self._segment(last).steps, 1
