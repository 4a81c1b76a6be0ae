"""Rotary positions over frame, row and column."""

import torch
from torch import Tensor


def _coordinates(count: int, scale: float, device: torch.device) -> Tensor:
    centred = torch.arange(count, device=device) - (count - 1) / 2
    return centred / (count - 1) * (count / scale - 1)


def rotary_table(bands: Tensor, first_frame: int, grid: tuple[int, int, int]) -> Tensor:
    """[tokens, 2, head size]: the factors of a channel and of its partner, for a (frames, rows, columns) grid."""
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


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """x is [..., tokens, heads, head size] and table [..., tokens, 2, head size]."""
    eighth = x.shape[-1] // 8
    first, second, rest = x.split([3 * eighth, 3 * eighth, 2 * eighth], dim=-1)
    own, partner = table.split(1, dim=-2)
    return (x * own).addcmul_(torch.cat([second, first, rest], dim=-1), partner)
