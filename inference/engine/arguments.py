"""Turns one call's arguments into checked settings and material. Nothing here needs weights."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inference.config.shorthand import expanded, read_rate
from inference.core.cue import Cue
from inference.core.settings import RANDOM_SEED, Settings
from inference.engine.cues import check_embeds, cleaned_prompt, read_cues, require_tensor
from inference.engine.identity import fingerprint
from inference.engine.record_file import file_entry
from inference.errors import require, warn_if
from inference.given import Given
from inference.job import ENDLESS_CHUNKS, Prompt
from inference.media.footage import Footage
from inference.media.image import open_image, read_image
from inference.media.video import read_video_end, video_size

SETTINGS = (
    "height",
    "width",
    "size",
    "num_frames",
    "seconds",
    "fps",
    "num_inference_steps",
    "seed",
    "negative_prompt",
    "guidance_scale",
    "strength",
)
"""The keys that a call may change."""
LONGEST_PADDED_CLIP = 64


def is_many(prompt: object) -> bool:
    """Return whether the argument is a list of prompts for several videos, and not one video's timed prompts."""
    return isinstance(prompt, list | tuple) and any(isinstance(one, str) for one in prompt)


def for_each_prompt(prompts: Sequence[Prompt], arguments: Mapping[str, Any]) -> Iterator[tuple[Prompt, dict[str, Any]]]:
    """Yield each prompt with its arguments. One image, seed, generator or negative prompt serves all the prompts."""
    names = ("image", "last_image", "seed", "generator", "negative_prompt")
    lists = {name: arguments[name] for name in names if isinstance(arguments.get(name), list | tuple)}
    for name, values in lists.items():
        require(len(values) == len(prompts), f"{name} has {len(values)} items. Give one, or one for each prompt.")
    for index, prompt in enumerate(prompts):
        yield prompt, {**arguments, **{name: values[index] for name, values in lists.items()}}


def _seed_from(generator: Any) -> int:
    """Draw a seed from the generator, since a record can hold a seed."""
    if isinstance(generator, list) and len(generator) == 1:
        generator = generator[0]
    require(isinstance(generator, torch.Generator), f"generator={generator!r} must be a torch.Generator.")
    return int(torch.randint(2**32, (), generator=generator, device=generator.device))


def _call_settings(settings: Settings, given: Mapping[str, Any], image: Any, video: Any) -> Settings:
    """Return the pipeline's settings with a call's changes, and with its shorthands expanded."""
    changes = {key: value.item() if isinstance(value, np.generic) else value for key, value in given.items()}
    changes = {key: value for key, value in changes.items() if value is not None}
    for shorthand, keys in (("seconds", {"num_frames"}), ("size", {"height", "width"})):
        if keys & changes.keys():
            require(shorthand not in changes, f"Give either {shorthand} or {' and '.join(sorted(keys))}.")
            changes[shorthand] = None
    if "fps" in changes:
        changes["fps"] = read_rate(changes["fps"])
    step = settings.geometry.side_step
    settings = replace(settings, **changes)
    if str(settings.size).lower() != "input":
        return expanded(settings, step=step)
    require(image is not None or video is not None, "size=input needs an image or a video. Give one, or another size.")
    input_size = video_size(video) if image is None else open_image(image, settings.check_colours).size
    return expanded(settings, input_size, step)


def _read_still(settings: Settings, image: Any, frames: int = 1) -> NDArray[np.uint8]:
    return np.stack([read_image(image, settings.height, settings.width, settings.fit, settings.check_colours)] * frames)


def _read_prefix_pixels(settings: Settings, image: Any, video: Any) -> NDArray[np.uint8] | None:
    """Return the frames that the video continues: the image, or the usable end of the clip."""
    if image is not None:
        return _read_still(settings, image, settings.family.image_frames)
    if video is None or settings.strength is not None:
        return None
    frames = read_video_end(video, settings.prefix_frames, settings.height, settings.width, settings.fps, settings.fit)
    usable = settings.family.usable_prefix
    if usable(len(frames)) > 1:
        return frames[-usable(len(frames)) :]
    # One frame would be taken for an image, and held still. Repeating the first keeps the motion at the end.
    longer = range(len(frames) + 1, LONGEST_PADDED_CLIP)
    length = next((count for count in longer if usable(count) == count), 1)
    indices = np.arange(len(frames) - length, len(frames)).clip(min=0)
    return frames[indices]


def _open_footage(settings: Settings, video: Any) -> Footage | None:
    """Return the source that is restyled, if there is a strength."""
    if settings.strength is None:
        return None
    require(
        video is not None,
        f"strength={settings.strength:g} restyles a video, and none is given. Add --video, or in Python video=.",
    )
    return Footage.open(video, settings.height, settings.width, settings.fps, settings.fit)


def _describe_sources(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record's entries for the inputs that are files, and the names of those that came from memory."""
    sources: dict[str, Any] = {}
    for name, given in inputs.items():
        if isinstance(given, str | os.PathLike):
            file = {"path": os.path.abspath(given), "fingerprint": fingerprint([Path(given)])}
            sources |= {name: os.fspath(given), file_entry(name): file}
        elif given is not None:
            sources.setdefault("from_memory", []).append(name)
    return sources


def check_tensors(settings: Settings, given: Given) -> None:
    geometry = settings.geometry
    if given.negative_prompt_embeds is not None:
        check_embeds("negative_prompt_embeds", given.negative_prompt_embeds, settings)
    for name, tensor, frames in (
        ("prefix_latents", given.prefix_latents, given.prefix_frames(geometry)),
        ("latents", given.latents, given.noised_frames(settings)),
    ):
        if tensor is not None:
            wanted = [1, *geometry.latent_shape(frames)]
            require(list(tensor.shape) == wanted, f"{name} is {list(tensor.shape)}. At this size give {wanted}.")
            require(tensor.isfinite().all(), f"{name} holds NaN or infinity. Give finite values.")


def count_chunks(settings: Settings, given: Given, output_type: str, endless: bool) -> int:
    """Return the number of chunks in the video, the prefix's included."""
    require(isinstance(endless, bool), f"endless={endless!r} must be True or False.")
    if endless:
        require(given.last_pixels is None, "last_image is for a video's end, and this one has none. Give num_frames.")
        for name, is_given in (
            ("latents", given.latents is not None),
            ("renoise", given.renoise is not None),
            ("whole_noise=true", settings.whole_noise),
        ):
            require(not is_given, f"{name} is the noise of a whole video, and this one has no end. Give num_frames.")
        return ENDLESS_CHUNKS
    if output_type == "latent" or (output_type != "stream" and given.latents is not None):
        return given.noised_chunks(settings).stop  # as upstream does, though the last may hold no frame that is shown
    return settings.chunks_from(given.skipped_frames(settings.geometry))


def _check_names(arguments: Mapping[str, Any]) -> None:
    if unknown := sorted(arguments.keys() - set(SETTINGS)):
        parameters = inspect.signature(read_arguments).parameters
        own = [name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
        raise TypeError(
            f"pipe() and its stream and session have no argument {unknown[0]!r}. They take prompt, "
            f"{', '.join([*SETTINGS, *own])}, endless, stop_after; "
            "and output_type or resume. Other settings are overrides: pipe.variant('key=value')."
        )


def read_arguments(
    settings: Settings,
    draw_seed: Callable[[], int],
    prompt: Prompt | None = None,
    /,
    *,
    image: Any = None,
    last_image: Any = None,
    video: Any = None,
    generator: torch.Generator | None = None,
    callback_on_step_end: Callable[..., Any] | None = None,
    callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
    prompt_embeds: Tensor | Sequence[Cue | tuple[float, Tensor]] | None = None,
    negative_prompt_embeds: Tensor | None = None,
    latents: Tensor | None = None,
    renoise: Tensor | None = None,
    prefix_latents: Tensor | None = None,
    **changes: Any,
) -> tuple[Settings, Given, list[Cue]]:
    """Return the call's settings, its material and its cues. `changes` are new values for the keys in `SETTINGS`."""
    _check_names(changes)
    tensors = {
        "prefix_latents": prefix_latents,
        "latents": latents,
        "renoise": renoise,
        "negative_prompt_embeds": negative_prompt_embeds,
    }
    for name, tensor in tensors.items():
        if tensor is not None:
            require_tensor(name, tensor)
    cues = read_cues(prompt, prompt_embeds)
    require(
        sum(prefix is not None for prefix in (image, video, prefix_latents)) <= 1,
        "Give only one of image, video and prefix_latents.",
    )
    require(
        prefix_latents is None or (prefix_latents.ndim == 5 and prefix_latents.numel()),
        "prefix_latents must be [1, channels, latent frames, rows, columns].",
    )
    require(
        callback_on_step_end is None or callable(callback_on_step_end),
        f"callback_on_step_end is a {type(callback_on_step_end).__name__}. Give one function.",
    )
    require(set(callback_on_step_end_tensor_inputs) <= {"latents"}, "A callback is given only 'latents'. Ask for that.")
    if generator is not None:
        require(changes.get("seed") is None, "Give either seed or generator.")
        changes["seed"] = _seed_from(generator)
    seed = settings.seed if changes.get("seed") is None else changes["seed"]
    if seed == RANDOM_SEED:
        changes["seed"] = draw_seed()
    if negative_prompt_embeds is not None:
        require(not changes.get("negative_prompt"), "Give either negative_prompt or negative_prompt_embeds.")
        changes |= {"negative_prompt": "", "model": settings.model.guided(None, negative=True)}
    if settings.strength is None and changes.get("strength") is None:
        changes["strength"] = cues[0].strength
    has_image = image is not None or (prefix_latents is not None and prefix_latents.shape[2] == 1)
    settings = _call_settings(settings, changes, image if image is not None or video is not None else last_image, video)
    asked_model = settings.model
    if (model := asked_model.given_images(has_image, last_image is not None)) is not asked_model:
        settings = replace(settings, model=model)
    negative = None
    if written := (settings.negative_prompt or "").strip():
        negative = cleaned_prompt(written, settings)
    elif negative_prompt_embeds is None:
        negative = settings.family.default_negative
    given = Given(
        negative=negative,
        pixels=_read_prefix_pixels(settings, image, video),
        is_image=image is not None,
        last_pixels=None if last_image is None else _read_still(settings, last_image),
        footage=_open_footage(settings, video),
        sources=_describe_sources({"image": image, "last_image": last_image, "video": video, **tensors}),
        callback=callback_on_step_end,
        asked_model=asked_model,
        **tensors,
    )
    side = settings.model.trained_size
    warn_if(
        side is not None and (settings.height, settings.width) != (side, side),
        f"{settings.model.name} draws well only at {side}x{side}, not {settings.width}x{settings.height}.",
    )
    return settings, given, cues
