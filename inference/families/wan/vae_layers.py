"""The layers that the encoder and the decoder of Wan's VAEs share, laid out for speed.

They take their weights from diffusers' `AutoencoderKLWan`. Activations are [frames, height, width, channels], the
layout in which convolutions are quickest. All that lies between two convolutions is one `Fusable` step: the first's
bias, the norm, the activation, and the second's past frames.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from inference.attention.dense import batched_attention
from inference.core.dit import Fusable
from inference.families.wan.codec import Memory

PAST_FRAMES = 2
"""A causal convolution also reads so many frames from before its input."""
NORM_EPS = 1e-26
SLAB_VALUES, SLAB_VALUES_ON_GPU = 1 << 18, 1 << 24
"""So many values are activated at a time, unless that is compiled. The temporaries then stay small, and in cache."""


def _normalised(rows: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm(rows, gain.shape, gain, NORM_EPS)


class Activate(Fusable):
    """Applies the norm and the activation, and puts the result behind the past frames' rows."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.gain = nn.Parameter(norm.gamma.flatten(), requires_grad=False)

    def activated(self, rows: Tensor) -> Tensor:
        return F.silu(_normalised(rows, self.gain))

    def compute(self, rows: Tensor, past: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.cat([past, self.activated(rows)])
        slab = (SLAB_VALUES if rows.is_cpu else SLAB_VALUES_ON_GPU) // rows.shape[1]
        padded = rows.new_empty(len(past) + len(rows), rows.shape[1])
        padded[: len(past)] = past
        for start in range(0, len(rows), slab):
            padded[len(past) + start :][:slab] = self.activated(rows[start : start + slab])
        return padded


class AddAndActivate(Activate):
    """Adds the bias of the convolution before it, and then does as `Activate` does.

    It is a class of its own because PyTorch compiles only eight graphs of one function, and each width takes some.
    """

    def __init__(self, norm: Any, bias: Tensor) -> None:
        super().__init__(norm)
        self.bias = bias

    def activated(self, rows: Tensor) -> Tensor:
        return super().activated(rows + self.bias)

    def compute(self, rows: Tensor, past: Tensor) -> Tensor:
        return super().compute(rows, past)


class AddResidual(Fusable):
    """Adds a block's input and its last convolution's bias to that convolution's result."""

    def __init__(self, bias: Tensor) -> None:
        super().__init__()
        self.bias = bias

    def compute(self, rows: Tensor, residual: Tensor) -> Tensor:
        return rows.add(residual).add_(self.bias)


class CausalConvolution(nn.Module):
    """A convolution over time and space that remembers its last input frames. The caller adds its bias."""

    def __init__(self, name: str, source: Any, activate: Activate | None = None) -> None:
        super().__init__()
        self.name, self.activate = name, activate
        # The source gives up its own, so that the decoder's weights are never in memory twice.
        self.weight = nn.Buffer(source.weight.detach().contiguous(memory_format=torch.channels_last_3d))
        source.weight = None
        self.padding = 0, self.weight.shape[3] // 2, self.weight.shape[4] // 2

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        _, height, width, channels = x.shape
        past = memory.get(self.name)
        if past is None:
            past = x.new_zeros(PAST_FRAMES * height * width, channels)
        rows = x.reshape(-1, channels)
        padded = torch.cat([past, rows]) if self.activate is None else self.activate(rows, past)
        memory[self.name] = padded[-len(past) :].clone()
        video = padded.view(1, -1, height, width, channels).permute(0, 4, 1, 2, 3)
        return F.conv3d(video, self.weight, padding=self.padding)[0].permute(1, 2, 3, 0)


class ResidualBlock(nn.Module):
    def __init__(self, name: str, source: Any) -> None:
        super().__init__()
        self.first = CausalConvolution(f"{name}.1", source.conv1, Activate(source.norm1))
        self.second = CausalConvolution(f"{name}.2", source.conv2, AddAndActivate(source.norm2, source.conv1.bias))
        self.add = AddResidual(source.conv2.bias)
        self.shortcut = None if isinstance(source.conv_shortcut, nn.Identity) else source.conv_shortcut

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        result = self.second(self.first(x, memory), memory)
        if self.shortcut is not None:
            x = F.linear(x, self.shortcut.weight.flatten(1), self.shortcut.bias)
        return self.add(result.flatten(0, 2), x.flatten(0, 2)).view(result.shape)


class FrameAttention(nn.Module):
    """Attention with one head, among the pixels of each frame."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.gain, self.qkv, self.out = nn.Buffer(source.norm.gamma.detach().flatten()), source.to_qkv, source.proj

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        pixels = _normalised(x.flatten(1, 2)[:, None], self.gain)
        queries, keys, values = F.linear(pixels, self.qkv.weight.flatten(1), self.qkv.bias).chunk(3, dim=-1)
        attended = batched_attention(queries, keys, values)
        return x + F.linear(attended, self.out.weight.flatten(1), self.out.bias).view(x.shape)


def middle_layers(source: Any) -> list[nn.Module]:
    """Return the layers that work at the latents' own size, which are alike in both halves of the VAE."""
    before, after = source.resnets
    return [ResidualBlock("before", before), FrameAttention(source.attentions[0]), ResidualBlock("after", after)]
