"""SkyReels-V2 as the engine sees it."""

from dataclasses import replace

from safetensors.torch import load_file
from torch import Tensor

from inference.core.case import CheckCase
from inference.core.denoiser import Denoiser
from inference.core.family import Inputs
from inference.core.schedule import Schedule, Timeline
from inference.core.settings import Settings
from inference.errors import require, warn_if
from inference.families.skyreels.diffusion import GuidedDiffusion, SkyReelsDiffusion
from inference.families.skyreels.schedule import GuidedSchedule, SkyReelsSchedule
from inference.families.skyreels.settings import SkyReelsSettings
from inference.families.skyreels.synchronous import SynchronousDiffusion, SynchronousSchedule
from inference.families.wan.cases import FOLDER, TOLERANCES
from inference.families.wan.family import WanBased
from inference.support.resources import bundled

CHECK_OVERRIDES = (
    "model=skyreels_1.3b",
    f"model.config=builtin://{FOLDER}",
    f"model.weights=builtin://{FOLDER}/longlive_base.pt",
    "model.sampler.block_frames=2",
    "model.sampler.base_num_frames=21",
    "model.sampler.overlap_history=5",
    "model.sampler.ar_step=2",
    "guidance_scale=2",
    "height=32",
    "width=48",
    "num_frames=37",
    "num_inference_steps=5",
)
"""The stored case has two segments. It borrows the small random weights of causal Wan's case."""


class SkyReels(WanBased):
    """The diffusion-forcing models of SkyReels-V2 (arXiv 2504.13074), with the sampler that diffusers gives them."""

    steerable = True
    model: SkyReelsSettings

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.sampler = self.model.sampler
        self.guided = self.sampler.text_scale > 1

    def schedule(self, timeline: Timeline) -> GuidedSchedule:
        name, block, given = self.model.name, self.sampler.block_frames, timeline.prefix_frames
        if self.sampler.is_synchronous:
            return self._synchronous_schedule(timeline)
        overlap = self.sampler.overlap_blocks * block
        if given or timeline.chunks > self.sampler.segment_blocks:
            self.sampler.check_segments()
        require(
            given == 0 or (given % block == 0 and given >= overlap),
            f"prefix_latents has {given} frames. {name} continues whole blocks that cover its overlap: "
            f"give a multiple of {block}, and at least {overlap}.",
        )
        return SkyReelsSchedule(
            sampler=self.sampler,
            steps=self.settings.num_inference_steps,
            chunks=timeline.chunks,
            prefix_chunks=given // block,
            window=self.sampler.segment_blocks,
            switches=timeline.switches,
            lanes=self.lanes,
        )

    def _synchronous_schedule(self, timeline: Timeline) -> SynchronousSchedule:
        given, segment = timeline.prefix_frames, self.sampler.segment_blocks
        if timeline.chunks > 1:
            self.sampler.check_segments()
        require(
            given < segment,
            f"The {given} given latent frames leave none to generate in a segment of {segment}. "
            "To continue a video, give its frames as video=.",
        )
        require(timeline.latent_frames != given, "num_frames=1 is the image alone. Ask for at least 2.")
        return SynchronousSchedule(
            sampler=self.sampler,
            steps=self.settings.num_inference_steps,
            chunks=timeline.chunks,
            switches=timeline.switches,
            lanes=self.lanes,
            latent_frames=timeline.latent_frames,
            has_last_image=timeline.has_last_image,
        )

    def diffusion(self, schedule: Schedule, denoiser: Denoiser, inputs: Inputs) -> GuidedDiffusion:
        assert isinstance(schedule, GuidedSchedule)
        if self.guided and inputs.negative is None:  # calibration for `quant=` encodes no negative prompt
            inputs = replace(inputs, negative=denoiser.null_caption())
        kind = SynchronousDiffusion if self.sampler.is_synchronous else SkyReelsDiffusion
        return kind(schedule, inputs, self.model.shape.text_len, self.settings.fps)

    @property
    def lanes(self) -> int:
        return 2 if self.guided else 1

    @property
    def history_frames(self) -> int:
        return max(1, self.sampler.segment_blocks - 1) * self.sampler.block_frames

    @property
    def default_negative(self) -> str | None:
        return "" if self.guided else None

    def usable_prefix(self, frames: int) -> int:
        self.sampler.check_segments()
        overlap = self.sampler.overlap_history
        require(
            frames >= overlap,
            f"{self.model.name} continues a clip's last {overlap} frames at {self.settings.fps:g} fps, and has "
            f"{frames}. Give a longer clip, with prefix_frames={overlap} or more.",
        )
        return overlap

    def renoise_shape(self, timeline: Timeline) -> list[int]:
        require(self.sampler.addnoise_condition, "renoise needs model.sampler.addnoise_condition. Leave it out.")
        frames = self.sampler.overlap_blocks * self.sampler.block_frames
        frames = max(frames, timeline.prefix_frames) if self.sampler.is_synchronous else frames
        return [self.schedule(timeline).total_steps, 1, *self.settings.geometry.latent_shape(frames)]

    def check_call(self, timeline: Timeline, renoise: Tensor | None) -> None:
        super().check_call(timeline, renoise)
        is_ignored = bool(self.settings.negative_prompt) and not self.guided
        warn_if(is_ignored, "negative_prompt has no effect without guidance. Raise guidance_scale above 1.")
        warn_if(
            self.sampler.is_synchronous and timeline.sees_all,
            "kv= has no effect in the synchronous mode, which keeps no history.",
        )

    def check_cases(self) -> list[CheckCase]:
        stored = load_file(bundled("assets") / "check" / "skyreels.safetensors")
        arguments = {name: stored[name] for name in ("prompt_embeds", "negative_prompt_embeds", "latents")}
        return [CheckCase("small SkyReels, two segments", CHECK_OVERRIDES, arguments, stored["result"], TOLERANCES)]
