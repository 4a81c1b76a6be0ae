"""Metrics that run a pretrained network. They run on the CPU, so that they take none of a GPU's memory."""

import statistics
import warnings
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from inference.errors import InputError
from inference.evaluation.metrics import frame_pairs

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
        try:
            import lpips
        except (ImportError, RuntimeError) as error:  # a torchvision built for another torch raises the second
            raise InputError(f"LPIPS cannot be imported: {error}. Run pip install '.[lpips]'.") from error
        try:
            with warnings.catch_warnings(action="ignore"):  # it calls torchvision by its old argument names
                self.network = lpips.LPIPS(net="alex", verbose=False)
        except OSError as error:
            raise InputError(f"LPIPS cannot download AlexNet: {error}. Run it once with a network.") from error

    @torch.no_grad()
    def __call__(self, frames: Iterable[np.ndarray], reference: Iterable[np.ndarray]) -> float:
        distances = []
        for pair in frame_pairs(frames, reference):
            if min(pair[0].shape[:2]) < LPIPS_SMALLEST_SIDE:
                raise InputError(f"The frames are too small. LPIPS needs {LPIPS_SMALLEST_SIDE} pixels a side.")
            distances.append(float(self.network(*(_batch(frame) / 127.5 - 1 for frame in pair))))
        return statistics.fmean(distances)


class Drift:
    """`Drift()(frames)` is how far a clip strays from its start, by DINOv2 (arXiv 2304.07193). It needs no reference.

    It is 1 less the cosine between the first frame's class token and a later frame's, averaged over every eighth
    frame and the last. Frames are prepared as DINOv2's own processor does, so only their central square is seen.
    A frozen video scores 0: read it beside `motion`.
    """

    def __init__(self) -> None:
        from transformers import Dinov2Model

        try:
            self.network = Dinov2Model.from_pretrained(DINO)
        except OSError as error:
            raise InputError(f"The metric drift cannot download {DINO}. Run it once with a network.") from error

    @torch.no_grad()
    def _feature(self, frame: np.ndarray) -> Tensor:
        height, width = (DINO_SIDE * side // min(frame.shape[:2]) for side in frame.shape[:2])
        picture = np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC))
        top, left = (height - DINO_CROP) // 2, (width - DINO_CROP) // 2
        square = picture[top : top + DINO_CROP, left : left + DINO_CROP]
        return self.network(_batch((square / 255 - IMAGENET_MEAN) / IMAGENET_STD)).pooler_output

    def __call__(self, frames: Iterable[np.ndarray]) -> float:
        features = [self._feature(frame) for frame in _sampled(frames)]
        if len(features) < 2:
            raise InputError("Drift needs two frames. Give a longer clip.")
        return float((1 - torch.cosine_similarity(torch.cat(features[1:]), features[0])).clamp(min=0).mean())


def _sampled(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    skipped = None
    for index, frame in enumerate(frames):
        skipped = frame if index % DRIFT_STRIDE else None
        if skipped is None:
            yield frame
    if skipped is not None:
        yield skipped
