"""Causal Wan's `model` keys and their checks. Importing this does not load torch."""

from collections.abc import Sized
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from inference.checkpoint.files import MAX_LORA_ALPHA
from inference.core.geometry import Geometry
from inference.core.settings import MAX_FRAMES, POSITIONS, ModelSettings, Settings
from inference.errors import require, require_choice, require_number, require_whole
from inference.families.wan.files import CONFIG, LORA, config_beside
from inference.families.wan.shape import PATCH, WanShape, read_shape

NOISIEST = 1000
"""The listed step of pure noise, and the time that the transformer is told for it."""
SMALLEST = 0.001
"""The least time and the least shift. Far smaller ones give a share of noise that rounds to 0."""
REFINING_NOISE = 0.02
"""The share of noise that `refine=true` stands for, from UnStep (arXiv 2609.32518)."""


def _check_times(key: str, times: list[float]) -> None:
    require(
        times and all(isinstance(time, float) and SMALLEST <= time <= NOISIEST for time in times),
        f"{key}={times} must list times from {SMALLEST} up to {NOISIEST}, such as [1000,750,500,250].",
    )
    require(times == sorted(set(times), reverse=True), f"{key}={times} must fall. Reorder them.")


@dataclass
class WanSampler:
    """The `model.sampler` keys. All frames are latent frames."""

    block_frames: int
    window_frames: int | None
    """The number of frames that a block sees, the sinks and its own included, or None for all."""
    sink_frames: int | None
    """The video's first frames, which stay in the window. `sinks` says what None stands for."""
    global_sink: bool
    """Whether the sinks outlive a change of prompt."""
    steps: list[float]
    shift: float
    first_steps: list[float] | None = None
    """The first generated block takes these in place of `steps`."""
    refine: Any = False
    """Whether the clean pass also improves its block. A number is the share of fresh noise that the pass is given."""
    positions: str = "auto"
    sink_decay: float | None = None
    """If this is set, the sinks keep this share of themselves, and take the rest from each block that leaves."""

    @property
    def sinks(self) -> int:
        """The number of sink frames. By default they are a block, in a window that holds at least three."""
        if self.sink_frames is not None:
            return self.sink_frames
        return self.block_frames if (self.window_frames or 0) >= 3 * self.block_frames else 0

    @property
    def refining_noise(self) -> float:
        """The share of noise in the input of a refining pass, or 0 if there is none."""
        return REFINING_NOISE if self.refine is True else float(self.refine or 0)

    def sigmas(self, count: int, is_first: bool = False, strength: float = 1) -> tuple[float, ...]:
        """Return the share of noise at each step of a block, for `count` of the listed steps, taken evenly.

        The first generated block takes all of `first_steps` instead, if there are any. A `strength` scales the steps.
        """
        times = [self.steps[index * len(self.steps) // count] for index in range(count)]
        if is_first and self.first_steps is not None:
            times = self.first_steps
        return tuple(self._shifted(strength * time / NOISIEST) for time in times)

    def _shifted(self, share: float) -> float:
        return self.shift * share / (1 + (self.shift - 1) * share)

    def _check_sink_decay(self, decay: float) -> None:
        block, window = self.block_frames, self.window_frames
        require(0 <= decay <= 1, f"model.sampler.sink_decay={decay} must be from 0 to 1, such as 0.999.")
        has_whole_blocks = window is not None and window % block == 0 and window >= 3 * block
        require(
            has_whole_blocks and self.sinks == block and self.global_sink,
            f"model.sampler.sink_decay averages whole blocks into one block of sinks. Set model.sampler.sink_frames="
            f"{block}, global_sink=true and window_frames to a multiple of {block} from {3 * block}, "
            "or set sink_decay=null.",
        )

    def check(self) -> None:
        block, window, sinks = self.block_frames, self.window_frames, self.sinks
        require_whole("model.sampler.block_frames", block, 1, 1000)
        require_whole("model.sampler.sink_frames", sinks, 0, MAX_FRAMES)
        require_whole("model.sampler.window_frames", window or 0, 0, MAX_FRAMES)
        require(
            window is None or window >= sinks + block,
            f"model.sampler.window_frames={window} has no room for {sinks} sink frames and a block of {block}. "
            f"Use at least {sinks + block}, or null for no window.",
        )
        require_choice("model.sampler.positions", self.positions, POSITIONS)
        require_number("model.sampler.shift", self.shift, SMALLEST, 1 / SMALLEST)

    def check_steps(self, count: int) -> None:
        steps = self.steps
        _check_times("model.sampler.steps", steps)
        if self.first_steps is not None:
            _check_times("model.sampler.first_steps", self.first_steps)
        require(
            self.refine in (None, True) or (isinstance(self.refine, int | float) and 0 <= self.refine < 1),
            f"model.sampler.refine={self.refine} must be true, false, or a share of noise such as {REFINING_NOISE}.",
        )
        if self.sink_decay is not None:
            self._check_sink_decay(self.sink_decay)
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
    sampler: Any
    """The family's own keys. Their `block_frames` is the number of latent frames that are denoised together."""
    lora_file: str = LORA
    """The file beside the weights that `lora=auto` stands for."""
    layers: int | None = None
    """A number of layers to use in place of the config's, for timing a few on random weights."""
    released_config: str | None = None
    """The release's sizes, unless they are the 1.3B's. They let `plan` work before anything has been downloaded."""

    def _own_config(self) -> Path | None:
        """Return the config.json that comes with the weights, if they have one."""
        return config_beside(self.weights, self.weights_file)

    @cached_property
    def config_path(self) -> Path | None:
        """The file that gives the transformer's sizes: `config`, or else the weights' own, or else the release's."""
        if self.config is not None:
            return CONFIG.file(self.config)
        return self._own_config() or (CONFIG.file(self.released_config) if self.released_config else None)

    @cached_property
    def shape(self) -> WanShape:
        """The transformer's sizes. Without a config they are the 1.3B's."""
        shape = read_shape(self.config_path) if self.config_path else WanShape()
        return shape if self.layers is None else replace(shape, num_layers=self.layers)

    def geometry(self, height: int, width: int) -> Geometry:
        shape, side = self.shape, self.shape.codec.space_factor * PATCH
        return Geometry(
            grid=(self.sampler.block_frames, height // side, width // side),
            layers=shape.num_layers,
            width=shape.dim,
            heads=shape.num_heads,
            kv_heads=shape.num_heads,
            head_size=shape.head_size,
            mlp_width=shape.ffn_dim,
            text_channels=shape.text_dim,
            text_rows=shape.text_len,
            dtype=self.dtype,
            patch_size=PATCH,
            causal_vae=True,
            **shape.codec._asdict(),
        )

    def idle_keys(self) -> dict[str, str]:
        return {"alone_run": "only MAGI-1's distilled weights make that run"}

    @property
    def weights_identity(self) -> object:
        lora = self.lora, self.lora_file, self.lora_alpha
        return self.weights, self.weights_file, self.weights_key, *lora, self.shape, self.dtype

    def check(self, settings: Settings) -> None:
        super().check(settings)
        require_whole("model.layers", 1 if self.layers is None else self.layers, 1, 1000)
        alpha = self.lora_alpha
        require(
            alpha is None or abs(alpha) <= MAX_LORA_ALPHA,
            f"model.lora_alpha={alpha} must be a number near the LoRA's rank, such as 256, or null.",
        )
        _ = self.shape  # which refuses a bad config.json


@dataclass(kw_only=True)
class WanSettings(WanBasedSettings):
    """The `model` keys of Self-Forcing, Causal Forcing and LongLive."""

    implementation = "inference.families.wan.family.Wan"

    trained_frames: int | None
    sampler: WanSampler

    @classmethod
    def implied(cls, config: Any) -> dict[str, Any]:
        steps = config.model.sampler.steps
        if config.num_inference_steps is not None:
            return {}
        count = len(steps) if isinstance(steps, Sized) else 0
        return {"num_inference_steps": max(1, count)}

    def accepted_steps(self, wanted: int) -> int:
        return min(wanted, len(self.sampler.steps))

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if self.trained_frames is not None:
            require_whole("model.trained_frames", self.trained_frames, 1, MAX_FRAMES)
        self.sampler.check()
        self.sampler.check_steps(settings.num_inference_steps)
