"""Causal Wan's `model` keys and their checks. Importing this does not load torch."""

import math
from collections.abc import Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from inference.core.geometry import Geometry
from inference.core.settings import MAX_FRAMES, ModelSettings, Settings
from inference.errors import require, require_whole
from inference.families.wan.files import config_beside, config_file
from inference.families.wan.shape import PATCH, SPACE_FACTOR, WanShape, read_shape

NOISIEST = 1000
"""The listed step of pure noise, and the time that the transformer is told for it."""


@dataclass
class WanSampler:
    """The `model.sampler` keys. All frames are latent frames."""

    block_frames: int
    window_frames: int | None
    """What a block sees, with the sinks and itself; None for everything."""
    sink_frames: int
    global_sink: bool
    """Whether the sinks outlive a change of prompt."""
    steps: list[float]
    shift: float

    def sigmas(self, count: int) -> tuple[float, ...]:
        """The share of noise at each step, for `count` of the listed ones, taken evenly from the first."""
        shares = (self.steps[index * len(self.steps) // count] / NOISIEST for index in range(count))
        return tuple(self.shift * u / (1 + (self.shift - 1) * u) for u in shares)

    def check(self, count: int) -> None:
        block, window, sinks, steps = self.block_frames, self.window_frames, self.sink_frames, self.steps
        require_whole("model.sampler.block_frames", block, 1, 1000)
        require_whole("model.sampler.sink_frames", sinks, 0, MAX_FRAMES)
        require(
            window is None or window >= sinks + block,
            f"model.sampler.window_frames={window} has no room for {sinks} sink frames and a block of {block}. "
            f"Use at least {sinks + block}, or null for no window.",
        )
        require(
            steps and all(isinstance(step, float) and 0 < step <= NOISIEST for step in steps),
            f"model.sampler.steps={steps} must list times above 0 and up to {NOISIEST}, such as [1000,750,500,250].",
        )
        require(steps == sorted(set(steps), reverse=True), f"model.sampler.steps={steps} must fall. Reorder them.")
        require(0 < self.shift < math.inf, f"model.sampler.shift={self.shift} must be above 0. The releases use 5.")
        require(
            count <= len(steps),
            f"num_inference_steps={count} is more than the {len(steps)} times in model.sampler.steps, at which the "
            f"weights were distilled. Use {len(steps)} or fewer, or list more times there.",
        )


@dataclass(kw_only=True)
class WanBasedSettings(ModelSettings):
    """The keys of any model that has Wan's transformer, whatever its sampler. docs/wan.md describes each key."""

    takes_loras = True

    root: str
    config: str | None
    weights_file: str
    weights_key: str
    lora: str | None
    lora_alpha: float | None
    layers: int | None = None
    """In place of the config's, for timing a few layers on random weights."""

    @property
    def block_frames(self) -> int:
        """The number of latent frames that are denoised together."""
        raise NotImplementedError

    @cached_property
    def shape(self) -> WanShape:
        """The sizes in `config`. Without one they are those of a diffusers folder's own config, or the 1.3B's."""
        if self.config is not None:
            shape = read_shape(config_file(self.config))
        elif beside := config_beside(self.weights, self.weights_file):
            shape = read_shape(beside)
        else:
            shape = WanShape()
        if self.layers is None:
            return shape
        return replace(shape, num_layers=self.layers)

    def geometry(self, height: int, width: int) -> Geometry:
        shape, side = self.shape, SPACE_FACTOR * PATCH
        return Geometry(
            grid=(self.block_frames, height // side, width // side),
            layers=shape.num_layers,
            width=shape.dim,
            heads=shape.num_heads,
            kv_heads=shape.num_heads,
            head_size=shape.head_size,
            mlp_width=shape.ffn_dim,
            text_channels=shape.text_dim,
            text_rows=shape.text_len,
            dtype=self.dtype,
            latent_channels=shape.in_dim,
            causal_vae=True,
        )

    def idle_keys(self) -> dict[str, str]:
        return {"alone_run": "only MAGI-1's distilled weights make that run"}

    @property
    def weights_identity(self) -> object:
        return self.weights, self.weights_file, self.weights_key, self.lora, self.lora_alpha, self.shape, self.dtype

    def check(self, settings: Settings) -> None:
        super().check(settings)
        require_whole("model.layers", 1 if self.layers is None else self.layers, 1, 1000)
        alpha = self.lora_alpha
        require(alpha is None or math.isfinite(alpha), f"model.lora_alpha={alpha} must be a number, or null.")
        _ = self.shape  # which refuses a bad config.json


@dataclass(kw_only=True)
class WanSettings(WanBasedSettings):
    """Self-Forcing, Causal Forcing or LongLive."""

    implementation = "inference.families.wan.family.Wan"

    trained_frames: int | None
    sampler: WanSampler

    @classmethod
    def implied(cls, config: Any) -> dict[str, Any]:
        steps = config.model.sampler.steps
        count = len(steps) if isinstance(steps, Sized) else 0
        return {"num_inference_steps": max(1, count)} if config.num_inference_steps is None else {}

    @property
    def block_frames(self) -> int:
        return self.sampler.block_frames

    def accepted_steps(self, wanted: int) -> int:
        return min(wanted, len(self.sampler.steps))

    def check(self, settings: Settings) -> None:
        super().check(settings)
        self.sampler.check(settings.num_inference_steps)
