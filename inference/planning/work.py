"""Counts a generation's runs and FLOPs by walking its schedule, at a cost that does not grow with its length."""

from dataclasses import dataclass
from math import inf

import numpy as np
from numpy.typing import NDArray

from inference.core.run import Route, RunKey
from inference.core.schedule import Planned
from inference.job import Job
from inference.kv.storage import Storage


@dataclass
class Work:
    """The totals and the peaks of a job's work."""

    runs_exact: bool
    """This is false if the reuse policy decides from the latents. The counts are then those of skipping nothing."""
    chunk_runs: float = 0
    flops: int = 0
    attention_flops: int = 0
    passes: int = 0
    """The number of passes through the layers. Offloaded weights are fetched once for each."""
    history_chunks: int = 0
    """The most finished chunks that the sampler can still read. This field and all below it are peaks."""
    held_runs: int = 0
    """Runs whose K/V the reuse policy keeps in all layers."""
    step_runs: float = 0
    run_frames: int = 0
    """The latent frames of the longest run."""
    shared_runs: int = 0
    """Runs whose K/V live for one layer."""
    seen_chunks: float = 0
    """The most chunks that one run sees, its own included."""
    tokens_read: int = 0
    """The tokens of history that one head reads in one run."""
    residual_runs: float = 0
    """Runs whose residuals are kept, so that layers can be skipped."""


class _Walk:
    """A walk goes through the steps of a schedule, and adds up their `Work`."""

    def __init__(self, job: Job) -> None:
        self.job, self.schedule = job, job.schedule
        self.held: set[RunKey] = set()
        self.geometry, self.cost, clock = job.settings.geometry, job.settings.family.cost, self.schedule.clock
        self.needs = job.reuse.needs(clock, self.geometry.layers)
        self.skips_layers = bool(job.reuse.skippable_layers(self.geometry.layers))
        first_steps = self.schedule.steps_of(self.schedule.prefix_chunks)
        self.choices = [job.reuse.fixed_choice(step, clock) for step in range(max(clock.steps, first_steps))]
        self.work = Work(runs_exact=None not in self.choices and not self.skips_layers)

    def _history_tokens(self, kv: Storage, route: Route, repeats: int) -> NDArray[np.int64]:
        """Return the tokens of finished chunks that the run sees, in each of so many stages."""
        schedule = self.schedule
        chunks = len(route.history) + np.arange(repeats) * (not route.blind and schedule.reach is None)
        late = (chunks - max(schedule.prefix_chunks, schedule.chunks - schedule.window)).clip(min=0)
        tokens = kv.tokens_seen(chunks, late)
        if route.frames is None:
            return tokens
        return tokens.clip(max=sum(map(len, route.frames)) * self.geometry.frame_tokens)

    def _pairs(self, route: Route, tokens: int, whole: bool, repeats: int) -> int:
        """Return self-attention's pairs of a query and a key, in all the layers that attend."""
        geometry, pairs = self.geometry, []
        for kv in self.job.storage.layers:
            neighbours = len(route.neighbours) * geometry.chunk_tokens
            others = self._history_tokens(kv, route, repeats) + neighbours
            self.work.tokens_read = max(self.work.tokens_read, int(others[-1]) - neighbours)
            self.work.seen_chunks = max(self.work.seen_chunks, (int(others[-1]) + tokens) / geometry.chunk_tokens)
            if self.job.attention.pairs is None:
                pairs.append(tokens * (int(others.sum()) + repeats * tokens))
            else:
                pairs.append(sum(self.job.attention.pairs(geometry, tokens, tokens, others).tolist()))
        return sum(pairs) * (geometry.layers // len(pairs)) - (not whole) * pairs[-1]

    def _count(self, planned: list[Planned], repeats: int = 1) -> None:
        work, geometry, cost, runs = self.work, self.geometry, self.cost, 0.0
        for route, weight in planned:
            tokens = (len(route.span or ()) or route.length or geometry.chunk_frames) * geometry.frame_tokens
            rows, ends_early = cost.caption_rows(route.kind, self.job.prompt_rows), not weight
            attention = cost.attention_flops(self._pairs(route, tokens, not ends_early, repeats))
            work.flops += attention + repeats * cost.run_flops(tokens, rows, geometry.layers, ends_early)
            caption_pairs = repeats * tokens * rows * (geometry.layers - ends_early)
            work.attention_flops += attention + cost.attention_flops(caption_pairs)
            work.run_frames = max(work.run_frames, tokens // geometry.frame_tokens)
            runs += tokens / geometry.chunk_tokens
        routes = [route for route, _ in planned]
        self.held |= {route.key for route in routes if route.hold}
        work.chunk_runs += repeats * runs
        work.passes += repeats * bool(routes)
        work.held_runs, work.step_runs = max(work.held_runs, len(self.held)), max(work.step_runs, runs)
        work.residual_runs = work.step_runs * self.skips_layers
        shared = sum(not (route.hold or route.stores or route.blind) for route in routes)
        work.shared_runs = max(work.shared_runs, shared)

    def _is_stored(self, chunk: int, step: int) -> bool:
        """Return whether a chunk's own last step puts it into the history."""
        return any(route.stores and route.chunk == chunk for route, _ in self.schedule.plan(step, [chunk], self.needs))

    def count(self, last_step: float = inf) -> Work:
        schedule, work = self.schedule, self.work
        for route, retained in schedule.prefix_plan():
            self._count([Planned(route, 0.0)])
            work.history_chunks = max(work.history_chunks, retained.count(route.chunk + 1))
        for steps, repeats in schedule.stretches():
            flying = range(0)
            for step in steps:
                if step > last_step:
                    return work
                if schedule.in_flight(step) != flying:
                    flying = schedule.in_flight(step)
                    work.history_chunks = max(work.history_chunks, schedule.retained(step).count(flying.start))
                    self.held = {key for key in self.held if key[0] in flying}
                running = [chunk for chunk in flying if self.choices[step - schedule.entry(chunk)] is not False]
                self._count(schedule.plan(step, running, self.needs), repeats)
                if (finished := schedule.just_finished(step + 1)) is not None and self._is_stored(finished, step):
                    work.history_chunks = max(work.history_chunks, schedule.retained(step).count(finished + 1))
        return work


def count_work(job: Job) -> Work:
    job.check()
    return _Walk(job.as_planned).count()


def count_first_chunk(job: Job) -> Work:
    """Return the work that comes before the first generated chunk is finished."""
    return _Walk(job.as_planned).count(last_step=job.schedule.steps_of(job.schedule.prefix_chunks) - 1)
