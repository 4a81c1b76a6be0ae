"""A schedule says which chunks are in flight at each step, and which runs they take. `plan` walks it too."""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from inference.core.run import Route, RunKey


@dataclass(frozen=True)
class Clock:
    """The times that every chunk goes through, from 0 (noise) to 1 (video)."""

    times: tuple[float, ...]
    """The time at each of a chunk's own steps, and 1 after the last."""
    stage_steps: int
    """The steps between one chunk's entry and the next one's."""
    guided: bool
    """Whether a step takes several guidance passes."""
    jumps: tuple[int, ...] = ()
    """The own steps at which the guidance changes, so that the velocity is not continuous."""
    multistep: bool = False
    """Whether the family has a solver of its own, which needs a velocity for every step."""

    @property
    def steps(self) -> int:
        return len(self.times) - 1

    @property
    def stages(self) -> int:
        """The number of stages that a chunk goes through. The last may be shorter than the others."""
        return math.ceil(self.steps / self.stage_steps)

    def size(self, step: int) -> float:
        """Return how far the time moves in this own step."""
        return self.times[step + 1] - self.times[step]


class Planned(NamedTuple):
    """A run to make, and its weight in its chunk's velocity. The weight is 0 if it is made for its K/V alone."""

    route: Route
    weight: float


@dataclass(frozen=True)
class ReuseNeeds:
    """The demands that a reuse policy makes of the runs. `ReusePolicy` explains each field."""

    clean_runs: bool = True
    holds_kv: bool = False
    runs_subsets: bool = False
    unguided_steps: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Retained:
    """The finished chunks that will still be read: those from `first` on, and the `sinks`."""

    first: int = 0
    sinks: range = range(0)
    sink_decay: float | None = None
    """If this is set, the sinks keep this share of themselves, and take the rest from each chunk that leaves."""
    pinned: range = range(0)
    """Whole chunks between the sinks and `first` that stay too."""

    def __contains__(self, chunk: int) -> bool:
        return chunk >= self.first or chunk in self.sinks or chunk in self.pinned

    def count(self, finished: int) -> int:
        """Return how many chunks are retained once the video's first `finished` are done."""
        recent = max(0, finished - self.first)
        older_sinks = range(self.sinks.start, min(self.sinks.stop, self.first, finished))
        holds_an_average = self.sink_decay is not None and self.first > self.sinks.stop
        return recent + len(older_sinks) + len(self.pinned) + holds_an_average


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """The part of a job from which a family makes its schedule."""

    chunks: int
    """The number of chunks, the prefix's included. A video without an end has a number that is never reached."""
    prefix_frames: int
    """The number of latent frames that an image or a clip gives."""
    switches: tuple[int, ...]
    """The chunks at which a new prompt starts, as far as they are known."""
    cuts: tuple[int, ...]
    """The chunks at which a new shot starts, as far as they are known."""
    latent_frames: int | None
    """The latent frames that hold the video, the prefix's included, or None if it has no end."""
    has_last_image: bool
    """Whether the call gives an image for the video to end on."""
    steerable: bool
    """Whether further prompts may be given while the video is made."""
    sees_all: bool
    """Whether the model's own reach gives way to all the history that the kv method keeps."""
    positions: str
    """The rule for where a run sees old keys, which is one of `POSITIONS`."""
    forgets_start: bool
    """Whether the kv method is a window without sinks."""
    clean_runs: bool
    """Whether the reuse policy lets finished chunks have their clean run."""
    alone_run: bool
    """Whether the settings and the reuse policy allow the `alone_run`."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """This schedule makes one chunk at a time, each seeing all before it. A family overrides what it does otherwise.

    Chunks are numbered from the start of the prefix. A `step` is global, and an `own` step counts from a chunk's
    entry. A stage is the steps from one chunk's entry to the next one's.
    """

    steps: int
    chunks: int
    prefix_chunks: int = 0
    window: int = 1
    """The number of chunks in flight, each `stage_steps` behind the one before."""
    switches: tuple[int, ...] = ()
    """The chunks at which a new prompt starts. A live session adds to them, and drops those that no run needs."""
    cuts: tuple[int, ...] = ()
    """The chunks at which a new shot starts. Only a model with `transition_words` has to follow them."""
    lanes: int = 1
    """The number of histories. Guidance passes need one each if their K/V of finished chunks differ."""

    @property
    def clock(self) -> Clock:
        times = tuple(step / self.steps for step in range(self.steps + 1))
        return Clock(times, self.stage_steps, guided=False)

    def own_clock(self, chunk: int) -> Clock | None:
        """Return the times of a chunk that does not go through those of `clock`."""
        return None

    def restyling_clock(self, chunk: int, strength: float) -> Clock:
        """Return the times of a chunk that starts from a source's latent, and so not from time 0."""
        raise NotImplementedError

    def steps_of(self, chunk: int) -> int:
        """Return the number of steps that a chunk takes."""
        clock = self.own_clock(chunk)
        return self.steps if clock is None else clock.steps

    @property
    def reach(self) -> int | None:
        """The most chunks that a run sees, its own included, or None if there is no limit."""
        return None

    def plan(self, step: int, running: Collection[int], needs: ReuseNeeds) -> list[Planned]:
        """Return the step's runs in order: the clean run that is due, and those of the chunks in `running`."""
        planned = []
        finished = self.just_finished(step)
        if finished is not None:
            planned.append(Planned(self.route(finished, "clean"), 0.0))
        return planned + [Planned(self.route(chunk, "text"), 1.0) for chunk in running]

    def route(self, chunk: int, kind: str) -> Route:
        return Route(chunk, kind, history=range(chunk))

    def prefix_plan(self) -> Iterator[tuple[Route, Retained]]:
        """Yield the prefix's clean runs, which come before step 0, each with the chunks that are read after it."""
        for chunk in range(self.prefix_chunks):
            yield self.route(chunk, "clean"), self.retained(0)

    def retained(self, step: int) -> Retained:
        """Return the finished chunks that this step and later ones attend to. The step's clean run may read more."""
        return Retained()

    def retained_after(self, step: int) -> Retained:
        """Return the finished chunks that the steps after this one attend to, a clean run that is due included."""
        return self.retained(step + 1)

    def stand_ins(self, chunk: int) -> list[RunKey]:
        """Return, for each lane, the run whose K/V become the chunk's history if the chunk gets no clean run."""
        return [(chunk, "text")]

    def restarts(self, step: int) -> bool:
        """Return whether all K/V are dropped before this step, whose runs then start a new history."""
        return False

    def last_switch(self, chunk: int) -> int | None:
        """Return the chunk at which this chunk's prompt took over, or None if that is the video's first prompt."""
        passed = bisect_right(self.switches, chunk)
        return self.switches[passed - 1] if passed else None

    @property
    def stage_steps(self) -> int:
        return self.steps // self.window

    @property
    def total_steps(self) -> int:
        return self.entry(self.chunks - 1) + self.steps_of(self.chunks - 1)

    def entry(self, chunk: int) -> int:
        """Return the global step at which the chunk takes its first step."""
        return (chunk - self.prefix_chunks) * self.stage_steps

    def in_flight(self, step: int) -> range:
        """Return the chunks that are being denoised at this step."""
        youngest = self.prefix_chunks + step // self.stage_steps
        oldest = max(self.prefix_chunks, youngest - self.window + 1)
        return range(oldest, min(self.chunks, youngest + 1))

    def just_finished(self, step: int) -> int | None:
        """Return the generated chunk whose last step was the one before this, if there is one."""
        if step == 0:
            return None
        oldest = self.in_flight(step - 1).start
        return oldest if self.entry(oldest) + self.steps_of(oldest) == step else None

    def stages(self) -> Iterator[tuple[int, int]]:
        """Yield the stages that `plan` must walk, each with the number of stages that it stands for.

        Away from the video's two ends, stages differ only in the length of their history.
        """
        total = self.total_steps // self.stage_steps
        margin = self.window + 1
        steady = min(total, margin + (self.reach or 0))
        ending = total - margin
        for stage in range(steady):
            yield stage, 1
        if steady < ending:
            yield steady, ending - steady
        for stage in range(max(steady, ending), total):
            yield stage, 1

    def stretches(self) -> Iterator[tuple[range, int]]:
        """Yield the steps that `plan` must walk, each stretch with its repeats. By default these are the `stages`."""
        for stage, repeats in self.stages():
            chunk = self.prefix_chunks + stage
            yield range(self.entry(chunk), self.entry(chunk + 1)), repeats
