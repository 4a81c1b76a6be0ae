"""SkyReels-V2's part in one video: each run's time, text and place in its segment, and each block's solver."""

from collections.abc import Callable

import torch
from torch import Tensor

from inference.core.family import Inputs
from inference.core.run import Caption, Flight, Positions, Route, Run
from inference.core.schedule import Clock
from inference.core.transfer import upload
from inference.families.skyreels.schedule import GuidedSchedule, SkyReelsSchedule
from inference.families.skyreels.solver import model_times, noise_levels, pipeline_step
from inference.families.wan.diffusion import WanBasedDiffusion
from inference.families.wan.settings import NOISIEST
from inference.families.wan.unipc import predictions_so_far


class GuidedDiffusion(WanBasedDiffusion):
    """The part that both of SkyReels-V2's modes have: the captions of both passes, the overlap's noise, and UniPC."""

    def __init__(self, schedule: GuidedSchedule, inputs: Inputs, text_rows: int, fps: float) -> None:
        super().__init__(schedule, inputs, text_rows)
        self.sampler, self.fps = schedule.sampler, fps
        self.levels = noise_levels(schedule.steps, self.sampler.shift)
        self.times = model_times(schedule.steps, self.sampler.shift)
        self._negative = None if inputs.negative is None else self._padded(inputs.negative)
        if inputs.prefix is not None:
            self._finished = dict(enumerate(inputs.prefix.split(self.frames, dim=1)))

    def _caption_of(self, route: Route, step: int) -> Caption:
        """Return the run's caption. A finished block takes that of the oldest block in flight."""
        if route.lane:
            assert self._negative is not None
            return self._negative
        oldest = self.schedule.in_flight(step).start
        return self._caption(max(route.chunk, oldest), oldest)

    def _noised(self, given: Tensor, place: int, step: int) -> Tensor:
        """Return the given frames at a place in the overlap with this step's noise. Both passes get the same."""
        noise, renoise = self.inputs.noise_at(self.schedule.in_flight(step).start), self.inputs.renoise
        draw = noise.draw(step, place, 1)[0] if renoise is None else renoise[step, 0, :, place * self.frames :]
        draw = upload(draw[:, : given.shape[1]].contiguous(), noise.device, torch.float32)
        return given.lerp(draw, self.sampler.addnoise_condition / NOISIEST)

    def move(self, flight: Flight, velocity: Tensor | None, euler: Callable[[], Tensor]) -> Tensor:
        """Take UniPC's step. If the reuse policy skipped the run, its own step says which velocity stands in."""
        size = self.levels[flight.step] - self.levels[flight.step + 1]
        policy_step = euler() - flight.latent
        if velocity is None:
            velocity = policy_step / size
        predictions = predictions_so_far(flight, flight.latent.sub(velocity, alpha=self.levels[flight.step]))
        # After a run, a policy may also make up for earlier skipped steps. Wan's velocity points towards the noise.
        made_up = policy_step - size * velocity
        return pipeline_step(self.levels, flight.step, flight.latent, predictions) - made_up

    def prediction(self, flight: Flight, velocity: Tensor, clock: Clock) -> Tensor:
        return flight.latent.sub(velocity, alpha=self.levels[flight.step])


class SkyReelsDiffusion(GuidedDiffusion):
    """The staggered mode's part in one video. It keeps the finished blocks that this segment or the next runs again."""

    schedule: SkyReelsSchedule

    def run(self, route: Route, latent: Tensor, own: int | None, step: int) -> Run:
        segment, added_noise = self.schedule.segment_at(step), self.sampler.addnoise_condition
        place = route.chunk - segment.first_block
        if own is not None:
            time = self.times[own]
        elif added_noise and route.chunk in segment.overlap:
            latent = self._noised(self._finished[route.chunk], place, step)
            time = int(added_noise)
        else:
            latent, time = self._finished[route.chunk], 0
        positions = self._positions.setdefault(place, Positions(place * self.frames))
        return Run(route, latent, float(time), None, self._caption_of(route, step), True, positions, fps=self.fps)

    def finish(self, chunk: int, latent: Tensor) -> None:
        oldest = chunk - self.sampler.segment_blocks
        self._finished = {block: kept for block, kept in self._finished.items() if block > oldest} | {chunk: latent}
