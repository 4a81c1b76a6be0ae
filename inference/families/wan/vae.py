"""The causal VAEs of Wan 2.1 and 2.2. Their files are read as diffusers' `AutoencoderKLWan`."""

import copy
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from inference.checkpoint.locate import is_remote
from inference.checkpoint.reader import fill_network
from inference.config.placement import placed
from inference.core.components import CodecFootprint, StreamEncoder
from inference.core.dit import Runner, with_runner
from inference.core.geometry import CodecSizes
from inference.core.settings import Settings, require_dtype
from inference.core.transfer import upload
from inference.errors import require_whole
from inference.families.wan.codec import CausalCodec, Memory
from inference.families.wan.decoder import WanDecoder
from inference.families.wan.encoder import WanEncoder
from inference.families.wan.files import named_sizes, remote_vae, vae_file
from inference.families.wan.shape import WAN_21_CODEC
from inference.families.wan.vae_files import open_vae, vae_config
from inference.families.wan.vae_footprint import vae_footprint
from inference.kernels.products import quick_dtype
from inference.support.remote import HubFiles


def _statistics(network: Any, device: torch.device) -> Tensor:
    """Return each latent channel's mean and deviation, as [2, channels, 1, 1, 1]."""
    values = torch.tensor([network.config.latents_mean, network.config.latents_std])
    return upload(values, device)[..., None, None, None]


@dataclass
class _Loaded:
    """The weights, which a VAE shares with its compiled views. Each half is loaded by the first thread to need it."""

    opened: Any = None
    """The empty network and its checked tensors."""
    decoders: dict[torch.device, WanDecoder] = field(default_factory=dict)
    encoders: dict[torch.dtype, WanEncoder] = field(default_factory=dict)
    decoder_lock: threading.Lock = field(default_factory=threading.Lock)
    encoder_lock: threading.Lock = field(default_factory=threading.Lock)


class WanVAE(CausalCodec):
    """Wan's own VAE, from a file or a diffusers folder. Local files are checked at once; weights load at first use.

    `tile_batch` frames go through the decoder at a time. Fewer take less memory, and give the same video.
    """

    def __init__(self, path: str, dtype: str = "float32", tile_batch: int = 4) -> None:
        require_dtype("model.vae.dtype", dtype)
        require_whole("model.vae.tile_batch", tile_batch, 1, 4)
        self.path, self.dtype, self.tile_batch = path, getattr(torch, dtype), tile_batch
        self._loaded = _Loaded()
        self._runner: Runner | None = None
        self._views: dict[torch.device, WanDecoder] = {}
        if not is_remote(path):
            self.check_files()

    @staticmethod
    def remote_files(settings: Settings) -> list[HubFiles]:
        return remote_vae(settings.model.vae["path"])

    def check_files(self) -> None:
        """Refuse a wrong or damaged file. Its header is read only once."""
        if self._loaded.opened is None:
            self._loaded.opened = open_vae(vae_file(self.path))

    @staticmethod
    def footprint(settings: Settings) -> CodecFootprint:
        return vae_footprint(placed(settings))

    @property
    def sizes(self) -> CodecSizes | None:  # type: ignore[override]
        """The sizes of its latents, which only its name can tell until it has been downloaded."""
        if self._loaded.opened is None:
            return named_sizes(self.path)
        config = self.empty_network.config
        space_factor = WAN_21_CODEC.space_factor * (config.patch_size or 1)
        return WAN_21_CODEC._replace(latent_channels=config.z_dim, space_factor=space_factor)

    @property
    def folder(self) -> Path:
        return vae_file(self.path)

    def config_files(self) -> list[Path]:
        return [self.folder.with_name("config.json")] if vae_config(self.folder) else []

    @property
    def empty_network(self) -> Any:
        """The `AutoencoderKLWan` without its weights."""
        self.check_files()
        return self._loaded.opened[0]

    def unnormalised(self, latents: Tensor) -> Tensor:
        """Return the transformer's latents [channels, frames, rows, columns] as the decoder takes them."""
        mean, deviation = _statistics(self.empty_network, latents.device)
        return latents * deviation + mean

    def normalised(self, latents: Tensor) -> Tensor:
        mean, deviation = _statistics(self.empty_network, latents.device)
        return (latents - mean) / deviation

    def load_modules(self, modules: tuple[str, ...], dtype: torch.dtype, device: torch.device | str) -> Any:
        """Return an `AutoencoderKLWan` in which only these modules have weights."""
        return fill_network(copy.deepcopy(self.empty_network), self._loaded.opened[1], dtype, modules, device)

    def decoder(self, device: torch.device) -> WanDecoder:
        """Return the decoder on a device, in the dtype that is quick there."""
        loaded = self._loaded
        with loaded.decoder_lock:
            if device not in loaded.decoders:
                dtype = quick_dtype(self.dtype, device)
                loaded.decoders[device] = WanDecoder(self.load_modules(("decoder.", "post_quant_conv."), dtype, device))
            if device not in self._views:
                self._views[device] = with_runner(loaded.decoders[device], self._runner)
        return self._views[device]

    def compiled(self, runner: Runner) -> "WanVAE":
        view = copy.copy(self)
        view._runner, view._views = runner, {}
        return view

    def _encoder(self, device: torch.device) -> WanEncoder:
        """Return the encoder in the dtype that is quick on a device. The caller holds `encoder_lock`."""
        encoders, dtype = self._loaded.encoders, quick_dtype(self.dtype, device)
        if dtype not in encoders:
            encoders[dtype] = WanEncoder(self.load_modules(("encoder.", "quant_conv."), dtype, "cpu"))
        return encoders[dtype]

    @torch.no_grad()
    def encode_values(self, video: Tensor, memory: Memory | None = None) -> Tensor:
        """Encode pixels [frames, height, width, 3] from -1 to 1, from a video's start or from where `memory` left off.

        The video's first frame is encoded alone, and the others in fours. An incomplete last group is left out.
        """
        first, group = 0 if memory else 1, WAN_21_CODEC.time_factor
        sizes = [1] * first + [group] * ((len(video) - first) // group)
        pieces = video[: sum(sizes)].to(quick_dtype(self.dtype, video.device)).split(sizes)
        past = dict(memory or {})  # so that an interruption leaves the memory as it was
        with self._loaded.encoder_lock:
            encoder = self._encoder(video.device).to(video.device)
            means = torch.cat([encoder(piece, past) for piece in pieces])
            if memory is None:
                encoder.cpu()  # it is needed once a video, so it leaves the GPU to the DiT
            else:
                memory.update(past)
        return self.normalised(means.movedim(-1, 0).float().contiguous())

    def encode(self, frames: Tensor, memory: Memory | None = None) -> Tensor:
        return self.encode_values(frames / 127.5 - 1, memory)

    def stream_encoder(self, device: torch.device) -> StreamEncoder:
        with self._loaded.encoder_lock:
            self._encoder(device)
        return StreamEncoder(self.encode)

    def pixels(self, latents: Tensor, memory: Memory) -> Iterator[Tensor]:
        decoder = self.decoder(latents.device)
        scaled = self.unnormalised(latents).movedim(0, -1).to(quick_dtype(self.dtype, latents.device))
        for piece in decoder(scaled, memory, self.tile_batch):
            yield piece.float().clamp(-1, 1)
