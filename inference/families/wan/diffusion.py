"""Few-step sampling: each step predicts the finished block, and the next starts from that with fresh noise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from inference.core.family import Diffusion, Inputs, Prompts, prompt_at
from inference.core.run import Caption, Flight, Positions, Route, Run
from inference.core.schedule import Schedule
from inference.families.wan.schedule import WanSchedule
from inference.families.wan.settings import NOISIEST


class WanDiffusion(Diffusion):
    """Holds the current prompt's K/V, the current block's tables, and the latents that the next refresh needs."""

    def __init__(self, schedule: WanSchedule, inputs: Inputs, text_rows: int) -> None:
        self.schedule, self.inputs, self.text_rows = schedule, inputs, text_rows
        self.sigmas, self.frames = schedule.sigmas, schedule.sampler.block_frames
        self._captions: dict[int, Caption] = {}
        self._positions: dict[int, Positions] = {}
        self._draws: dict[int, Tensor] = {}
        self._finished: dict[int, Tensor] = {}

    def _caption(self, chunk: int) -> Caption:
        """Return the chunk's caption. Wan attends to the padding, so that is part of it."""
        start, rows = prompt_at(self.inputs.prompts, chunk)
        if start not in self._captions:
            rows = rows[: self.text_rows].to(self.inputs.noise.device, torch.float32, non_blocking=rows.is_cpu)
            self._captions = {start: Caption(F.pad(rows, (0, 0, 0, self.text_rows - len(rows))))}
        return self._captions[start]

    def steer(self, schedule: Schedule, prompts: Prompts) -> None:
        assert isinstance(schedule, WanSchedule)
        self.schedule, self.inputs = schedule, replace(self.inputs, prompts=prompts)

    def run(self, route: Route, latent: Tensor, own: int | None, step: int) -> Run:
        chunk = route.chunk
        if route.span is not None:
            earlier = [self._finished[block] for block in range(route.span.start // self.frames, chunk)]
            latent = torch.cat([*earlier, latent], dim=1)[:, -len(route.span) :]
            return Run(route, latent, 0.0, None, self._caption(chunk + 1), True, Positions(route.span.start))
        if chunk not in self._positions:
            self._positions = {chunk: Positions(chunk * self.frames)}
        time = 0.0 if own is None else NOISIEST * self.sigmas[own]
        return Run(route, latent, time, None, self._caption(chunk), True, self._positions[chunk])

    def _fresh_noise(self, chunk: int) -> Tensor:
        """[steps - 1, channels, frames, rows, columns]: the caller's, or from the seed and the block's index alone."""
        noise, given = self.inputs.noise, self.inputs.renoise
        if chunk not in self._draws:
            if given is None:
                shape = len(self.sigmas) - 1, *noise.shape
                draws = torch.from_numpy(np.random.default_rng([noise.seed, chunk, 1]).standard_normal(shape, "f4"))
            else:
                draws = given[:, 0].narrow(2, (chunk - self.schedule.prefix_chunks) * self.frames, self.frames)
            self._draws = {chunk: draws.to(noise.device, torch.float32, non_blocking=draws.is_cpu)}
        return self._draws[chunk]

    def move(self, flight: Flight, velocity: Tensor | None, euler: Callable[[], Tensor]) -> Tensor:
        assert velocity is not None
        clean = flight.latent.sub(velocity, alpha=self.sigmas[flight.step])
        if flight.step == len(self.sigmas) - 1:
            return clean
        return clean.lerp_(self._fresh_noise(flight.chunk)[flight.step], self.sigmas[flight.step + 1])

    def finish(self, chunk: int, latent: Tensor) -> None:
        wanted = self.schedule.next_refreshed(chunk)
        self._finished = {block: kept for block, kept in (self._finished | {chunk: latent}).items() if block in wanted}

    def state(self) -> dict[str, Any]:
        return {"finished": self._finished}

    def restore(self, state: dict[str, Any]) -> None:
        self._finished = state["finished"]
