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
from inference.families.magi.cleaning import clean_prompt
from inference.families.magi.shape import LATENT_CHANNELS, SPACE_FACTOR, TIME_FACTOR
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
    prompt_embeds: Tensor | None
    pixels: NDArray[np.uint8] | None
    """The image, or the video's end, as [frames, height, width, 3]."""
    prefix_latents: Tensor | None
    latents: Tensor | None

    @property
    def prefix_length(self) -> int:
        """In latent frames."""
        if self.prefix_latents is not None:
            return self.prefix_latents.shape[2]
        return 0 if self.pixels is None else math.ceil(len(self.pixels) / TIME_FACTOR)

    @property
    def first_returned(self) -> int:
        """The latent frame at which the result starts. An image is part of its video; a video's end is not."""
        is_image = self.prefix_length == 1 and (self.pixels is None or len(self.pixels) == 1)
        return 0 if is_image else self.prefix_length

    @property
    def chunks(self) -> int:
        return self.settings.chunks_from(self.prefix_length)

    def latent_shape(self, frames: int) -> tuple[int, int, int, int]:
        return (
            LATENT_CHANNELS,
            frames,
            self.settings.height // SPACE_FACTOR,
            self.settings.width // SPACE_FACTOR,
        )

    def chunk_at(self, seconds: float) -> int:
        """The chunk that starts nearest to this time of the result."""
        frame = self.first_returned + seconds * self.settings.fps / TIME_FACTOR
        return math.floor(frame / self.settings.model.sampler.chunk_width + 0.5)

    def digest(self) -> str:
        """Of the inputs that are not settings."""
        digest = hashlib.sha256(repr(self.cues).encode())
        for given in (self.pixels, self.prompt_embeds, self.prefix_latents, self.latents):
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
    times = [cue.seconds for cue in cues]
    require(times[:1] == [0] and times == sorted(set(times)), f"The prompts' times {times} must rise from 0.")
    return cues


def _pixels(settings: Settings, image: Any, video: Any) -> NDArray[np.uint8] | None:
    if image is not None:
        return read_image(image, settings.height, settings.width, settings.fit)[None]
    if video is None:
        return None
    frames = read_video_end(video, settings.prefix_frames, settings.height, settings.width, settings.fps, settings.fit)
    return frames[len(frames) % TIME_FACTOR :] if len(frames) >= TIME_FACTOR else frames[-1:]


def _check_tensors(request: Request) -> None:
    channels = request.settings.model.shape.caption_channels
    if (embeds := request.prompt_embeds) is not None:
        require(
            embeds.ndim == 3 and embeds.shape[::2] == (1, channels) and embeds.shape[1],
            f"prompt_embeds is {list(embeds.shape)}. Give [1, tokens, {channels}], without padding.",
        )
    total = request.chunks * request.settings.model.sampler.chunk_width
    for name, tensor, frames in (
        ("prefix_latents", request.prefix_latents, request.prefix_length),
        ("latents", request.latents, total),
    ):
        if tensor is not None:
            wanted = [1, *request.latent_shape(frames)]
            require(list(tensor.shape) == wanted, f"{name} is {list(tensor.shape)}. At this size give {wanted}.")


def _check_cues(request: Request) -> None:
    starts = [request.chunk_at(cue.seconds) for cue in request.cues]
    for cue, start, before in zip(request.cues[1:], starts[1:], starts, strict=False):
        require(
            start > before,
            f"The prompt at {cue.seconds:g} s starts in the same chunk as the one before. Move them apart.",
        )
        require(
            start < request.settings.chunks_from(request.first_returned),
            f"The prompt at {cue.seconds:g} s starts after the video's last chunk. Raise num_frames, or remove it.",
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
    prompt_embeds: Tensor | None = None,
    latents: Tensor | None = None,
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
    cleaned = tuple(clean_prompt(cue.text, settings.model.vocabulary) for cue in cues)
    request = Request(settings, cues, cleaned, prompt_embeds, pixels, prefix_latents, latents)
    _check_tensors(request)
    _check_cues(request)
    side = settings.model.trained_size
    if side and (settings.height, settings.width) != (side, side):
        message = f"{settings.model.name} draws well only at {side}x{side}, not {settings.width}x{settings.height}."
        warnings.warn(message, MagiflowWarning, stacklevel=2)
    return request
