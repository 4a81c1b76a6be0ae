"""The decoder of Wan's VAEs, which turns latents into frames piece by piece."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from inference.families.wan.codec import Memory
from inference.families.wan.vae_layers import PAST_FRAMES, Activate, CausalConvolution, ResidualBlock, middle_layers


class DoubleFrames(nn.Module):
    """Makes two frames of each one. The video's first frame stays single, and is no part of the later ones' past."""

    def __init__(self, name: str, source: Any) -> None:
        super().__init__()
        self.convolution, self.bias = CausalConvolution(name, source), source.bias

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        if self.convolution.name not in memory:
            memory[self.convolution.name] = x.new_zeros(PAST_FRAMES * x[0, ..., 0].numel(), x.shape[-1])
            return x
        pairs = self.convolution(x, memory) + self.bias
        return pairs.unflatten(-1, (2, -1)).movedim(-2, 1).flatten(0, 1)


class DoubleSize(nn.Module):
    """Doubles each pixel and convolves, as one transposed convolution that takes 4 products for every 9."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        # Along one axis, a pixel reaches four places in the result: through the last tap, the last two, and so on.
        spread = source.weight.new_tensor([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], dtype=torch.float32)
        weight = torch.einsum("oiyx,ay,bx->ioab", source.weight.float(), spread, spread)
        self.weight = weight.to(source.weight.dtype).contiguous(memory_format=torch.channels_last)
        self.bias = source.bias

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        frames = F.conv_transpose2d(x.permute(0, 3, 1, 2), self.weight, self.bias, stride=2, padding=1)
        return frames.permute(0, 2, 3, 1)


def _add_shortcut(result: Tensor, stage_input: Tensor) -> None:
    """Add a stage's input to its result, which has twice the height and width.

    An input with twice the channels gives them by turns to the even and the odd rows.
    """
    doubled = result.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
    doubled += rearrange(stage_input, "f h w (c y) -> f h y w 1 c", c=result.shape[-1])


class WanDecoder(nn.Module):
    """Turns latent frames into pixel frames. The `AutoencoderKLWan` must be on its device and in its dtype already."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        source, self.project = network.decoder, network.post_quant_conv
        self.first, self.first_bias = CausalConvolution("first", source.conv_in), source.conv_in.bias
        layers = middle_layers(source.mid_block)
        self.patch_size = network.config.patch_size or 1
        self.shortcuts: set[int] = set()
        """The first layer of each stage whose input is added to its result, as in Wan 2.2's VAE."""
        for level, block in enumerate(source.up_blocks):
            if getattr(block, "avg_shortcut", None) is not None:
                self.shortcuts.add(len(layers))
            layers += [ResidualBlock(f"{level}.{index}", resnet) for index, resnet in enumerate(block.resnets)]
            for upsampler in (module for module in block.modules() if hasattr(module, "resample")):
                if upsampler.mode == "upsample3d":
                    layers.append(DoubleFrames(f"{level}.time", upsampler.time_conv))
                layers.append(DoubleSize(upsampler.resample[1]))
        self.layers = nn.ModuleList(layers)
        self.last = CausalConvolution("last", source.conv_out, Activate(source.norm_out))
        self.last_bias = source.conv_out.bias

    def _from_layer(
        self, start: int, x: Tensor, memory: Memory, most_frames: int, *carried: Tensor
    ) -> Iterator[Tensor]:
        """Go depth first, so that only so many frames at a time are at the full size.

        Inside a stage that has a shortcut, its input is `carried` along, with a frame for each of `x`.
        """
        for index in range(start, len(self.layers)):
            layer = self.layers[index]
            if index in self.shortcuts:
                carried = (x,)
            x = layer(x, memory)
            if carried and isinstance(layer, DoubleFrames):
                carried = (carried[0].repeat_interleave(len(x) // len(carried[0]), dim=0),)
            elif carried and isinstance(layer, DoubleSize):
                _add_shortcut(x, *carried)
                carried = ()
            if len(x) > most_frames:
                for frames, *rest in zip(*(whole.split(most_frames) for whole in (x, *carried)), strict=True):
                    yield from self._from_layer(index + 1, frames, memory, most_frames, *rest)
                return
        patches = self.last(x, memory) + self.last_bias
        yield rearrange(patches, "f h w (rgb x y) -> f (h y) (w x) rgb", x=self.patch_size, y=self.patch_size)

    def forward(self, latents: Tensor, memory: Memory, most_frames: int) -> Iterator[Tensor]:
        """Yield the pixels of latents [frames, rows, columns, channels], in pieces [frames, height, width, 3]."""
        for frame in F.linear(latents, self.project.weight.flatten(1), self.project.bias).split(1):
            yield from self._from_layer(0, self.first(frame, memory) + self.first_bias, memory, most_frames)
