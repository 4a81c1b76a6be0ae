"""The runs of one step, in the order in which they are made, and each one's weight in its chunk's velocity."""

from collections.abc import Collection
from dataclasses import dataclass

from inference.core.run import Pass, Route, RunKey
from inference.core.schedule import Clock, Planned, ReuseNeeds
from inference.families.magi.schedule import MagiSchedule

ALONE_WEIGHT = 0.3


def pass_weights(schedule: MagiSchedule, step: int, chunk: int) -> dict[Pass, float]:
    """Return the weight of each pass in a chunk's velocity at this step."""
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


def guidance_jumps(schedule: MagiSchedule) -> tuple[int, ...]:
    """Return the own steps at which the passes' weights change, for a chunk in the middle of a video."""
    chunk = schedule.prefix_chunks + schedule.sampler.window_size
    weights = [pass_weights(schedule, schedule.entry(chunk) + own, chunk) for own in range(schedule.steps)]
    return tuple(own for own in range(1, schedule.steps) if weights[own] != weights[own - 1])


def _route(schedule: MagiSchedule, step: int, chunk: int, kind: Pass, needs: ReuseNeeds) -> Route:
    if kind == "alone":
        return Route(chunk, kind, hold=needs.runs_subsets, blind=True)
    oldest = schedule.oldest_seen(chunk, step - schedule.entry(chunk))
    first = schedule.in_flight(step).start
    neighbours: list[RunKey] = [(other, kind) for other in range(max(oldest, first), chunk)]
    finished = schedule.just_finished(step)
    if schedule.guided and kind == "text" and needs.clean_runs and finished is not None and finished >= oldest:
        first, neighbours = finished, [(finished, "clean_text"), *neighbours]
    hold = needs.runs_subsets or (needs.holds_kv and chunk < schedule.chunks - 1)
    return Route(chunk, kind, range(oldest, first), tuple(neighbours), hold)


def plan_step(schedule: MagiSchedule, step: int, running: Collection[int], needs: ReuseNeeds) -> list[Planned]:
    """Return the runs of the chunks in `running`, and the clean runs that are due.

    Runs that nothing uses are left out.
    """
    weights = {chunk: pass_weights(schedule, step, chunk) for chunk in sorted(running)}
    for chunk, passes in weights.items():
        if passes["text"] and step - schedule.entry(chunk) in needs.unguided_steps:
            weights[chunk] = dict.fromkeys(passes, 0.0) | {"text": 1.0}
    finished = schedule.just_finished(step) if needs.clean_runs else None
    # With guidance, the prompt's pass sees a clean run of its own, so it goes before the stored one.
    order: tuple[Pass, ...] = ("clean", "text", "alone")
    if schedule.guided:
        order = ("clean_text", "text", "clean", "null", "alone")
    candidates = []
    for kind in order:
        if kind not in ("clean", "clean_text"):
            for chunk, passes in weights.items():
                candidates.append(Planned(_route(schedule, step, chunk, kind, needs), passes[kind]))
        elif finished is not None:
            candidates.append(Planned(schedule.route(finished, kind), 0.0))

    kept: list[Planned] = []
    read: set[RunKey] = set()
    for route, weight in reversed(candidates):
        stored = route.kind == "clean" and route.chunk >= schedule.oldest_needed(step)
        read_later = route.hold and route.kind != "alone" and route.chunk < schedule.chunks - 1
        if weight or stored or read_later or route.key in read:
            kept.append(Planned(route, weight))
            read.update(route.neighbours)
    return kept[::-1]


@dataclass(frozen=True, kw_only=True)
class GuidedSchedule(MagiSchedule):
    @property
    def clock(self) -> Clock:
        return Clock(self.times, self.stage_steps, self.guided, guidance_jumps(self))

    def plan(self, step: int, running: Collection[int], needs: ReuseNeeds) -> list[Planned]:
        return plan_step(self, step, running, needs)
