"""`seconds`, `size`, `guidance_scale` and a fractional `fps`, turned into the keys that they stand for."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace

from inference.config.overrides import key_of
from inference.core.settings import MAX_FRAMES, Settings
from inference.errors import InputError, refusing, require


def read_rate(fps: object) -> float:
    """Return the frame rate that a number or a ratio stands for. A whole rate is an int."""
    numerator, is_ratio, denominator = str(fps).partition("/")
    problem = f"fps={fps} is no frame rate. Give a number or a ratio, such as 24 or 30000/1001."
    with refusing(problem, ValueError, ZeroDivisionError):
        rate = float(numerator) / float(denominator if is_ratio else 1)
    return int(rate) if rate.is_integer() else rate


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**64


def _sides(settings: Settings, input_size: tuple[int, int] | None) -> tuple[float, float]:
    """Return the width and height that `size` stands for, before rounding."""
    size, width, height = str(settings.size).lower(), settings.width, settings.height
    if size == "input":
        aspect = width / height if input_size is None else input_size[0] / input_size[1]
        return math.sqrt(width * height * aspect), math.sqrt(width * height / aspect)
    if lines := re.fullmatch(r"([1-9]\d{1,4})p", size):
        is_native = height == int(lines[1]) and width > height
        return (width, height) if is_native else (int(lines[1]) * 16 / 9, int(lines[1]))
    if sides := re.fullmatch(r"([1-9]\d{1,4})x([1-9]\d{1,4})", size):
        return int(sides[1]), int(sides[2])
    raise InputError(f"size={settings.size} is not known. Give 480p, 720p, WIDTHxHEIGHT such as 640x480, or input.")


def expanded(settings: Settings, input_size: tuple[int, int] | None = None, step: int | None = None) -> Settings:
    """Return checked settings. Until `input_size` (width, height) is known, `size=input` is the model's own size.

    `step` is the model's `Geometry.side_step`, if the caller has it already.
    """
    if (seconds := settings.seconds) is not None:
        valid = _is_number(seconds) and 0 < seconds * settings.fps <= MAX_FRAMES
        require(valid, f"seconds={seconds} must be above 0, and give at most {MAX_FRAMES:,} frames.")
        settings = replace(settings, num_frames=max(1, round(seconds * settings.fps)))
    if settings.size is not None:
        if step is None:
            settings.model.check(settings)  # a model with bad sizes has no geometry
            step = settings.geometry.side_step
        width, height = (max(2, round(side / step)) * step for side in _sides(settings, input_size))
        settings = replace(settings, width=width, height=height)
    scale, negative = settings.guidance_scale, settings.negative_prompt
    require(scale is None or (_is_number(scale) and scale >= 0), f"guidance_scale={scale} must be 0 or more.")
    require(negative is None or isinstance(negative, str), f"negative_prompt={negative!r} must be text.")
    if scale is not None or negative:
        settings = replace(settings, model=settings.model.guided(scale, bool(negative)))
    settings.check()
    return settings


def asks_for_length(settings: Settings, overrides: Iterable[str]) -> bool:
    """Return whether the user has chosen the video's length. If not, its source or its last cue may decide it."""
    return bool(settings.seconds) or "num_frames" in map(key_of, overrides)


def within_source(settings: Settings, length: int | None, is_asked: bool) -> Settings:
    """Return the settings of a restyled video. It has its source's `length`, unless a shorter one `is_asked` for."""
    if length is None or (is_asked and settings.num_frames <= length):
        return settings
    require(length <= MAX_FRAMES, f"The source has {length:,} frames, and the limit is {MAX_FRAMES:,}. Split it.")
    return replace(settings, num_frames=length, seconds=None)


def chosen(settings: Settings) -> list[str]:
    """Return notes that tell the user what `size` and `seconds` came to."""
    notes = [] if settings.size is None else [f"size={settings.size} is {settings.width}x{settings.height}"]
    if settings.seconds is not None:
        notes.append(f"seconds={settings.seconds:g} is {settings.num_frames} frames at {settings.fps:g} fps")
    return notes
