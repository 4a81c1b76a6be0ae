"""What a sweep is made of: settings, the cases that each is run on, and the reference that it is held to."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from inference.core.settings import Settings

NATIVE = "inference.kv.compressor.Native"
FULL = "inference.kv.compressor.Full"
NO_REUSE = "inference.reuse.policy.NoReuse"
WITHOUT_EFFECT = ("seed", "progress", "cache_dir", "save_every_seconds", "check_memory")
"""Keys that do not tell two settings apart. The seed belongs to the case."""


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_under(override: str, keys: Sequence[str]) -> bool:
    """Whether it sets one of these keys, or anything inside one."""
    return f"{key_of(override)}.".replace("/", ".").startswith(tuple(f"{key}." for key in keys))


def without(overrides: Sequence[str], *keys: str) -> tuple[str, ...]:
    return tuple(override for override in overrides if not is_under(override, keys))


@dataclass(frozen=True)
class Setting:
    overrides: tuple[str, ...]
    settings: Settings

    @cached_property
    def config(self) -> dict[str, Any]:
        config = {key: value for key, value in asdict(self.settings).items() if key not in WITHOUT_EFFECT}
        config["model"]["text_encoder"].pop("cache_dir", None)
        for group in ("reuse", "kv"):  # kv.budget=1 is kv.budget=1.0
            config[group] = {key: _plain_number(value) for key, value in config[group].items()}
        return config

    @cached_property
    def id(self) -> str:
        return digest(self.config)

    @property
    def reuses(self) -> bool:
        return bool(self.settings.reuse["_target_"] != NO_REUSE)

    @property
    def sees_all(self) -> bool:
        return bool(self.settings.kv["_target_"] != NATIVE)

    @property
    def evicts(self) -> bool:
        return self.settings.kv["_target_"] not in (NATIVE, FULL)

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

    @property
    def id(self) -> str:
        return digest(self.setting.id, self.reference.id)

    @property
    def is_reference(self) -> bool:
        return self.setting.id == self.reference.id

    @property
    def reference_entry(self) -> "Entry":
        return Entry(self.reference, self.reference)


@dataclass(frozen=True)
class Case:
    """A prompt and a seed; with `clip`, one of nano's recall clips."""

    prompt: str
    seed: int
    clip: int | None = None

    @property
    def id(self) -> str:
        return digest(self.prompt, self.seed, self.clip)

    def empty_result(self) -> dict[str, Any]:
        return asdict(self) | {"case": self.id, "values": {}}
