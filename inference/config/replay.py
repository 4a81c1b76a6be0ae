"""A record's settings, with overrides on top. The record may be a stranger's, so it is only ever data."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from inference.config.compose import (
    compose,
    compose_over,
    composed,
    escaped,
    is_choice,
    key_of,
    later_winning,
    leaves,
    to_settings,
)
from inference.config.released import upgraded
from inference.core.settings import Settings
from inference.errors import InputError, require
from inference.support.resources import bundled

Config = dict[str, Any]


def _plain(overrides: Sequence[str]) -> Config:
    """Interpolations are left as they are written."""
    return OmegaConf.to_container(composed(later_winning(overrides)))  # type: ignore[return-value]


def _choices(group: str, *folders: Path) -> list[str]:
    return sorted({file.stem for folder in folders for file in (folder / group).glob("[!_]*.yaml")})


def _kind(value: Any) -> Any:
    return (value.get("_target_"), value.get("scheme")) if isinstance(value, dict) else value


def _changes(config: Config, base: Config) -> Config:
    return {key: value for key, value in config.items() if value != base.get(key)}


def _without_preset(config: Config, base: Config, model: Sequence[str]) -> Config:
    """A record has only resolved values, so its preset is known by the methods that it chooses."""
    undone = dict(config)
    for name in _choices("preset", bundled("configs"), Path()):
        try:
            changes = _changes(_plain([*model, f"preset={name}"]), base)
        except InputError:  # one of the user's that does not load cannot have made the record
            continue
        found = [key for key, value in changes.items() if key != "model" and _kind(config.get(key)) == _kind(value)]
        methods = [
            key for key, value in changes.items() if isinstance(value, dict) and _kind(value) != _kind(base[key])
        ]
        if set(methods or changes) <= set(found):
            undone |= {key: base[key] for key in found}
    return undone


def _filled(config: Any, base: Any) -> Any:
    """With the defaults of keys that later releases added."""
    if not (isinstance(config, dict) and isinstance(base, dict) and _kind(config) == _kind(base)):
        return config
    return base | {key: _filled(value, base.get(key)) for key, value in config.items()}


def _relinked(config: Config, base: Config) -> Config:
    """Our own interpolations return where the record agrees with them, so that `model.root=` moves every path."""
    tree = OmegaConf.create(config)
    for key, link in leaves(base):
        if isinstance(link, str) and "${" in link and (value := OmegaConf.select(tree, key)) is not None:
            stored = dict(leaves(config))[key]
            OmegaConf.update(tree, key, link)
            if OmegaConf.select(tree, key, throw_on_resolution_failure=False) != value:
                OmegaConf.update(tree, key, stored)
    return OmegaConf.to_container(tree)  # type: ignore[return-value]


def _reaching_out(config: Any) -> Iterator[tuple[str, Any]]:
    """The values that name code to run, or an address to fetch."""
    for key, value in leaves(config):
        if re.search(r"(^|\.)_\w+_(\.|$)|^model\.family$", key) or re.match(r"(?i)https?://", str(value)):
            yield key, value


def _require_trusted(config: Config, own: Config, typed: Sequence[str]) -> None:
    given = list(_reaching_out(own))
    for key, value in _reaching_out(config):
        if (key, value) in given or key in map(key_of, typed):
            continue
        group, name = key.split(".")[0], key.split(".")[-1]
        files = (bundled("configs") / group).glob("*.yaml")
        built_in = [pair for file in files for pair in _reaching_out(OmegaConf.to_container(OmegaConf.load(file)))]
        require(
            any(known == value and place.endswith(name) for place, known in built_in),
            f"The record has {key}={value!r}, which is not built in, and could run code or fetch a file. "
            "If you trust it, repeat it on the command line.",
        )


def settings_like(recorded: Mapping[str, Any], overrides: Sequence[str]) -> Settings:
    """A choice for a group replaces the record's, and so does a preset. `cache_dir` and `parallel` are the user's."""
    keys = {field.name for field in fields(Settings)} - {"cache_dir", "parallel", "seconds", "size"}
    config = escaped(upgraded({key: value for key, value in recorded.items() if key in keys}))
    name = config["model"].get("name")
    model = [f"model={name}"] if name in _choices("model", bundled("configs")) else []
    base = _plain(model)
    encoder = config["model"]["text_encoder"]
    if encoder.get("cache_dir") is not None:
        encoder["cache_dir"] = "${cache_dir}"
    # A model of the user's own shares only the top-level keys with the default, unless it predates families.
    is_known = model or "family" not in config["model"]
    config = _relinked(_filled(config, base if is_known else base | {"model": {}}), base)

    choices = [override for override in overrides if is_choice(override)]
    groups, own = set(map(key_of, choices)), _plain([*model, *choices])
    if "preset" in groups:
        config = _without_preset(config, base, model)
    if "model" in groups:  # its size, length and steps come with it, unless the record changed them
        usual = asdict(compose(model))
        config |= {key: own[key] for key in own if config.get(key) in (base.get(key), usual.get(key))}
    unchosen = _plain([*model, *(choice for choice in choices if key_of(choice) == "model")])
    config |= _changes(own, unchosen) | {group: own[group] for group in groups & own.keys()}
    typed = [override for override in overrides if override not in choices]
    final = compose_over(config, typed)
    _require_trusted(OmegaConf.to_container(final), own, typed)  # type: ignore[arg-type]
    return to_settings(final)
