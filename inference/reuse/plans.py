"""Forecast plans: the steps of each stage at which a chunk is run."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from types import MappingProxyType

from inference.core.schedule import Clock
from inference.errors import require

Plan = Sequence[int | Sequence[int]]
"""A plan gives each stage a count of runs, or the steps that run, counted from the stage's start."""

Offsets = tuple[tuple[int, ...], ...]

NAMED_STAGES = 4
NAMED = MappingProxyType(
    {
        "fast": {16: (1, 2, 2, 2), 32: (1, 2, 2, 4), 64: (1, 2, 3, 3)},
        "balanced": {16: (1, 3, 3, 3), 32: (1, 4, 4, 4), 64: (1, 4, 4, 4)},
    }
)
"""The plans of the first release, by name and step count."""

SIXTEENTHS = MappingProxyType(
    {
        ("balanced2", False): ((8,), (0, 8), (0, 4, 8, 12), (0, 4, 8, 12, 14, 15)),
        ("fast2", False): ((8,), (8,), (0, 8), (0, 8, 12, 14)),
        ("turbo", False): ((8,), (8,), (8,), (0, 8, 14)),
        ("balanced2", True): ((0, 8), (0, 4, 8, 12), (0, 4, 8, 12), (0, 4, 8, 12, 14)),
        ("fast2", True): ((0,), (0, 8), (0, 8), (0, 8, 12, 14)),
        ("turbo", True): ((0,), (0, 8), (0, 8), (0, 8, 14)),
    }
)
"""The named plans, with and without guidance. They say where runs fall, in sixteenths of a stage, at any step count.

They were tuned on micro and nano_base. Records and resume states hold only a plan's name, so a released plan never
changes.
"""

RUNS_BY_TRAVEL = MappingProxyType({"balanced2": 6, "balanced": 6, "fast2": 4, "fast": 4, "turbo": 2})
"""The named plans under a multistep solver: the runs for a stage that goes all the way from noise to video."""


def by_travel(name: str, clock: Clock) -> Plan:
    """Return a nested plan that gives each stage runs in proportion to how far its time moves, and at least one."""
    names = ", ".join(RUNS_BY_TRAVEL)
    require(name in RUNS_BY_TRAVEL, f"reuse.plan={name} is not known. Use {names}, or a list such as [1,2,2,3].")
    edges = [*clock.times[: -1 : clock.stage_steps], clock.times[-1]]
    wanted = (math.ceil(RUNS_BY_TRAVEL[name] * (end - start)) for start, end in pairwise(edges))
    return [min(count, clock.stage_steps) for count in accumulate(wanted, max)]


def _spread(count: int, steps: int, among: Sequence[int]) -> tuple[int, ...]:
    """So many of `among`, 0 included, as near to even spacing as they allow."""
    chosen = [0]
    for run in range(1, count):
        free = [step for step in among[: len(among) - (count - 1 - run)] if step > chosen[-1]]
        chosen.append(min(free, key=lambda step: abs(step - run * steps / count)))
    return tuple(chosen)


def _named(name: str, stages: int, stage_steps: int, guided: bool) -> Plan:
    names = [*dict.fromkeys(known for known, _ in SIXTEENTHS), *NAMED]
    require(name in names, f"reuse.plan={name} is not known. Use {', '.join(names)}, or a list such as [1,2,2,3].")
    require(
        stages == NAMED_STAGES,
        f"reuse.plan={name} is for a window of {NAMED_STAGES}, not {stages}. Find a plan with `magiflow calibrate`.",
    )
    if name not in NAMED:
        return [[place * stage_steps // 16 for place in places] for places in SIXTEENTHS[name, guided]]
    nearest = min(NAMED[name], key=lambda steps: abs(steps - stages * stage_steps))
    return [min(count, stage_steps) for count in NAMED[name][nearest]]


def resolve(plan: str | Plan, stages: int, stage_steps: int, guided: bool = False) -> Offsets:
    """A count picks its steps from those of the next stage where it can, so that the plan is nested."""
    given = _named(plan, stages, stage_steps, guided) if isinstance(plan, str) else plan
    require(
        isinstance(given, Sequence) and len(given) == stages,
        f"reuse.plan={plan} needs one entry for each of the {stages} stages, such as {[1] * (stages - 1) + [2]}.",
    )
    offsets: list[tuple[int, ...]] = []
    for entry in reversed(given):
        if isinstance(entry, int):
            require(
                1 <= entry <= stage_steps,
                f"reuse.plan={plan} has a count of {entry}. A stage has {stage_steps} steps: use 1 to {stage_steps}.",
            )
            among = offsets[0] if offsets and 0 in offsets[0] and len(offsets[0]) >= entry else range(stage_steps)
            offsets.insert(0, _spread(entry, stage_steps, among))
        else:
            require(
                isinstance(entry, Sequence) and entry and all(step in range(stage_steps) for step in entry),
                f"reuse.plan={plan} has the steps {entry}. List one or more from 0 to {stage_steps - 1}.",
            )
            offsets.insert(0, tuple(sorted(set(entry))))
    return tuple(offsets)


def is_nested(offsets: Offsets) -> bool:
    """Whether, whenever a chunk runs, the older ones run too."""
    return all(set(younger) <= set(older) for younger, older in pairwise(offsets))
