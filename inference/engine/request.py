"""One call's arguments, checked and read. Nothing here needs weights."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from inference.core.settings import Settings
from inference.media.prompts import Cue

Prompt = str | Sequence[Cue | tuple[float, str]]
"""Text, or (seconds, text) pairs for a prompt that changes."""


@dataclass(frozen=True, eq=False)
class Request:
    settings: Settings
    """The pipeline's, with the call's size, steps and seed."""
    cues: tuple[Cue, ...]
    cleaned: tuple[str, ...]
    prompt_embeds: tuple[tuple[float, Tensor], ...]
    """In place of the cues: the seconds at which each starts, and its rows [1, tokens, channels]."""
    pixels: NDArray[np.uint8] | None
    """The image, or the video's end, as [frames, height, width, 3]."""
    prefix_latents: Tensor | None
    latents: Tensor | None
    renoise: Tensor | None = None
    negative: str | None = None
    """Cleaned."""
    sources: Mapping[str, Any] = field(default_factory=dict)
    """For the record: the file that is continued, and the inputs that were no files."""
    callback: Callable[..., Any] | None = None
    output_type: str = "stream"

    @property
    def decodes(self) -> bool:
        return self.output_type != "latent"

    @property
    def keeps_length(self) -> bool:
        """Whether a call makes all of `chunks`, as upstream does, though the last may hold no frame that is shown."""
        return self.output_type != "stream" and (self.latents is not None or not self.decodes)

    @property
    def texts(self) -> list[str]:
        """All that the text encoder gets."""
        return [*self.cleaned, *filter(None, [self.negative])]

    @property
    def prefix_length(self) -> int:
        """In latent frames."""
        if self.prefix_latents is not None:
            return self.prefix_latents.shape[2]
        return 0 if self.pixels is None else self.settings.geometry.latent_frames(len(self.pixels))

    @property
    def first_returned(self) -> int:
        """The latent frame at which the result starts. An image is part of its video; a video's end is not."""
        is_image = self.prefix_length == 1 and (self.pixels is None or len(self.pixels) == 1)
        return 0 if is_image else self.prefix_length

    @property
    def chunks(self) -> int:
        """With a causal VAE an image is a whole latent frame of the video; otherwise its length is counted after it."""
        return self.settings.chunks_from(
            self.first_returned if self.settings.geometry.causal_vae else self.prefix_length
        )

    @property
    def first_noised(self) -> int:
        """The chunk at which whole noise starts."""
        return 0 if self.settings.family.noises_prefix else self.prefix_length // self.settings.geometry.chunk_frames

    @property
    def noise_shape(self) -> tuple[int, int, int, int]:
        geometry = self.settings.geometry
        return geometry.latent_shape((self.chunks - self.first_noised) * geometry.chunk_frames)

    @property
    def prompt_seconds(self) -> list[float]:
        return [cue.seconds for cue in self.cues] or [seconds for seconds, _ in self.prompt_embeds]

    @property
    def prompt_chunks(self) -> list[int]:
        """For each prompt, the chunk that starts nearest to its time in the result."""
        geometry = self.settings.geometry
        start, lag = geometry.pixel_frames(self.first_returned), geometry.time_factor - geometry.pixel_frames(1)
        frames = (start + lag + seconds * self.settings.fps for seconds in self.prompt_seconds[1:])
        first = math.floor(self.first_returned / geometry.chunk_frames + 0.5)
        return [first, *(math.floor(frame / geometry.chunk_pixel_frames + 0.5) for frame in frames)]

    def digest(self) -> str:
        """Of the inputs that are not settings."""
        digest = hashlib.sha256(repr(self.cues).encode())
        embeds: list[Any] = [rows for _, rows in self.prompt_embeds] or [None]
        added = [*embeds[1:], np.array(self.prompt_seconds)] if embeds[1:] else []
        added += [] if self.renoise is None else [self.renoise]
        digest.update((self.negative or "").encode())
        for given in (self.pixels, embeds[0], self.prefix_latents, self.latents, *added):
            array = given.float().cpu().numpy() if isinstance(given, Tensor) else given
            digest.update(b"-" if array is None else array.tobytes())
        return digest.hexdigest()
