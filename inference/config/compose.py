"""Turns Hydra's overrides into typed settings, and a component's settings into its object."""

import copy
import difflib
import functools
import inspect
import json
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass, replace
from types import NoneType, UnionType
from typing import Any, Literal, Union, cast, get_args, get_origin

from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.utils import get_object
from hydra.utils import instantiate as hydra_instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from inference.config.overrides import escaped, group_of, is_built_in, is_choice, key_of, leaves, quoted, written
from inference.config.presets import chosen_file, chosen_preset, require_global_header
from inference.config.revisions import with_revision
from inference.config.shorthand import expanded, read_rate
from inference.core.settings import Component, ModelSettings, Settings
from inference.errors import InputError, require, warn_if
from inference.media.prompts import check_text
from inference.support.resources import bundled

_HYDRA_LOCK = threading.RLock()
"""Hydra keeps one instance for the whole process, so threads take turns with it."""


@contextmanager
def own_hydra() -> Iterator[Any]:
    """Yield a Hydra for the bundled configs. The caller's own, in a sweep or a Hydra app, is put back after."""
    callers, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        with initialize_config_dir(str(bundled("configs")), job_name="magiflow", version_base="1.3"):
            yield GlobalHydra.instance().hydra
    finally:
        GlobalHydra.instance().hydra = callers


def _compose(overrides: Sequence[str]) -> DictConfig:
    with _HYDRA_LOCK, own_hydra():
        return hydra_compose("config", list(overrides))


@functools.lru_cache(maxsize=128)
def _compose_built_in(overrides: tuple[str, ...]) -> DictConfig:
    """Compose overrides that read no file of the user's, and remember the result, since Hydra takes 0.2 s."""
    return _compose(overrides)


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    for key, value in node.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def _explain(error: Exception, overrides: Sequence[str]) -> str:
    first_line = str(error).strip().split("\n")[0]
    if several := re.match(r"(?:Ambiguous value for argument|Sweep parameters) '(.+)'", first_line):
        typed = several[1]
        command = "`generate --batch FILE -o FOLDER`" if key_of(typed) == "seed" else "`magiflow sweep`"
        return f"{typed} gives several values. Use {command} for a video of each, or write a list as [a,b]."
    if isinstance(error, OverrideParseException):
        return f"Cannot read the override {error.override!r}. Write key=value, and quote text: \"key='a b'\"."
    if isinstance(error, MissingConfigException) and error.options:
        choices = ", ".join(option for option in error.options if not option.startswith("_"))
        return f"There is no config {error.missing_cfg_file!r}. Choose from {choices}."
    if unknown := re.match(r"Could not override '(.+?)'", first_line):
        groups = list(filter(is_choice, overrides))
        if "/" in unknown[1] or not re.search(r"not in struct|\+" + re.escape(unknown[1]), str(error)):
            return " ".join(str(error).split())
        close = difflib.get_close_matches(unknown[1], list(_keys(OmegaConf.to_container(_compose(groups)))))
        remedy = f"Did you mean {' or '.join(close)}?" if close else "`magiflow config` lists the keys."
        if "." in unknown[1]:
            remedy += f" To add a key that its config lacks, write +{unknown[1]}=..."
        return f"Unknown key {unknown[1]!r}{' with ' + ' '.join(groups) if groups else ''}. {remedy}"
    if isinstance(error, OmegaConfBaseException):
        return f"Bad value for {error.full_key}: {first_line}. `magiflow config` shows the defaults."
    if isinstance(error, UnicodeDecodeError):
        return f"A config file named in {list(overrides)} is not UTF-8. Save it as UTF-8."
    return " ".join(str(error).split())


def _imported(key: str, name: str) -> Any:
    try:
        return get_object(name)
    except ImportError as error:
        raise InputError(f"Cannot import {key}={name}: {error.__cause__ or error}. Is it on PYTHONPATH?") from error


def _family(name: str) -> type[ModelSettings]:
    found = _imported("model.family", name)
    known = isinstance(found, type) and issubclass(found, ModelSettings)
    require(known, f"model.family={name} is no family. Name a subclass of ModelSettings.")
    return cast(type[ModelSettings], found)


def to_settings(config: DictConfig, overrides: Sequence[str] = ()) -> Settings:
    """Return the checked settings of a composed config."""
    try:
        family = _family(config.model.family)
        plain: Any = OmegaConf.to_container(config, resolve=False)
        for key, value in leaves(plain):
            require(not isinstance(value, int) or abs(value) < 2**64, f"{key} is far too large. Give a smaller number.")
        if only_for := plain.pop("only_for", None):  # a preset's own key
            refusal = f"The preset does not suit {config.model.name}. {only_for.get('advice', '')}"
            require(family.implementation == _family(only_for.get("family")).implementation, refusal)
        plain |= family.implied(config)
        plain["fps"] = fps = read_rate(config.fps)
        schema = OmegaConf.structured(Settings)
        schema.model = OmegaConf.structured(family)
        settings = cast(Settings, OmegaConf.to_object(OmegaConf.merge(schema, plain)))
    except OmegaConfBaseException as error:
        raise InputError(_explain(error, overrides)) from error
    return expanded(replace(settings, model=with_revision(settings.model), fps=fps))


@contextmanager
def _explained(overrides: Sequence[str]) -> Iterator[None]:
    """Turn the errors of reading configs and overrides into one line that names the remedy."""
    try:
        yield
    except InputError:
        raise
    except (HydraException, OmegaConfBaseException, YAMLError, UnicodeDecodeError) as error:
        raise InputError(_explain(error, overrides)) from error
    except RecursionError:
        raise InputError(
            f"A value in {list(overrides)!s:.200} is nested too deeply, or a config names itself in its defaults."
        ) from None
    except (ValueError, OSError, TypeError, AttributeError) as error:  # for kv=null, or a file that holds no keys
        raise InputError(
            f"Cannot apply {list(overrides)!s:.200}: {error}. `magiflow config --help` lists each group's choices."
        ) from error


def composed(overrides: Sequence[str]) -> DictConfig:
    """Return Hydra's own result, with its errors explained."""
    with _explained(overrides):
        if all(is_built_in(item) or _sets_a_key(item) for item in overrides):
            return copy.deepcopy(_compose_built_in(tuple(overrides)))
        return _compose(overrides)


def _sets_a_key(override: str) -> bool:
    key = key_of(override)
    return not is_choice(key) and bool(re.fullmatch(r"(?!hydra)[\w.]+", key))


def _as_meant(overrides: Sequence[str]) -> list[str]:
    """Quote a negative prompt, which is plain text, and let `num_frames`, `height` or `width` cancel a shorthand."""
    meant = []
    for override in overrides:
        key, _, value = override.partition("=")
        if key_of(override) == "negative_prompt":  # a path may hold any bytes
            check_text(value, "negative_prompt")
        is_plain = key == "negative_prompt" and not re.fullmatch(r"null|'.*'|\".*\"", value, re.DOTALL)
        meant.append(f"{key}={quoted(value)}" if is_plain else override)
        meant += {"num_frames": ["++seconds=null"], "height": ["++size=null"], "width": ["++size=null"]}.get(key, [])
    return meant


def spelt_out(overrides: Sequence[str]) -> list[str]:
    """Return the overrides as Hydra gets them, with the preset's own in its place.

    A method that is typed stands, without the keys that the preset has for another. The preset replaces it only if
    it comes later, and has a key that the method lacks.
    """
    typed = _as_meant(overrides)
    with _explained(overrides):
        if model := chosen_file("model", typed):
            require_global_header(model)
        preset = chosen_preset(typed)
    if preset is None:
        return typed
    last = {key_of(override): index for index, override in enumerate(typed)}
    values, replaced = preset.values, set()
    search_path = [override for override in typed if key_of(override) == "hydra.searchpath"]
    for group in preset.choices.keys() & last.keys() - {"model"}:
        choice, keys = typed[last[group]], {key for key in values if group_of(key) == group}
        if last[group] < last["preset"] and not keys <= set(_keys(unresolved([*search_path, choice]))):
            replaced.add(group)
        elif choice != f"{group}={preset.choices[group]}":
            values = {key: value for key, value in values.items() if key not in keys}
    earlier = [override for override in typed[: last["preset"]] if group_of(override) not in {"preset", *replaced}]
    choices = [f"{group}={name}" for group, name in preset.choices.items()]
    keys_set = [f"++{key}={written(value)}" for key, value in values.items()]
    return [*choices, *keys_set, *earlier, *typed[last["preset"] + 1 :]]


def unresolved(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the composed config as plain containers, with its interpolations as they are written."""
    return cast(dict[str, Any], OmegaConf.to_container(composed(spelt_out(overrides))))


def _warn_of_idle_keys(settings: Settings, config: DictConfig, overrides: Sequence[str], typed: Sequence[str]) -> None:
    idle = settings.model.idle_keys()
    for key in idle.keys() & set(map(key_of, typed)):
        usual = composed(spelt_out(list(filter(is_choice, overrides))))
        is_changed = OmegaConf.select(config, key) != OmegaConf.select(usual, key)
        warn_if(is_changed, f"{key} has no effect on {settings.model.name}: {idle[key]}.")


def _with_own_defaults(component: Component, given: Collection[str]) -> Component:
    """Return a component whose keys, but for those `given`, have the defaults of its `_target_` where it has any."""
    try:
        parameters = _signature(target_of(component)).parameters
    except InputError:  # it is refused as it is built, and a config can be printed without it
        return component
    own = dict(component)
    for name in component.keys() & parameters.keys() - set(given):
        default = parameters[name].default
        if isinstance(default, bool | int | float | str | NoneType):
            own[name] = default  # written out, so that records and sweeps see it
        elif default is not inspect.Parameter.empty:
            del own[name]
    return own


def compose(overrides: Sequence[str] = (), typed: Sequence[str] | None = None) -> Settings:
    """Return the checked settings that these overrides give. `typed` are the user's own, if a record adds others."""
    standing = spelt_out(overrides)
    config = composed(standing)
    settings = to_settings(config, overrides)
    typed = overrides if typed is None else typed
    settings.model.check_typed(set(map(key_of, typed)))
    _warn_of_idle_keys(settings, config, overrides, typed)
    # The group's config was written for another class, and its values would hide the defaults of the one named.
    keys = [key_of(override).split(".") for override in standing]
    for group in {key[0] for key in keys if key[1:] == ["_target_"] and key[0] != "model"}:
        given = [key[1] for key in keys if key[0] == group and key[1:]]
        setattr(settings, group, _with_own_defaults(getattr(settings, group), given))
    return settings


def _built(value: Any) -> Any:
    is_component = isinstance(value, dict) and "_target_" in value
    return hydra_instantiate(escaped(value), _convert_="all") if is_component else value


def target_of(component: Component) -> Any:
    """Return the class or function that builds the component, without calling it."""
    return _imported("_target_", component["_target_"])


def _unquoted(value: Any, parameter: inspect.Parameter | None) -> Any:
    """Return a number or a truth value that was written in quotes as such, if the parameter takes no text."""
    kind = parameter.annotation if parameter else str
    kinds = get_args(kind) if get_origin(kind) in (UnionType, Union) else [kind]
    if isinstance(value, str) and all(one in (int, float, bool, NoneType, Literal["auto"]) for one in kinds):
        with suppress(ValueError):
            return json.loads(value.lower())
    return value


def _require_declared(name: str, target: Any, keys: Collection[str]) -> None:
    if is_dataclass(target) and "__dataclass_fields__" not in vars(target):
        added = [key for key in vars(target).get("__annotations__", {}) if key in keys]
        remedy = "Put @dataclass(frozen=True, kw_only=True) above it."
        require(not added, f"{name} adds the field {', '.join(added)}. {remedy}")


@functools.lru_cache(maxsize=128)
def _signature(target: Any) -> inspect.Signature:
    """Return a target's signature. Reading that of a class without `__init__` is slow, and leaves reference cycles."""
    return inspect.signature(target)


def check_keys(component: Component) -> None:
    """Refuse a key that the component's `_target_` does not take, without calling it."""
    name, target = component["_target_"], target_of(component)
    parameters = _signature(target).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for key in component:
        if key != "_target_" and key not in parameters:
            _require_declared(name, target, component)
            close = difflib.get_close_matches(str(key), parameters, n=1)
            remedy = f"Did you mean {close[0]}?" if close else "Remove that key."
            raise InputError(f"The settings do not fit {name}: it takes no {key!r}. {remedy}")


def instantiate(component: Component, **extra: Any) -> Any:
    """Call the component's `_target_`. Values are already resolved, so text in them stays text."""
    check_keys(component)
    name, target = component["_target_"], target_of(component)
    signature = _signature(target)
    given = {key: value for key, value in component.items() if key != "_target_"}
    arguments = {key: _unquoted(_built(value), signature.parameters.get(key)) for key, value in given.items()}
    try:
        signature.bind(**arguments, **extra)
    except TypeError as error:
        raise InputError(f"The settings do not fit {name}: {error}. Remove or add that key.") from error
    return target(**arguments, **extra)
