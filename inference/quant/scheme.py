"""What the schemes share: the statistics that calibration gives them, and SmoothQuant's scaling."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from inference.checkpoint.layout import LinearFormat, LinearSpec

TINY = 1e-12
"""The least scale, which keeps rows of zeros finite."""
QUIETEST = 1e-3
"""A channel counts as at least this share of the mean one: it may wake on prompts that calibration did not see."""


class InputStatistics(NamedTuple):
    """For each input channel of a linear, over all the calibration tokens."""

    peak: Tensor
    mean_square: Tensor


class Scheme(LinearFormat, Protocol):
    @property
    def name(self) -> str: ...

    def quantise(self, fused: Sequence[LinearSpec], weight: Tensor, inputs: InputStatistics) -> list[dict[str, Tensor]]:
        """The tensors of linears that share their input, from their weights stacked as [outputs, inputs]."""


def floored(sizes: Tensor) -> Tensor:
    return sizes.clamp_min(QUIETEST * sizes.mean() + TINY)


def smoothing(weight: Tensor, inputs: InputStatistics) -> Tensor:
    """SmoothQuant (Xiao et al., 2023) at α = 0.5: divide x by this and multiply W by it, and their peaks match."""
    return (floored(inputs.peak) / floored(weight.abs().amax(0).float())).sqrt()


def split(fused: Sequence[LinearSpec], by_row: dict[str, Tensor], shared: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Each linear's own rows, and its copy of what they share."""
    rows = zip(*(tensor.split([linear.outputs for linear in fused]) for tensor in by_row.values()), strict=True)
    return [dict(zip(by_row, own, strict=True)) | {key: value.clone() for key, value in shared.items()} for own in rows]


def stacked(parts: Sequence[dict[str, Tensor]], name: str) -> Tensor:
    """A lone tensor is not copied, so it can stay a view of its file."""
    return torch.cat([part[name] for part in parts]) if len(parts) > 1 else parts[0][name]
