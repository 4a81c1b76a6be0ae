"""Forecast: a fixed plan of runs, with a predictor between them and a corrector after each."""

from dataclasses import dataclass

from torch import Tensor

from inference.core.settings import MAX_STEPS
from inference.errors import require_number, require_whole
from inference.reuse.plans import Offsets, Plan, is_nested, named, resolve
from inference.reuse.policy import Choice, Clock, Flight, ReusePolicy, Window


@dataclass(frozen=True, kw_only=True)
class Forecast(ReusePolicy):
    """A skipped step extends the line through the last two runs' velocities, with its slope damped.

    The next run then moves the latent to where interpolating between the two would have taken it.
    """

    plan: str | Plan = "balanced"
    damping: float = 0.75
    guidance_every: int = 1
    """One guided run in so many of a stage takes all the passes. The others take the prompt's alone."""

    def __post_init__(self) -> None:
        require_number("reuse.damping", self.damping, 0, 1)
        require_whole("reuse.guidance_every", self.guidance_every, 1, MAX_STEPS)

    def offsets(self, clock: Clock) -> Offsets:
        plan = self.plan
        if isinstance(plan, str) and clock.multistep:
            plan = named(plan).by_travel(clock)
        return resolve(plan, clock.stages, clock.stage_steps, clock.guided)

    def check(self, clock: Clock) -> None:
        self.offsets(clock)

    def holds_kv(self, clock: Clock) -> bool:
        return not is_nested(self.offsets(clock))

    def unguided_steps(self, clock: Clock) -> frozenset[int]:
        if not clock.guided:
            return frozenset()
        steps, since, last = set(), 0, 0
        for stage, offsets in enumerate(self.offsets(clock)):
            for step in (stage * clock.stage_steps + offset for offset in offsets):
                afresh = step % clock.stage_steps == offsets[0] or any(last < jump <= step for jump in clock.jumps)
                since, last = 0 if afresh else since + 1, step
                if since % self.guidance_every:
                    steps.add(step)
        return frozenset(steps)

    def fixed_choice(self, step: int, clock: Clock) -> bool:
        stage, offset = divmod(step, clock.stage_steps)
        return offset in self.offsets(clock)[stage]

    def choose(self, window: Window) -> list[Choice]:
        return [self.fixed_choice(flight.step, window.clock) for flight in window.flights]

    def _damping(self, step: int, clock: Clock) -> float:
        """Return the share of the slope that the steps after this one follow."""
        own = named(self.plan).guided_damping if isinstance(self.plan, str) else None
        is_guided = clock.guided and step < max(clock.jumps, default=clock.steps)
        return own if is_guided and own is not None else self.damping

    def advance(self, flight: Flight, velocity: Tensor | None, clock: Clock) -> Tensor:
        notes, step, latent = flight.notes, flight.step, flight.latent
        last = notes.get("last_run", 0)
        elapsed = clock.times[step] - clock.times[last]
        if "velocity" not in notes:  # the chunk waits for its first run, which then makes up the way
            if velocity is None:
                return latent
            latent, notes["slope"] = latent + clock.times[step] * velocity, 0.0
        elif velocity is None:
            return latent + clock.size(step) * (notes["velocity"] + elapsed * notes["slope"])
        elif any(last < jump <= step for jump in clock.jumps):
            notes["slope"] = 0.0
        else:
            slope = (velocity - notes["velocity"]) / elapsed
            lever = sum(clock.size(skip) * (clock.times[skip] - clock.times[last]) for skip in range(last, step))
            latent = latent + lever * (slope - notes["slope"])
            notes["slope"] = self._damping(step, clock) * slope
        notes["velocity"], notes["last_run"] = velocity, step
        return latent + clock.size(step) * velocity
