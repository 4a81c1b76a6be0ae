"""What a replacement for the text encoder or the VAE has to do. `Denoiser` is in `run`.

Either class may also have a static `footprint(settings)`, which `plan` asks before anything is built: a text
encoder's gives the bytes of its weights, and a VAE's a `CodecFootprint`. A text encoder's static
`stays_mapped(settings)` says that its weights are used as its files hold them, and so need not fit in memory.

One that downloads has a static `remote_files(settings)`, a list of `remote.Remote`, and `check_files()`, which
refuses them if they are damaged. Both are called before anything is denoised.
One with a `folder` (which may be one file) has its contents' fingerprint put into records and saved states.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from inference.errors import require


class TextEncoder(Protocol):
    """The first stage."""

    def encode(self, prompts: Sequence[str], max_tokens: int) -> list[Tensor]:
        """For each cleaned prompt, rows [tokens, caption channels] without padding."""


class VideoCodec(Protocol):
    """A VAE whose decoder has state also has `stream()`, which returns a `decode` for one video's pieces in turn."""

    def encode(self, frames: Tensor) -> Tensor:
        """Bytes [frames, height, width, 3] to latents [channels, latent frames, rows, columns]."""

    def decode(self, latents: Tensor) -> Tensor:
        """Latents to bytes."""


class CodecFootprint(NamedTuple):
    """A VAE's bytes and work at some settings."""

    decoder: int = 0
    encoder: int = 0
    scratch: int = 0
    """The most that decoding a chunk holds besides."""
    state: int = 0
    """What a stream keeps between chunks."""
    flops: int = 0
    """Of decoding one chunk."""
    attention_flops: int = 0
    """The part of `flops` that is attention."""
    spared_by_fusing: int = 0
    """The traffic of a chunk that compiling spares, for a VAE whose `fusable()` yields its decoder's modules."""


def decoding_stream(codec: VideoCodec) -> Callable[[Tensor], Tensor]:
    return codec.stream() if hasattr(codec, "stream") else codec.decode


def require_finite(stage: str, *tensors: Tensor) -> None:
    """Waits for the device, so call it once a chunk at most."""
    require(
        all(tensor.isfinite().all() for tensor in tensors),
        f"The {stage} gave NaN or infinity. Most likely its weights are damaged: download them again.",
    )


def as_bytes(values: Tensor, rounds: bool = False) -> Tensor:
    """A decoder's values from -1 to 1, rounded down unless `rounds`. NaN would turn black, so it is refused."""
    require_finite("VAE", values.sum())
    levels = (127.5 * (values + 1)).clamp(0, 255)
    return (levels.round() if rounds else levels).to(torch.uint8)
