"""The encoder of Wan's VAEs, which turns frames into latents piece by piece."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from inference.families.wan.codec import Memory
from inference.families.wan.vae_layers import Activate, CausalConvolution, FrameAttention, ResidualBlock, middle_layers


class Halve(nn.Module):
    """Halves the height and the width, and in some stages the frames. The video's first frame stays as it is."""

    def __init__(self, name: str, source: Any) -> None:
        super().__init__()
        self.name, self.in_space = name, source.resample.to(memory_format=torch.channels_last)
        self.in_time = getattr(source, "time_conv", None)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        x = self.in_space(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        if self.in_time is None:
            return x
        past, memory[self.name] = memory.get(self.name), x[-1:].clone()
        if past is None:
            return x
        video = torch.cat([past, x])[None].permute(0, 4, 1, 2, 3)
        return F.conv3d(video, self.in_time.weight, self.in_time.bias, stride=(2, 1, 1))[0].permute(1, 2, 3, 0)


class Stage(nn.Module):
    """A stage of Wan 2.2's encoder, which adds averages of its input to its result."""

    def __init__(self, name: str, source: Any) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_layers(name, [*source.resnets, source.downsampler]))
        self.time_factor, self.space_factor = source.avg_shortcut.factor_t, source.avg_shortcut.factor_s

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        result = x
        for layer in self.layers:
            result = layer(result, memory)
        if len(x) % self.time_factor:  # the video's first frame is averaged with zeros
            x = torch.cat([torch.zeros_like(x), x])
        factors = {"t": self.time_factor, "y": self.space_factor, "x": self.space_factor}
        folded = rearrange(x, "(f t) (h y) (w x) c -> f h w (c t y x)", **factors)
        return result + folded.view(*result.shape, -1).mean(-1)


def _layers(prefix: str, sources: list[Any]) -> list[nn.Module]:
    """Return our layer for each of diffusers' modules."""
    layers: list[nn.Module] = []
    for index, source in enumerate(sources):
        name = f"{prefix}.{index}"
        if hasattr(source, "avg_shortcut"):
            layers.append(Stage(name, source))
        elif hasattr(source, "resample"):
            layers.append(Halve(name, source))
        elif hasattr(source, "to_qkv"):
            layers.append(FrameAttention(source))
        elif source is not None:
            layers.append(ResidualBlock(name, source))
    return layers


class WanEncoder(nn.Module):
    """Turns pixel frames into the means of their latents. The `AutoencoderKLWan` must be in its dtype already."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        source, self.project, self.patch_size = network.encoder, network.quant_conv, network.config.patch_size or 1
        self.first, self.first_bias = CausalConvolution("first", source.conv_in), source.conv_in.bias
        self.layers = nn.ModuleList(_layers("down", source.down_blocks) + middle_layers(source.mid_block))
        self.last = CausalConvolution("last", source.conv_out, Activate(source.norm_out))
        self.last_bias = source.conv_out.bias

    def forward(self, frames: Tensor, memory: Memory) -> Tensor:
        """Return the latent frame [1, rows, columns, channels] of a video's first frame, or of its next four."""
        patches = rearrange(frames, "f (h y) (w x) rgb -> f h w (rgb x y)", x=self.patch_size, y=self.patch_size)
        x = self.first(patches, memory) + self.first_bias
        for layer in self.layers:
            x = layer(x, memory)
        moments = F.linear(self.last(x, memory) + self.last_bias, self.project.weight.flatten(1), self.project.bias)
        return moments.chunk(2, dim=-1)[0]
