"""UniPC (Zhao et al., arXiv 2302.04867) of order 2 for a flow, as diffusers' SkyReels-V2 pipelines run it.

Its whole memory is a block's last two predictions of the finished latent, so a saved state holds only tensors.
"""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from inference.families.wan.settings import NOISIEST

ALMOST_ALL_NOISE = 1 - 1e-6
"""The first level is below 1, so that its ratio of signal to noise has a logarithm."""


def _shifted(steps: int, shift: float) -> np.ndarray:
    even = np.linspace(1, 1 / NOISIEST, steps + 1)[:-1]
    return np.minimum(shift * even / (1 + (shift - 1) * even), ALMOST_ALL_NOISE)


def noise_levels(steps: int, shift: float) -> list[float]:
    """Return the share of noise at each step, and 0 after the last. They are fp32 values, as in diffusers."""
    return [*_shifted(steps, shift).astype(np.float32).tolist(), 0.0]


def model_times(steps: int, shift: float) -> list[int]:
    """Return the whole number that the transformer is told at each step."""
    return (NOISIEST * _shifted(steps, shift)).astype(int).tolist()


def _log_step(start: float, end: float) -> float:
    """Return the rise in log(signal / noise) from one level of noise to another."""
    return math.log((1 - end) / end) - math.log((1 - start) / start)


def _correction(levels: Sequence[float], step: int, predictions: Sequence[Tensor]) -> Tensor:
    """Return what the step before this one missed, now that the prediction at its end is known."""
    size = _log_step(levels[step - 1], levels[step])
    decay = math.expm1(-size)
    gain, newest_change = -decay * (1 - levels[step]), predictions[-1] - predictions[-2]
    if len(predictions) == 2:
        return gain / 2 * newest_change
    ratio = _log_step(levels[step - 1], levels[step - 2]) / size
    first_moment = -decay / size - 1
    second_moment = 2 * (-first_moment / size - 0.5)
    older_weight = (first_moment - second_moment) / decay / (1 - ratio)
    newest_weight = first_moment / decay - older_weight
    older_change = (predictions[-3] - predictions[-2]) / ratio
    return gain * ((older_weight - 0.5) * older_change + newest_weight * newest_change)


def unipc_step(levels: Sequence[float], step: int, latent: Tensor, predictions: Sequence[Tensor]) -> Tensor:
    """Return the latent after this step. `predictions` are this step's and up to two earlier ones, oldest first."""
    now, after, target = levels[step], levels[step + 1], predictions[-1]
    if after == 0:
        return target
    if step == 1:
        # diffusers' pipeline overwrites the starting latent that its corrector kept, so the first step is made twice.
        latent = predictions[0].lerp(latent, now / levels[0])
    if step:
        latent = latent + _correction(levels, step, predictions)
        ratio = _log_step(now, after) / _log_step(levels[step - 1], now)
        target = target + ratio / 2 * (predictions[-1] - predictions[-2])
    return target.lerp(latent, after / now)
