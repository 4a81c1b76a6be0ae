"""How far a clip is from its reference. Clips are uint8 [frames, H, W, 3], taken one frame at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from inference.errors import InputError

PSNR_CAP = 100.0  # for identical clips, so that means and plots stay finite
SSIM_WINDOW = 11


def psnr(frames: np.ndarray, reference: np.ndarray) -> float:
    """PSNR in dB, from the mean squared error over the whole clip."""
    return psnr_from_errors(frame_errors(frames, reference))


def psnr_by_chunk(frames: np.ndarray, reference: np.ndarray, chunk_frames: int) -> list[float]:
    """The PSNR of each `chunk_frames` frames. The last chunk may be shorter."""
    return chunk_psnr_from_errors(frame_errors(frames, reference), chunk_frames)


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
    return float(
        structural_similarity(
            frame,
            reference,
            data_range=255,
            channel_axis=-1,
            gaussian_weights=True,
            sigma=1.5,
            use_sample_covariance=False,
        )
    )


def psnr_from_errors(errors: Sequence[float]) -> float:
    """`psnr`, given each frame's `frame_error`."""
    error = math.fsum(errors) / len(errors)
    return min(10 * math.log10(255**2 / error), PSNR_CAP) if error else PSNR_CAP


def chunk_psnr_from_errors(errors: Sequence[float], chunk_frames: int) -> list[float]:
    """`psnr_by_chunk`, given each frame's `frame_error`."""
    if chunk_frames < 1:
        raise InputError(f"A chunk of {chunk_frames} frames is empty. Give at least 1.")
    return [psnr_from_errors(errors[i : i + chunk_frames]) for i in range(0, len(errors), chunk_frames)]


def paired_interval(a: ArrayLike, b: ArrayLike | None = None, confidence: float = 0.95) -> tuple[float, float, float]:
    """The mean of a - b (or of `a` alone) and the ends of its Student t interval.

    One sample says nothing about the spread, so both ends are then NaN.
    """
    from scipy.special import stdtrit

    samples = np.asarray(a, dtype=np.float64)
    if b is not None:
        baseline = np.asarray(b, dtype=np.float64)
        if baseline.shape != samples.shape:
            raise InputError(f"Cannot pair {samples.size} values with {baseline.size}. Give as many of each.")
        samples = samples - baseline
    if samples.size == 0:
        raise InputError("There are no values to average. Give at least one.")
    if not 0 < confidence < 1:
        raise InputError(f"confidence={confidence} must lie between 0 and 1, such as 0.95.")
    mean = float(samples.mean())
    if samples.size == 1:
        return mean, math.nan, math.nan
    standard_error = samples.std(ddof=1) / math.sqrt(samples.size)
    half_width = float(stdtrit(samples.size - 1, (1 + confidence) / 2) * standard_error)
    return mean, mean - half_width, mean + half_width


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
    if not seen:
        raise InputError("The clips have no frames. Give uint8 [frames, height, width, 3].")


def frame_errors(frames: np.ndarray, reference: np.ndarray) -> list[float]:
    """Each frame's `frame_error`."""
    _check_clips(frames, reference)
    return [frame_error(a, b) for a, b in zip(frames, reference, strict=True)]


def _check_clips(frames: np.ndarray, reference: np.ndarray) -> None:
    for clip in (frames, reference):
        if clip.dtype != np.uint8 or clip.ndim != 4 or clip.shape[3] != 3 or clip.size == 0:
            raise InputError(f"A clip is {clip.dtype} {clip.shape}. Give uint8 [frames, height, width, 3].")
    if frames.shape != reference.shape:
        raise InputError(
            f"The clip has shape {frames.shape} and its reference {reference.shape}. "
            "Compare clips of the same size and length."
        )
