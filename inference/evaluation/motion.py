"""How much a clip moves. Beside a measure of steadiness, it keeps a frozen video from winning."""

import itertools
import statistics
from collections.abc import Iterable

import numpy as np
from PIL import Image

from inference.errors import InputError

FLOW_SIDE = 128
"""Larger frames are shrunk to this shorter side, which bounds the time."""


def motion(frames: Iterable[np.ndarray]) -> float:
    """The mean length of the optical flow between neighbouring frames, in pixels a frame at the clip's own size.

    The flow is scikit-image's iterative Lucas-Kanade, on luma. Where there is no texture it finds none.
    """
    from skimage.registration import optical_flow_ilk

    speeds = []
    for (before, scale), (after, _) in itertools.pairwise(map(_luma, frames)):
        speeds.append(scale * float(np.hypot(*optical_flow_ilk(before, after, num_warp=3)).mean()))
    if not speeds:
        raise InputError("Motion needs two frames. Give a longer clip.")
    return statistics.fmean(speeds)


def _luma(frame: np.ndarray) -> tuple[np.ndarray, float]:
    picture = Image.fromarray(frame).convert("F")
    scale = max(1.0, min(picture.size) / FLOW_SIDE)
    size = round(picture.width / scale), round(picture.height / scale)
    return np.asarray(picture.resize(size, Image.Resampling.BILINEAR)) / 255, scale
