"""Count a generation's runs and FLOPs by walking its schedule, at a cost that does not grow with its length."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from inference.core.run import RunKey
from inference.engine.loop import clock_of, keeping_of
from inference.families.magi.guidance import Planned, clean_route, plan_step
from inference.families.magi.schedule import Schedule
from inference.families.magi.shape import NULL_CAPTION_ROWS
from inference.kv.eviction import Evicting
from inference.planning.job import Job
from inference.reuse.forecast import Forecast
from inference.reuse.policy import NoReuse


@dataclass
class Work:
    runs_exact: bool
    """False if the reuse policy decides from the latents. The counts are then those of skipping nothing."""
    chunk_runs: int = 0
    flops: int = 0
    attention_flops: int = 0
    passes: int = 0
    """How often the layers are gone through, which is how often offloaded weights are fetched."""
    history_chunks: int = 0
    """The most finished chunks that the sampler can still read. This and what follows are peaks."""
    held_runs: int = 0
    """Runs whose K/V the reuse policy keeps in all layers."""
    step_runs: int = 0
    shared_runs: int = 0
    """Runs whose K/V live for one layer."""
    seen_chunks: float = 0
    """By one run, its own included."""


@dataclass
class _Walk:
    job: Job
    held: set[RunKey] = field(default_factory=set)

    def __post_init__(self) -> None:
        reuse, self.schedule = self.job.reuse, self.job.schedule
        clock = clock_of(self.schedule)
        self.keeping = keeping_of(reuse, clock)
        self.offsets = reuse.offsets(clock) if isinstance(reuse, Forecast) and type(reuse) is Forecast else None
        if isinstance(kv := self.job.kv, Evicting):
            self.budget, self.kept = kv.budget_tokens(self.job.settings), kv.kept_tokens(self.job.settings)
        self.work = Work(runs_exact=type(reuse) in (NoReuse, Forecast))

    def _runs(self, step: int, chunk: int) -> bool:
        stage, offset = divmod(step - self.schedule.entry(chunk), self.schedule.stage_steps)
        return self.offsets is None or offset in self.offsets[stage]

    def _history_tokens(self, chunks: NDArray[np.int64]) -> NDArray[np.int64]:
        """What the kv method leaves of so many finished chunks."""
        kv, settings, schedule = self.job.kv, self.job.settings, self.schedule
        if not isinstance(kv, Evicting):
            return chunks * settings.chunk_tokens
        with_entry = max(schedule.prefix_chunks, schedule.chunks - schedule.sampler.window_size)
        uncut = (chunks - with_entry).clip(min=0) * (kv.cut == "on_entry")
        tokens = (chunks - uncut) * settings.chunk_tokens
        return np.where(tokens > self.budget, self.kept, tokens) + uncut * settings.chunk_tokens

    def _count(self, planned: list[Planned], repeats: int = 1) -> None:
        work, shape, tokens = self.work, self.job.settings.model.shape, self.job.settings.chunk_tokens
        for route, weight in planned:
            grows = route.kind != "alone" and _reach(self.schedule) is None
            prompted = route.kind == "text" or (route.kind == "alone" and not self.schedule.guided)
            rows = self.job.caption_rows if prompted else min(NULL_CAPTION_ROWS, shape.caption_max_length)
            history = self._history_tokens(len(route.history) + np.arange(repeats if grows else 1))
            keys = repeats * ((len(route.neighbours) + 1) * tokens + rows)
            keys += int(history.sum()) * (1 if grows else repeats)
            attention = shape.attention_flops(tokens * keys * (shape.num_layers - (not weight)))
            work.attention_flops += attention
            work.flops += attention + repeats * shape.linear_flops(tokens, bool(weight))
            work.seen_chunks = max(work.seen_chunks, int(history[-1]) / tokens + len(route.neighbours) + 1)
        routes = [route for route, _ in planned]
        self.held |= {route.key for route in routes if route.hold}
        work.chunk_runs += repeats * len(routes)
        work.passes += repeats * bool(routes)
        work.held_runs, work.step_runs = max(work.held_runs, len(self.held)), max(work.step_runs, len(routes))
        shared = sum(not route.hold and route.kind not in ("clean", "alone") for route in routes)
        work.shared_runs = max(work.shared_runs, shared)

    def count(self) -> Work:
        schedule, work = self.schedule, self.work
        for chunk in schedule.prefix_runs():
            self._count([Planned(clean_route(schedule, chunk), 0.0)])
            stored = chunk + 1 - min(schedule.oldest_needed(0), schedule.oldest_seen_clean(chunk + 1))
            work.history_chunks = max(work.history_chunks, stored)
        for stage, repeats in _stages(schedule):
            first = stage * schedule.stage_steps
            flying = schedule.in_flight(first)
            work.history_chunks = max(work.history_chunks, flying.start - schedule.oldest_needed(first))
            self.held = {key for key in self.held if key[0] in flying}
            for step in range(first, first + schedule.stage_steps):
                running = [chunk for chunk in flying if self._runs(step, chunk)]
                self._count(plan_step(schedule, step, running, self.keeping), repeats)
        return work


def _reach(schedule: Schedule) -> int | None:
    """The furthest that any run sees, or None if it sees all history."""
    sampler = schedule.sampler
    if schedule.sees_all or not sampler.noise2clean_kvrange:
        return None
    return max(*sampler.noise2clean_kvrange, sampler.clean_chunk_kvrange)


def _stages(schedule: Schedule) -> Iterator[tuple[int, int]]:
    """Stages, and how many each stands for: away from the video's ends they differ only in their history's length."""
    total = schedule.total_steps // schedule.stage_steps
    margin = schedule.sampler.window_size + 1
    steady, ending = margin + (_reach(schedule) or 0), total - margin
    if steady >= ending:
        yield from ((stage, 1) for stage in range(total))
        return
    yield from ((stage, 1) for stage in range(steady))
    yield steady, ending - steady
    yield from ((stage, 1) for stage in range(ending, total))


def count_work(job: Job) -> Work:
    return _Walk(job).count()


def fewest_steps(job: Job, runs: float) -> int | None:
    """The fewest steps at which the job takes at least so many chunk runs. None if it needs all of its own."""
    settings, unit = job.settings, job.settings.model.sampler.step_unit
    for steps in range(unit, settings.num_inference_steps, unit):
        if count_work(replace(job, settings=replace(settings, num_inference_steps=steps))).chunk_runs >= runs - 1e-6:
            return steps
    return None
