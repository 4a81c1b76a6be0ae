"""The frames of a video that is restyled, from a file, an array or an iterator, at the size of the result."""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from inference.errors import require
from inference.media.image import open_image, read_image
from inference.media.video import clip_length, frames_of, iter_clip


@dataclass(frozen=True, eq=False)
class Footage:
    """A source that has been checked, but not read. Frames from memory are taken to be at `fps` already."""

    video: Any
    height: int
    width: int
    fps: float
    fit: str
    length: int | None
    """The number of frames, or None for an iterator."""

    @classmethod
    def open(cls, video: Any, height: int, width: int, fps: float, fit: str) -> "Footage":
        if isinstance(video, str | os.PathLike):
            return cls(os.path.abspath(video), height, width, fps, fit, clip_length(video, fps))
        if isinstance(video, Iterable) and not isinstance(video, list | tuple) and not hasattr(video, "ndim"):
            return cls(video, height, width, fps, fit, None)  # it can be read only once
        frames = frames_of(video)
        open_image(frames[0])
        return cls(frames, height, width, fps, fit, len(frames))

    def frames(self, start: int = 0) -> Iterator[np.ndarray]:
        """Return uint8 [height, width, 3] from frame `start` on. Each frame is read only when it is asked for."""
        if isinstance(self.video, str):
            return self._of_file(start)
        sizes = [open_image(self.video[0]).size] if self.length else []

        def fitted(frame: Any) -> np.ndarray:
            image = open_image(frame)
            sizes[1:] = [image.size]
            (width, height), size = sizes[0], f"{image.width}x{image.height}"
            require(image.size == sizes[0], f"Its size changed from {width}x{height} to {size}")
            return read_image(image, self.height, self.width, self.fit)

        return map(fitted, itertools.islice(self.video, start, None) if start else self.video)  # Ctrl-C ends no map

    def _of_file(self, start: int) -> Iterator[np.ndarray]:
        yield from iter_clip(self.video, self.height, self.width, self.fps, self.fit, start)
