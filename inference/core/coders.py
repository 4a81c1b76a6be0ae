"""What a replacement for the text encoder or the VAE has to do. `Denoiser` is in `run`."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class TextEncoder(Protocol):
    def encode(self, prompts: Sequence[str], max_tokens: int) -> list[Tensor]:
        """For each cleaned prompt, rows [tokens, caption channels] without padding."""


class VideoCodec(Protocol):
    def encode(self, frames: Tensor) -> Tensor:
        """Bytes [frames, height, width, 3] to latents [16, frames / 4, height / 8, width / 8]."""

    def decode(self, latents: Tensor) -> Tensor:
        """Latents to bytes, four frames for each latent frame."""
