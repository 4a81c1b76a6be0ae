"""The sampler: at each step, let the policy thin the chunks, plan their runs, denoise, and move the latents."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from inference.core.cost import Tally
from inference.core.family import Inputs
from inference.core.run import Denoiser, Flight, Notes, Run
from inference.core.schedule import Planned
from inference.errors import MagiflowWarning, require
from inference.kv.cache import KVCache
from inference.planning.job import Job
from inference.reuse.policy import Choice, Window
from inference.reuse.shortcut import LayerShortcut

STARVED_ABOVE = 0.15
"""The leftover noise at which a chunk is reported as starved."""

Running = dict[int, Tensor | None]
"""The chunks to run, each with its tokens or None for all."""


class Sampler:
    """All the state of one generation. It can be saved and restored between steps."""

    def __init__(self, job: Job, denoiser: Denoiser, inputs: Inputs) -> None:
        self.denoiser, self.policy, self.noise, self.prefix = denoiser, job.reuse, inputs.noise, inputs.prefix
        self.geometry, self.schedule = job.settings.geometry, job.schedule
        self.diffusion = job.settings.family.diffusion(self.schedule, denoiser, inputs)
        self.clock = self.schedule.clock
        self.needs = self.policy.needs(self.clock, self.geometry.layers)
        self.skippable = self.policy.skippable_layers(self.geometry.layers)
        require(
            not self.skippable or getattr(denoiser, "takes_shortcuts", False),
            f"{type(self.policy).__name__} skips layers, which {type(denoiser).__name__} cannot. Use another reuse=.",
        )
        self.cache = KVCache(job.kv, job.settings, promotes=not self.needs.clean_runs)
        self.step = 0
        self.flights: dict[int, Flight] = {}
        self.finished: Tensor | None = None
        self.notes: Notes = {}

    @torch.inference_mode()
    def advance(self, after: Callable[["Sampler"], None] | None = None) -> tuple[int, Tensor] | None:
        """Take one global step. Returns the chunk that it finished, if any, and that chunk's latent.

        `after` is called once the latents have moved, while that chunk is still in flight.
        """
        self._admit()
        running = self._thin()
        planned = self.schedule.plan(self.step, running, self.needs)
        velocities = self._denoise(planned, running)
        for chunk, flight in self.flights.items():
            euler = partial(self.policy.advance, flight, velocities.get(chunk), self.clock)
            flight.latent = self.diffusion.move(flight, velocities.get(chunk), euler)
            flight.step += 1
        self.cache.end_step(self.schedule.retained_after(self.step))
        self.step += 1
        if after is not None:
            after(self)
        return self._retire()

    @property
    def done(self) -> bool:
        return self.step == self.schedule.total_steps

    @property
    def tally(self) -> Tally:
        return self.cache.tally

    @property
    def flops(self) -> int:
        return self.cache.cost.total_flops(self.tally)

    def given(self, chunk: int) -> Tensor | None:
        """The prefix's part of a chunk."""
        frames = self.geometry.chunk_frames
        if self.prefix is None or chunk * frames >= self.prefix.shape[1]:
            return None
        return self.prefix[:, chunk * frames : (chunk + 1) * frames]

    def _with_prefix(self, chunk: int, latent: Tensor) -> Tensor:
        given = self.given(chunk)
        return latent if given is None else torch.cat([given, latent[:, given.shape[1] :]], dim=1)

    def _store_prefix(self) -> None:
        for route, retained in self.schedule.prefix_plan():
            self.finished = self.given(route.chunk)
            assert self.finished is not None
            self.cache.begin_step(0, retained, entering=True)
            self._denoise([Planned(route, 0.0)], {})
            self.cache.end_step(retained)
            self.diffusion.finish(route.chunk, self.finished)

    def _admit(self) -> None:
        """Hand the chunk that has just finished over to the history, and let the next one in."""
        schedule, step = self.schedule, self.step
        if step == 0:
            self._store_prefix()
        flying, finished = schedule.in_flight(step), schedule.just_finished(step)
        self.cache.begin_step(step, schedule.retained(step), entering=flying[-1] not in self.flights)
        if finished is not None:
            self.cache.release(schedule.stand_in(finished))
        for chunk in flying:
            if chunk not in self.flights:
                self.flights[chunk] = Flight(chunk, self.noise.for_chunk(chunk))
            self.flights[chunk].latent = self._with_prefix(chunk, self.flights[chunk].latent)

    def _thin(self) -> Running:
        flights, last = list(self.flights.values()), self.step == self.schedule.total_steps - 1
        embed, patch = self.denoiser.embed, self.geometry.patch_size
        window = Window(flights, self.finished, self.step, last, self.clock, embed, patch, self.notes, self.tally)
        running: Running = {}
        for flight, choice in zip(flights, self.policy.choose(window), strict=True):
            chosen = _simplified(choice)
            in_order = flight.step or chosen is True or self.policy.fixed_choice(0, self.clock) is False
            require(in_order, f"{self.policy} skipped chunk {flight.chunk}'s first step.")
            if chosen is not False:
                running[flight.chunk] = chosen.flatten().nonzero()[:, 0] if isinstance(chosen, Tensor) else None
                self.tally.computed_steps.setdefault(flight.chunk, []).append(self.step)
        return running

    def _run(self, planned: Planned, running: Running) -> Run:
        route, weight = planned
        shortcut = None
        if route.chunk in running:
            flight = self.flights[route.chunk]
            run = self.diffusion.run(route, flight.latent, flight.step, self.step)
            if self.skippable:
                shortcut = LayerShortcut(self.policy, self.skippable, flight, route.kind, weight != 0)
        else:
            assert self.finished is not None
            run = self.diffusion.run(route, self._with_prefix(route.chunk, self.finished), None, self.step)
        tokens = running.get(route.chunk) if self.cache.is_held(route.key) else None
        return replace(run, needs_velocity=weight != 0, tokens=tokens, shortcut=shortcut)

    def _share_made(self, run: Run) -> float:
        """Of one chunk going through all the layers."""
        tokens = run.latent.shape[1] * self.geometry.frame_tokens if run.tokens is None else len(run.tokens)
        skipped = len(self.skippable) if run.shortcut is not None and run.shortcut.taken else 0
        return tokens / self.geometry.chunk_tokens * (1 - skipped / self.geometry.layers)

    def _denoise(self, planned: Sequence[Planned], running: Running) -> dict[int, Tensor]:
        """Each running chunk's velocity."""
        runs = [self._run(one, running) for one in planned]
        passes: dict[int, list[tuple[float, Tensor]]] = {}
        for (route, weight), velocity in zip(planned, self.denoiser(runs, self.cache) if runs else [], strict=True):
            if weight and velocity is not None:
                passes.setdefault(route.chunk, []).append((weight, velocity))
        for run in runs:
            self.tally.chunk_runs += self._share_made(run)
        return {chunk: self._guided(self.flights[chunk], weighted) for chunk, weighted in passes.items()}

    def _guided(self, flight: Flight, passes: Sequence[tuple[float, Tensor]]) -> Tensor:
        """The passes' weighted sum; or, at a step without guidance, the first with what the others last added."""
        total = reduce(torch.add, (velocity if weight == 1 else weight * velocity for weight, velocity in passes))
        if flight.step in self.needs.unguided_steps and len(passes) == 1:
            return total + flight.notes["guidance"]
        if self.needs.unguided_steps:
            flight.notes["guidance"] = total - passes[0][1]
        return total

    def _retire(self) -> tuple[int, Tensor] | None:
        oldest = next(iter(self.flights.values()))
        if oldest.step < self.schedule.steps:
            return None
        self.cache.require_sound()
        self._report_if_starved(oldest)
        self.finished = self.flights.pop(oldest.chunk).latent
        self.diffusion.finish(oldest.chunk, self.finished)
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
            "diffusion": self.diffusion.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """From tensors in host memory."""
        self.cache.tally = Tally(**state["tally"])
        self.cache.restore(state["cache"], self.noise.device)
        state = _moved(state | {"cache": None}, self.noise.device)
        self.step, self.finished, self.notes = state["step"], state["finished"], state["notes"]
        self.flights = {flight["chunk"]: Flight(**flight) for flight in state["flights"]}
        self.diffusion.restore(state.get("diffusion", {}))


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
