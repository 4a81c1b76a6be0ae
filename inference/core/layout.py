"""A family's description of its DiT's tensors, which is all that loading and quantising need to know of it."""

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
    """A tensor that a checkpoint must hold, under the name that it has in the files."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    """The working dtype. Floating-point tensors may be stored in another."""
    parameter: str | None = None
    """The tensor's name in the DiT, or None for the tensors of a `LinearSpec`."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def weight_and_bias(name: str, module: str, shape: tuple[int, ...], dtype: torch.dtype) -> Iterator[TensorSpec]:
    """Yield the two tensors of the DiT's `module`, which the files call `name`. `shape` is the weight's."""
    yield TensorSpec(f"{name}.weight", shape, dtype, f"{module}.weight")
    yield TensorSpec(f"{name}.bias", shape[:1], dtype, f"{module}.bias")


@dataclass(frozen=True)
class LinearSpec:
    """One of the large linears, which a checkpoint may hold quantised."""

    name: str
    layer: int
    outputs: int
    inputs: int
    module: str
    """The linear's name in the DiT. Linears that share a name are fused, in order."""
    follows_norm: bool
    outermost: bool = False
    """Whether it is in the first layer or the last."""
    bias: bool = False
    """Whether the linear has a bias. A bias is stored in the working dtype even if the weight is quantised."""


class LinearFormat(Protocol):
    """The format in which a checkpoint stores its quantised linears."""

    def covers(self, linear: LinearSpec) -> bool:
        """Return whether this linear is stored quantised."""

    def tensors(self, linear: LinearSpec) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """Return the shape and dtype of each of the linear's tensors, keyed by the last part of its name."""

    def build(self, parts: list[dict[str, Tensor]]) -> nn.Module:
        """Return one module for the linears that are fused, given each one's tensors."""


@dataclass(frozen=True)
class Stored:
    """A tensor as its file's header has it."""

    shape: tuple[int, ...]
    dtype: str
    """The dtype as safetensors spells it, such as BF16, F32 or F8_E4M3."""


class TensorSource(Protocol):
    """A checkpoint that has been opened, and not yet read."""

    folder: Path
    paths: list[Path]
    metadata: dict[str, str]
    """What the files say besides their tensors, such as a LoRA's alphas. It is fingerprinted with them."""
    stored: dict[str, Stored]

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return a tensor that the caller may keep."""

    def borrow(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return a tensor that may be a view of the mapped file. Drop it soon, since that ends the mapping."""


class Layout:
    """A DiT's tensors under their names in its files. A family writes the first four methods."""

    layers: int

    def empty(self, dtype: torch.dtype) -> LayeredDiT:
        """Return the DiT without its weights. This is called on the meta device."""
        raise NotImplementedError

    def outer_tensors(self, dtype: torch.dtype) -> Iterator[TensorSpec]:
        """Yield the tensors that are outside the layers."""
        raise NotImplementedError

    def small_tensors(self, layer: int, dtype: torch.dtype) -> Iterator[TensorSpec]:
        """Yield all of a layer's tensors except the weights and biases of its `linears`."""
        raise NotImplementedError

    def linears(self, layer: int) -> Iterator[LinearSpec]:
        """Yield a layer's large linears. Those that are fused must follow one another."""
        raise NotImplementedError

    def describe(self, stored: Mapping[str, Stored]) -> str:
        """Say what a checkpoint that does not match seems to be, for the error message."""
        return "another model's checkpoint"

    def fused(self, layers: Sequence[int] | None = None) -> Iterator[list[LinearSpec]]:
        """Yield the linears that make up each large module, in these layers or in all."""
        for layer in range(self.layers) if layers is None else layers:
            for _, group in groupby(self.linears(layer), lambda linear: linear.module):
                yield list(group)

    def layer_tensors(self, layer: int, dtype: torch.dtype, quantised: LinearFormat | None) -> list[TensorSpec]:
        """Return all the tensors that a checkpoint in this format holds for one layer."""
        specs = list(self.small_tensors(layer, dtype))
        for linear in self.linears(layer):
            if quantised and quantised.covers(linear):
                tensors = quantised.tensors(linear)
            else:
                tensors = {"weight": ((linear.outputs, linear.inputs), dtype)}
            if linear.bias:
                tensors = tensors | {"bias": ((linear.outputs,), dtype)}
            specs += [TensorSpec(f"{linear.name}.{part}", *described) for part, described in tensors.items()]
        return specs

    def tensors(self, dtype: torch.dtype, quantised: LinearFormat | None = None) -> list[TensorSpec]:
        """Return all the tensors that a checkpoint in this format holds."""
        specs = list(self.outer_tensors(dtype))
        for layer in range(self.layers):
            specs += self.layer_tensors(layer, dtype, quantised)
        return specs
