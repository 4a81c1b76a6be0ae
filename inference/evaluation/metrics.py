"""How far a clip is from its reference. Clips are uint8 [frames, H, W, 3], taken one frame at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from inference.errors import InputError, require

PSNR_CAP = 100.0  # for identical clips, so that means and plots stay finite
SSIM_WINDOW = 11


def psnr(frames: np.ndarray, reference: np.ndarray) -> float:
    """PSNR in dB, from the mean squared error over the whole clip."""
    return psnr_from_errors(frame_errors(frames, reference))


def ssim(frames: np.ndarray, reference: np.ndarray) -> float:
    """The mean of `frame_ssim` over the clip."""
    _check_clips(frames, reference)
    return float(np.mean([frame_ssim(a, b) for a, b in zip(frames, reference, strict=True)]))


def frame_error(frame: np.ndarray, reference: np.ndarray) -> float:
    """The mean squared error of one frame, in 8-bit levels."""
    return float(np.square(np.subtract(frame, reference, dtype=np.int32)).mean())


def frame_ssim(frame: np.ndarray, reference: np.ndarray) -> float:
    """scikit-image's SSIM with a Gaussian window of σ = 1.5, averaged over the colour channels."""
    from skimage.metrics import structural_similarity

    height, width = frame.shape[:2]
    if min(height, width) < SSIM_WINDOW:
        raise InputError(f"Frames of {width}x{height} are too small. SSIM needs {SSIM_WINDOW} pixels a side.")
    window = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    return float(structural_similarity(frame, reference, data_range=255, channel_axis=-1, **window))


def psnr_from_errors(errors: Sequence[float]) -> float:
    """`psnr`, given each frame's `frame_error`."""
    error = math.fsum(errors) / len(errors)
    return min(10 * math.log10(255**2 / error), PSNR_CAP) if error else PSNR_CAP


def chunk_psnr_from_errors(errors: Sequence[float], chunk_frames: int) -> list[float]:
    """Return the PSNR of each `chunk_frames` frames, given their `frame_error`. The last chunk may be shorter."""
    require(chunk_frames >= 1, f"A chunk of {chunk_frames} frames is empty. Give at least 1.")
    return [psnr_from_errors(errors[i : i + chunk_frames]) for i in range(0, len(errors), chunk_frames)]


def frame_pairs(
    frames: Iterable[np.ndarray], reference: Iterable[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each frame with its reference, checked as they come, so that clips can be streams."""
    seen = False
    for frame, other in itertools.zip_longest(frames, reference):
        if frame is None or other is None:
            raise InputError("The clip and its reference differ in length. Compare clips of the same length.")
        _check_clips(frame[None], other[None])
        seen = True
        yield frame, other
    require(seen, "The clips have no frames. Give uint8 [frames, height, width, 3].")


def frame_errors(frames: np.ndarray, reference: np.ndarray) -> list[float]:
    """Each frame's `frame_error`."""
    _check_clips(frames, reference)
    return [frame_error(a, b) for a, b in zip(frames, reference, strict=True)]


def _check_clips(frames: np.ndarray, reference: np.ndarray) -> None:
    for clip in (frames, reference):
        is_video = clip.dtype == np.uint8 and clip.ndim == 4 and clip.shape[3] == 3 and clip.size
        require(is_video, f"A clip is {clip.dtype} {clip.shape}. Give uint8 [frames, height, width, 3].")
    shapes = f"The clip has shape {frames.shape} and its reference {reference.shape}"
    require(frames.shape == reference.shape, f"{shapes}. Compare clips of the same size and length.")
