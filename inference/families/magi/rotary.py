"""Rotary positions over frame, row and column."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _coordinates(count: int, scale: float, device: torch.device) -> Tensor:
    centred = torch.arange(count, device=device) - (count - 1) / 2
    return centred / (count - 1) * (count / scale - 1)


def rotary_table(bands: Tensor, first_frame: int, grid: tuple[int, int, int]) -> Tensor:
    """Return the factors [tokens, 2, head size] of a channel and of its partner, for a (frames, rows, columns) grid."""
    frames, rows, columns = grid
    scale = (rows * columns / 256) ** 0.5
    axes = torch.meshgrid(
        torch.arange(first_frame, first_frame + frames, device=bands.device, dtype=torch.float32),
        _coordinates(rows, scale, bands.device),
        _coordinates(columns, scale, bands.device),
        indexing="ij",
    )
    angles = (torch.stack(axes, dim=-1)[..., None] * bands).reshape(-1, 3 * len(bands))
    cos, sin = angles.cos(), angles.sin()
    rest = angles.new_zeros(len(angles), 2 * len(bands))
    return torch.stack([torch.cat([cos, cos, rest + 1], dim=1), torch.cat([-sin, sin, rest], dim=1)], dim=1)


def partners(x: Tensor) -> Tensor:
    """Return x with each channel replaced by the one that it turns with."""
    eighth = x.shape[-1] // 8
    first, second, rest = x.split([3 * eighth, 3 * eighth, 2 * eighth], dim=-1)
    return torch.cat([second, first, rest], dim=-1)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Rotate x [..., tokens, heads, head size] by a table [..., tokens, 2, head size]."""
    own, partner = table.split(1, dim=-2)
    return (x * own).addcmul_(partners(x), partner)


def rotate_normalised(x: Tensor, weight: Tensor, bias: Tensor, eps: float, table: Tensor) -> Tensor:
    """Apply a LayerNorm to x and then `rotate` it, in the weight's dtype."""
    if not torch.compiler.is_compiling():
        return rotate(F.layer_norm(x.to(weight.dtype), weight.shape, weight, bias, eps), table)
    # Partners are taken from the input, so that one kernel does it all. Taken later, they make it store the norm.
    variance, mean = torch.var_mean(x.to(weight.dtype), dim=-1, correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    own, partner = table.split(1, dim=-2)
    turned = (partners(x) - mean) * scale * partners(weight) + partners(bias)
    return ((x - mean) * scale * weight + bias) * own + turned * partner
