"""One call's arguments, checked and read. Nothing here needs weights."""

import hashlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from inference.core.settings import Settings
from inference.errors import MagiflowWarning, require
from inference.media.image import read_image
from inference.media.prompts import Cue, check_prompt
from inference.media.video import read_video_end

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
        for given in (self.pixels, embeds[0], self.prefix_latents, self.latents, *added):
            array = given.float().cpu().numpy() if isinstance(given, Tensor) else given
            digest.update(b"-" if array is None else array.tobytes())
        return digest.hexdigest()


def _cues(prompt: Prompt | None) -> tuple[Cue, ...]:
    if prompt is None or isinstance(prompt, str):
        return () if prompt is None else (Cue(0.0, prompt),)
    require(
        not any(isinstance(cue, str) for cue in prompt),
        "prompt is a list of texts. Call once for each, or give (seconds, text) pairs to change it over time.",
    )
    cues = tuple(cue if isinstance(cue, Cue) else Cue(*cue) for cue in prompt)
    return cues


def _pixels(settings: Settings, image: Any, video: Any) -> NDArray[np.uint8] | None:
    if image is not None:
        return read_image(image, settings.height, settings.width, settings.fit)[None]
    if video is None:
        return None
    frames = read_video_end(video, settings.prefix_frames, settings.height, settings.width, settings.fps, settings.fit)
    return frames[-settings.family.usable_prefix(len(frames)) :]


def _check_tensors(request: Request) -> None:
    geometry = request.settings.geometry
    for _, embeds in request.prompt_embeds:
        require(
            embeds.ndim == 3 and embeds.shape[::2] == (1, geometry.text_channels) and embeds.shape[1],
            f"prompt_embeds is {list(embeds.shape)}. Give [1, tokens, {geometry.text_channels}], without padding.",
        )
    for name, tensor, shape in (
        ("prefix_latents", request.prefix_latents, geometry.latent_shape(request.prefix_length)),
        ("latents", request.latents, request.noise_shape),
    ):
        if tensor is not None:
            wanted = [1, *shape]
            require(list(tensor.shape) == wanted, f"{name} is {list(tensor.shape)}. At this size give {wanted}.")


def _check_times(request: Request) -> None:
    times = request.prompt_seconds
    require(times[:1] == [0] and times == sorted(set(times)), f"The prompts' times {times} must rise from 0.")
    starts = request.prompt_chunks
    for seconds, start, before in zip(times[1:], starts[1:], starts, strict=False):
        require(
            start > before,
            f"The prompt at {seconds:g} s starts in the same chunk as the one before. Move them apart.",
        )
        require(
            start < request.settings.chunks_from(request.first_returned),
            f"The prompt at {seconds:g} s starts after the video's last chunk. Raise num_frames, or remove it.",
        )


def make_request(
    settings: Settings,
    prompt: Prompt | None = None,
    *,
    image: Any = None,
    video: Any = None,
    height: int | None = None,
    width: int | None = None,
    num_frames: int | None = None,
    num_inference_steps: int | None = None,
    seed: int | None = None,
    prompt_embeds: Tensor | Sequence[tuple[float, Tensor]] | None = None,
    latents: Tensor | None = None,
    renoise: Tensor | None = None,
    prefix_latents: Tensor | None = None,
) -> Request:
    given: dict[str, Any] = {
        "height": height,
        "width": width,
        "num_frames": num_frames,
        "num_inference_steps": num_inference_steps,
        "seed": seed,
    }
    numbers = {key: value.item() if isinstance(value, np.integer) else value for key, value in given.items()}
    changes: dict[str, Any] = {key: value for key, value in numbers.items() if value is not None}
    settings = replace(settings, **changes)
    settings.check()
    require((prompt is None) != (prompt_embeds is None), "Give either prompt or prompt_embeds.")
    require(
        sum(prefix is not None for prefix in (image, video, prefix_latents)) <= 1,
        "Give only one of image, video and prefix_latents.",
    )
    require(
        prefix_latents is None or (prefix_latents.ndim == 5 and prefix_latents.numel()),
        "prefix_latents must be [1, 16, latent frames, height / 8, width / 8].",
    )
    cues = _cues(prompt)
    for cue in cues:
        check_prompt(cue.text)
    pixels = _pixels(settings, image, video)
    cleaned = tuple(settings.family.clean_prompt(cue.text) for cue in cues)
    embeds = [(0.0, prompt_embeds)] if isinstance(prompt_embeds, Tensor) else prompt_embeds or ()
    request = Request(settings, cues, cleaned, tuple(embeds), pixels, prefix_latents, latents, renoise)
    _check_tensors(request)
    _check_times(request)
    side = settings.model.trained_size
    if side and (settings.height, settings.width) != (side, side):
        message = f"{settings.model.name} draws well only at {side}x{side}, not {settings.width}x{settings.height}."
        warnings.warn(message, MagiflowWarning, stacklevel=2)
    return request
