"""MAGI-1's `model` keys and their checks. Importing this does not load torch."""

import math
from dataclasses import asdict, dataclass, replace
from types import MappingProxyType
from typing import Any, Self

from inference.core.geometry import Geometry
from inference.core.settings import MAX_FRAMES, MAX_GUIDANCE, MAX_STEPS, ModelSettings, Settings
from inference.errors import require, require_choice, require_number, require_whole, warn
from inference.families.magi.shape import PIECE_LATENTS, SPACE_FACTOR, DitShape

BASE_WEIGHTS = "inference_weight"
DISTILLED_WEIGHTS = "inference_weight.distill"
FP8_WEIGHTS = "inference_weight.fp8.distill"
FLAG_ROWS = MappingProxyType(
    {
        "PAD_TWO_D_ANIME": 16,
        "PAD_THREE_D_MODEL": 15,
        "PAD_HQ": 1,
        "PAD_BORDERNESS": 4,
        "PAD_DYNAMIC": 3,
        "PAD_STATIC": 2,
    }
)
"""The flags that put one fixed row of the special tokens before a prompt, in the order of those rows in a caption."""
FLAGS = (*reversed(FLAG_ROWS), "PAD_DURATION", "NEG_PROMPT")


@dataclass
class SamplerSettings:
    """The `model.sampler` keys, under the names that MAGI-1's JSON configs give them."""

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

    def check(self, steps: int) -> None:
        require_whole("model.sampler.window_size", self.window_size, 1, MAX_STEPS)
        require_whole("model.sampler.chunk_width", self.chunk_width, 1, 1000)
        reaches = self.noise2clean_kvrange
        for name, divisor in (("the window", self.window_size), ("the reach list's length", len(reaches) or 1)):
            lower = steps // divisor * divisor
            require(
                lower == steps,
                f"num_inference_steps={steps} is not a multiple of {name}, {divisor}. "
                f"Use {f'{lower} or ' if lower else ''}{lower + divisor}.",
            )
        require(
            self.clean_chunk_kvrange >= 1 or self.clean_chunk_kvrange == -1,
            f"clean_chunk_kvrange={self.clean_chunk_kvrange} must be at least 1, or -1.",
        )
        for name, values, low, high in (
            ("noise2clean_kvrange", reaches, 1, MAX_FRAMES),
            ("clean_chunk_kvrange", [self.clean_chunk_kvrange], -1, MAX_FRAMES),
            ("clean_t", [self.clean_t], 0, 1),
            ("distill_nearly_clean_chunk_threshold", [self.distill_nearly_clean_chunk_threshold], -1000, 1000),
            ("cfg_t_range", self.cfg_t_range, 0, 1000),
            ("prev_chunk_scales", self.prev_chunk_scales, -MAX_GUIDANCE, MAX_GUIDANCE),
            ("text_scales", self.text_scales, -MAX_GUIDANCE, MAX_GUIDANCE),
        ):
            for value in values:
                require_number(f"model.sampler.{name}", value, low, high)
        require(
            len(self.cfg_t_range) == len(self.prev_chunk_scales) == len(self.text_scales) > 0
            and self.cfg_t_range[0] == 0
            and self.cfg_t_range == sorted(self.cfg_t_range),
            f"cfg_t_range={self.cfg_t_range} must rise from 0, with one entry in prev_chunk_scales and "
            "text_scales for each of its own.",
        )
        require_choice("model.sampler.shortcut_mode", self.shortcut_mode, ("8,16,16", "16,16,8"))


@dataclass(kw_only=True)
class MagiSettings(ModelSettings):
    implementation = "inference.families.magi.family.Magi"

    shape: DitShape
    distill: bool
    fp8: bool
    root: str
    special_tokens: str | None
    flags: list[str]
    sampler: SamplerSettings
    variant: str | None = None
    """The weights' folder name, where `distill` and `fp8` should not decide it."""
    upstream_cleaning: bool = False
    """Whether prompts are cleaned exactly as upstream does, even where that deletes words."""

    def geometry(self, height: int, width: int) -> Geometry:
        shape, side = self.shape, SPACE_FACTOR * self.shape.patch_size
        return Geometry(
            grid=(self.sampler.chunk_width, height // side, width // side),
            layers=shape.num_layers,
            width=shape.hidden_size,
            heads=shape.num_attention_heads,
            kv_heads=shape.num_query_groups,
            head_size=shape.kv_channels,
            mlp_width=shape.ffn_hidden_size,
            text_channels=shape.caption_channels,
            text_rows=shape.caption_max_length,
            dtype=self.dtype,
            chunks_in_flight=self.sampler.window_size,
            patch_size=shape.patch_size,
            decoded_together=PIECE_LATENTS,
        )

    def guided(self, scale: float | None, negative: bool) -> Self:
        """Return these settings under `guidance_scale`. As in diffusers, a scale of 1 or less turns guidance off."""
        if self.distill:
            return super().guided(scale, negative)
        scales = list(self.sampler.text_scales)
        if scale is not None:  # steps that have no text guidance stay without it
            scales = [max(float(scale), 1.0) if old else old for old in scales]
        pairs = zip(scales, self.sampler.prev_chunk_scales, strict=False)
        if negative and all(text <= history for text, history in pairs):
            warn("negative_prompt has little or no effect at so low a guidance_scale. Raise it.")
        return replace(self, sampler=replace(self.sampler, text_scales=scales))

    def idle_keys(self) -> dict[str, str]:
        if self.distill:
            keys = ("cfg_t_range", "prev_chunk_scales", "text_scales")
            return {f"model.sampler.{key}": "distilled weights run without guidance" for key in keys}
        keys = ("alone_run", "model.sampler.distill_nearly_clean_chunk_threshold", "model.sampler.shortcut_mode")
        return dict.fromkeys(keys, "only distilled weights read it")

    @property
    def weights_folder(self) -> str:
        if self.variant:
            return self.variant
        if self.fp8:
            return FP8_WEIGHTS
        return DISTILLED_WEIGHTS if self.distill else BASE_WEIGHTS

    @property
    def step_unit(self) -> int:
        return math.lcm(self.sampler.window_size, len(self.sampler.noise2clean_kvrange) or 1)

    @property
    def stored_scheme(self) -> str | None:
        return "fp8" if self.fp8 else None

    @property
    def weights_identity(self) -> object:
        return self.weights, self.weights_folder, asdict(self.shape), self.dtype, self.fp8

    @property
    def weights_kind(self) -> str:
        """The folder of the unquantised weights. It tells base from distilled, which an FP8 folder's name does not."""
        return replace(self, fp8=False).weights_folder

    def quantised(self, scheme: str) -> tuple[str, dict[str, Any]]:
        """Return the folder's name and the keys.

        FP8 is written as the release has it, with the other tensors in bf16.
        """
        keys = {"fp8": True, "dtype": "bfloat16"} if scheme == "fp8" else {}
        return replace(self, fp8=scheme == "fp8").weights_folder, keys

    def onnx_identity(self) -> dict[str, Any]:
        return {"distill": self.distill, **asdict(self.shape)}

    def check(self, settings: Settings) -> None:
        super().check(settings)
        self.shape.check()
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
        self.sampler.check(settings.num_inference_steps)
