"""From one call's arguments to a checked request. Nothing here needs weights."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inference.config.shorthand import expanded
from inference.core.settings import Settings
from inference.engine.identity import fingerprint
from inference.engine.request import Prompt, Request
from inference.errors import MagiflowWarning, require
from inference.media.image import open_image, read_image
from inference.media.prompts import Cue, check_prompt
from inference.media.video import read_video_end, video_size

SETTINGS = (
    "height",
    "width",
    "size",
    "num_frames",
    "seconds",
    "num_inference_steps",
    "seed",
    "negative_prompt",
    "guidance_scale",
)
"""The keys that a call may change."""
LONGEST_PADDED_CLIP = 64


def is_many(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(one, str) for one in prompt)


def for_each_prompt(prompts: Sequence[Prompt], arguments: Mapping[str, Any]) -> Iterator[tuple[Prompt, dict[str, Any]]]:
    """An image, a seed, a generator or a negative prompt serves all, and a list of them has one for each."""
    names = ("image", "seed", "generator", "negative_prompt")
    lists = {name: arguments[name] for name in names if isinstance(arguments.get(name), list | tuple)}
    for name, values in lists.items():
        require(len(values) == len(prompts), f"{name} has {len(values)} items. Give one, or one for each prompt.")
    for index, prompt in enumerate(prompts):
        yield prompt, {**arguments, **{name: values[index] for name, values in lists.items()}}


def mark_unshown(latents: Tensor, request: Request) -> Tensor:
    """Note on a call's latents how far they go past its frames, to warn whoever continues them."""
    geometry, first = request.settings.geometry, request.first_returned
    end = latents.shape[2] + (0 if geometry.causal_vae else first)
    unshown = geometry.pixel_frames(end) - geometry.pixel_frames(first) - request.settings.num_frames
    if request.decodes and unshown > 0:
        vars(latents)["unshown_frames"] = unshown
    return latents


def _warn_of_a_jump(prefix: Tensor) -> None:
    whole = prefix if prefix._base is None else prefix._base
    unshown = getattr(whole, "unshown_frames", 0)
    if unshown and prefix[:, :, -1].data_ptr() == whole[:, :, -1].data_ptr():
        message = (
            f"prefix_latents go {unshown} frames past the end of the video that they come from, so the continuation "
            "will jump. Give its frames as video= instead."
        )
        warnings.warn(message, MagiflowWarning, stacklevel=2)


def _cues(prompt: Prompt | None) -> tuple[Cue, ...]:
    if prompt is None or isinstance(prompt, str):
        return () if prompt is None else (Cue(0.0, prompt),)
    require(
        isinstance(prompt, Sequence) and prompt,
        f"prompt={prompt!r} is no prompt. Give text, a list of texts, or (seconds, text) pairs.",
    )
    return tuple(cue if isinstance(cue, Cue) else Cue(*cue) for cue in prompt)


def _seed_from(generator: Any) -> int:
    """One draw, which the record can hold."""
    [generator] = generator if isinstance(generator, list) and len(generator) == 1 else [generator]
    require(isinstance(generator, torch.Generator), f"generator={generator!r} must be a torch.Generator.")
    return int(torch.randint(2**32, (), generator=generator, device=generator.device))


def _settings(settings: Settings, given: Mapping[str, Any], image: Any, video: Any) -> Settings:
    changes = {key: value.item() if isinstance(value, np.generic) else value for key, value in given.items()}
    changes = {key: value for key, value in changes.items() if value is not None}
    for shorthand, keys in (("seconds", {"num_frames"}), ("size", {"height", "width"})):
        if keys & changes.keys():
            require(shorthand not in changes, f"Give either {shorthand} or {' and '.join(sorted(keys))}.")
            changes[shorthand] = None
    settings = replace(settings, **changes)
    if str(settings.size).lower() != "input":
        return expanded(settings)
    require(image is not None or video is not None, "size=input needs an image or a video. Give one, or another size.")
    return expanded(settings, video_size(video) if image is None else open_image(image).size)


def _pixels(settings: Settings, image: Any, video: Any) -> NDArray[np.uint8] | None:
    if image is not None:
        return read_image(image, settings.height, settings.width, settings.fit)[None]
    if video is None:
        return None
    frames = read_video_end(video, settings.prefix_frames, settings.height, settings.width, settings.fps, settings.fit)
    usable = settings.family.usable_prefix
    if usable(len(frames)) > 1:
        return frames[-usable(len(frames)) :]
    # One frame would be taken for an image, and held still. Repeating the first keeps the motion at the end.
    length = next((count for count in range(len(frames) + 1, LONGEST_PADDED_CLIP) if usable(count) == count), 1)
    return frames[np.arange(len(frames) - length, len(frames)).clip(0)]


def _sources(inputs: Mapping[str, Any]) -> dict[str, Any]:
    sources: dict[str, Any] = {}
    for name, given in inputs.items():
        if isinstance(given, str | os.PathLike):
            file = {"path": os.path.abspath(given), "fingerprint": fingerprint([Path(given)])}
            sources |= {name: os.fspath(given), "input": file}
        elif given is not None:
            sources.setdefault("from_memory", []).append(name)
    return sources


def _check_tensors(request: Request) -> None:
    geometry = request.settings.geometry
    for _, embeds in request.prompt_embeds:
        require(
            embeds.ndim == 3 and embeds.shape[::2] == (1, geometry.text_channels) and embeds.shape[1],
            f"prompt_embeds is {list(embeds.shape)}. Give [1, tokens, {geometry.text_channels}], without padding.",
        )
        require(embeds.isfinite().all(), "prompt_embeds holds NaN or infinity. Give finite values.")
    for name, tensor, shape in (
        ("prefix_latents", request.prefix_latents, geometry.latent_shape(request.prefix_length)),
        ("latents", request.latents, request.noise_shape),
    ):
        if tensor is not None:
            wanted = [1, *shape]
            require(list(tensor.shape) == wanted, f"{name} is {list(tensor.shape)}. At this size give {wanted}.")
            require(tensor.isfinite().all(), f"{name} holds NaN or infinity. Give finite values.")


def _check_times(request: Request) -> None:
    times = request.prompt_seconds
    require(times[:1] == [0] and times == sorted(set(times)), f"The prompts' times {times} must rise from 0.")
    require(np.isfinite(times).all(), f"The prompts' times {times} must be finite.")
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


def _check_names(arguments: Mapping[str, Any]) -> None:
    if unknown := sorted(arguments.keys() - set(SETTINGS)):
        own = [name for name, one in inspect.signature(make_request).parameters.items() if one.kind is one.KEYWORD_ONLY]
        raise TypeError(
            f"pipe() and pipe.stream() have no argument {unknown[0]!r}. They take prompt, "
            f"{', '.join([*SETTINGS, *own])}; "
            "and output_type or resume. Other settings are overrides: pipe.variant('key=value')."
        )


def make_request(
    settings: Settings,
    prompt: Prompt | None = None,
    *,
    image: Any = None,
    video: Any = None,
    generator: torch.Generator | None = None,
    callback_on_step_end: Callable[..., Any] | None = None,
    callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
    prompt_embeds: Tensor | Sequence[tuple[float, Tensor]] | None = None,
    latents: Tensor | None = None,
    renoise: Tensor | None = None,
    prefix_latents: Tensor | None = None,
    **changes: Any,
) -> Request:
    """`changes` are of the keys in `SETTINGS`."""
    _check_names(changes)
    require((prompt is None) != (prompt_embeds is None), "Give either prompt or prompt_embeds.")
    require(
        sum(prefix is not None for prefix in (image, video, prefix_latents)) <= 1,
        "Give only one of image, video and prefix_latents.",
    )
    require(
        prefix_latents is None or (prefix_latents.ndim == 5 and prefix_latents.numel()),
        "prefix_latents must be [1, 16, latent frames, height / 8, width / 8].",
    )
    require(set(callback_on_step_end_tensor_inputs) <= {"latents"}, "A callback is given only 'latents'. Ask for that.")
    if generator is not None:
        require(changes.get("seed") is None, "Give either seed or generator.")
        changes["seed"] = _seed_from(generator)
    settings, cues = _settings(settings, changes, image, video), _cues(prompt)
    family, negative = settings.family, (settings.negative_prompt or "").strip()
    for text in (*(cue.text for cue in cues), *filter(None, [negative])):
        check_prompt(text)
    pixels = _pixels(settings, image, video)
    embeds = [(0.0, prompt_embeds)] if isinstance(prompt_embeds, Tensor) else prompt_embeds or ()
    tensors = {"prefix_latents": prefix_latents, "latents": latents, "renoise": renoise}
    request = Request(
        settings,
        cues,
        tuple(family.clean_prompt(cue.text) for cue in cues),
        tuple(embeds),
        pixels,
        prefix_latents,
        latents,
        renoise,
        negative=family.clean_prompt(negative) if negative else None,
        sources=_sources({"image": image, "video": video, **tensors}),
        callback=callback_on_step_end,
    )
    _check_tensors(request)
    _check_times(request)
    if prefix_latents is not None:
        _warn_of_a_jump(prefix_latents)
    side = settings.model.trained_size
    if side and (settings.height, settings.width) != (side, side):
        message = f"{settings.model.name} draws well only at {side}x{side}, not {settings.width}x{settings.height}."
        warnings.warn(message, MagiflowWarning, stacklevel=2)
    return request
