"""How a family describes its DiT's tensors, so that loading and quantising need know nothing else of it."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from inference.families.magi.shape import DitShape


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    """The working dtype. Floating-point tensors may be stored in another."""
    parameter: str | None = None
    """Its name in `MagiDiT`; None for the tensors of a `LinearSpec`."""


@dataclass(frozen=True)
class LinearSpec:
    """One of the large linears, which a checkpoint may hold quantised."""

    name: str
    layer: int
    outputs: int
    inputs: int
    module: str
    """Its name in `MagiDiT`. Linears that share one are fused, in order."""
    follows_norm: bool


class LinearFormat(Protocol):
    """How a checkpoint stores its quantised linears."""

    def covers(self, linear: LinearSpec, shape: DitShape) -> bool: ...

    def tensors(self, linear: LinearSpec) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """Shape and dtype, by the last part of each tensor's name."""

    def build(self, parts: list[dict[str, Tensor]]) -> nn.Module:
        """One module for the linears that are fused, given each one's tensors."""
