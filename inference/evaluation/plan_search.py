"""Searches for the cheapest forecast plan and share of attention that stay close to the exact run."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from inference.engine.pipeline import Pipeline
from inference.evaluation.attention_map import record_attention
from inference.evaluation.metrics import psnr

Counts = tuple[int, ...]
"""The number of runs in each stage. It never falls from stage to stage, so no K/V are kept for chunks in flight."""

KEEPS = (0.5, 0.25, 0.125, 0.0625)
"""The values of `attention.keep` that are tried."""


class Score(NamedTuple):
    chunk_runs: float
    mean_psnr: float
    worst_psnr: float


class Trial:
    """A trial scores pipelines against the videos that `pipe` makes of some prompts."""

    def __init__(self, pipe: Pipeline, prompts: Sequence[str], first_seed: int) -> None:
        self.prompts, self.first_seed = prompts, first_seed
        self.references = list(self._videos(pipe))

    def _videos(self, pipe: Pipeline) -> Iterator[Any]:
        return (pipe(prompt, seed=seed) for seed, prompt in enumerate(self.prompts, self.first_seed))

    @property
    def exact_runs(self) -> float:
        return float(self.references[0].stats["chunk_runs"])

    def score(self, pipe: Pipeline) -> Score:
        pairs = zip(self._videos(pipe), self.references, strict=True)
        runs, values = zip(*((out.stats["chunk_runs"], psnr(out.frames, to.frames)) for out, to in pairs), strict=True)
        return Score(fmean(runs), fmean(values), min(values))


def _dearer(plan: Counts, most: int) -> list[Counts]:
    """Return the plans that have more runs in one stage. Later stages are raised to match where they have fewer."""
    raised = [(stage, min(most, count + 1 + count // 4)) for stage, count in enumerate(plan) if count < most]
    return [(*plan[:stage], *(max(count, later) for later in plan[stage:])) for stage, count in raised]


def _cheaper(plan: Counts) -> list[Counts]:
    lowered = [stage for stage, count in enumerate(plan) if count > (plan[stage - 1] if stage else 1)]
    return [(*plan[:stage], plan[stage] - 1, *plan[stage + 1 :]) for stage in lowered]


def cheapest_plan(
    measure: Callable[[Counts], tuple[float, float]], target: float, stages: int, stage_steps: int
) -> Counts:
    """Return a cheap plan whose quality reaches the target, given a `measure` of a plan's cost and quality.

    The search adds runs where they gain most for their cost, and then drops those that are not needed. It is local,
    since each measurement takes a video for each prompt. If no plan is good enough, it returns one that skips nothing.
    """
    tried: dict[Counts, tuple[float, float]] = {}

    def measured(plan: Counts) -> tuple[float, float]:
        if plan not in tried:
            tried[plan] = measure(plan)
        return tried[plan]

    def holding() -> list[Counts]:
        return sorted((plan for plan in tried if tried[plan][1] >= target), key=lambda p: (tried[p][0], -tried[p][1]))

    def gain(plan: Counts, over: Counts) -> float:
        return (measured(plan)[1] - measured(over)[1]) / max(measured(plan)[0] - measured(over)[0], 1)

    plan: Counts = (1,) * stages
    measured(plan)
    while not holding():
        steps = {dearer: gain(dearer, plan) for dearer in _dearer(plan, stage_steps)}
        if not steps:
            return plan
        plan = max(steps, key=steps.__getitem__)
    while True:
        plan = holding()[0]
        for cheaper in _cheaper(plan):
            measured(cheaper)
        if holding()[0] == plan:
            return plan


def cheapest_sparse(
    plan: Counts, stage_steps: int, cost: Callable[[Counts, float], float], holds: Callable[[Counts, float], bool]
) -> tuple[Counts, float]:
    """Return a plan and an `attention.keep`, starting from a plan that holds the target with dense attention.

    A few more runs can pay for much less attention, so the next dearer plans are tried too, where they would cost less.
    """
    best = plan, 1.0
    for candidate in (plan, *_dearer(plan, stage_steps)):
        for keep in KEEPS:
            if cost(candidate, keep) < cost(*best):
                if not holds(candidate, keep):
                    break
                best = candidate, keep
    return best


def layer_shares(pipe: Pipeline, prompts: Sequence[str], first_seed: int) -> list[float]:
    """Return the share of each layer's attention that goes to other chunks, for use as `kv.allocation`."""
    maps = (record_attention(pipe, prompt, seed=seed).by_age for seed, prompt in enumerate(prompts, first_seed))
    own = np.nanmean([by_age[..., 0] for by_age in maps], axis=(0, 2, 3))
    return [round(1 - float(share), 3) for share in own]
