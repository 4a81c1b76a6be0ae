"""How much a clip moves. Beside a measure of steadiness, it keeps a frozen video from winning."""

import math
from collections.abc import Iterable

import numpy as np
from PIL import Image

from inference.errors import InputError
from inference.evaluation.meter import Meter, measure

FLOW_SIDE = 128
"""Larger frames are shrunk to this shorter side, which bounds the time."""


def motion(frames: Iterable[np.ndarray]) -> float:
    """Return the mean length of the optical flow between neighbouring frames, in pixels a frame at the clip's own size.

    The flow is scikit-image's iterative Lucas-Kanade, on luma. Where there is no texture it finds none.
    """
    return measure(MotionMeter(), frames)


class MotionMeter(Meter):
    """The meter gives every `stride`th frame, from the second on, the mean length of the flow from the frame before."""

    def __init__(self, stride: int = 1) -> None:
        self._stride = stride
        self._before: np.ndarray | None = None
        self._speeds: list[float] = []

    def add(self, frame: np.ndarray, reference: np.ndarray) -> None:
        from skimage.registration import optical_flow_ilk

        luma, scale = _luma(frame)
        if self._before is None or (len(self._speeds) - 1) % self._stride:
            self._speeds.append(math.nan)
        else:
            flow = optical_flow_ilk(self._before, luma, num_warp=3)
            self._speeds.append(scale * float(np.hypot(*flow).mean()))
        self._before = luma

    def finish(self) -> list[float]:
        if len(self._speeds) < 2:
            raise InputError("Motion needs two frames. Give a longer clip.")
        return self._speeds


def _luma(frame: np.ndarray) -> tuple[np.ndarray, float]:
    picture = Image.fromarray(frame).convert("F")
    scale = max(1.0, min(picture.size) / FLOW_SIDE)
    size = round(picture.width / scale), round(picture.height / scale)
    return np.asarray(picture.resize(size, Image.Resampling.BILINEAR)) / 255, scale
