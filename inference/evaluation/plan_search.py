"""Search the nested forecast plans for a cheap one that stays close to the run without reuse."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

from inference.engine.pipeline import Pipeline
from inference.evaluation.metrics import psnr

Counts = tuple[int, ...]
"""Runs in each stage. They never fall, so no K/V are kept for chunks in flight."""


class Score(NamedTuple):
    chunk_runs: float
    mean_psnr: float
    worst_psnr: float


@dataclass
class Trial:
    """Some prompts, and their videos without reuse."""

    pipe: Pipeline
    prompts: Sequence[str]
    first_seed: int

    def __post_init__(self) -> None:
        self.references = list(self._videos(self.pipe))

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
    """More runs in one stage, and in the later ones as far as they must follow."""
    raised = [(stage, min(most, count + 1 + count // 4)) for stage, count in enumerate(plan) if count < most]
    return [(*plan[:stage], *(max(count, later) for later in plan[stage:])) for stage, count in raised]


def _cheaper(plan: Counts) -> list[Counts]:
    lowered = [stage for stage, count in enumerate(plan) if count > (plan[stage - 1] if stage else 1)]
    return [(*plan[:stage], plan[stage] - 1, *plan[stage + 1 :]) for stage in lowered]


def cheapest_plan(
    measure: Callable[[Counts], tuple[float, float]], target: float, stages: int, stage_steps: int
) -> Counts:
    """`measure` gives a plan's cost and quality. Climb by the best gain for the cost, then shed spare runs.

    The search is local, since each measurement takes a video a prompt. It ends at the plan that skips nothing.
    """
    tried: dict[Counts, tuple[float, float]] = {}

    @cache
    def measured(plan: Counts) -> tuple[float, float]:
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
