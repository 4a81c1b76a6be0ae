"""diffusers' synchronous mode: a whole segment is one chunk, with a time for each frame, and nothing is cached."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from inference.core.run import Flight, Positions, Route, Run
from inference.core.schedule import Clock, Planned, Retained, ReuseNeeds
from inference.families.skyreels.diffusion import GuidedDiffusion
from inference.families.skyreels.schedule import PASSES, GuidedSchedule
from inference.families.skyreels.settings import USUAL_AR_STEP
from inference.families.wan.diffusion import frame_times, moved_only


@dataclass(frozen=True, kw_only=True)
class SynchronousSchedule(GuidedSchedule):
    """Makes one segment at a time. Each later one starts with its overlap, and the last is as short as it can be."""

    latent_frames: int | None
    """The length of the video, or None if it has no end."""
    has_last_image: bool

    @cached_property
    def clock(self) -> Clock:
        """A preset runs each stage at least once. So this has the stages of the usual blocks, and not a single one."""
        return replace(super().clock, stage_steps=min(USUAL_AR_STEP, self.steps))

    @property
    def reach(self) -> int:
        return 1

    def _frames_left(self, chunk: int) -> float:
        """Return the number of latent frames from a segment's start to the video's end."""
        start = chunk * (self.sampler.segment_blocks - self.sampler.overlap_blocks)
        return float("inf") if self.latent_frames is None else self.latent_frames - start

    def frames_of(self, chunk: int) -> int:
        """Return the number of the video's latent frames in a segment."""
        return int(min(self.sampler.segment_blocks, self._frames_left(chunk)))

    def ends_on_image(self, chunk: int) -> bool:
        """Return whether the last image follows this segment's frames, as one more."""
        return self.has_last_image and self._frames_left(chunk) <= self.sampler.segment_blocks

    def restarts(self, step: int) -> bool:
        return step % self.steps == 0

    def retained(self, step: int) -> Retained:
        return Retained(step // self.steps)

    def plan(self, step: int, running: Collection[int], needs: ReuseNeeds) -> list[Planned]:
        is_guided, scale = self.lanes > 1 and step % self.steps not in needs.unguided_steps, self.sampler.text_scale
        planned = []
        for chunk in running:
            length = self.frames_of(chunk) + self.ends_on_image(chunk)
            route = Route(chunk, PASSES[0], hold=needs.runs_subsets, length=length)
            planned.append(Planned(route, scale if is_guided else 1.0))
            if is_guided:
                planned.append(Planned(replace(route, kind=PASSES[1], lane=1), 1 - scale))
        return planned


class SynchronousDiffusion(GuidedDiffusion):
    """A chunk's latent has the given frames, the generated ones, and any last image. Only the generated move."""

    schedule: SynchronousSchedule

    def _generated(self, chunk: int) -> slice:
        prefix = self.inputs.prefix
        given = self.sampler.overlap_blocks if chunk else 0 if prefix is None else prefix.shape[1]
        return slice(given, self.schedule.frames_of(chunk))

    def starting_latent(self, chunk: int, noise: Tensor) -> Tensor:
        given = self._finished.get(chunk - 1) if chunk else self.inputs.prefix
        last = self.inputs.last_image if self.schedule.ends_on_image(chunk) else None
        return torch.cat([part for part in (given, noise[:, self._generated(chunk)], last) if part is not None], dim=1)

    def run(self, route: Route, latent: Tensor, own: int | None, step: int) -> Run:
        assert own is not None
        generated, added_noise = self._generated(route.chunk), self.sampler.addnoise_condition
        times = frame_times(self.times[own], latent, generated)
        if added_noise and (given := generated.start):
            latent = torch.cat([self._noised(latent[:, :given], 0, step), latent[:, given:]], dim=1)
            times[:given] = int(added_noise)
        positions = self._positions.setdefault(latent.shape[1], Positions(0))
        return Run(route, latent, times, None, self._caption_of(route, step), True, positions, fps=self.fps)

    def move(self, flight: Flight, velocity: Tensor | None, euler: Callable[[], Tensor]) -> Tensor:
        return moved_only(self._generated(flight.chunk), flight.latent, super().move(flight, velocity, euler))

    def new_frames(self, chunk: int, latent: Tensor) -> Tensor:
        generated = self._generated(chunk)
        return latent[:, generated if chunk else slice(generated.stop)]

    def finish(self, chunk: int, latent: Tensor) -> None:
        self._finished = {chunk: latent[:, self.frames - self.sampler.overlap_blocks :]}
