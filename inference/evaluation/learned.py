"""Metrics that run a pretrained network. They run on the CPU, so that they take none of a GPU's memory."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from inference.errors import REASON, refusing, require
from inference.evaluation.meter import Meter, measure

DINO = "facebook/dinov2-small"
DINO_SIDE, DINO_CROP = 256, 224
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DRIFT_STRIDE = 8
LPIPS_SMALLEST_SIDE = 32


def _batch(picture: np.ndarray) -> Tensor:
    return rearrange(torch.tensor(picture, dtype=torch.float32), "h w c -> 1 c h w")


class Lpips:
    """`Lpips()(frames, reference)` is the mean over frames of LPIPS v0.1 on AlexNet (arXiv 1801.03924).

    0 is identical. It needs the extra `lpips`, which downloads AlexNet at first use.
    """

    def __init__(self) -> None:
        # A torchvision built for another torch raises the second.
        with refusing(f"LPIPS cannot be imported: {REASON}. Run pip install '.[lpips]'.", ImportError, RuntimeError):
            import lpips
        problem = f"LPIPS cannot download AlexNet: {REASON}. Run it once with a network."
        # It warns because it calls torchvision by its old argument names.
        with refusing(problem, OSError), warnings.catch_warnings(action="ignore"):
            self.network = lpips.LPIPS(net="alex", verbose=False)

    def meter(self) -> Meter:
        return _LpipsMeter(self.network)

    def __call__(self, frames: Iterable[np.ndarray], reference: Iterable[np.ndarray]) -> float:
        return measure(self.meter(), frames, reference)


class _NetworkMeter(Meter):
    def __init__(self, network: Callable[..., Any]) -> None:
        super().__init__()
        self.network = network


class _LpipsMeter(_NetworkMeter):
    @torch.no_grad()
    def read(self, frame: np.ndarray, reference: np.ndarray) -> float:
        is_large_enough = min(frame.shape[:2]) >= LPIPS_SMALLEST_SIDE
        require(is_large_enough, f"The frames are too small. LPIPS needs {LPIPS_SMALLEST_SIDE} pixels a side.")
        return float(self.network(_batch(frame) / 127.5 - 1, _batch(reference) / 127.5 - 1))


class Drift:
    """`Drift()(frames)` is how far a clip strays from its start, by DINOv2 (arXiv 2304.07193). It needs no reference.

    It is 1 less the cosine between the first frame's class token and a later frame's, averaged over every eighth
    frame and the last. Frames are prepared as DINOv2's own processor does, so only their central square is seen.
    A frozen video scores 0: read it beside `motion`.
    """

    def __init__(self) -> None:
        from transformers import Dinov2Model

        with refusing(f"The metric drift cannot download {DINO}. Run it once with a network.", OSError):
            self.network = Dinov2Model.from_pretrained(DINO)

    def meter(self) -> Meter:
        return _DriftMeter(self.network)

    def __call__(self, frames: Iterable[np.ndarray]) -> float:
        return measure(self.meter(), frames)


class _DriftMeter(_NetworkMeter):
    """Gives a value to every eighth frame after the first, and to the last."""

    @torch.no_grad()
    def _feature(self, frame: np.ndarray) -> Tensor:
        height, width = (DINO_SIDE * side // min(frame.shape[:2]) for side in frame.shape[:2])
        picture = np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC))
        top, left = (height - DINO_CROP) // 2, (width - DINO_CROP) // 2
        square = picture[top : top + DINO_CROP, left : left + DINO_CROP]
        return self.network(_batch((square / 255 - IMAGENET_MEAN) / IMAGENET_STD)).pooler_output

    def _drift(self, frame: np.ndarray) -> float:
        return max(0.0, 1 - float(torch.cosine_similarity(self._feature(frame), self._first)))

    def read(self, frame: np.ndarray, reference: np.ndarray) -> float:
        index, self._last = len(self.readings), frame
        if index == 0:
            self._first = self._feature(frame)
        return self._drift(frame) if index > 0 and index % DRIFT_STRIDE == 0 else math.nan

    def finish(self) -> list[float]:
        require(len(self.readings) >= 2, "Drift needs two frames. Give a longer clip.")
        if math.isnan(self.readings[-1]):
            self.readings[-1] = self._drift(self._last)
        return self.readings
