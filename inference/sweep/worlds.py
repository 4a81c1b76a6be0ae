"""The built-in models' own tests: whether a video follows its caption, and whether it recalls what was hidden."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from inference.errors import InputError


class World(NamedTuple):
    following: Callable[[np.ndarray, str], float | None]
    recall_clip: Callable[[int], Any]
    """From a clip's number, an object with the call's `arguments`, and `recalled(frames)`."""
    recall_overrides: tuple[str, ...]
    recall_caption: str


def world_of(model: str) -> World | None:
    """By the model's name. Other models have no such tests."""
    if model.startswith("nano"):
        from inference.worlds.nano import checker, recall, scenes

        overrides = (*recall.RECALL_OVERRIDES, f"num_frames={scenes.CHUNK_FRAMES}")
        return World(checker.following, recall.RecallClip, overrides, scenes.CURTAIN_CAPTION)
    if model.startswith("micro"):
        from inference.worlds.micro.checker import following
        from inference.worlds.micro.recall import RECALL_OVERRIDES, RecallClip
        from inference.worlds.micro.scenes import HIDING_CAPTION
        from inference.worlds.nano.scenes import CHUNK_FRAMES

        return World(following, RecallClip, (*RECALL_OVERRIDES, f"num_frames={CHUNK_FRAMES}"), HIDING_CAPTION)
    return None


def recall_world(model: str) -> World:
    if (world := world_of(model)) is None:
        raise InputError(f"--recall is a test of nano and micro, not of {model}. Give --prompts.")
    return world
