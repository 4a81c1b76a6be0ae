"""Which chunks are in flight at each step, and which runs they take. It is plain data, so `plan` can walk it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from inference.core.run import Route, RunKey


@dataclass(frozen=True)
class Clock:
    """The times that every chunk goes through, from 0 (noise) to 1 (video)."""

    times: tuple[float, ...]
    """t at each of a chunk's own steps, and 1 after the last."""
    stage_steps: int
    """The steps between one chunk's entry and the next one's."""
    guided: bool
    """Whether a step takes several guidance passes."""
    jumps: tuple[int, ...] = ()
    """The own steps at which the guidance changes, so that the velocity is not continuous."""

    @property
    def steps(self) -> int:
        return len(self.times) - 1

    def size(self, step: int) -> float:
        return self.times[step + 1] - self.times[step]


class Planned(NamedTuple):
    """A run to make, and its weight in its chunk's velocity: 0 if it is made for its K/V alone."""

    route: Route
    weight: float


@dataclass(frozen=True)
class ReuseNeeds:
    """What a reuse policy asks of the runs: see `ReusePolicy` for each field."""

    clean_runs: bool = True
    holds_kv: bool = False
    runs_subsets: bool = False
    unguided_steps: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Retained:
    """The finished chunks that will still be read: those from `first` on, and the `sinks`."""

    first: int = 0
    sinks: range = range(0)

    def __contains__(self, chunk: int) -> bool:
        return chunk >= self.first or chunk in self.sinks

    def count(self, finished: int) -> int:
        """Among the video's first so many chunks."""
        return max(0, finished - self.first) + len(range(self.sinks.start, min(self.sinks.stop, self.first, finished)))


@dataclass(frozen=True)
class Timeline:
    """The extent of one video, and what its methods allow."""

    chunks: int
    prefix_frames: int = 0
    """The latent frames that an image or a clip gives."""
    switches: tuple[int, ...] = ()
    """The chunks at which a new prompt starts."""
    sees_all: bool = False
    """Whether the model's own reach gives way to all the history that the kv method keeps."""
    alone_run: bool = True


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """One chunk at a time, each seeing all before it. A family overrides what it does otherwise.

    Chunks are numbered from the start of the prefix. `step` is global; `own` counts from a chunk's entry.
    """

    steps: int
    chunks: int
    prefix_chunks: int = 0
    window: int = 1
    """The chunks in flight, each `stage_steps` behind the one before."""

    @property
    def clock(self) -> Clock:
        return Clock(tuple(step / self.steps for step in range(self.steps + 1)), self.stage_steps, guided=False)

    @property
    def reach(self) -> int | None:
        """The most chunks that a run sees, its own included; None if there is no limit."""
        return None

    def plan(self, step: int, running: Collection[int], needs: ReuseNeeds) -> list[Planned]:
        """The step's runs in order: for the chunks in `running`, and the clean run that is due."""
        finished = self.just_finished(step)
        clean = [] if finished is None else [Planned(self.route(finished, "clean"), 0.0)]
        return clean + [Planned(self.route(chunk, "text"), 1.0) for chunk in running]

    def route(self, chunk: int, kind: str) -> Route:
        return Route(chunk, kind, history=range(chunk))

    def prefix_plan(self) -> Iterator[tuple[Route, Retained]]:
        """The clean runs before step 0, each with what is read after it."""
        return ((self.route(chunk, "clean"), self.retained(0)) for chunk in range(self.prefix_chunks))

    def retained(self, step: int) -> Retained:
        """What is read from this step on, bar by its own clean run."""
        return Retained()

    def retained_after(self, step: int) -> Retained:
        """What later steps read."""
        return self.retained(step + 1)

    def stand_in(self, chunk: int) -> RunKey:
        """The run whose K/V become the chunk's history if it has no clean run."""
        return chunk, "text"

    @property
    def stage_steps(self) -> int:
        return self.steps // self.window

    @property
    def total_steps(self) -> int:
        return self.entry(self.chunks - 1) + self.steps

    def entry(self, chunk: int) -> int:
        return (chunk - self.prefix_chunks) * self.stage_steps

    def in_flight(self, step: int) -> range:
        youngest = self.prefix_chunks + step // self.stage_steps
        return range(max(self.prefix_chunks, youngest - self.window + 1), min(self.chunks, youngest + 1))

    def just_finished(self, step: int) -> int | None:
        """The generated chunk whose last step was the one before."""
        stages, offset = divmod(step - self.steps, self.stage_steps)
        return self.prefix_chunks + stages if stages >= 0 and offset == 0 else None

    def stages(self) -> Iterator[tuple[int, int]]:
        """Stages, and how many each stands for: away from the video's ends only their history's length differs."""
        total, margin = self.total_steps // self.stage_steps, self.window + 1
        steady, ending = min(total, margin + (self.reach or 0)), total - margin
        yield from ((stage, 1) for stage in range(steady))
        if steady < ending:
            yield steady, ending - steady
        yield from ((stage, 1) for stage in range(max(steady, ending), total))
