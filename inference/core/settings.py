"""Typed settings and their checks. Nothing here loads torch, so a bad setting is refused at once."""

import copy
import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import repeat
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Self

from inference.core.cue import MAX_SEED, require_strength
from inference.core.geometry import Geometry
from inference.errors import InputError, require, require_choice, require_number, require_whole, warn_if

if TYPE_CHECKING:
    from inference.core.family import Family

Component = dict[str, Any]
"""A `_target_` and its arguments."""

DTYPES = ("float32", "bfloat16")
MAX_PIXELS = 4096 * 4096
POSITIONS = ("auto", "absolute", "slot")
"""Old keys are moved only as far as the trained length needs, are left where they are, or are moved up to the run."""
MAX_FRAMES = 10_000_000
MAX_STEPS = 10_000
RANDOM_SEED = -1
MAX_LORA_STRENGTH = 1000
MAX_GUIDANCE = 1000


def require_dtype(key: str, dtype: str) -> None:
    require(
        str(dtype).removeprefix("torch.") not in ("float16", "fp16", "half"),
        f"{key}={dtype} is not needed. Use bfloat16: a card that lacks it multiplies in fp16 by itself.",
    )
    require_choice(key, dtype, DTYPES)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


@dataclass(kw_only=True)
class ModelSettings:
    """The `model` keys. A family subclasses this with its own, and `model.family` names that subclass."""

    implementation: ClassVar[str]
    """The import path of the family's `Family` class."""
    takes_loras: ClassVar[bool] = False
    """Whether the family's `open_weights` merges `Settings.loras`."""
    transition_words: ClassVar[str | None] = None
    """The words before the prompt of a shot's first chunk, in a model that was trained with cuts.

    Its schedule follows the `cuts` itself. For any other model, each shot is made as a video of its own.
    """

    family: str
    name: str
    dtype: str
    weights: str
    text_encoder: Component
    vae: Component
    vocabulary: list[str] = field(default_factory=list)
    """The only words that a small model knows."""
    world: str | None = None
    """The world that a built-in model has learnt. Its captions are in `assets/prompts` and `assets/calibration`."""
    trained_size: int | None = None
    revision: str | None = None
    """The revision of the hub repository that holds `weights`."""

    @classmethod
    def implied(cls, config: Any) -> dict[str, Any]:
        """Return the top-level keys that the composed config leaves null, because they follow from the model's."""
        return {}

    def geometry(self, height: int, width: int) -> Geometry:
        raise NotImplementedError

    def check(self, settings: "Settings") -> None:
        require_dtype("model.dtype", self.dtype)
        if self.trained_size is not None:
            require_whole("model.trained_size", self.trained_size, 32, math.isqrt(MAX_PIXELS))
        require_whole("num_inference_steps", settings.num_inference_steps, 1, MAX_STEPS)

    def guided(self, scale: float | None, negative: bool) -> Self:
        """Return these settings under a `guidance_scale`, and able to take a negative prompt if `negative` is set."""
        asked_for = "negative_prompt" if negative else f"guidance_scale={scale}"
        require(
            not negative and (scale or 0) <= 1,
            f"{self.name} has its guidance distilled in, and makes no pass without the prompt for "
            f"{asked_for} to act on. "
            "Leave it out, or choose a model with three-pass guidance.",
        )
        return self

    def given_images(self, first: bool, last: bool) -> Self:
        """Return these settings for a call that gives the video's first frame, or its last, or both."""
        require(not last, f"{self.name} cannot end on a given image. Use a SkyReels-V2 model, or give no last_image.")
        return self

    def check_typed(self, keys: Collection[str]) -> None:
        """Refuse a value that the model would not follow, if it is among the `keys` that the user has typed."""

    def idle_keys(self) -> dict[str, str]:
        """Return the keys that cannot act on this model, each with the reason. Changing one gives a warning."""
        return {}

    @property
    def step_unit(self) -> int:
        """The step counts that the model accepts are multiples of this."""
        return 1

    def accepted_steps(self, wanted: int) -> int:
        """Return the smallest step count that the model accepts and that is at least `wanted`, if there is one."""
        return math.ceil(wanted / self.step_unit) * self.step_unit

    @property
    def stored_scheme(self) -> str | None:
        """The scheme in which the released files are quantised, or None if they are not."""
        return None

    @property
    def weights_identity(self) -> object:
        """Settings that agree in this can share a loaded DiT."""
        return asdict(self)

    @property
    def weights_kind(self) -> str:
        """Models of one kind can use each other's quantised checkpoints."""
        return self.name

    def quantised(self, scheme: str) -> tuple[str, dict[str, Any]]:
        """Return the name of the folder that `quantize` writes, and the `model` keys that then replace `quant=`."""
        return "quantised", {}

    def onnx_identity(self) -> dict[str, Any]:
        """Return the sizes and options that an exported graph must agree with."""
        raise InputError(f"{self.name} has no ONNX form. Use denoiser=torch.")


@dataclass
class Settings:
    """Every key of docs/configuration.md, resolved."""

    model: ModelSettings
    height: int
    width: int
    num_frames: int
    num_inference_steps: int
    seed: int
    fps: float
    alone_run: bool
    fit: str
    prefix_frames: int
    whole_noise: bool
    device: str
    compile: bool | str
    offload: bool | str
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
    seconds: float | None = None
    """The length that was asked for. `num_frames` already agrees with it, as other keys do with the next two."""
    size: str | None = None
    guidance_scale: float | None = None
    negative_prompt: str | None = None
    strength: float | None = None
    """If this is set, a `video` is restyled so far, and not continued."""
    truncate_prompt: bool = False
    check_colours: bool = True
    vae: Component = field(default_factory=dict)
    """The VAE that stands in for the model's own. It is empty under `vae=model`.

    Its `stands_in_for`, if it has one, is the only class of `model.vae` whose latents it understands. It is then
    built with that VAE as its `own`.
    """
    lora: Any = None
    """The file of a LoRA that is added on top of the model's own, or a list of such files."""
    lora_strength: Any = 1.0
    """The strength of all those LoRAs, or a list with a strength for each."""

    @property
    def loras(self) -> tuple[tuple[str, float], ...]:
        """The file and the strength of each LoRA that `lora` names."""
        strengths = self.lora_strength if isinstance(self.lora_strength, list) else repeat(self.lora_strength)
        return tuple(zip(_as_list(self.lora), map(float, strengths), strict=False))

    @cached_property
    def geometry(self) -> Geometry:
        return self.model.geometry(self.height, self.width)

    @cached_property
    def family(self) -> "Family":
        """The model's `Family`. It is imported only now, so that settings can be checked without torch."""
        # The family gets a copy. If the two held each other, only the garbage collector could free each call's pair.
        return resolve_name(self.model.implementation)(copy.copy(self))

    @property
    def weights_identity(self) -> object:
        """Two calls can share a loaded DiT if this value is equal for both."""
        return self.model.weights_identity, self.loras

    def coder(self, stage: str) -> Component:
        """Return the config of the "text_encoder" or the "vae" that is in use."""
        if stage != "vae":
            return self.model.text_encoder
        chosen = dict(self.vae)
        if chosen.pop("stands_in_for", None):
            chosen["own"] = self.model.vae
        return chosen or self.model.vae

    @property
    def chunk_tokens(self) -> int:
        return self.geometry.chunk_tokens

    def chunks_from(self, frame: int) -> int:
        """Return how many chunks, from the prefix's start, are needed for `num_frames` from that pixel frame on."""
        return self.geometry.chunks_for(frame + self.num_frames)

    def _check_loras(self) -> None:
        files, strength = _as_list(self.lora), self.lora_strength
        require(
            all(isinstance(file, str) and file for file in files),
            f"lora={self.lora!r} must be a file, or a list such as [a.safetensors,b.safetensors].",
        )
        for value in strength if isinstance(strength, list) else [strength]:
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            require(
                is_number and abs(value) <= MAX_LORA_STRENGTH,
                f"lora_strength={strength!r} must be a number such as 0.8, or a list with one for each LoRA.",
            )
        if not files:
            warn_if(
                strength != 1, f"lora_strength={strength} has no effect without lora=. It does not scale model.lora."
            )
            return
        require(self.model.takes_loras, f"{self.model.name} takes no LoRAs. Leave out lora=, or choose a Wan model.")
        require(
            not isinstance(strength, list) or len(strength) == len(files),
            f"lora_strength={strength} does not match the {len(files)} in lora=. Give one number, or one for each.",
        )

    def check(self) -> None:
        require_number("guidance_scale", self.guidance_scale or 0, 0, MAX_GUIDANCE)
        self.model.check(self)
        self._check_loras()
        if self.strength is not None:
            require_strength(self.strength)
        own_vae = self.model.vae.get("_target_")
        require(
            self.vae.get("stands_in_for", own_vae) == own_vae,
            f"The chosen vae= cannot decode the latents of {self.model.name}, which has another VAE. Use vae=model.",
        )
        for group in ("reuse", "kv", "quant", "attention", "denoiser", "parallel"):
            key = "scheme" if group == "quant" else "_target_"
            named = isinstance(getattr(self, group).get(key), str)
            require(named, f"The config chosen for {group} has no {key}. Add one, as the built-in configs have.")
        sides = {"height": self.height, "width": self.width}
        for name, side in sides.items():
            require_whole(name, side, 32, MAX_PIXELS // 32)
        step = self.geometry.side_step
        for name, side in sides.items():
            lower = max(1, side // step) * step
            require(side == lower, f"{name}={side} is not a multiple of {step}. Use {lower} or {lower + step}.")
        require(
            self.height * self.width <= MAX_PIXELS,
            f"{self.width}x{self.height} is over the limit of {MAX_PIXELS:,} pixels a frame. Use a smaller size.",
        )
        require_whole("num_frames", self.num_frames, 1, MAX_FRAMES)
        require_whole("seed", self.seed, RANDOM_SEED, MAX_SEED)
        require(1 <= self.fps <= 1000, f"fps={self.fps} must be from 1 to 1000.")
        require(self.save_every_seconds >= 0, f"save_every_seconds={self.save_every_seconds} must be 0 or more.")
        require_whole("prefix_frames", self.prefix_frames, 4, MAX_FRAMES)
        for key, value in (("compile", self.compile), ("offload", self.offload)):
            require(value in (True, False, "auto"), f"{key}={value} is not known. Use auto, true or false.")
        require_choice("fit", self.fit, ("crop", "stretch"))
