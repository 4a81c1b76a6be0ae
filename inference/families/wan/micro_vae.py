"""micro_wan's autoencoder: a linear encoder, and TAEHV's decoder at a small width."""

from collections.abc import Iterator
from pathlib import Path

import torch
from einops import rearrange
from torch import Tensor, nn

from inference.checkpoint.locate import local
from inference.core.components import CodecFootprint, EncodingFootprint, StreamEncoder
from inference.core.settings import Settings, require_dtype
from inference.errors import require_whole
from inference.families.wan.codec import CausalCodec, Memory
from inference.families.wan.shape import WAN_21_CODEC
from inference.families.wan.taehv import LATENT_CHANNELS, LEADING_FRAMES, TinyDecoder
from inference.families.wan.tiny_vae import decoder_footprint, read_network, weight_bytes

KEY = "model.vae.path"
DECODER_WIDTHS = (48, 32, 16, 16)
GROUP_FRAMES = WAN_21_CODEC.time_factor
"""The frames that one latent frame stands for."""
PATCH = WAN_21_CODEC.space_factor


def as_patches(frames: Tensor) -> Tensor:
    """Turn [4 groups, height, width, 3], from 0 to 255, into [groups, rows, columns, values of a patch] near 0."""
    pattern = "(groups f) (h p) (w q) rgb -> groups h w (f p q rgb)"
    return rearrange(frames, pattern, f=GROUP_FRAMES, p=PATCH, q=PATCH) / 64 - 2


class Encoder(nn.Linear):
    """Projects each patch of four frames on its principal components, so it is causal and has no state."""

    def __init__(self) -> None:
        super().__init__(GROUP_FRAMES * PATCH * PATCH * 3, LATENT_CHANNELS)

    def forward(self, frames: Tensor) -> Tensor:
        """Turn [4 groups, height, width, 3], from 0 to 255, into [groups, 16, rows, columns]."""
        return super().forward(as_patches(frames)).permute(0, 3, 1, 2)


class Autoencoder(nn.Module):
    """The encoder and the decoder. Their latents already have a mean of 0 and a mean square of 1."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = Encoder(), TinyDecoder(DECODER_WIDTHS)


class MicroVAE(CausalCodec):
    """The `Autoencoder` in a file. It is so small that it loads at once.

    `tile_batch` latent frames go through the decoder at a time.
    """

    sizes = WAN_21_CODEC

    def __init__(self, path: str, dtype: str = "float32", tile_batch: int = 1) -> None:
        self.file = local(path, KEY)
        require_dtype("model.vae.dtype", dtype)
        require_whole("model.vae.tile_batch", tile_batch, 1, 4)
        self.dtype, self.tile_batch = getattr(torch, dtype), tile_batch
        self.network = read_network(Autoencoder, self.file, "", self.dtype, KEY, "micro_wan's codec.pth")

    @property
    def folder(self) -> Path:
        return self.file

    @staticmethod
    def footprint(settings: Settings) -> CodecFootprint:
        dtype = settings.model.vae.get("dtype", "float32")
        require_dtype("model.vae.dtype", dtype)
        values = settings.geometry.chunk_pixel_frames * settings.height * settings.width * 3
        encoder, scratch = weight_bytes(Encoder, dtype), 3 * values * getattr(torch, dtype).itemsize
        restyling = EncodingFootprint(encoder, scratch, flops=2 * values * LATENT_CHANNELS)
        return decoder_footprint(DECODER_WIDTHS, settings, dtype)._replace(encoder=encoder, restyling=restyling)

    @torch.no_grad()
    def encode(self, frames: Tensor, memory: Memory | None = None) -> Tensor:
        """Encode a video from its start, or from where `memory` left off. An incomplete last group is left out."""
        padded = torch.cat([frames[:1].expand(0 if memory else LEADING_FRAMES, -1, -1, -1), frames])
        if memory is not None:
            memory["has begun"] = torch.tensor(True)
        whole_groups = padded[: len(padded) // GROUP_FRAMES * GROUP_FRAMES]
        latents = self.network.encoder.to(frames.device)(whole_groups.to(self.dtype))
        return rearrange(latents, "f c h w -> c f h w").float().contiguous()

    def stream_encoder(self, device: torch.device) -> StreamEncoder:
        return StreamEncoder(self.encode)

    def pixels(self, latents: Tensor, memory: Memory) -> Iterator[Tensor]:
        return self.network.decoder.pixels(latents, memory, self.tile_batch)
