"""The parts of a sweep: settings, the cases that each is run on, and the reference that it is held to."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

from inference.config.compose import instantiate
from inference.config.overrides import key_of
from inference.config.placement import AUTO, placed
from inference.core.cue import Cue
from inference.core.settings import Settings
from inference.media.prompts import Shot

NATIVE = "inference.kv.compressor.Native"
FULL = "inference.kv.compressor.Full"
SPARSE = "inference.attention.sparse.Sparse"
WITHOUT_EFFECT = ("seed", "progress", "cache_dir", "save_every_seconds", "check_memory", "check_colours")
"""Keys that do not tell two settings apart. The seed belongs to the case."""
LOSSY = ("preset", "reuse", "kv", "quant")
"""Never part of a reference."""
EXACT_CHOICES = MappingProxyType(
    {"attention": ("auto", "sdpa", "flash"), "denoiser": ("torch", "onnx"), "vae": ("model",)}
)
"""Any other choice of these groups, and any `_target_` of a user's, is taken to be lossy too."""
REALTIME = "preset=realtime"
REALTIME_KEYS = tuple(
    f"model.sampler.{key}" for key in ("steps", "first_steps", "refine", "window_frames", "sink_frames")
)
"""The sampler's keys that make up `preset=realtime`. Beside that preset they count as its settings, and so as lossy."""


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def is_under(override: str, keys: Sequence[str]) -> bool:
    """Whether it sets one of these keys, or anything inside one."""
    return f"{key_of(override)}.".replace("/", ".").startswith(tuple(f"{key}." for key in keys))


def without(overrides: Sequence[str], *keys: str) -> tuple[str, ...]:
    return tuple(override for override in overrides if not is_under(override, keys))


def lossy_groups(overrides: Sequence[str]) -> tuple[str, ...]:
    """Return the groups whose overrides, among these, an exact run leaves out.

    A back end that is not chosen here counts too, since any keys that it has belong to a preset's choice.
    """
    written = {key_of(item): item.partition("=")[2] for item in overrides}
    of_preset = REALTIME_KEYS if REALTIME in overrides else ()
    back_ends = tuple(
        group
        for group, exact in EXACT_CHOICES.items()
        if written.get(group) not in exact or f"{group}._target_" in written
    )
    return LOSSY + back_ends + of_preset


@dataclass(frozen=True)
class Setting:
    overrides: tuple[str, ...]
    settings: Settings
    stored_id: str | None = None
    """The id that the folder has for it, if another release put it there."""

    @cached_property
    def config(self) -> dict[str, Any]:
        """The keys that tell settings apart. `auto` counts as its usual value, which earlier releases stored."""
        config = {key: value for key, value in asdict(placed(self.settings)).items() if key not in WITHOUT_EFFECT}
        if config["kv"].get("offload") == AUTO:
            config["kv"]["offload"] = False
        attention = self.settings.attention
        is_auto = attention["_target_"] == SPARSE and attention.get("tile") == AUTO
        if is_auto and not instantiate(attention).stays_dense(self.settings.geometry):
            config["attention"]["tile"] = None
        config["model"]["text_encoder"].pop("cache_dir", None)
        for group in ("reuse", "kv"):  # kv.budget=1 is kv.budget=1.0
            config[group] = {key: _plain_number(value) for key, value in config[group].items()}
        return config

    @cached_property
    def id(self) -> str:
        return self.stored_id or digest(self.config)

    @property
    def sees_all(self) -> bool:
        return bool(self.settings.kv["_target_"] != NATIVE)

    @property
    def evicts(self) -> bool:
        return self.settings.kv["_target_"] not in (NATIVE, FULL)

    @property
    def kv_is_presets(self) -> bool:
        """Whether a preset chose the KV method, as `preset=flowcache` does."""
        return self.sees_all and not {"kv", "kv._target_"} & set(map(key_of, self.overrides))

    @cached_property
    def chooses_reads(self) -> bool:
        """Whether the KV method holds more than a run reads, and so sets out to save reads, not bytes."""
        from inference.kv.policy import chooses_reads

        return self.evicts and chooses_reads(instantiate(self.settings.kv))

    @property
    def packs(self) -> bool:
        return self.settings.kv.get("bits") is not None

    def differences(self, other: "Setting") -> set[str]:
        """The top-level keys."""
        return {key for key, value in self.config.items() if value != other.config[key]}


def _plain_number(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


@dataclass(frozen=True)
class Entry:
    """A setting against one reference: a line of the report."""

    setting: Setting
    reference: Setting
    compares: bool = True
    """Whether the videos are compared frame by frame. Under `reference=none` they are not: `reference` is then the
    model's own defaults, and only its scores and costs are set beside the setting's."""

    @property
    def id(self) -> str:
        if self.compares:
            return digest(self.setting.id, self.reference.id)
        return digest(self.setting.id, self.reference.id, "reference=none")

    @property
    def keeps_frames(self) -> bool:
        """Whether the raw frames are stored, for other settings to be compared with."""
        return self.compares and self.is_reference

    @property
    def is_reference(self) -> bool:
        return self.setting.id == self.reference.id

    @property
    def reference_entry(self) -> "Entry":
        return Entry(self.reference, self.reference, self.compares)


@dataclass(frozen=True)
class Case:
    """A prompt and a seed, and what the video continues: an image, a video, or a recall clip."""

    prompt: str
    seed: int
    clip: int | None = None
    image: str | None = None
    video: str | None = None
    content: str | None = None
    """A hash of the image or the video. It, and not the path, tells cases apart."""
    changes: tuple[Cue, ...] = ()
    turns: tuple[str, ...] = ()
    """The later prompts are `changes` if the prompts file gave their times, and `turns` if they take equal turns."""
    name: str | None = None
    """The name of the video's file for VBench, if that is not its prompt."""
    hidden_seconds: float | None = None
    """The time for which a recall clip hides its shapes, or None for the world's usual test."""
    cluttered: bool = False
    """Whether a recall clip's ground has bright patches that are no shapes."""
    options: tuple[tuple[str, Any], ...] = ()
    """The options of the first prompt."""

    @property
    def id(self) -> str:
        parts: list[object] = [self.prompt, self.seed, self.clip]
        if self.content:
            parts += [self.content, bool(self.image)]
        if self.changes or self.turns:
            parts += [[(float(cue.seconds), cue.prompt) for cue in self.changes], self.turns]
        if self.name or self.hidden_seconds:
            parts += [self.name, self.hidden_seconds]
        if self.cluttered:
            parts.append("cluttered")
        if self.options or any(cue.options for cue in self.changes):
            parts += [self.options, [cue.options for cue in self.changes]]
        return digest(*parts)

    @property
    def subject(self) -> str:
        """An id that is the same for every seed of this prompt or clip. Intervals take it as their unit."""
        return replace(self, seed=0, name=None, hidden_seconds=None, cluttered=False).id

    @property
    def texts(self) -> tuple[str, ...]:
        return self.prompt, *(cue.prompt for cue in self.changes if cue.prompt is not None), *self.turns

    def cues(self, settings: Settings) -> tuple[Cue, ...]:
        """Return every prompt with its time, in a video of these settings' length."""
        shot = Shot(self.prompt, changes=self.changes, turns=self.turns, options=self.options)
        return shot.lasting(settings.num_frames / settings.fps).cues

    @property
    def files(self) -> dict[str, str]:
        """The case's image or video file, under the name of the call's argument."""
        return {name: path for name, path in (("image", self.image), ("video", self.video)) if path}

    def empty_result(self) -> dict[str, Any]:
        about = {"prompt": self.prompt, "seed": self.seed, "clip": self.clip, "files": self.files}
        about |= {"name": self.name, "hidden_seconds": self.hidden_seconds, "cluttered": self.cluttered or None}
        return about | {"case": self.id, "subject": self.subject, "values": {}}
