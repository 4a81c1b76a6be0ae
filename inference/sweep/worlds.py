"""The built-in models' own tests: whether a video follows its caption, and whether it recalls what was hidden."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from inference.errors import InputError


class World(NamedTuple):
    following: Callable[[np.ndarray, str], float | None]
    recall_clip: Callable[[int], Any]
    """This turns a clip's number into an object with the call's `arguments`, and `recalled(frames)`."""
    recall_overrides: tuple[str, ...]
    recall_caption: str


def _nano() -> World:
    from inference.worlds.nano import checker, recall, scenes

    overrides = (*recall.RECALL_OVERRIDES, f"num_frames={scenes.CHUNK_FRAMES}")
    return World(checker.following, recall.RecallClip, overrides, scenes.CURTAIN_CAPTION)


def _micro() -> World:
    from inference.worlds.micro import checker, recall, scenes

    overrides = (*recall.RECALL_OVERRIDES, f"num_frames={scenes.CHUNK_FRAMES}")
    return World(checker.following, recall.RecallClip, overrides, scenes.HIDING_CAPTION)


def _micro_wan() -> World:
    from inference.worlds.micro_wan import checker, recall, scenes

    overrides = (*recall.RECALL_OVERRIDES, f"num_frames={scenes.BLOCK_FRAMES}")
    return World(checker.following, recall.RecallClip, overrides, scenes.HIDING_CAPTION)


def world_of(model: str) -> World | None:
    """Return the world of the model with this name. Only the built-in models have one."""
    if model.startswith("nano"):
        return _nano()
    if model.startswith("micro_wan"):
        return _micro_wan()
    if model.startswith("micro"):
        return _micro()
    return None


def recall_world(model: str) -> World:
    if (world := world_of(model)) is None:
        raise InputError(f"--recall is a test of nano, micro and micro_wan, not of {model}. Give --prompts.")
    return world
