"""SkyReels-V2's `model` keys and their checks. Importing this does not load torch."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from inference.checkpoint.locate import is_remote
from inference.core.geometry import Geometry
from inference.core.settings import MAX_GUIDANCE, MAX_STEPS, Settings
from inference.errors import require, require_number, require_whole, warn_if
from inference.families.wan.files import config_beside
from inference.families.wan.settings import NOISIEST, WanBasedSettings
from inference.families.wan.shape import WAN_21_CODEC

TIME_FACTOR = WAN_21_CODEC.time_factor
LONGEST_SEGMENT = 4093
"""So many frames fill the 1,024 positions that diffusers' model has."""
RELEASED_FRAMES = (("base_num_frames", 97), ("overlap_history", 17))
"""The defaults, which are whole blocks only of the default size."""
USUAL_AR_STEP = 5
SYNCHRONOUS_KEYS = (("ar_step", 0, USUAL_AR_STEP), ("block_frames", 1, 5))
"""The keys that choose the synchronous mode, each with its value there and its default."""


@dataclass
class SkyReelsSampler:
    """The `model.sampler` keys. docs/skyreels.md describes each."""

    block_frames: int
    shift: float
    ar_step: int
    base_num_frames: int
    overlap_history: int
    addnoise_condition: float
    text_scale: float
    """The strength of guidance, which `guidance_scale` sets. At 1 there is no negative pass."""

    @property
    def is_synchronous(self) -> bool:
        """Whether all the frames of a segment are denoised together. Its blocks are then single frames."""
        return self.ar_step == 0 or self.block_frames == 1

    @property
    def _block(self) -> int:
        return 1 if self.is_synchronous else self.block_frames

    def _blocks_in(self, frames: int) -> int:
        """Return the number of whole blocks in so many pixel frames at the start of a segment."""
        return (frames + TIME_FACTOR - 1) // (TIME_FACTOR * self._block)

    @property
    def segment_blocks(self) -> int:
        """The blocks in a segment. The count is rounded up, so that a video of `base_num_frames` is one segment."""
        return math.ceil((self.base_num_frames + TIME_FACTOR - 1) / (TIME_FACTOR * self._block))

    @property
    def overlap_blocks(self) -> int:
        return min(self._blocks_in(self.overlap_history), self.segment_blocks - 1)

    def _require_whole_blocks(self, key: str, frames: int) -> None:
        require_whole(f"model.sampler.{key}", frames, 1, LONGEST_SEGMENT)
        block = TIME_FACTOR * self._block
        lower = max(1, self._blocks_in(frames)) * block - (TIME_FACTOR - 1)
        require(
            frames == lower,
            f"model.sampler.{key}={frames} is not whole blocks of {self._block} latent frames. "
            f"Use {lower} or {lower + block}.",
        )

    def check_segments(self, unused: Collection[tuple[str, int]] = ()) -> None:
        """Refuse a segment or an overlap that is not whole blocks, unless its key and value are among the `unused`."""
        lengths = {"base_num_frames": self.base_num_frames, "overlap_history": self.overlap_history}
        used = {key: frames for key, frames in lengths.items() if (key, frames) not in unused}
        for key, frames in used.items():
            self._require_whole_blocks(key, frames)
        require(
            self.overlap_history < self.base_num_frames or "overlap_history" not in used,
            f"model.sampler.overlap_history={self.overlap_history} leaves no new frames in a segment of "
            f"{self.base_num_frames}. Lower it, or raise model.sampler.base_num_frames.",
        )

    def check(self) -> None:
        require_whole("model.sampler.block_frames", self.block_frames, 1, 500)
        require_whole("model.sampler.ar_step", self.ar_step, 0, MAX_STEPS)
        self.check_segments(unused=RELEASED_FRAMES)  # the schedule checks those, if the video has an overlap
        require(0.01 <= self.shift <= 100, f"model.sampler.shift={self.shift} must be from 0.01 to 100, such as 8.")
        require(
            0 <= self.addnoise_condition < NOISIEST,
            f"model.sampler.addnoise_condition={self.addnoise_condition} must be from 0 to 999, such as 20.",
        )
        require_number("model.sampler.text_scale", self.text_scale, 1, MAX_GUIDANCE)


@dataclass(kw_only=True)
class SkyReelsSettings(WanBasedSettings):
    """A diffusion-forcing model of SkyReels-V2, in the layout of its Diffusers repository."""

    implementation = "inference.families.skyreels.family.SkyReels"

    sampler: SkyReelsSampler

    def _own_config(self) -> Path | None:
        """Only a local copy's counts, so that `plan` downloads nothing."""
        local = [place for place in (self.weights, self.root) if not is_remote(place)]
        return next(filter(None, (config_beside(place, self.weights_file) for place in local)), None)

    def geometry(self, height: int, width: int) -> Geometry:
        geometry, sampler = super().geometry(height, width), self.sampler
        if sampler.is_synchronous:
            grid = sampler.segment_blocks, *geometry.grid[1:]
            return replace(geometry, grid=grid, overlap_frames=sampler.overlap_blocks)
        return replace(geometry, chunks_in_flight=sampler.segment_blocks)

    def check_typed(self, keys: Collection[str]) -> None:
        """Either key chooses the synchronous mode, so the other may be left out, but may not ask for something else."""
        block, lag = self.sampler.block_frames, self.sampler.ar_step
        staggers_frames = block == 1 and lag != 0 and "model.sampler.ar_step" in keys
        masks_blocks = lag == 0 and block != 1 and "model.sampler.block_frames" in keys
        require(
            not (staggers_frames or masks_blocks),
            f"model.sampler.block_frames={block} with model.sampler.ar_step={lag} is not supported. "
            "Give block_frames=1 and ar_step=0 for the synchronous mode, or at least 2 and 1 for staggered blocks.",
        )

    def given_images(self, first: bool, last: bool) -> Self:
        """An image is a single frame, so it takes the synchronous mode."""
        if not (first or last or self.sampler.is_synchronous):
            return self
        for key, own, default in SYNCHRONOUS_KEYS:
            warn_if(
                (value := getattr(self.sampler, key)) not in (own, default),
                f"model.sampler.{key}={value} has no effect in the synchronous mode, which an image, ar_step=0 or "
                "block_frames=1 chooses.",
            )
        return replace(self, sampler=replace(self.sampler, ar_step=0, block_frames=1))

    def guided(self, scale: float | None, negative: bool) -> Self:
        """Return these settings under `guidance_scale`. As in diffusers, a scale of 1 or less turns guidance off."""
        if scale is None:
            return self
        return replace(self, sampler=replace(self.sampler, text_scale=max(float(scale), 1.0)))

    def check(self, settings: Settings) -> None:
        super().check(settings)
        self.sampler.check()
