"""Modules that `compile=` can turn into fused kernels."""

from typing import Any, Protocol

from torch import Tensor, nn


class Runner(Protocol):
    def run(self, module: "Fusable", *inputs: Tensor) -> Any:
        """What `module.compute` gives."""


class Fusable(nn.Module):
    """Arithmetic that compiles to one graph. A subclass writes `compute`, a pure function of tensors, as `forward`."""

    fusion: Runner | None = None
    """What runs it compiled; None runs it eagerly."""

    def compute(self, *inputs: Any, **named: Any) -> Any:
        raise NotImplementedError

    def forward(self, *inputs: Tensor) -> Any:
        return self.compute(*inputs) if self.fusion is None else self.fusion.run(self, *inputs)
