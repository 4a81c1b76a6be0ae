"""Prompts files: a list of prompts, or prompts that take over at given times."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from inference.errors import InputError

MAX_PROMPT_CHARS = 20_000  # about five times what the text encoder's 800 tokens hold
MAX_FILE_BYTES = 64 * 2**20

_CUE = re.compile(r"(?:(?P<minutes>\d+):(?=[0-5]\d(?!\d)))?(?P<seconds>\d+(?:\.\d+)?)(?: ?s)?:?(?:\s+(?P<text>.*))?")


@dataclass(frozen=True)
class Cue:
    """A prompt that holds from `seconds` into the video until the next cue."""

    seconds: float
    text: str


def check_prompt(text: str) -> None:
    """Refuse a blank or over-long prompt."""
    if len(text) > MAX_PROMPT_CHARS:
        raise InputError(f"The prompt has {len(text):,} characters. Shorten it to {MAX_PROMPT_CHARS:,}.")
    if not text.strip():
        raise InputError("The prompt is blank. Describe the video, such as 'a red circle moves right'.")


def read_prompts(path: str | os.PathLike) -> list[str]:
    """One prompt a line, as written but for the spaces around it. No character is special."""
    return [_checked(line, place) for place, line in _read_lines(path)]


def read_cues(path: str | os.PathLike) -> list[Cue]:
    """Lines of a time (`2.5`, `2.5s`, `2.5:` or `1:30`), a space and a prompt. Times rise from 0."""
    cues: list[Cue] = []
    for place, line in _read_lines(path):
        match = _CUE.fullmatch(line)
        if match is None:
            raise InputError(
                f"{place}: {line.split()[0][:40]!r} is not a time. Start the line with seconds or "
                "minutes:seconds, then a space, as in '2.5 a blue square moves up'."
            )
        seconds = 60 * float(match["minutes"] or 0) + float(match["seconds"])
        if not cues and seconds != 0:
            raise InputError(f"{place}: the first prompt starts at {seconds:g} s. Start it at 0.")
        if cues and seconds <= cues[-1].seconds:
            raise InputError(
                f"{place}: {seconds:g} s is not after {cues[-1].seconds:g} s. "
                "Start each line with a later time than the one before."
            )
        cues.append(Cue(seconds, _checked(match["text"] or "", place)))
    return cues


def _checked(text: str, place: str) -> str:
    try:
        check_prompt(text)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    return text


def _read_lines(path: str | os.PathLike) -> list[tuple[str, str]]:
    """The lines that are not blank, each after its place in the file."""
    name = f"Prompts file '{os.fspath(path)}'"
    not_utf8 = f"{name} is not UTF-8 text. Save it as plain text with the UTF-8 encoding."
    try:
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise InputError(f"{name} is over {MAX_FILE_BYTES // 2**20} MiB. Split it, or check the path.")
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(not_utf8) from None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}. Check the path.") from None
    if "\0" in text:  # English in UTF-16 is also valid UTF-8, with a zero after each letter
        raise InputError(not_utf8)
    numbered = enumerate(text.split("\n"), start=1)
    lines = [(f"{name}, line {number}", line.strip()) for number, line in numbered if line.strip()]
    if not lines:
        raise InputError(f"{name} is empty. Write one prompt a line.")
    return lines
