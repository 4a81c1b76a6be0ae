"""A picture of which tokens a KV method kept."""

import io
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from inference.core.geometry import Geometry

TILE_PIXELS = 64
GAP = 3
MAX_CHUNKS = 256
FADED = 0.9
"""How far a dropped token's pixels go towards white."""
SPARE_CHUNKS = 16
"""The history ends a few chunks before the video does, so a few more chunks' pictures are kept than are shown."""


def _token_pixels(rows: int, columns: int) -> int:
    return max(2, TILE_PIXELS // max(rows, columns))


class Thumbnails:
    """Keeps a small picture of each of a video's latest latent frames, as the video goes by."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._pictures: deque[NDArray[np.uint8]] = deque(maxlen=(MAX_CHUNKS + SPARE_CHUNKS) * geometry.chunk_frames)
        self._frames = self._latents = 0

    def add(self, frames: NDArray[np.uint8]) -> None:
        _, rows, columns = self._geometry.grid
        scale = _token_pixels(rows, columns)
        for frame in frames:
            if self._frames == self._geometry.pixel_frames(self._latents):
                self._pictures.append(np.asarray(Image.fromarray(frame).resize((columns * scale, rows * scale))))
                self._latents += 1
            self._frames += 1

    def __call__(self, latent_frame: int) -> NDArray[np.uint8]:
        """Return that latent frame's picture, or the nearest that is kept."""
        oldest = self._latents - len(self._pictures)
        return self._pictures[max(0, min(latent_frame, self._latents - 1) - oldest)]


def kept_picture(kept: NDArray[np.float32], picture_of: Callable[[int], NDArray[np.uint8]]) -> bytes:
    """Return a PNG of the video with a column for each of the last chunks, and a row for each latent frame of a chunk.

    `kept` is [chunks, latent frames, rows, columns]. A token fades as fewer layers and heads hold it.
    `picture_of` gives a picture of a latent frame, from its number in the video.
    """
    chunks, depth, rows, columns = kept.shape
    scale = _token_pixels(rows, columns)
    height, width, first = rows * scale, columns * scale, max(0, chunks - MAX_CHUNKS)
    picture = Image.new("RGB", ((chunks - first) * (width + GAP) - GAP, depth * (height + GAP) - GAP), "white")
    for chunk in range(first, chunks):
        for index in range(depth):
            frame = picture_of(chunk * depth + index)
            tile = np.asarray(Image.fromarray(frame).resize((width, height)), np.float32)
            veil = FADED * (1 - kept[chunk, index]).repeat(scale, 0).repeat(scale, 1)[..., None]
            faded = Image.fromarray((tile + veil * (255 - tile)).round().astype(np.uint8))
            picture.paste(faded, ((chunk - first) * (width + GAP), index * (height + GAP)))
    picture.save(data := io.BytesIO(), "PNG")
    return data.getvalue()
