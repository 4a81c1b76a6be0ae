"""Read the JSON that comes with weights. Importing this does not load torch."""

import json
from pathlib import Path
from typing import Any

from inference.errors import REASON, InputError, refusing, require

DEEPEST_JSON = 20
"""No config has so many containers inside one another, and copying or printing far deeper ones overflows the stack."""
LARGEST_JSON_BYTES = 100_000_000
MAX_LORA_ALPHA = 1_000_000
"""Trainers set a LoRA's alpha near its rank, which is at most some hundreds."""


def is_shallow(content: Any) -> bool:
    """Return whether parsed JSON is nested less deeply than `DEEPEST_JSON`."""
    level = [content]
    for _ in range(DEEPEST_JSON):
        containers = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        level = [inner for container in containers for inner in container]
    return not level


def parse_config(text: str | bytes, name: object) -> dict[str, Any]:
    """Return the object in a JSON text, which errors call `name`."""
    remedy = "Mend it, or download it again."
    too_deep = f"{name} is nested more than {DEEPEST_JSON} deep. {remedy}"
    with refusing(too_deep, RecursionError), refusing(f"{name} cannot be read as JSON: {REASON}. {remedy}", ValueError):
        config = json.loads(text)
    require(is_shallow(config), too_deep)
    require(isinstance(config, dict), f"{name} is JSON, but has no keys. {remedy}")
    return config


def read_config(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file."""
    with refusing(f"{path} cannot be read: {REASON}. Check the path and its permissions.", OSError):
        require(path.exists(), f"{path} is missing. Check the path, or download it again.")
        require(path.stat().st_size <= LARGEST_JSON_BYTES, f"{path} is too large to be a config. Check the path.")
        return parse_config(path.read_bytes(), path)


def shard_names(index: Path) -> list[str]:
    """Return the files that an index lists, in order and each once."""
    names = read_config(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise InputError(f"{index} is JSON, but has no weight_map that lists shards. Give the weights or their index.")
    return sorted(set(names.values()))
