"""The runs of one step, in the order in which they are made, and each one's weight in its chunk's velocity."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from inference.core.run import Pass, Route, RunKey
from inference.families.magi.schedule import Schedule

ALONE_WEIGHT = 0.3


class Planned(NamedTuple):
    route: Route
    weight: float


@dataclass(frozen=True)
class Keeping:
    """What a reuse policy asks of the runs."""

    clean_runs: bool = True
    holds_kv: bool = False
    runs_subsets: bool = False


def pass_weights(schedule: Schedule, step: int, chunk: int) -> dict[Pass, float]:
    sampler, own = schedule.sampler, step - schedule.entry(chunk)
    time = schedule.times[own]
    weights: dict[Pass, float]
    if schedule.guided:
        index = sum(start < time + 1e-7 for start in sampler.cfg_t_range) - 1
        history, text = sampler.prev_chunk_scales[index], sampler.text_scales[index]
        weights = {"text": text, "null": history - text, "alone": 1 - history}
    else:
        nearly_clean = time >= sampler.distill_nearly_clean_chunk_threshold - 1e-6
        alone = schedule.alone_run and nearly_clean and chunk == schedule.in_flight(step).start
        weights = {"text": 1 - ALONE_WEIGHT * alone, "alone": ALONE_WEIGHT * alone}
    if schedule.oldest_seen(chunk, own) == chunk:  # it sees nothing anyway, so one run serves for both
        twin: Pass = "null" if schedule.guided else "text"
        weights[twin], weights["alone"] = weights[twin] + weights["alone"], 0.0
    return weights


def guidance_jumps(schedule: Schedule) -> tuple[int, ...]:
    """The own steps at which the passes' weights change, for a chunk in the middle of a video."""
    chunk = schedule.prefix_chunks + schedule.sampler.window_size
    weights = [pass_weights(schedule, schedule.entry(chunk) + own, chunk) for own in range(schedule.steps)]
    return tuple(own for own in range(1, schedule.steps) if weights[own] != weights[own - 1])


def clean_route(schedule: Schedule, chunk: int, kind: Pass = "clean") -> Route:
    return Route(chunk, kind, history=range(schedule.oldest_seen_clean(chunk), chunk))


def _route(schedule: Schedule, step: int, chunk: int, kind: Pass, keeping: Keeping) -> Route:
    if kind == "alone":
        return Route(chunk, kind, hold=keeping.runs_subsets)
    oldest, first = schedule.oldest_seen(chunk, step - schedule.entry(chunk)), schedule.in_flight(step).start
    neighbours: list[RunKey] = [(other, kind) for other in range(max(oldest, first), chunk)]
    finished = schedule.just_finished(step)
    if schedule.guided and kind == "text" and keeping.clean_runs and finished is not None and finished >= oldest:
        first, neighbours = finished, [(finished, "clean_text"), *neighbours]
    hold = keeping.runs_subsets or (keeping.holds_kv and chunk < schedule.chunks - 1)
    return Route(chunk, kind, range(oldest, first), tuple(neighbours), hold)


def plan_step(schedule: Schedule, step: int, running: Collection[int], keeping: Keeping) -> list[Planned]:
    """Runs for the chunks in `running`, and the clean runs that are due. None is made that nothing uses."""
    weights = {chunk: pass_weights(schedule, step, chunk) for chunk in sorted(running)}
    finished = schedule.just_finished(step) if keeping.clean_runs else None
    # With guidance, the prompt's pass sees a clean run of its own, so it goes before the stored one.
    order: tuple[Pass, ...] = ("clean", "text", "alone")
    if schedule.guided:
        order = ("clean_text", "text", "clean", "null", "alone")
    candidates = []
    for kind in order:
        if kind not in ("clean", "clean_text"):
            candidates += [Planned(_route(schedule, step, c, kind, keeping), w[kind]) for c, w in weights.items()]
        elif finished is not None:
            candidates.append(Planned(clean_route(schedule, finished, kind), 0.0))

    kept: list[Planned] = []
    read: set[RunKey] = set()
    for route, weight in reversed(candidates):
        stored = route.kind == "clean" and route.chunk >= schedule.oldest_needed(step)
        read_later = route.hold and route.kind != "alone" and route.chunk < schedule.chunks - 1
        if weight or stored or read_later or route.key in read:
            kept.append(Planned(route, weight))
            read.update(route.neighbours)
    return kept[::-1]
