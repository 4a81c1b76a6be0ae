"""Read colour, shape and direction off nano's frames, by matching them with what `scenes` draws."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from inference.worlds.nano.scenes import (
    BACKGROUND,
    CHUNK_FRAMES,
    COLOURS,
    DIRECTIONS,
    SHAPES,
    SIZE,
    SPEED,
    Frames,
    coverage,
    moving_captions,
)

LEAST_OVERLAP = 0.7
"""Intersection over union below which a blob is no shape at all."""
COLOUR_RADIUS = 80
"""How far in RGB a pixel may be from a colour and still count as it. Greys and the background are further."""


class Found(NamedTuple):
    colour: str
    shape: str
    x: float
    y: float


def _centre(mask: np.ndarray) -> np.ndarray:
    rows, columns = np.indices(mask.shape) + 0.5
    return np.array([(columns * mask).sum(), (rows * mask).sum()]) / mask.sum()


def find_object(frame: Frames) -> Found | None:
    """The one shape in a frame. None if there is none, or if it is smeared, split or of mixed colours."""
    palette = np.array([*COLOURS.values()], np.float32)
    near = np.linalg.norm(frame[:, :, None] - palette, axis=-1) < COLOUR_RADIUS
    if not near.any():
        return None
    colour = int(near.sum((0, 1)).argmax())
    own = np.linalg.norm(frame - palette[colour], axis=-1) < np.linalg.norm(frame - np.array(BACKGROUND), axis=-1)
    own &= np.ptp(frame, axis=-1) > COLOUR_RADIUS / 2
    painted = own | near.any(-1)
    centre, middle, overlaps = _centre(own), np.array([SIZE / 2]), []
    for shape in SHAPES:
        x, y = centre + middle - _centre(coverage(shape, middle, middle)[0])
        drawn = coverage(shape, np.array([x]), np.array([y]))[0] > 0.5
        overlaps.append((drawn & own).sum() / (drawn | painted).sum())
    if max(overlaps) < LEAST_OVERLAP:
        return None
    return Found(list(COLOURS)[colour], SHAPES[int(np.argmax(overlaps))], *centre)


def usual_object(frames: Frames) -> tuple[str | None, str | None]:
    """The colour and the shape that most frames show."""
    found = [find_object(frame) for frame in frames]
    colour, shape = (Counter(item and item[part] for item in found).most_common(1)[0][0] for part in (0, 1))
    return colour and str(colour), shape and str(shape)  # type: ignore[return-value]


def first_direction(frames: Frames) -> str | None:
    """Over the first chunk, in which no training clip bounces. At least half the true speed is needed."""
    start, end = find_object(frames[0]), find_object(frames[:CHUNK_FRAMES][-1])
    if start is None or end is None:
        return None
    moved = {name: dx * (end.x - start.x) + dy * (end.y - start.y) for name, (dx, dy) in DIRECTIONS.items()}
    best = max(moved, key=moved.__getitem__)
    return best if moved[best] > SPEED * (CHUNK_FRAMES - 1) / 2 else None


def check_caption(frames: Frames, caption: str) -> dict[str, bool] | None:
    """Whether colour, shape and direction are each the caption's. None if it is no caption of a moving shape."""
    if caption not in moving_captions() or frames.shape[1:3] != (SIZE, SIZE) or len(frames) < CHUNK_FRAMES:
        return None
    _, colour, shape, _, direction = caption.split()
    seen_colour, seen_shape = usual_object(frames[::4])
    return {
        "colour": seen_colour == colour,
        "shape": seen_shape == shape,
        "direction": first_direction(frames) == direction,
    }


def following(frames: Frames, caption: str) -> float | None:
    """The share of those three that are right."""
    checks = check_caption(frames, caption)
    return None if checks is None else sum(checks.values()) / len(checks)
