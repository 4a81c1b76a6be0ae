"""Reads and writes single overrides, in Hydra's grammar."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from inference.support.nested import map_texts
from inference.support.resources import bundled


def escaped(value: Any) -> Any:
    """Return plain containers in which OmegaConf finds nothing to interpolate."""
    return map_texts(lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text), value)


def written(value: Any) -> str:
    """Return a value as an override has it. Interpolations in its text stay live."""
    if isinstance(value, list):
        return f"[{','.join(map(written, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{written(inner)}" for name, inner in value.items()) + "}"
    if isinstance(value, str):
        return QuotedString(value, Quote.single).with_quotes()
    return "null" if value is None else str(value).lower()


def quoted(text: object) -> str:
    """Return text as an override's value that Hydra takes literally."""
    return written(escaped(str(text)))


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def group_of(override: str) -> str:
    """Return the first part of the override's key."""
    return key_of(override).partition(".")[0]


def followed_by(earlier: Sequence[str], later: Sequence[str]) -> list[str]:
    """Return both lists as one. A later choice for a group drops the earlier overrides inside that group."""
    inside = tuple(f"{override.partition('=')[0]}." for override in later)
    return [*(override for override in earlier if not key_of(override).startswith(inside)), *later]


def is_choice(override: str) -> bool:
    """Return whether the override chooses a group's config, as `reuse=teacache` does."""
    return override.partition("=")[0] in {folder.name for folder in bundled("configs").iterdir()}


def choices_in(group: str, *folders: Path) -> list[str]:
    """Return the names of the group's configs in these folders."""
    return sorted({file.stem for folder in folders for file in (folder / group).glob("[!_]*.yaml")})


def is_built_in(override: str) -> bool:
    """Return whether the override chooses one of the configs that ship with magiflow."""
    group, _, name = override.partition("=")
    return is_choice(override) and name in choices_in(group, bundled("configs"))


def leaves(node: Any, key: str = "", containers: Any = dict | list) -> Iterator[tuple[str, Any]]:
    """Yield every value inside the `containers`, with its dotted key."""
    if isinstance(node, containers):
        for name, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from leaves(value, f"{key}.{name}".lstrip("."), containers)
    else:
        yield key, node
