"""`model.revision`, which is written into the hub locations so that every stage finds it in its own settings."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from inference.config.overrides import leaves
from inference.core.settings import ModelSettings
from inference.errors import require
from inference.support.nested import map_texts
from inference.support.remote import HUB, at_revision, repository_of


def pinned(value: Any, revisions: Mapping[str, str]) -> Any:
    """Return a location, or nested settings, with each repository that `revisions` names at its revision."""

    def pin(text: str) -> str:
        is_named = text.startswith(HUB) and repository_of(text) in revisions
        return at_revision(text, revisions[repository_of(text)]) if is_named else text

    return map_texts(pin, value)


def with_revision(model: ModelSettings) -> ModelSettings:
    """Pin the repository of `weights` to `model.revision`. If they are local, pin that of the first other file."""
    if model.revision is None:
        return model
    values = {"weights": model.weights} | {field.name: getattr(model, field.name) for field in fields(model)}
    first = next((text for _, text in leaves(values, containers=dict) if str(text).startswith(HUB)), "")
    require(first, f"model.revision={model.revision} is set, but no file of {model.name} is on a hub. Leave it out.")
    require(model.revision, "model.revision is empty. Give a commit, a tag or a branch, or leave it out.")
    return replace(model, **pinned(values, {repository_of(first): model.revision}))
