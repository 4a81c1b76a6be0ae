"""A picture of which tokens a KV method kept."""

import io
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

TILE_PIXELS = 64
GAP = 3
MAX_CHUNKS = 256
FADED = 0.9
"""How far a dropped token's pixels go towards white."""


def kept_picture(kept: NDArray[np.float32], frames: NDArray[np.uint8], first_frame: Callable[[int], int]) -> bytes:
    """A PNG of the video with a column for each of the last chunks, and a row for each latent frame of a chunk.

    `kept` is [chunks, latent frames, rows, columns]. A token fades as fewer layers and heads hold it.
    `first_frame` gives a latent frame's place among `frames`.
    """
    chunks, depth, rows, columns = kept.shape
    scale = max(2, TILE_PIXELS // max(rows, columns))
    height, width, first = rows * scale, columns * scale, max(0, chunks - MAX_CHUNKS)
    picture = Image.new("RGB", ((chunks - first) * (width + GAP) - GAP, depth * (height + GAP) - GAP), "white")
    for chunk in range(first, chunks):
        for index in range(depth):
            frame = frames[min(first_frame(chunk * depth + index), len(frames) - 1)]
            tile = np.asarray(Image.fromarray(frame).resize((width, height)), np.float32)
            veil = FADED * (1 - kept[chunk, index]).repeat(scale, 0).repeat(scale, 1)[..., None]
            faded = Image.fromarray((tile + veil * (255 - tile)).round().astype(np.uint8))
            picture.paste(faded, ((chunk - first) * (width + GAP), index * (height + GAP)))
    picture.save(data := io.BytesIO(), "PNG")
    return data.getvalue()
