"""LongLive 2.0 as the engine sees it."""

from dataclasses import replace

from safetensors.torch import load_file

from inference.core.case import CheckCase
from inference.core.cue import Cue
from inference.core.schedule import Timeline
from inference.errors import require
from inference.families.longlive2.diffusion import LongLive2Diffusion
from inference.families.longlive2.schedule import LongLive2Schedule
from inference.families.wan.cases import TOLERANCES
from inference.families.wan.family import Wan
from inference.families.wan.schedule import WanSchedule
from inference.support.resources import bundled

CHECK_FOLDER = "check/longlive2"
CHECK_OVERRIDES = (
    "model=longlive2",
    *(f"model.{key}=builtin://{CHECK_FOLDER}" for key in ("config", "weights")),
    "model.sampler.block_frames=2",
    "model.sampler.window_frames=8",
    "model.sampler.sink_frames=2",
    "height=64",
    "width=64",
    "num_frames=101",
)
CHECK_CUES = ((0, ""), (4, ".1.first"), (5, ".1"), (7, ".2"), (9, ".3.first"), (10, ".3"))
"""The block and the rows of each cue in the stored case. Rows that are for a first block make a cut."""


class LongLive2(Wan):
    """LongLive 2.0 (arXiv 2605.18739): a causal Wan 2.2 TI2V-5B that was trained with cuts."""

    schedule_class = LongLive2Schedule
    diffusion_class = LongLive2Diffusion
    released_itemsize = 2

    def schedule(self, timeline: Timeline) -> WanSchedule:
        schedule = super().schedule(timeline)
        assert isinstance(schedule, LongLive2Schedule)
        return replace(schedule, shot_offset=0) if timeline.positions == "slot" else schedule

    @property
    def image_frames(self) -> int:
        return 1

    def check_cue(self, cue: Cue) -> None:
        sampler = self.model.sampler
        least = sampler.sinks + 2 * sampler.block_frames
        require(
            not cue.cut or (sampler.window_frames or least) >= least,
            f"model.sampler.window_frames={sampler.window_frames} has no room for the block that a cut pins. "
            f"Use at least {least}.",
        )

    def renoise_shape(self, timeline: Timeline) -> None:
        """Return None, since UniPC draws no fresh noise."""

    def check_cases(self) -> list[CheckCase]:
        stored = load_file(bundled("assets") / CHECK_FOLDER / "tensors.safetensors")
        cues = [
            Cue(max(0, 8 * block - 3) / 24, stored[f"prompt_embeds{rows}"], cut=rows.endswith("first"))
            for block, rows in CHECK_CUES
        ]
        arguments = {"prompt_embeds": cues, "latents": stored["noise"]}
        return [CheckCase("small LongLive 2.0, two cuts", CHECK_OVERRIDES, arguments, stored["latents"], TOLERANCES)]
