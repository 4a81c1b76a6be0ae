"""The sampler: at each step, plan the runs, let the policy thin them, denoise, and move the latents."""

import warnings
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from inference.core.noise import Noise
from inference.core.run import Caption, Denoiser, Positions, Route, Run
from inference.errors import MagiflowWarning, require
from inference.families.magi.captions import Captions
from inference.families.magi.guidance import Keeping, clean_route, guidance_jumps, plan_step
from inference.families.magi.schedule import Schedule
from inference.families.magi.shape import DitShape
from inference.kv.cache import KVCache
from inference.reuse.policy import Choice, Clock, Flight, Notes, ReusePolicy, Window

STARVED_ABOVE = 0.15
"""The leftover noise at which a chunk is reported as starved."""


def clock_of(schedule: Schedule) -> Clock:
    return Clock(schedule.times, schedule.stage_steps, schedule.guided, guidance_jumps(schedule))


def keeping_of(policy: ReusePolicy, clock: Clock) -> Keeping:
    return Keeping(policy.clean_runs, policy.holds_kv(clock) or not policy.clean_runs, policy.runs_subsets)


@dataclass
class Tally:
    chunk_runs: float = 0.0
    flops: int = 0
    """All but self-attention's, which the cache counts."""
    computed_steps: dict[int, list[int]] = field(default_factory=dict)
    starved_chunks: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Sampler:
    """All the state of one generation. It can be saved and restored between steps."""

    denoiser: Denoiser
    shape: DitShape
    schedule: Schedule
    policy: ReusePolicy
    cache: KVCache
    captions: Captions
    noise: Noise
    prefix: Tensor | None = None
    """[channels, latent frames, rows, columns]."""

    def __post_init__(self) -> None:
        self.clock = clock_of(self.schedule)
        self.keeping = keeping_of(self.policy, self.clock)
        self.cache.promotes = not self.keeping.clean_runs
        self.step = 0
        self.flights: dict[int, Flight] = {}
        self.finished: Tensor | None = None
        self.notes: Notes = {}
        self.tally = Tally()
        self._tables: dict[int, tuple[Caption, Positions]] = {}

    @property
    def done(self) -> bool:
        return self.step == self.schedule.total_steps

    @property
    def flops(self) -> int:
        return self.tally.flops + self.shape.attention_flops(self.cache.attended_pairs)

    def _prefix_of(self, chunk: int) -> Tensor | None:
        width = self.schedule.sampler.chunk_width
        if self.prefix is None or not 0 <= chunk * width < self.prefix.shape[1]:
            return None
        return self.prefix[:, chunk * width : (chunk + 1) * width]

    def _with_prefix(self, chunk: int, latent: Tensor) -> Tensor:
        given = self._prefix_of(chunk)
        return latent if given is None else torch.cat([given, latent[:, given.shape[1] :]], dim=1)

    def _run(self, route: Route, latent: Tensor, needs_velocity: bool = False, tokens: Tensor | None = None) -> Run:
        schedule, kind = self.schedule, route.kind
        if route.chunk not in self._tables:
            positions = Positions(route.chunk * schedule.sampler.chunk_width)
            self._tables[route.chunk] = self.captions.for_chunk(route.chunk), positions
        caption, positions = self._tables[route.chunk]
        clean = kind in ("clean", "clean_text")
        prompted = kind == "text" or (kind == "alone" and not schedule.guided)
        return Run(
            route,
            latent,
            time=schedule.sampler.clean_t if clean else schedule.times[self.flights[route.chunk].step],
            delta=schedule.delta(0 if clean else self.step),
            caption=caption if prompted else self.captions.null,
            text_flag=not schedule.guided or kind in ("text", "clean_text"),
            positions=positions,
            needs_velocity=needs_velocity,
            tokens=tokens if self.cache.is_held(route.key) else None,
        )

    def _denoise(self, runs: list[Run]) -> list[Tensor | None]:
        for run in runs:
            whole = run.latent[0].numel() // self.shape.patch_size**2
            tokens = whole if run.tokens is None else len(run.tokens)
            caption_pairs = tokens * len(run.caption.rows) * (self.shape.num_layers - (not run.needs_velocity))
            self.tally.chunk_runs += tokens / whole
            self.tally.flops += self.shape.linear_flops(tokens, run.needs_velocity)
            self.tally.flops += self.shape.attention_flops(caption_pairs)
        return self.denoiser(runs, self.cache) if runs else []

    def _store_prefix(self) -> None:
        schedule = self.schedule
        for chunk in schedule.prefix_runs():
            self.finished = self._prefix_of(chunk)
            assert self.finished is not None
            keep_from = min(schedule.oldest_needed(0), schedule.oldest_seen_clean(chunk + 1))
            self.cache.begin_step(keep_from, entering=True)
            self._denoise([self._run(clean_route(schedule, chunk), self.finished)])
            self.cache.end_step(keep_from)
            del self._tables[chunk]

    def _choose(self) -> dict[int, Tensor | None]:
        """The chunks to run, each with its tokens or None for all."""
        flights = list(self.flights.values())
        last = self.step == self.schedule.total_steps - 1
        window = Window(
            flights,
            self.finished,
            self.step,
            last,
            self.clock,
            self.denoiser.embed,
            self.shape.patch_size,
            self.notes,
        )
        running: dict[int, Tensor | None] = {}
        for flight, choice in zip(flights, self.policy.choose(window), strict=True):
            chosen = _simplified(choice)
            require(flight.step or chosen is True, f"{self.policy} skipped chunk {flight.chunk}'s first step.")
            if chosen is not False:
                running[flight.chunk] = chosen.flatten().nonzero()[:, 0] if isinstance(chosen, Tensor) else None
                self.tally.computed_steps.setdefault(flight.chunk, []).append(self.step)
        return running

    def _velocities(self, running: dict[int, Tensor | None]) -> dict[int, Tensor]:
        planned = plan_step(self.schedule, self.step, running, self.keeping)
        runs = []
        for route, weight in planned:
            if route.chunk in running:
                runs.append(self._run(route, self.flights[route.chunk].latent, weight != 0, running[route.chunk]))
            else:
                assert self.finished is not None
                runs.append(self._run(route, self._with_prefix(route.chunk, self.finished)))
        velocities: dict[int, Tensor] = {}
        for (route, weight), velocity in zip(planned, self._denoise(runs), strict=True):
            if velocity is not None:
                part = velocity if weight == 1 else weight * velocity
                velocities[route.chunk] = velocities[route.chunk] + part if route.chunk in velocities else part
        return velocities

    @torch.inference_mode()
    def advance(self) -> tuple[int, Tensor] | None:
        """Take one global step. Returns the chunk that it finished, if any, and that chunk's latent."""
        schedule, step = self.schedule, self.step
        if step == 0:
            self._store_prefix()
        flying, finished = schedule.in_flight(step), schedule.just_finished(step)
        self.cache.begin_step(schedule.oldest_needed(step), entering=flying[-1] not in self.flights)
        if finished is not None:
            if not self.keeping.clean_runs:
                self.cache.promote((finished, "null" if schedule.guided else "text"))
            self.cache.release(finished)
        for chunk in flying:
            if chunk not in self.flights:
                self.flights[chunk] = Flight(chunk, self.noise.for_chunk(chunk))
            self.flights[chunk].latent = self._with_prefix(chunk, self.flights[chunk].latent)

        velocities = self._velocities(self._choose())
        for chunk, flight in self.flights.items():
            flight.latent = self.policy.advance(flight, velocities.get(chunk), self.clock)
            flight.step += 1
        self.step += 1
        self._tables = {chunk: tables for chunk, tables in self._tables.items() if chunk in flying}

        oldest = self.flights[flying.start]
        keep_from = schedule.oldest_needed(self.step)
        if oldest.step < schedule.steps:
            self.cache.end_step(keep_from)
            return None
        self.cache.end_step(min(keep_from, schedule.oldest_seen_clean(oldest.chunk)))
        self._report_if_starved(oldest)
        self.finished = self.flights.pop(oldest.chunk).latent
        return oldest.chunk, self.finished

    def _report_if_starved(self, flight: Flight) -> None:
        leftover = self.policy.leftover_noise(flight)
        if leftover <= STARVED_ABOVE:
            return
        if not self.tally.starved_chunks:
            warnings.warn(
                f"{type(self.policy).__name__} starved chunk {flight.chunk}: it ran "
                f"{len(self.tally.computed_steps[flight.chunk])} of {flight.step} steps and is still {leftover:.0%} "
                "noise. Lower reuse.threshold, or use preset=fast. stats['starved_chunks'] lists all such chunks.",
                MagiflowWarning,
                stacklevel=2,
            )
        self.tally.starved_chunks.append(flight.chunk)

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "flights": [vars(flight) for flight in self.flights.values()],
            "finished": self.finished,
            "notes": self.notes,
            "tally": asdict(self.tally),
            "cache": self.cache.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """From tensors in host memory."""
        self.cache.restore(state["cache"], self.noise.device)
        state = _moved(state | {"cache": None}, self.noise.device)
        self.step, self.finished, self.notes = state["step"], state["finished"], state["notes"]
        self.flights = {flight["chunk"]: Flight(**flight) for flight in state["flights"]}
        self.tally = Tally(**state["tally"])


def _moved(item: Any, device: torch.device) -> Any:
    if isinstance(item, dict):
        return {key: _moved(value, device) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return type(item)(_moved(value, device) for value in item)
    return item.to(device) if isinstance(item, Tensor) else item


def _simplified(choice: Choice) -> Choice:
    """A mask of all tokens, or of none, as a bool."""
    if not isinstance(choice, Tensor):
        return bool(choice)
    return True if choice.all() else choice if choice.any() else False
