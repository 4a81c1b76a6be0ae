"""The gated delta rule (Gated DeltaNet, arXiv 2412.06464), in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK_TOKENS = 128


def gating(
    a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, sharpness: float = 1.0, threshold: float = 20.0
) -> tuple[Tensor, Tensor]:
    """Return the log decay g and the writing strength β, in fp32 whatever comes in.

    The softplus is log(1 + e^(γz)) / γ, with γ the `sharpness`, and z itself once γz is over the threshold.
    """
    rate = F.softplus(a.float() + dt_bias.float(), sharpness, threshold)
    return -a_log.float().exp() * rate, b.float().sigmoid()


def fold(state: Tensor, keys: Tensor, values: Tensor, g: Tensor, beta: Tensor, block: int = BLOCK_TOKENS) -> Tensor:
    """Apply S <- e^g (I - β k kᵀ) S + β k vᵀ for each token in turn, a block of tokens at a time.

    `state` is [heads, size, size], the unit `keys` and the `values` [heads, tokens, size], the gates [heads, tokens].
    """
    for k, v, log_decay, strength in zip(*(x.split(block, dim=1) for x in (keys, values, g, beta)), strict=True):
        # Token t adds k uᵀ, where u is β times its value's error after the tokens before it: a triangular system.
        since_start = log_decay.cumsum(1)[..., None]
        between = log_decay[..., None].expand(-1, -1, k.shape[1]).tril(-1).cumsum(1).exp()
        coupling = (strength[..., None] * between * (k @ k.mT)).tril(-1)
        errors = strength[..., None] * (v - since_start.exp() * (k @ state))
        written = torch.linalg.solve_triangular(coupling, errors, upper=False, unitriangular=True)
        state = since_start[:, -1:].exp() * state + (k * between[:, -1, :, None]).mT @ written
    return state
