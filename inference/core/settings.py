"""Typed settings and their checks. Nothing here loads torch, so a bad setting is refused at once."""

import math
from dataclasses import dataclass, field
from typing import Any

from inference.errors import require, require_choice, require_whole
from inference.families.magi.shape import SPACE_FACTOR, TIME_FACTOR, DitShape

Component = dict[str, Any]
"""A `_target_` and its arguments."""

BASE_WEIGHTS = "inference_weight"
DISTILLED_WEIGHTS = "inference_weight.distill"
FP8_WEIGHTS = "inference_weight.fp8.distill"
DTYPES = ("float32", "bfloat16")
FLAGS = (
    "PAD_STATIC",
    "PAD_DYNAMIC",
    "PAD_BORDERNESS",
    "PAD_HQ",
    "PAD_THREE_D_MODEL",
    "PAD_TWO_D_ANIME",
    "PAD_DURATION",
    "NEG_PROMPT",
)
MAX_PIXELS = 4096 * 4096
MAX_FRAMES = 10_000_000
MAX_STEPS = 10_000


@dataclass
class SamplerSettings:
    """Field names are those of MAGI-1's JSON configs."""

    window_size: int
    chunk_width: int
    noise2clean_kvrange: list[int]
    clean_chunk_kvrange: int
    clean_t: float
    cfg_number: int
    cfg_t_range: list[float]
    prev_chunk_scales: list[float]
    text_scales: list[float]
    distill_nearly_clean_chunk_threshold: float
    shortcut_mode: str

    @property
    def step_unit(self) -> int:
        """The step counts that a model accepts are the multiples of this."""
        return math.lcm(self.window_size, len(self.noise2clean_kvrange) or 1)

    def check(self, steps: int) -> None:
        require_whole("num_inference_steps", steps, 1, MAX_STEPS)
        require_whole("model.sampler.window_size", self.window_size, 1, MAX_STEPS)
        require_whole("model.sampler.chunk_width", self.chunk_width, 1, 1000)
        reaches = self.noise2clean_kvrange
        for name, divisor in (
            ("the window", self.window_size),
            ("the reach list's length", len(reaches) or 1),
        ):
            lower = steps // divisor * divisor
            require(
                lower == steps,
                f"num_inference_steps={steps} is not a multiple of {name}, {divisor}. "
                f"Use {f'{lower} or ' if lower else ''}{lower + divisor}.",
            )
        require(min(reaches, default=1) >= 1, f"noise2clean_kvrange={reaches}: each reach must be at least 1.")
        require(
            self.clean_chunk_kvrange >= 1 or self.clean_chunk_kvrange == -1,
            f"clean_chunk_kvrange={self.clean_chunk_kvrange} must be at least 1, or -1.",
        )
        require(
            len(self.cfg_t_range) == len(self.prev_chunk_scales) == len(self.text_scales) > 0
            and self.cfg_t_range[0] == 0
            and self.cfg_t_range == sorted(self.cfg_t_range),
            f"cfg_t_range={self.cfg_t_range} must rise from 0, with one entry in prev_chunk_scales and "
            "text_scales for each of its own.",
        )
        require_choice("model.sampler.shortcut_mode", self.shortcut_mode, ("8,16,16", "16,16,8"))


@dataclass
class ModelSettings:
    name: str
    shape: DitShape
    dtype: str
    distill: bool
    fp8: bool
    root: str
    weights: str
    special_tokens: str | None
    flags: list[str]
    sampler: SamplerSettings
    text_encoder: Component
    vae: Component
    variant: str | None = None
    """The weights' folder name, where `distill` and `fp8` should not decide it."""
    vocabulary: list[str] = field(default_factory=list)
    trained_size: int | None = None

    @property
    def weights_folder(self) -> str:
        return self.variant or (FP8_WEIGHTS if self.fp8 else DISTILLED_WEIGHTS if self.distill else BASE_WEIGHTS)

    def check(self) -> None:
        require_choice("model.dtype", self.dtype, DTYPES)
        for flag in self.flags:
            require_choice("model.flags", flag, FLAGS)
        require(
            self.special_tokens or not self.flags,
            f"The flags {', '.join(self.flags)} need special_tokens.npz. Give its path, or turn them off.",
        )
        kind, passes = ("Distilled", 1) if self.distill else ("Base", 3)
        require(
            self.sampler.cfg_number == passes,
            f"{kind} weights take cfg_number={passes}, not {self.sampler.cfg_number}. "
            "Choose a model whose name ends in _base for three-pass guidance, or a distilled one for one pass.",
        )
        require(
            self.dtype == "bfloat16" or not self.fp8,
            f"FP8 weights compute in bfloat16, not {self.dtype}. Set model.dtype=bfloat16.",
        )


@dataclass
class Settings:
    model: ModelSettings
    height: int
    width: int
    num_frames: int
    num_inference_steps: int
    seed: int
    fps: int
    alone_run: bool
    fit: str
    prefix_frames: int
    whole_noise: bool
    device: str
    compile: bool
    offload: bool
    check_memory: bool
    progress: bool
    save_every_seconds: float
    cache_dir: str
    reuse: Component
    kv: Component
    quant: Component
    attention: Component
    denoiser: Component
    parallel: Component

    @property
    def token_grid(self) -> tuple[int, int, int]:
        """A chunk's latent frames, and the rows and columns of tokens in each."""
        side = SPACE_FACTOR * self.model.shape.patch_size
        return self.model.sampler.chunk_width, self.height // side, self.width // side

    @property
    def chunk_tokens(self) -> int:
        return math.prod(self.token_grid)

    def chunks_from(self, latent_frame: int) -> int:
        """The chunks, counted from the prefix's start, that hold `num_frames` after that latent frame."""
        frames = latent_frame + math.ceil(self.num_frames / TIME_FACTOR)
        return math.ceil(frames / self.model.sampler.chunk_width)

    def check(self) -> None:
        self.model.check()
        self.model.sampler.check(self.num_inference_steps)
        for name, side in (("height", self.height), ("width", self.width)):
            require_whole(name, side, 32, MAX_PIXELS // 32)
            lower = side // 16 * 16
            require(side == lower, f"{name}={side} is not a multiple of 16. Use {lower} or {lower + 16}.")
        require(
            self.height * self.width <= MAX_PIXELS,
            f"{self.width}x{self.height} is over the limit of {MAX_PIXELS:,} pixels a frame. Use a smaller size.",
        )
        require_whole("num_frames", self.num_frames, 1, MAX_FRAMES)
        require_whole("seed", self.seed, 0, 2**63 - 1)
        require_whole("fps", self.fps, 1, 1000)
        require_whole("prefix_frames", self.prefix_frames, 4, MAX_FRAMES)
        require_choice("fit", self.fit, ("crop", "stretch"))
