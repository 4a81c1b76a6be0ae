"""Rounding with error feedback (GPTQ: Frantar et al., 2023), within blocks of input channels.

Each channel's rounding error is made up for by the channels that are correlated with it and not yet rounded. The paper
uses the inputs' whole second-moment matrix; its diagonal blocks are small enough to gather for all layers at once.
"""

from collections.abc import Callable

import torch
from torch import Tensor

DAMPING = 0.01
LAZY_CHANNELS = 16
"""Errors reach the rest of their block after this many channels, in one matrix product."""


class ErrorFeedback:
    def __init__(self, moments: Tensor, smooth: Tensor) -> None:
        """`moments` [blocks, size, size] are those of x, for a linear that is fed x / `smooth`."""
        blocks, size, _ = moments.shape
        device = moments.device
        if device.type == "mps":  # it has no float64, which the inverse needs
            moments, smooth = moments.cpu(), smooth.cpu()
        smooth = smooth.view(blocks, size).double()
        scaled = moments / (smooth[:, :, None] * smooth[:, None])
        power = scaled.diagonal(dim1=1, dim2=2)
        order = power.argsort(dim=1, descending=True, stable=True)
        power += DAMPING * power.mean(1, keepdim=True) + 1e-30
        block = torch.arange(blocks, device=moments.device)[:, None]
        ordered = scaled[block[..., None], order[:, :, None], order[:, None]]
        upper = torch.linalg.cholesky(torch.linalg.inv(ordered), upper=True)
        self.channels = (block * size + order).to(device)
        self.shares = (upper / upper.diagonal(dim1=1, dim2=2)[..., None]).float().to(device)
        """[block, i, j]: how much of the error of the i-th channel to be rounded is taken off the j-th."""

    def adjust(self, weight: Tensor, nearest: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Return weights [rows, inputs] that give less output error than `weight` does, once both are rounded.

        `nearest(values, channels)` rounds values [len(channels), rows] of those input channels.
        """
        values = weight.T.contiguous()[self.channels]
        for start in range(0, values.shape[1], LAZY_CHANNELS):
            end, errors = min(start + LAZY_CHANNELS, values.shape[1]), []
            for i in range(start, end):
                errors.append(values[:, i] - nearest(values[:, i], self.channels[:, i]))
                values[:, i + 1 : end].addcmul_(self.shares[:, i, i + 1 : end, None], errors[-1][:, None], value=-1)
            values[:, end:] -= self.shares[:, start:end, end:].mT @ torch.stack(errors, dim=1)
        return values.flatten(0, 1)[self.channels.flatten().argsort()].T.contiguous()
