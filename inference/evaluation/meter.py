"""A meter takes a video one frame at a time and keeps few frames, so its memory does not limit the length."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import closing

import numpy as np

from inference.evaluation.metrics import frame_pairs


class Meter(ABC):
    """A meter measures one video. Its metric is the mean of the frames' values."""

    @abstractmethod
    def add(self, frame: np.ndarray, reference: np.ndarray) -> None:
        """Take the next uint8 [height, width, 3] frame. A metric that needs no reference ignores `reference`."""

    @abstractmethod
    def finish(self) -> list[float]:
        """Return a value for each frame that was added. A frame that has no value gets NaN."""

    def close(self) -> None:  # noqa: B027  # most meters hold nothing
        """Release what the meter holds, whether or not it has finished."""


def mean_of_known(values: Iterable[float]) -> float:
    """Return the mean of the finite values, or NaN if there are none."""
    known = [value for value in values if math.isfinite(value)]
    return statistics.fmean(known) if known else math.nan


def measure(meter: Meter, frames: Iterable[np.ndarray], reference: Iterable[np.ndarray] | None = None) -> float:
    """Return the meter's metric for a whole clip."""
    with closing(meter):
        if reference is None:
            for frame in frames:
                meter.add(frame, frame)
        else:
            for frame, other in frame_pairs(frames, reference):
                meter.add(frame, other)
        return mean_of_known(meter.finish())
