"""Few-step sampling: each step predicts the finished block, and the next starts from that with fresh noise."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.core.family import Diffusion, Inputs
from inference.core.run import Caption, Flight, Positions, Route, Run
from inference.core.schedule import Clock, Schedule
from inference.core.transfer import upload
from inference.families.wan.schedule import WanSchedule
from inference.families.wan.settings import NOISIEST

BETWEEN_STEPS, FOR_REFINING = 1, 2
"""The purposes of a block's fresh noise, each of which has a random stream of its own."""


def frame_times(time: float, latent: Tensor, generated: slice) -> Tensor:
    """Return a time for each of the latent's frames. Those that are given, and not `generated`, are at 0."""
    times = latent.new_zeros(latent.shape[1])
    times[generated] = time
    return times


def moved_only(generated: slice, latent: Tensor, moved: Tensor) -> Tensor:
    """Return the latent with its `generated` frames taken from `moved`. The given ones stay as they are."""
    return latent.slice_scatter(moved[:, generated], dim=1, start=generated.start, end=generated.stop)


class WanBasedDiffusion(Diffusion):
    """The part that every sampler for Wan's transformer has: captions, positions, and blocks that it may run again."""

    def __init__(self, schedule: Schedule, inputs: Inputs, text_rows: int) -> None:
        self.schedule, self.inputs, self.text_rows = schedule, inputs, text_rows
        self.frames = inputs.noise.shape[1]
        self._captions: dict[int, Caption] = {}
        self._positions: dict[int, Positions] = {}
        self._finished: dict[int, Tensor] = {}

    def _padded(self, rows: Tensor) -> Caption:
        """Return a prompt's caption. Wan attends to the padding, so that is part of it."""
        rows = upload(rows[: self.text_rows], self.inputs.noise.device, torch.float32)
        return Caption(F.pad(rows, (0, 0, 0, self.text_rows - len(rows))))

    def _caption(self, chunk: int, oldest: int) -> Caption:
        """Return a block's caption. Those that only blocks before `oldest` use are dropped, and their K/V with them."""
        script = self.inputs.script
        if (start := script.at(chunk).chunk) not in self._captions:
            first_in_use = script.at(oldest).chunk
            self._captions = {first: kept for first, kept in self._captions.items() if first >= first_in_use}
            self._captions[start] = self._padded(script.rows_at(chunk))
        return self._captions[start]

    def state(self) -> dict[str, Any]:
        return {"finished": self._finished}

    def restore(self, state: dict[str, Any]) -> None:
        self._finished = state["finished"]


class WanDiffusion(WanBasedDiffusion):
    """Causal Wan's part in one video. It keeps the current block's tables, and the blocks that a refresh needs."""

    schedule: WanSchedule

    def __init__(self, schedule: Schedule, inputs: Inputs, text_rows: int) -> None:
        super().__init__(schedule, inputs, text_rows)
        self._draws: dict[int, list[Tensor]] = {}

    def _sigmas(self, chunk: int) -> tuple[float, ...]:
        return self.schedule.sigmas(chunk, self.inputs.strength_at(chunk))

    def run(self, route: Route, latent: Tensor, own: int | None, step: int) -> Run:
        chunk = route.chunk
        if route.span is not None:
            earlier = [self._finished[block] for block in range(route.span.start // self.frames, chunk)]
            latent = torch.cat([*earlier, latent], dim=1)[:, -len(route.span) :]
            return Run(route, latent, 0.0, None, self._caption(chunk + 1, chunk + 1), True, Positions(route.span.start))
        if chunk not in self._positions:
            self._positions = {chunk: Positions(self.schedule.position(chunk))}
        time = 0.0  # a clean pass is told 0 even if it refines
        if own is not None and route.kind != "clean":
            time = NOISIEST * self._sigmas(chunk)[own]
        return Run(route, latent, time, None, self._caption(chunk, chunk), True, self._positions[chunk])

    def _fresh_noise(self, chunk: int) -> list[Tensor]:
        """Return the noise that follows each of a block's steps but the last. The caller may give the steps' own."""
        if chunk not in self._draws:
            schedule, noise, given = self.schedule, self.inputs.noise_at(chunk), self.inputs.renoise
            count = schedule.steps_of(chunk) - schedule.refines - 1
            if given is None:
                draws = list(noise.draw(chunk, BETWEEN_STEPS, count=count))
            else:
                draws = list(given[:count, 0].narrow(2, (chunk - schedule.prefix_chunks) * self.frames, self.frames))
            if schedule.refines:
                draws += noise.draw(chunk, FOR_REFINING)
            self._draws = {chunk: [upload(draw, noise.device, torch.float32) for draw in draws]}
        return self._draws[chunk]

    def move(self, flight: Flight, velocity: Tensor | None, euler: Callable[[], Tensor]) -> Tensor:
        assert velocity is not None
        sigmas = self._sigmas(flight.chunk)
        clean = flight.latent.sub(velocity, alpha=sigmas[flight.step])
        if flight.step == len(sigmas) - 1:
            return clean
        return clean.lerp_(self._fresh_noise(flight.chunk)[flight.step], sigmas[flight.step + 1])

    def prediction(self, flight: Flight, velocity: Tensor, clock: Clock) -> Tensor:
        return flight.latent.sub(velocity, alpha=self._sigmas(flight.chunk)[flight.step])

    def probe(self, chunk: int) -> tuple[Flight, Run]:
        noise = self.inputs.noise_at(chunk)
        flight = Flight(chunk, upload(noise.draw(chunk)[0], noise.device, torch.float32))
        return flight, self.run(self.schedule.route(chunk, "text"), flight.latent, 0, 0)

    def finish(self, chunk: int, latent: Tensor) -> None:
        wanted = self.schedule.next_refreshed(chunk)
        finished = self._finished | {chunk: latent}
        self._finished = {block: kept for block, kept in finished.items() if block in wanted}
