"""The FP8 linears of the quantised release."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from inference.core.layout import LinearSpec
from inference.core.products import linear as multiply
from inference.quant.blocks import CPU_PRODUCT_VALUES, by_outputs, by_rows
from inference.quant.feedback import ErrorFeedback
from inference.quant.scheme import TINY, InputStatistics, smoothing

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP8_LEAST_NORMAL = 2.0**-6
FP8_CAPABILITY = (8, 9)
HEADROOM = 4.0
"""Activations may reach this multiple of calibration's peak before they saturate. A float format loses little by it."""


def upcast(codes: Tensor) -> Tensor:
    """The bf16 values of e4m3fn bytes, held as int8: move the bits into place, then correct the exponent's bias.

    Several times as fast as the CPU's own cast, and it compiles for cards that have no FP8 type.
    """
    sign_and_magnitude = 0x87F0 - 0x10000
    bits = codes.to(torch.int16).bitwise_left_shift_(4).bitwise_and_(sign_and_magnitude)
    return bits.view(torch.bfloat16).mul_(2.0 ** (127 - 7))


def round_to_fp8(values: Tensor) -> Tensor:
    """bf16 values within ±448, rounded to the nearest e4m3fn ones, of which there are 8 to a power of two."""
    power = (values.view(torch.int16) & 0x7F80).view(torch.bfloat16)
    step = power.clamp_min_(FP8_LEAST_NORMAL).mul_(1 / 8)
    return (values / step).round_().mul_(step)


def multiplies_fp8(device: torch.device) -> bool:
    """Ada, Hopper and later. AMD's cards number themselves otherwise, and most have another FP8."""
    if device.type != "cuda" or torch.version.hip:
        return False
    card = torch.cuda.get_device_properties(device)
    return (card.major, card.minor) >= FP8_CAPABILITY


class Fp8Linear(nn.Module):
    """fp8(x / divisor) Wᵀ · input scale · weight scale. The release's two kinds differ in the divisor only."""

    divisor: Tensor
    input_scale: Tensor
    weight: Tensor
    weight_scale: Tensor

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.register_buffer("weight", tensors["weight"][0].view(torch.int8))
        self.register_buffer("weight_scale", tensors["weight_scale"])
        self.register_buffer("input_scale", tensors["input_scale"][:1].clone())
        self.register_buffer("divisor", tensors.get("smooth_scale", tensors["input_scale"]).flatten())

    def _scaled(self, x: Tensor) -> Tensor:
        return (x.float() / self.divisor).clamp_(-FP8_MAX, FP8_MAX).bfloat16()

    def native_product(self, x: Tensor) -> Tensor:
        rounded = by_rows(self._scaled, x, FP8)
        return torch._scaled_mm(
            rounded, self.weight.view(FP8).T, scale_a=self.input_scale, scale_b=self.weight_scale, out_dtype=x.dtype
        )

    def upcast_product(self, x: Tensor) -> Tensor:
        rounded = by_rows(lambda rows: round_to_fp8(self._scaled(rows)), x, x.dtype)
        scale = self.input_scale * self.weight_scale

        def product(rows: slice) -> Tensor:
            return multiply(rounded, upcast(self.weight[rows]).to(x.dtype)).float().mul_(scale)

        return by_outputs(product, x, len(self.weight), x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        native = multiplies_fp8(x.device) and all(side % 16 == 0 for side in self.weight.shape)
        product = self.native_product if native else self.upcast_product
        return product(x.flatten(0, -2).contiguous()).unflatten(0, x.shape[:-1])


class SideBySide(nn.ModuleList):
    """Linears that cannot share a product, because each scales its input in its own way."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([linear(x) for linear in self], dim=-1)


def _quantise(linear: LinearSpec, weight: Tensor, inputs: InputStatistics) -> dict[str, Tensor]:
    smooth = torch.ones_like(inputs.peak) if linear.follows_norm else smoothing(weight, inputs)
    input_scale = ((inputs.peak / smooth).amax(0, keepdim=True) * HEADROOM / FP8_MAX).clamp_min(TINY)
    weight_scale = ((weight.abs().amax(0) * smooth).amax(0, keepdim=True) / FP8_MAX).clamp_min(TINY)
    factor, divisor = smooth / weight_scale, smooth * input_scale
    feedback = ErrorFeedback(inputs.moments, smooth)

    def nearest(values: Tensor, *_: Tensor) -> Tensor:
        return round_to_fp8(values.clamp(-FP8_MAX, FP8_MAX).bfloat16())

    codes = by_rows(lambda rows: nearest(feedback.adjust(rows * factor, nearest)), weight, FP8, CPU_PRODUCT_VALUES)
    scales = (
        {"input_scale": divisor} if linear.follows_norm else {"input_scale": input_scale, "smooth_scale": divisor[None]}
    )
    return {"weight": codes[None], "weight_scale": weight_scale, **scales}


@dataclass(frozen=True)
class Fp8Format:
    name = "fp8"

    def covers(self, linear: LinearSpec) -> bool:
        return not linear.outermost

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

    def quantise(self, fused: Sequence[LinearSpec], weight: Tensor, inputs: InputStatistics) -> list[dict[str, Tensor]]:
        weights = weight.split([linear.outputs for linear in fused])
        return [_quantise(linear, own, inputs) for linear, own in zip(fused, weights, strict=True)]
