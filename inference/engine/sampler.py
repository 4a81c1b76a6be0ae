"""The sampler: at each step, let the policy thin the chunks, plan their runs, denoise, and move the latents."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from inference.core.cost import Tally
from inference.core.denoiser import Denoiser
from inference.core.direction import cuts_of
from inference.core.family import Diffusion, Inputs
from inference.core.run import Flight, Notes, Predictions, Run, copied
from inference.core.schedule import Planned
from inference.errors import require, warn
from inference.job import Job
from inference.kv.cache import KVCache
from inference.kv.store import KVStore
from inference.reuse.policy import Choice, Window
from inference.reuse.shortcut import LayerShortcut

STARVED_ABOVE = 0.15
"""The leftover noise at which a chunk is reported as starved."""
RECENT_CHUNKS = 64
"""A video without an end keeps its stats by chunk for only so many finished chunks."""

Running = dict[int, Tensor | None]
"""The chunks to run in a step, each with the indices of its tokens, or with None for all of them."""


class Sampler:
    """Denoises one shot. Between steps, its `state` is all that another sampler needs to carry on."""

    def __init__(
        self, job: Job, denoiser: Denoiser, inputs: Inputs, source: Callable[[int], Tensor] | None = None
    ) -> None:
        """`source` returns the latent that each chunk in turn restyles."""
        self.job, self.denoiser, self.inputs, self._source = job, denoiser, inputs, source
        self._chunks_before = inputs.script.origin.chunks
        """The stats number chunks through all the shots."""
        self.policy, self.geometry, self.schedule = job.reuse, job.settings.geometry, job.schedule
        self.diffusion = job.settings.family.diffusion(self.schedule, denoiser, inputs)
        self.cost = job.settings.family.cost
        self.clock = self._usual_clock = self.schedule.clock
        self.needs = self.policy.needs(self.clock, self.geometry.layers)
        self.skippable = self.policy.skippable_layers(self.geometry.layers)
        require(
            not self.skippable or self.denoiser.takes_shortcuts,
            f"{type(self.policy).__name__} skips layers, which this denoiser cannot. Use another reuse=.",
        )
        self.store = KVStore(job.storage, not self.needs.clean_runs, self.schedule.lanes, self.denoiser.time_rotation)
        self.cache = KVCache(self.store, job.slot_frames, packs=job.positions == "slot")
        self.step = 0
        self.flights: dict[int, Flight] = {}
        self.finished: Tensor | None = None
        """The latent of the newest finished chunk."""
        self.notes: Notes = {}
        self._has_warned = False

    @torch.inference_mode()
    def advance(self, after: Callable[["Sampler"], None] | None = None) -> tuple[int, Tensor] | None:
        """Take one global step. Return the chunk that it finished and that chunk's latent, if it finished one.

        `after` is called once the latents have moved, while that chunk is still in flight.
        """
        if not self._admit():
            return None
        running = self._choose_running()
        planned = self.schedule.plan(self.step, running, self.needs)
        runs = [self._make_run(one, running) for one in planned]
        velocities = self._by_chunk(planned, self.denoiser(runs, self.cache) if runs else [])
        self._count(runs)
        for chunk, flight in self.flights.items():
            euler = partial(self.policy.advance, flight, velocities.get(chunk), self.clock)
            ran_all_tokens = chunk in running and running[chunk] is None
            if self.job.storage.needs_predictions and ran_all_tokens:
                self.store.note_prediction(chunk, self.diffusion.prediction(flight, velocities[chunk], self.clock))
            flight.latent = self.diffusion.move(flight, velocities.get(chunk) if ran_all_tokens else None, euler)
            flight.step += 1
        self.store.end_step(self.schedule.retained_after(self.step))
        self.step += 1
        if after is not None:
            after(self)
        return self._retire()

    @property
    def done(self) -> bool:
        return self.step == self.schedule.total_steps or self.schedule.chunks == self.schedule.prefix_chunks

    @property
    def is_cut(self) -> bool:
        """Whether the shot has reached a cut, and so ends before its job does."""
        return self.schedule.chunks < self.job.chunks

    @property
    def next_chunk(self) -> int:
        """The oldest chunk that is not finished."""
        return self.schedule.chunks if self.done else self.schedule.in_flight(self.step).start

    @property
    def tally(self) -> Tally:
        return self.store.tally

    @property
    def flops(self) -> int:
        return self.cost.total_flops(self.tally)

    def _with_prefix(self, chunk: int, latent: Tensor) -> Tensor:
        """Return the latent with the frames that the image or the clip gives put in their place."""
        given = self.inputs.prefix_part(chunk)
        if given is None:
            return latent
        return torch.cat([given, latent[:, given.shape[1] :]], dim=1)

    def _store_prefix(self) -> None:
        """Make the clean runs of the chunks that the prefix fills."""
        for route, retained in self.schedule.prefix_plan():
            self.finished = self.inputs.prefix_part(route.chunk)
            assert self.finished is not None
            self.store.begin_step(0, retained, entering=True)
            self._probe(route.chunk, self.finished)
            runs = [self._make_run(Planned(route, 0.0), {})]
            self.denoiser(runs, self.cache)
            self._count(runs)
            self.store.end_step(retained)
            self.diffusion.finish(route.chunk, self.finished)
        if self.schedule.prefix_chunks:
            self.finished = self.inputs.prefix_part(self.schedule.prefix_chunks - 1)

    def _probe(self, chunk: int, given: Tensor) -> None:
        """Note how the model would have foreseen a chunk of the prefix, if the KV method asks for that."""
        if self.job.storage.needs_predictions and (probe := self.diffusion.probe(chunk)):
            flight, run = probe
            (velocity,) = self.denoiser([run], self.cache)
            assert velocity is not None
            self._count([run])
            foreseen = self.diffusion.prediction(flight, velocity, self.clock)
            self.store.predictions = {chunk: Predictions(foreseen, given)}

    def _follow_script(self) -> range:
        """Return the chunks that are in flight at this step, after telling the script that they have begun.

        A shot ends when a cut would enter, and no sooner. So it is the same whether or not the cut was known ahead.
        """
        script = self.inputs.script
        with script.lock:
            flying = self.schedule.in_flight(self.step)
            cut = next(filter(script.cuts_at, flying), None)
            if cut is not None and not self.job.settings.model.transition_words:
                self.schedule, flying = replace(self.schedule, chunks=cut), range(flying.start, cut)
            if flying and script.begin(flying) and self.job.steerable and self.job.settings.family.steerable:
                self.schedule = replace(self.schedule, switches=script.switches, cuts=cuts_of(script.directions))
                self.diffusion.steer(self.schedule, script.prompts)
        return flying

    def _starting_latent(self, chunk: int) -> Tensor:
        """Return a chunk's noise, or its source with as much of that noise as its first step expects."""
        noise = self.diffusion.starting_latent(chunk, self.inputs.noise_at(chunk).for_chunk(chunk))
        source = None if self._source is None else self._source(chunk)
        if source is None or self.inputs.strength_at(chunk) == 1:
            return noise
        return noise.lerp(source, self.clock.times[0])

    def _admit(self) -> bool:
        """Hand the chunk that has just finished over to the history, and let the next one in, if the shot has any."""
        step, flying = self.step, self._follow_script()
        if not flying:
            return False
        if step == 0:
            self._store_prefix()
        schedule, finished = self.schedule, self.schedule.just_finished(step)
        self.clock = schedule.own_clock(flying.start) or self._usual_clock
        if self._source is not None:
            self.clock = schedule.restyling_clock(flying.start, self.inputs.strength_at(flying.start))
        entering = flying[-1] not in self.flights
        switches_prompt = entering and flying[-1] in schedule.switches
        self.store.begin_step(step, schedule.retained(step), entering, switches_prompt)
        if schedule.restarts(step):
            self.store.restart()
        elif finished is not None:
            self.store.release(schedule.stand_ins(finished))
        for chunk in flying:
            if chunk not in self.flights:
                self.flights[chunk] = Flight(chunk, self._starting_latent(chunk))
            self.flights[chunk].latent = self._with_prefix(chunk, self.flights[chunk].latent)
        return True

    def _choose_running(self) -> Running:
        """Ask the reuse policy which chunks, and which of their tokens, run in this step."""
        flights = list(self.flights.values())
        window = Window(
            flights=flights,
            finished=self.finished,
            step=self.step,
            is_last_step=self.step == self.schedule.total_steps - 1,
            clock=self.clock,
            embed=self.denoiser.embed,
            patch_size=self.geometry.patch_size,
            notes=self.notes,
            tally=self.tally,
        )
        running: Running = {}
        for flight, choice in zip(flights, self.policy.choose(window), strict=True):
            chosen = _simplified(choice)
            if flight.step == 0 and chosen is not True:
                may_wait = self.policy.fixed_choice(0, self.clock) is False
                require(may_wait, f"{self.policy} skipped chunk {flight.chunk}'s first step.")
            if chosen is False:
                continue
            running[flight.chunk] = chosen.flatten().nonzero()[:, 0] if isinstance(chosen, Tensor) else None
            self.tally.computed_steps.setdefault(self._chunks_before + flight.chunk, []).append(self.step)
        return running

    def _make_run(self, planned: Planned, running: Running) -> Run:
        route, weight = planned
        shortcut = None
        if route.chunk in running:
            flight = self.flights[route.chunk]
            run = self.diffusion.run(route, flight.latent, flight.step, self.step)
            if self.skippable and not route.stores:
                shortcut = LayerShortcut(self.policy, self.skippable, flight, route.kind, weight != 0)
        else:
            assert self.finished is not None
            run = self.diffusion.run(route, self._with_prefix(route.chunk, self.finished), None, self.step)
        # A pass that has no K/V from an earlier step must run all its tokens.
        tokens = running.get(route.chunk) if route.key in self.store.held[0] else None
        return replace(run, needs_velocity=weight != 0, tokens=tokens, shortcut=shortcut)

    def _count(self, runs: Sequence[Run]) -> None:
        """Add the runs' work to the tally. Self-attention is counted by the cache, which knows what they saw."""
        geometry = self.geometry
        for run in runs:
            tokens = run.latent.shape[1] * geometry.frame_tokens if run.tokens is None else len(run.tokens)
            skipped = self.skippable if run.shortcut is not None and run.shortcut.taken else range(0)
            layers = len(self.cache.layers_reached.difference(skipped))
            ends_early = layers > 0 and not run.needs_velocity and geometry.layers - 1 not in skipped
            self.tally.flops += self.cost.run_flops(tokens, len(run.caption.rows), layers, ends_early)
            self.tally.chunk_runs += tokens / geometry.chunk_tokens * (1 - len(skipped) / geometry.layers)

    def _by_chunk(self, planned: Sequence[Planned], velocities: Sequence[Tensor | None]) -> dict[int, Tensor]:
        """Return each running chunk's velocity, from those of its passes."""
        passes: dict[int, list[tuple[float, Tensor]]] = {}
        for (route, weight), velocity in zip(planned, velocities, strict=True):
            if weight and velocity is not None:
                passes.setdefault(route.chunk, []).append((weight, velocity))
        return {chunk: self._guided(self.flights[chunk], weighted) for chunk, weighted in passes.items()}

    def _guided(self, flight: Flight, passes: Sequence[tuple[float, Tensor]]) -> Tensor:
        """Return the passes' weighted sum. A step without guidance adds what guidance last added to the first pass."""
        total = reduce(torch.add, (velocity if weight == 1 else weight * velocity for weight, velocity in passes))
        if flight.step in self.needs.unguided_steps and len(passes) == 1:
            return total + flight.notes["guidance"]
        if self.needs.unguided_steps:
            flight.notes["guidance"] = total - passes[0][1]
        return total

    def _retire(self) -> tuple[int, Tensor] | None:
        """Take the oldest chunk out of flight if it has taken its last step, and return it with its latent."""
        oldest = next(iter(self.flights.values()))
        if oldest.step < self.schedule.steps_of(oldest.chunk):
            return None
        self.store.require_sound()
        self._report_if_starved(oldest)
        if self.job.endless:
            self.tally.forget_chunk(self._chunks_before + oldest.chunk - RECENT_CHUNKS)
        self.finished = self.diffusion.new_frames(oldest.chunk, self.flights.pop(oldest.chunk).latent)
        self.diffusion.finish(oldest.chunk, oldest.latent)
        return oldest.chunk, self.finished

    def _report_if_starved(self, flight: Flight) -> None:
        leftover = self.policy.leftover_noise(flight)
        if leftover <= STARVED_ABOVE:
            return
        chunk = self._chunks_before + flight.chunk
        if not self._has_warned:
            warn(
                f"{type(self.policy).__name__} starved chunk {chunk}: it ran "
                f"{len(self.tally.computed_steps[chunk])} of {flight.step} steps and is still {leftover:.0%} "
                "noise. Lower reuse.threshold, or use preset=fast. stats['starved_chunks'] lists all such chunks."
            )
            self._has_warned = True
        self.tally.starved_chunks.append(chunk)

    def free(self) -> None:
        """Drop the K/V, the latents and the hold on the weights. The counts stay, but the sampler cannot go on."""
        self.store.free()
        self.flights, self.finished, self.notes, self.cache.attention_notes = {}, None, {}, {}
        self.diffusion, self.denoiser = Diffusion(), Denoiser()

    def state(self) -> dict[str, Any]:
        """Return all that changes from step to step, as tensors and plain containers. It is not a copy."""
        return {
            "step": self.step,
            "flights": [vars(flight) for flight in self.flights.values()],
            "finished": self.finished,
            "notes": self.notes,
            "attention_notes": self.cache.attention_notes,
            "tally": asdict(self.tally),
            "cache": self.store.state(),
            "diffusion": self.diffusion.state(),
        }

    @torch.inference_mode()
    def restore(self, state: dict[str, Any]) -> None:
        """Carry on from a `state`, on any device. Whatever a later step could change in it is copied."""
        device = self.inputs.noise.device
        self.store.tally = Tally(**copied(state["tally"], device))
        self.store.restore(state["cache"], device)
        self.step = state["step"]
        self.flights = {flight["chunk"]: Flight(**flight) for flight in copied(state["flights"], device)}
        self.finished = copied(state["finished"], device)
        self.notes = copied(state["notes"], device)
        self.cache.attention_notes = copied(state["attention_notes"], device)
        self.diffusion.restore(copied(state["diffusion"], device))
        self._has_warned = bool(self.tally.starved_chunks)


def _simplified(choice: Choice) -> Choice:
    """Return a mask that chooses all tokens, or none, as a bool."""
    if not isinstance(choice, Tensor):
        return bool(choice)
    if choice.all():
        return True
    return choice if choice.any() else False
