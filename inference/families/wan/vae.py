"""Wan 2.1's causal VAE, through diffusers' `AutoencoderKLWan`, with decoding that streams."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from inference.checkpoint.locate import is_remote
from inference.core.components import CodecFootprint, VideoCodec, as_bytes
from inference.core.settings import DTYPES, Settings
from inference.errors import require_choice, require_whole
from inference.families.wan.files import remote_vae, vae_file
from inference.families.wan.shape import SPACE_FACTOR
from inference.families.wan.vae_files import open_vae, vae_config
from inference.support.remote import HubFiles

RELEASED_WIDTH = 96
DECODER_PARAMETERS, ENCODER_PARAMETERS = 73_295_603, 53_596_928
REMEMBERED_FRAMES = 2
"""Of its input, by each causal convolution."""
REMEMBERED_WIDTHS = 44 + 4 * 26 + 16 * 12 + 64 * 7
"""The input channels of the decoder's causal convolutions for each latent pixel, in base widths, by resolution."""
PRODUCTS = 4_992 + 24_448 + 46_080 + 41_472
"""The decoder's multiply-adds for each latent pixel, in squares of the base width, by resolution."""
STAGE_CONVOLUTIONS = 16
"""More than any one stage of the decoder has."""


def _statistics(network: Any, device: torch.device) -> Tensor:
    """Each latent channel's mean and deviation, as [2, channels, 1, 1, 1]."""
    values = torch.tensor([network.config.latents_mean, network.config.latents_std])
    return values.to(device, non_blocking=True)[..., None, None, None]


class DecodingStream:
    """Call it with one video's latents [channels, frames, rows, columns] in turn, for bytes [frames, H, W, 3].

    It keeps the recent inputs of each causal convolution, so the pieces equal the video decoded whole.
    """

    def __init__(self, vae: "WanVAE") -> None:
        self.vae = vae
        self._recent: dict[Any, list[Any]] = defaultdict(lambda: [None] * STAGE_CONVOLUTIONS)

    def __deepcopy__(self, memo: dict[int, Any]) -> "DecodingStream":
        """Return a stream that goes on from here. Kept tensors are replaced but never changed, so both share them."""
        twin = DecodingStream(self.vae)
        twin._recent.update({stage: list(inputs) for stage, inputs in self._recent.items()})
        return twin

    def _convolve(self, convolution: Any, x: Tensor) -> Tensor:
        recent = self._recent[convolution]
        before, last = recent[0], x[:, :, -REMEMBERED_FRAMES:]
        recent[0] = last.clone() if before is None or last.shape[2] > 1 else torch.cat([before[:, :, -1:], last], 2)
        return convolution(x, before)

    def _through(self, stages: list[Any], x: Tensor) -> Iterator[Tensor]:
        """Depth first, so that only `tile_batch` frames at a time are at the full size."""
        decoder = self.vae.network.decoder
        if not stages:
            yield self._convolve(decoder.conv_out, decoder.nonlinearity(decoder.norm_out(x)))
            return
        x = stages[0](x, feat_cache=self._recent[stages[0]], feat_idx=[0])
        for frames in x.split(self.vae.tile_batch, dim=2):
            yield from self._through(stages[1:], frames)

    def values(self, latents: Tensor) -> Iterator[Tensor]:
        """Pieces [frames, height, width, 3] in [-1, 1]."""
        network = self.vae.network
        decoder, project = network.decoder.to(latents.device), network.post_quant_conv.to(latents.device)
        mean, deviation = _statistics(network, latents.device)
        for frame in project((latents * deviation + mean).to(self.vae.dtype)[None]).split(1, dim=2):
            x = self._convolve(decoder.conv_in, frame)
            for piece in self._through([decoder.mid_block, *decoder.up_blocks], x):
                yield rearrange(piece, "1 rgb f h w -> f h w rgb").float().clamp(-1, 1)

    @torch.no_grad()
    def __call__(self, latents: Tensor) -> Tensor:
        return torch.cat([as_bytes(piece, rounds=True) for piece in self.values(latents)]).contiguous()


class WanVAE(VideoCodec):
    """From Wan2.1_VAE.pth or a diffusers folder. Local files are checked at once; weights load at first use.

    `tile_batch` frames go through the decoder at a time. Fewer take less memory, and give the same video.
    """

    def __init__(self, path: str, dtype: str = "float32", tile_batch: int = 4) -> None:
        require_choice("model.vae.dtype", dtype, DTYPES)
        require_whole("model.vae.tile_batch", tile_batch, 1, 4)
        self.path, self.dtype, self.tile_batch = path, getattr(torch, dtype), tile_batch
        self._network: Any = None
        self._opened: Any = None
        self._loading, self._encoding = threading.Lock(), threading.Lock()
        if not is_remote(path):
            self.check_files()

    @staticmethod
    def remote_files(settings: Settings) -> list[HubFiles]:
        return remote_vae(settings.model.vae["path"])

    def check_files(self) -> None:
        """Refuse a wrong or damaged file. Its header is read only once."""
        if self._opened is None:
            self._opened = open_vae(vae_file(self.path))

    @staticmethod
    def footprint(settings: Settings) -> CodecFootprint:
        """The release's is assumed for a VAE that is not local."""
        vae, pixels = settings.model.vae, settings.height * settings.width
        require_choice("model.vae.dtype", vae.get("dtype", "float32"), DTYPES)
        size, frames = getattr(torch, vae.get("dtype", "float32")).itemsize, vae.get("tile_batch", 4)
        width = ({} if is_remote(vae["path"]) else vae_config(vae_file(vae["path"]))).get("base_dim", RELEASED_WIDTH)
        share = size * (width / RELEASED_WIDTH) ** 2
        # Fitted to the tensors alive in a residual block at the full size, with those of the stages above it.
        scratch = pixels * width * ((5 * frames + 7) * size + 2 * frames)
        scratch += pixels * width * (frames + REMEMBERED_FRAMES) * size  # a convolution's reordered copy of its input
        latents, block = pixels // SPACE_FACTOR**2, settings.geometry.chunk_frames
        state = REMEMBERED_FRAMES * REMEMBERED_WIDTHS * width * size * latents
        attention = block * 16 * width * latents**2
        flops = block * 2 * PRODUCTS * width**2 * latents + attention
        decoder, encoder = int(DECODER_PARAMETERS * share), int(ENCODER_PARAMETERS * share)
        return CodecFootprint(decoder, encoder, scratch, state, flops, attention)

    @property
    def folder(self) -> Path:
        return vae_file(self.path)

    def _load(self) -> Any:
        with torch.inference_mode(False):
            self.check_files()
            vae, files = self._opened
            vae.load_state_dict({name: files.read(name, self.dtype) for name in files.stored}, assign=True)
        return vae.requires_grad_(False).eval()

    @property
    def network(self) -> Any:
        """The `AutoencoderKLWan`, which the first thread to ask for it loads."""
        with self._loading:
            if self._network is None:
                self._network = self._load()
            return self._network

    @torch.no_grad()
    def encode_values(self, video: Tensor) -> Tensor:
        """From [frames, height, width, 3] in [-1, 1]. Frames past 1 + a multiple of 4 are left out."""
        network = self.network
        pixels = rearrange(video, "f h w rgb -> 1 rgb f h w").to(self.dtype)
        with self._encoding:  # diffusers keeps the encoder's recent frames on the network itself
            parts = torch.nn.ModuleList([network.encoder, network.quant_conv]).to(video.device)
            encoded = network.encode(pixels).latent_dist.mode()
            parts.cpu()  # they are needed once a video, so they leave the GPU to the DiT
        mean, deviation = _statistics(network, video.device)
        return (encoded[0].float() - mean) / deviation

    def encode(self, frames: Tensor) -> Tensor:
        return self.encode_values(frames / 127.5 - 1)

    def stream(self) -> DecodingStream:
        return DecodingStream(self)

    def decode(self, latents: Tensor) -> Tensor:
        """A video from its start."""
        return self.stream()(latents)
