"""How a family describes its DiT's tensors, so that loading and quantising need know nothing else of it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from inference.core.dit import LayeredDiT


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    """The working dtype. Floating-point tensors may be stored in another."""
    parameter: str | None = None
    """Its name in the DiT; None for the tensors of a `LinearSpec`."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class LinearSpec:
    """One of the large linears, which a checkpoint may hold quantised."""

    name: str
    layer: int
    outputs: int
    inputs: int
    module: str
    """Its name in the DiT. Linears that share one are fused, in order."""
    follows_norm: bool
    outermost: bool = False
    """Whether it is in the first layer or the last."""
    bias: bool = False
    """Whether it has one. That is stored in the working dtype, however the weight is."""


class LinearFormat(Protocol):
    """How a checkpoint stores its quantised linears."""

    def covers(self, linear: LinearSpec) -> bool: ...

    def tensors(self, linear: LinearSpec) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """Shape and dtype, by the last part of each tensor's name."""

    def build(self, parts: list[dict[str, Tensor]]) -> nn.Module:
        """One module for the linears that are fused, given each one's tensors."""


@dataclass(frozen=True)
class Stored:
    """A tensor as its file's header has it."""

    file: Path
    shape: tuple[int, ...]
    dtype: str
    """As safetensors spells it: BF16, F32, F8_E4M3."""


class TensorSource(Protocol):
    """A checkpoint that has been opened, and not yet read."""

    folder: Path
    paths: list[Path]
    metadata: dict[str, str]
    stored: dict[str, Stored]

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        """To keep."""

    def borrow(self, name: str, dtype: torch.dtype) -> Tensor:
        """To drop soon."""


class Layout:
    """A DiT's tensors under their names in its files. A family writes the first four methods."""

    layers: int

    def empty(self, dtype: torch.dtype) -> LayeredDiT:
        """Called on the meta device."""
        raise NotImplementedError

    def outer_tensors(self, dtype: torch.dtype) -> Iterator[TensorSpec]:
        raise NotImplementedError

    def small_tensors(self, layer: int, dtype: torch.dtype) -> Iterator[TensorSpec]:
        """All of a layer's but the weights and biases of its `linears`."""
        raise NotImplementedError

    def linears(self, layer: int) -> Iterator[LinearSpec]:
        raise NotImplementedError

    def describe(self, stored: Mapping[str, Stored]) -> str:
        """What a checkpoint that does not match seems to be."""
        return "another model's checkpoint"

    def fused(self, layers: Sequence[int] | None = None) -> Iterator[list[LinearSpec]]:
        """The linears of each large module."""
        for layer in range(self.layers) if layers is None else layers:
            yield from (list(group) for _, group in groupby(self.linears(layer), lambda linear: linear.module))

    def layer_tensors(self, layer: int, dtype: torch.dtype, quantised: LinearFormat | None) -> list[TensorSpec]:
        specs = list(self.small_tensors(layer, dtype))
        for linear in self.linears(layer):
            plain: dict[str, tuple[tuple[int, ...], torch.dtype]] = {"weight": ((linear.outputs, linear.inputs), dtype)}
            tensors = quantised.tensors(linear) if quantised and quantised.covers(linear) else plain
            if linear.bias:
                tensors = tensors | {"bias": ((linear.outputs,), dtype)}
            specs += [TensorSpec(f"{linear.name}.{part}", *described) for part, described in tensors.items()]
        return specs

    def tensors(self, dtype: torch.dtype, quantised: LinearFormat | None = None) -> list[TensorSpec]:
        layers = (self.layer_tensors(layer, dtype, quantised) for layer in range(self.layers))
        return [*self.outer_tensors(dtype), *(spec for specs in layers for spec in specs)]
