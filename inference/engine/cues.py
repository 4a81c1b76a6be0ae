"""Checks a call's cues, and finds the chunk at which each takes over."""

import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from torch import Tensor

from inference.core.cue import Cue
from inference.core.direction import Direction, with_openings
from inference.core.origin import Origin
from inference.core.script import Script
from inference.core.settings import MAX_FRAMES, Settings
from inference.errors import require
from inference.given import Given
from inference.job import Job
from inference.media.prompts import check_prompt

LATEST_SECONDS = 1e9


def require_tensor(name: str, given: object) -> None:
    require(isinstance(given, Tensor), f"{name} is a {type(given).__name__}. Give a torch.Tensor.")


def check_embeds(name: str, embeds: Tensor, settings: Settings) -> None:
    require_tensor(name, embeds)
    channels = settings.geometry.text_channels
    require(
        embeds.ndim == 3 and embeds.shape[::2] == (1, channels) and embeds.shape[1],
        f"{name} is {list(embeds.shape)}. Give [1, tokens, {channels}], without padding.",
    )
    rows, limit = embeds.shape[1], settings.geometry.text_rows
    require(
        rows <= limit or settings.truncate_prompt,
        f"{name} has {rows} rows, and {settings.model.name} reads {limit}. "
        f"Cut {rows - limit}, or set truncate_prompt=true to drop its end.",
    )
    require(embeds.isfinite().all(), f"{name} holds NaN or infinity. Give finite values.")


def require_prompt(prompt: object, is_text: bool) -> None:
    """Refuse a `prompt` that is no text, or `prompt_embeds` that are no tensor."""
    if is_text:
        require(isinstance(prompt, str), f"The prompt is a {type(prompt).__name__}. Give text.")
    else:
        require_tensor("prompt_embeds", prompt)


def cleaned_prompt(prompt: str, settings: Settings) -> str:
    """Return a prompt as the text encoder gets it, or refuse it."""
    check_prompt(prompt)
    return settings.family.clean_prompt(prompt)


def read_cues(prompt: Any, prompt_embeds: Any) -> list[Cue]:
    """Return the cues in a call's `prompt` or `prompt_embeds`, whose times are checked."""
    require((prompt is None) != (prompt_embeds is None), "Give either prompt or prompt_embeds.")
    is_text = prompt is not None
    name, given, kind = ("prompt", prompt, "text") if is_text else ("prompt_embeds", prompt_embeds, "a tensor")
    items = [(0.0, given)] if isinstance(given, str | Tensor) else given if isinstance(given, Sequence) else ()
    cues = [Cue(*item) if isinstance(item, list | tuple) and len(item) == 2 else item for item in items]
    require(
        cues and all(isinstance(cue, Cue) and isinstance(cue.seconds, Real) for cue in cues),
        f"{name}={reprlib.repr(given)} is no prompt. Give {kind}, or a list of (seconds, {kind}) pairs.",
    )
    for cue in [cues[0], *(cue for cue in cues[1:] if cue.prompt is not None)]:
        require_prompt(cue.prompt, is_text)
    times = [cue.seconds for cue in cues]
    require(
        times[0] == 0 and times == sorted(set(times)), f"The prompts' times {reprlib.repr(times)} must rise from 0."
    )
    require(
        all(seconds < LATEST_SECONDS for seconds in times),
        f"The prompts' times {reprlib.repr(times)} must be finite, and under {LATEST_SECONDS:g} s.",
    )
    return [cue.checked() for cue in cues]


def check_options(cue: Cue, settings: Settings, given: Given) -> None:
    """Refuse a cue whose options cannot act on this video."""
    require(
        cue.strength is None or settings.strength is not None,
        f"The cue at {cue.seconds:g} s has a strength, but nothing is restyled. Give the call a video and a strength.",
    )
    settings.family.check_cue(cue)
    starts_afresh = cue.cut and not settings.model.transition_words
    require(
        not (given.has_whole_noise or settings.whole_noise) or (cue.seed is None and not starts_afresh),
        f"The cue at {cue.seconds:g} s needs new noise, and latents, renoise or whole_noise=true fix that of the whole "
        "video. Leave them out.",
    )
    require(
        cue.seconds or not (cue.cut and given.prefix_frames(settings.geometry)),
        "A cut at 0 s would drop the image or the clip that the video starts from. Leave out one or the other.",
    )


def direction_for(chunk: int, cue: Cue, settings: Settings) -> Direction:
    """Check a cue's prompt, and return the direction in which only text is still to be encoded."""
    if cue.prompt is None:
        return Direction(chunk, cue, keeps_prompt=True)
    blend_chunks = round(cue.blend * settings.fps / settings.geometry.chunk_pixel_frames)
    if isinstance(cue.prompt, str):
        return Direction(chunk, cue, cleaned=cleaned_prompt(cue.prompt, settings), blend_chunks=blend_chunks)
    check_embeds("prompt_embeds", cue.prompt, settings)
    return Direction(chunk, replace(cue, prompt=None), rows=cue.prompt[0].detach().clone(), blend_chunks=blend_chunks)


def _places(cues: Sequence[Cue], settings: Settings, origin: Origin) -> Iterator[tuple[int, int]]:
    """Yield the chunk that starts nearest to each cue, and its first frame. Chunks are counted on through any cuts."""
    geometry, first = settings.geometry, origin
    for cue in cues:
        chunk = origin.chunk_at(cue.seconds * settings.fps, geometry)
        yield origin.chunks - first.chunks + chunk, origin.frame_of(chunk, geometry)
        if cue.cut and cue.seconds and not settings.model.transition_words:
            origin = origin.cut_at(chunk, geometry)


def _chunks_of(cues: Sequence[Cue], settings: Settings, origin: Origin, endless: bool) -> list[int]:
    """Return the chunk at which each cue takes over, or refuse one that never could."""
    chunks: list[int] = []
    for cue, (chunk, frame) in zip(cues, _places(cues, settings, origin), strict=True):
        if chunks:
            prompt, is_within = f"The prompt at {cue.seconds:g} s starts", endless or frame < settings.num_frames
            require(chunk > chunks[-1], f"{prompt} in the same chunk as the one before. Move them apart.")
            remedy = "Raise num_frames" if settings.strength is None else "Give a longer source"
            require(is_within, f"{prompt} after the video's last chunk. {remedy}, or remove it.")
        chunks.append(chunk)
    return chunks


def lasting_past(cues: Sequence[Cue], settings: Settings, given: Given) -> Settings:
    """Raise a default length that ends before the last cue, so that this cue holds as long as the one before."""
    last, (*_, (_, frame)) = cues[-1], _places(cues, settings, Origin(0, -given.skipped_frames(settings.geometry)))
    if len(cues) == 1 or frame < settings.num_frames:
        return settings
    held = min(settings.num_frames, round((last.seconds - cues[-2].seconds) * settings.fps))
    frames = round((last.seconds + last.blend) * settings.fps) + max(held, settings.geometry.chunk_pixel_frames)
    require(
        frames <= MAX_FRAMES, f"The prompt at {last.seconds:g} s is past the limit of {MAX_FRAMES:,} frames. Remove it."
    )
    return replace(settings, num_frames=frames)


def place_cues(cues: Sequence[Cue], settings: Settings, given: Given, endless: bool) -> tuple[Direction, ...]:
    """Return a direction for each of a call's cues."""
    chunks = _chunks_of(cues, settings, Origin(0, -given.skipped_frames(settings.geometry)), endless)
    directions = [direction_for(chunk, cue, settings) for chunk, cue in zip(chunks, cues, strict=True)]
    directions = with_openings(directions, settings.model.transition_words)
    for direction in directions:
        check_options(direction.cue, settings, given)
    return tuple(directions)


def placed_again(directions: Sequence[Direction], script: Script, job: Job) -> list[Direction]:
    """Return a live cut and the directions after it, whose chunks a causal VAE's short first chunk may have moved."""
    chunks = _chunks_of([direction.cue for direction in directions], job.settings, script.origin, job.endless)
    return [replace(direction, chunk=chunk) for chunk, direction in zip(chunks, directions, strict=True)]
