"""Read the camera's direction, and an object's colour, shape and heading, off micro_wan's frames."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter

from inference.worlds.micro.checker import LEAST_PIXELS, STRIDE, find_object, pan_of
from inference.worlds.micro.scenes import HEADINGS, OBJECT_SPEED, RADIUS, SIZE, all_captions
from inference.worlds.nano.checker import COLOUR_RADIUS
from inference.worlds.nano.scenes import COLOURS, Frames

LEAST_FRAMES = STRIDE + 2
"""Fewer frames do not show a direction."""


class Sighting(NamedTuple):
    """An object in one frame. Its shape is None where the blob resembles none."""

    colour: str
    shape: str | None
    x: float
    y: float


def sighting(frame: Frames) -> Sighting | None:
    """Return the largest object, which may lie across the frame's edges."""
    palette = np.array([*COLOURS.values()], np.float32)
    near = np.linalg.norm(frame - palette[:, None, None], axis=-1) < COLOUR_RADIUS
    side = 2 * RADIUS
    pixels_around = side**2 * uniform_filter(near.astype(np.float32), (1, side, side), mode="wrap")
    if pixels_around.max() < LEAST_PIXELS:
        return None
    colour, y, x = np.unravel_index(pixels_around.argmax(), pixels_around.shape)
    reach = RADIUS + RADIUS // 2
    around = np.ix_(np.arange(y - reach, y + reach) % SIZE, np.arange(x - reach, x + reach) % SIZE)
    found = find_object(frame[around])
    if found is None:
        return None
    rows, columns = np.nonzero(near[colour][around])
    return Sighting(*found, x=float(x - reach + columns.mean()), y=float(y - reach + rows.mean()))


def heading_of(sightings: list[Sighting | None]) -> str | None:
    """Return the usual way that the object goes between sightings `STRIDE` frames apart. It needs half the speed."""
    steps = [(after.x - before.x, after.y - before.y) for before, after in pairwise(sightings) if before and after]
    if not steps:
        return None
    shortest_steps = (np.array(steps) + SIZE / 2) % SIZE - SIZE / 2
    usual_step = np.median(shortest_steps, axis=0)
    progress = {heading: usual_step @ direction for heading, direction in HEADINGS.items()}
    heading = max(progress, key=progress.__getitem__)
    return heading if progress[heading] >= OBJECT_SPEED * STRIDE / 2 else None


def _commonest(values: list[str | None]) -> str | None:
    return Counter(values).most_common(1)[0][0]


def check_caption(frames: Frames, caption: str) -> dict[str, bool] | None:
    """Return whether the camera, and any object that is named, obey the caption. It is None if that cannot be told."""
    words = caption.split()
    is_known = caption in all_captions() and "pans" in words
    if not is_known or frames.shape[1:3] != (SIZE, SIZE) or len(frames) < LEAST_FRAMES:
        return None
    checks = {"camera": pan_of(frames) == words[3]}
    if "moves" in words:
        sightings = [sighting(frame) for frame in frames[1::STRIDE]]
        checks["colour"] = _commonest([seen.colour if seen else None for seen in sightings]) == words[6]
        checks["shape"] = _commonest([seen.shape if seen else None for seen in sightings]) == words[7]
        checks["heading"] = heading_of(sightings) == words[9]
    return checks


def following(frames: Frames, caption: str) -> float | None:
    """Return the share of `check_caption`'s checks that the frames pass."""
    checks = check_caption(frames, caption)
    return None if checks is None else sum(checks.values()) / len(checks)
