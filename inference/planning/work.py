"""Count a generation's runs and FLOPs by walking its schedule, at a cost that does not grow with its length."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from inference.core.run import Route, RunKey
from inference.core.schedule import Planned
from inference.planning.job import Job


@dataclass
class Work:
    runs_exact: bool
    """False if the reuse policy decides from the latents. The counts are then those of skipping nothing."""
    chunk_runs: float = 0
    flops: int = 0
    attention_flops: int = 0
    passes: int = 0
    """How often the layers are gone through, which is how often offloaded weights are fetched."""
    history_chunks: int = 0
    """The most finished chunks that the sampler can still read. This and what follows are peaks."""
    held_runs: int = 0
    """Runs whose K/V the reuse policy keeps in all layers."""
    step_runs: float = 0
    run_frames: int = 0
    """The latent frames of the longest run."""
    shared_runs: int = 0
    """Runs whose K/V live for one layer."""
    seen_chunks: float = 0
    """By one run, its own included."""


@dataclass
class _Walk:
    job: Job
    held: set[RunKey] = field(default_factory=set)

    def __post_init__(self) -> None:
        job, self.schedule = self.job, self.job.schedule
        self.geometry, self.cost, clock = job.settings.geometry, job.settings.family.cost, self.schedule.clock
        self.needs = job.reuse.needs(clock)
        self.choices = [job.reuse.fixed_choice(step, clock) for step in range(clock.steps)]
        self.work = Work(runs_exact=None not in self.choices)

    def _history_tokens(self, route: Route, repeats: int) -> NDArray[np.int64]:
        """What the run sees of finished chunks, in each of so many stages."""
        schedule = self.schedule
        chunks = len(route.history) + np.arange(repeats) * (route.kind != "alone" and schedule.reach is None)
        late = (chunks - max(schedule.prefix_chunks, schedule.chunks - schedule.window)).clip(min=0)
        tokens = self.job.kv.tokens_seen(self.job.settings, chunks, late)
        return (
            tokens
            if route.frames is None
            else tokens.clip(max=sum(map(len, route.frames)) * self.geometry.frame_tokens)
        )

    def _count(self, planned: list[Planned], repeats: int = 1) -> None:
        work, geometry, cost, runs = self.work, self.geometry, self.cost, 0.0
        for route, weight in planned:
            tokens = geometry.chunk_tokens if route.span is None else len(route.span) * geometry.frame_tokens
            seen = self._history_tokens(route, repeats) + len(route.neighbours) * geometry.chunk_tokens + tokens
            keys = int(seen.sum()) + repeats * cost.caption_rows(route.kind, self.job.prompt_rows)
            attention = cost.attention_flops(tokens * keys * (geometry.layers - (not weight)))
            linears = (geometry.layers - 1) * cost.linear_flops(tokens) + cost.linear_flops(tokens, bool(weight))
            work.attention_flops += attention
            work.flops += attention + repeats * linears
            work.seen_chunks = max(work.seen_chunks, int(seen[-1]) / geometry.chunk_tokens)
            work.run_frames = max(work.run_frames, tokens // geometry.frame_tokens)
            runs += tokens / geometry.chunk_tokens
        routes = [route for route, _ in planned]
        self.held |= {route.key for route in routes if route.hold}
        work.chunk_runs += repeats * runs
        work.passes += repeats * bool(routes)
        work.held_runs, work.step_runs = max(work.held_runs, len(self.held)), max(work.step_runs, runs)
        shared = sum(not route.hold and route.kind not in ("clean", "refresh", "alone") for route in routes)
        work.shared_runs = max(work.shared_runs, shared)

    def count(self) -> Work:
        schedule, work = self.schedule, self.work
        for route, retained in schedule.prefix_plan():
            self._count([Planned(route, 0.0)])
            work.history_chunks = max(work.history_chunks, retained.count(route.chunk + 1))
        for stage, repeats in schedule.stages():
            first = stage * schedule.stage_steps
            flying = schedule.in_flight(first)
            work.history_chunks = max(work.history_chunks, schedule.retained(first).count(flying.start))
            self.held = {key for key in self.held if key[0] in flying}
            for step in range(first, first + schedule.stage_steps):
                running = [chunk for chunk in flying if self.choices[step - schedule.entry(chunk)] is not False]
                self._count(schedule.plan(step, running, self.needs), repeats)
        return work


def count_work(job: Job) -> Work:
    job.check()
    return _Walk(job).count()


def fewest_steps(job: Job, runs: float) -> int | None:
    """The fewest steps at which the job takes at least so many chunk runs. None if it needs all of its own."""
    settings, unit = job.settings, job.settings.model.step_unit
    for steps in range(unit, settings.num_inference_steps, unit):
        if count_work(replace(job, settings=replace(settings, num_inference_steps=steps))).chunk_runs >= runs - 1e-6:
            return steps
    return None
