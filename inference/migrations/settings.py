"""Brings the settings in records, saved states and sweeps of earlier releases up to date."""

import inspect
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from hydra.utils import get_object

from inference.core.settings import Settings

MOVED_TARGETS = MappingProxyType(
    {
        "inference.loading.torch_denoiser": "inference.engine.loading.torch_denoiser",
        "inference.model.text.T5Encoder": "inference.families.magi.text.T5Encoder",
        "inference.model.tiling.TiledVAE": "inference.families.magi.tiling.TiledVAE",
        "inference.ops.backends.auto": "inference.attention.backends.Auto",
        "inference.ops.backends.sdpa": "inference.attention.backends.sdpa",
        "inference.ops.flash.FlashAttention": "inference.attention.flash.FlashAttention",
    }
)

EARLIER_VALUES = (
    ("reuse", "plan", "fast", "fast2"),
    ("reuse", "plan", "balanced", "balanced2"),
    ("kv", "cut", "on_entry", "always"),
    ("kv", "limit", 100, None),
    ("attention", "tile", None, "auto"),
)
"""A group, a key, what a preset once gave it, and what it has now. Other methods used to inherit FlowCache's `cut`."""

WAN = "inference.families.wan.settings.WanSettings"
EARLIER_WAN = MappingProxyType(
    {
        "model.sampler.positions": ("absolute", "auto"),
        "model.sampler.sink_frames": (0, None),
        "model.lora_file": ("lora.pt", "steady.pt"),
    }
)
"""Causal Wan's keys whose default has changed, each with its old and new value. An absent key had the old one."""


def upgraded(config: Any) -> Any:
    """Return plain containers with each `_target_` that has moved at its new place."""
    if not isinstance(config, dict):
        return config
    return {
        key: MOVED_TARGETS.get(value, value) if key == "_target_" and isinstance(value, str) else upgraded(value)
        for key, value in config.items()
    }


def released_repr(method: object) -> str:
    """Return the text by which a saved state knows an object. Fields added since are left out at their defaults."""
    text = repr(method).replace("offload='auto'", "offload=False")
    return re.sub(r", (allocation='even'|bands=1|guidance_every=1|positions=None)(?=[,)])", "", text)


def prompt_rules(stored: Mapping[str, Any]) -> tuple[bool, bool]:
    """Return a stored config's `truncate_prompt` and `model.upstream_cleaning`. Both were on before they were keys."""
    return stored.get("truncate_prompt", True), stored["model"].get("upstream_cleaning", True)


def text_encoder_as_stored(encoder: dict[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a text encoder's config that computes as it did for a stored config.

    Before `truncate_prompt` was a key, the built-in encoders did not round their weights to bf16 on a CPU.
    """
    is_earlier = "truncate_prompt" not in stored or stored["model"]["text_encoder"].get("rounds_weights") is False
    is_built_in = str(encoder.get("_target_")).startswith("inference.families.")
    is_changed = is_earlier and is_built_in and encoder.get("dtype") == "bfloat16"
    return encoder | {"rounds_weights": False} if is_changed else encoder


def with_wan_defaults(settings: Settings, keys: Collection[str]) -> Settings:
    """Return the settings with the earlier value for each of these `EARLIER_WAN` keys that has today's default."""
    model: Any = settings.model
    for key in keys if model.family == WAN else ():
        (then, now), name = EARLIER_WAN[key], key.rpartition(".")[2]
        if key == "model.lora_file" and model.lora_file == now:
            model = replace(model, lora_file=then)
        elif key != "model.lora_file" and getattr(model.sampler, name) == now:
            model = replace(model, sampler=replace(model.sampler, **{name: then}))
    return replace(settings, model=model)


def with_prompt_rules(settings: Settings, stored: Mapping[str, Any]) -> Settings:
    """Return settings that treat prompts as the stored config did."""
    truncates, cleans = prompt_rules(stored)
    model: Any = replace(settings.model, text_encoder=text_encoder_as_stored(settings.model.text_encoder, stored))
    if hasattr(model, "upstream_cleaning"):
        model = replace(model, upstream_cleaning=cleans)
    return replace(settings, truncate_prompt=truncates, model=model)


def _own_defaults(target: str | None) -> list[tuple[str, Any]]:
    """Return the defaults of a user's class, which the values in its group's config used to hide."""
    if target is None or target.startswith("inference."):
        return []
    return [(name, parameter.default) for name, parameter in inspect.signature(get_object(target)).parameters.items()]


def as_begun(settings: Settings, stored: Mapping[str, Any]) -> Settings:
    """Return the settings with which a saved run carries on. Defaults that have changed since keep their old values."""
    for group in ("reuse", "kv", "attention", "denoiser", "parallel", "vae"):
        then, now = stored.get(group, {}), getattr(settings, group)
        defaults = _own_defaults(now.get("_target_"))
        kept = {
            key: then[key]
            for key in then.keys() & now.keys() - {"offload"}
            if (group, key, then[key], now[key]) in EARLIER_VALUES or (key, now[key]) in defaults
        }
        settings = replace(settings, **{group: now | kept})
    values = stored["model"] | (stored["model"].get("sampler") or {})
    unchanged = [key for key, (then, _) in EARLIER_WAN.items() if values.get(key.rpartition(".")[2], then) == then]
    return with_prompt_rules(with_wan_defaults(settings, unchanged), stored)
