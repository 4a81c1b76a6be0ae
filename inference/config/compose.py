"""From Hydra's overrides to typed settings, and from a component's settings to the object."""

import difflib
import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any, cast

from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.utils import get_object
from hydra.utils import instantiate as hydra_instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from inference.config.released import upgraded
from inference.config.revisions import with_revision
from inference.core.resources import bundled
from inference.core.settings import Component, ModelSettings, Settings
from inference.errors import InputError, require


def quoted(text: object) -> str:
    """Text as an override's value that Hydra takes literally."""
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", str(text))
    return QuotedString(literal, Quote.single).with_quotes()


def _compose(overrides: Sequence[str]) -> DictConfig:
    # Hydra keeps one instance per process. The caller's own, in a sweep or a Hydra app, is put back after.
    hydra = GlobalHydra.instance()
    callers, hydra.hydra = hydra.hydra, None
    try:
        with initialize_config_dir(str(bundled("configs")), version_base="1.3"):
            return hydra_compose("config", list(overrides))
    finally:
        GlobalHydra.instance().hydra = callers


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    for key, value in node.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def _explain(error: Exception, overrides: Sequence[str]) -> str:
    first_line = str(error).strip().split("\n")[0]
    if isinstance(error, OverrideParseException):
        return f"Cannot read the override {error.override!r}. Write key=value, and quote text: \"key='a b'\"."
    if isinstance(error, MissingConfigException) and error.options:
        choices = ", ".join(option for option in error.options if not option.startswith("_"))
        return f"There is no config {error.missing_cfg_file!r}. Choose from {choices}."
    if unknown := re.match(r"Could not override '(.+?)'", first_line):
        groups = [item for item in overrides if (bundled("configs") / item.partition("=")[0]).is_dir()]
        close = difflib.get_close_matches(unknown[1], list(_keys(OmegaConf.to_container(_compose(groups)))))
        remedy = f"Did you mean {' or '.join(close)}?" if close else "`magiflow config` lists the keys."
        return f"Unknown key {unknown[1]!r}{' with ' + ' '.join(groups) if groups else ''}. {remedy}"
    if isinstance(error, ConfigKeyError) and str(error.full_key).endswith(("preset", "model.model")):
        return "A preset or model config must start with '# @package _global_'. Save it so, with no BOM before it."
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


def to_settings(config: DictConfig) -> Settings:
    """A composed config, checked."""
    try:
        family = _family(config.model.family)
        plain = upgraded(OmegaConf.to_container(config, resolve=False)) | family.implied(config)
        schema = OmegaConf.structured(Settings)
        schema.model = OmegaConf.structured(family)
        settings = cast(Settings, OmegaConf.to_object(OmegaConf.merge(schema, plain)))
    except OmegaConfBaseException as error:
        raise InputError(_explain(error, [])) from error
    settings.model = with_revision(settings.model)
    settings.check()
    return settings


def compose(overrides: Sequence[str] = ()) -> Settings:
    try:
        config = _compose(overrides)
    except (HydraException, OmegaConfBaseException, YAMLError, UnicodeDecodeError) as error:
        raise InputError(_explain(error, overrides)) from error
    return to_settings(config)


def _built(value: Any) -> Any:
    is_component = isinstance(value, dict) and "_target_" in value
    return hydra_instantiate(value, _convert_="all") if is_component else value


def target_of(component: Component) -> Any:
    """The class or function that builds it, for what that declares."""
    return _imported("_target_", component["_target_"])


def instantiate(component: Component, **extra: Any) -> Any:
    """Call the component's `_target_`. Values are already resolved, so text in them stays text."""
    arguments = {key: _built(value) for key, value in component.items() if key != "_target_"}
    name, target = component["_target_"], target_of(component)
    try:
        inspect.signature(target).bind(**arguments, **extra)
    except TypeError as error:
        raise InputError(f"The settings do not fit {name}: {error}. Remove or add that key.") from error
    return target(**arguments, **extra)
