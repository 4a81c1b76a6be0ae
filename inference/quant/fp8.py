"""The FP8 linears of the quantised release."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from inference.checkpoint.layout import LinearSpec
from inference.model.shape import DitShape

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


class Fp8Linear(nn.Module):
    """fp8(x / divisor) Wᵀ · input scale · weight scale. The release's two kinds differ in the divisor only."""

    divisor: Tensor
    input_scale: Tensor
    weight: Tensor
    weight_scale: Tensor

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.register_buffer("weight", tensors["weight"][0])
        self.register_buffer("weight_scale", tensors["weight_scale"])
        self.register_buffer("input_scale", tensors["input_scale"][:1])
        self.register_buffer("divisor", tensors.get("smooth_scale", tensors["input_scale"]).flatten())

    def forward(self, x: Tensor) -> Tensor:
        rounded = (x / self.divisor).clamp(-FP8_MAX, FP8_MAX).bfloat16().to(FP8)
        product = F.linear(rounded.float(), self.weight.float())
        return (product * (self.input_scale * self.weight_scale)).to(x.dtype)


class SideBySide(nn.ModuleList):
    """Linears that cannot share a product, because each scales its input in its own way."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([linear(x) for linear in self], dim=-1)


class Fp8Format:
    def covers(self, linear: LinearSpec, shape: DitShape) -> bool:
        return 0 < linear.layer < shape.num_layers - 1

    def tensors(self, linear: LinearSpec) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        scales: dict[str, tuple[int, ...]] = (
            {"input_scale": (linear.inputs,)}
            if linear.follows_norm
            else {"input_scale": (1,), "smooth_scale": (1, linear.inputs)}
        )
        return {
            "weight": ((1, linear.outputs, linear.inputs), FP8),
            "weight_scale": ((1,), torch.float32),
            **{name: (shape, torch.float32) for name, shape in scales.items()},
        }

    def build(self, parts: list[dict[str, Tensor]]) -> nn.Module:
        return SideBySide(map(Fp8Linear, parts)) if len(parts) > 1 else Fp8Linear(parts[0])
