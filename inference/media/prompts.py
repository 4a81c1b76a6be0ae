"""Prompts files: a list of prompts, with or without pictures to continue, or prompts that take over at given times."""

import json
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inference.errors import InputError, MagiflowWarning

MAX_PROMPT_CHARS = 20_000  # about five times what the text encoder's 800 tokens hold
MAX_FILE_BYTES = 64 * 2**20
MAX_NAME_BYTES = 255

_CUE = re.compile(r"(?:(?P<minutes>\d+):(?=[0-5]\d(?!\d)))?(?P<seconds>\d+(?:\.\d+)?)(?: ?s)?:?(?:\s+(?P<text>.*))?")


@dataclass(frozen=True)
class Cue:
    """A prompt that holds from `seconds` into the video until the next cue."""

    seconds: float
    text: str


@dataclass(frozen=True)
class Shot:
    """One video to make: a prompt, and at most one file to continue. `pipe(**shot.arguments)` makes it."""

    prompt: str
    image: Path | None = None
    video: Path | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def check_prompt(text: str) -> None:
    """Refuse a blank or over-long prompt."""
    if len(text) > MAX_PROMPT_CHARS:
        raise InputError(f"The prompt has {len(text):,} characters. Shorten it to {MAX_PROMPT_CHARS:,}.")
    if not text.strip():
        raise InputError("The prompt is blank. Describe the video, such as 'a red circle moves right'.")


def read_shots(path: str | os.PathLike) -> list[Shot]:
    """The file's entries in order, repeats included. Its suffix gives the format.

    `.jsonl` has an object a line, with `prompt` and perhaps `image` or `video`, relative to the file. `.json` is
    one of VBench's lists. Any other has a prompt a line, in which no character is special.
    """
    suffix, folder = Path(path).suffix.lower(), Path(path).absolute().parent
    if suffix == ".json":
        return _read_vbench(path, folder)
    lines = _read_lines(path)
    if suffix != ".jsonl":
        return [Shot(_checked(line, place)) for place, line in lines]
    entries = [(place, _parsed(line, place)) for place, line in lines]
    shots = [_shot(entry, place, folder, "prompt", {"image": "image", "video": "video"}) for place, entry in entries]
    if unread := sorted({key for _, entry in entries for key in entry} - {"prompt", "image", "video"}):
        message = f"{_name(path)}: only prompt, image and video are read, not {', '.join(unread)[:200]}."
        warnings.warn(message, MagiflowWarning, stacklevel=2)
    return shots


def read_prompts(path: str | os.PathLike) -> list[str]:
    """`read_shots`, for a command that takes only text."""
    shots = read_shots(path)
    if any(shot.image or shot.video for shot in shots):
        raise InputError(f"{_name(path)} names images or videos, and only text is taken here. Remove them.")
    return [shot.prompt for shot in shots]


def vbench_name(prompt: str, index: int) -> str:
    """The file in which VBench's scorer looks for a prompt's `index`th video. Refuses what no file can be called."""
    name = f"{prompt}-{index}.mp4"
    if re.search(r'[\0-\x1f\\/:*?"<>|]' if os.name == "nt" else r"[\0/]", name):
        raise InputError(f"VBench names a video after its prompt, and {prompt[:80]!r} cannot name a file. Reword it.")
    if len(os.fsencode(name)) > MAX_NAME_BYTES:
        raise InputError(
            f"VBench names a video after its prompt, and {prompt[:80]!r}... is over the {MAX_NAME_BYTES} bytes of a "
            "file's name. Shorten it."
        )
    return name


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


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        raise InputError(
            f"{place} is not JSON: {error.msg} ({where}). A .jsonl file has lines such as "
            '{"prompt": "a fox", "image": "pictures/fox.png"}; plain prompts go in a .txt file.'
        ) from None


def _shot(entry: Any, place: str, folder: Path, text_key: str, file_keys: dict[str, str]) -> Shot:
    """`file_keys` has the entry's key for each of `Shot`'s files."""
    if not isinstance(entry, dict) or not isinstance(entry.get(text_key), str):
        raise InputError(f'{place} has no "{text_key}" text. Write it as {{"{text_key}": "a fox"}}.')
    files = {}
    for field, key in file_keys.items():
        if (name := entry.get(key)) not in (None, ""):
            files[field] = folder / os.path.expanduser(str(name))
            if not os.path.isfile(files[field]):
                raise InputError(f"{place}: the {key} {name!r} is not a file. Paths start from {folder}.")
    if len(files) > 1:
        raise InputError(f"{place} has both an image and a video. Keep one.")
    return Shot(_checked(entry[text_key].strip(), place), **files)


def _read_vbench(path: str | os.PathLike, folder: Path) -> list[Shot]:
    entries = _parsed(_read_text(path), _name(path))
    if not isinstance(entries, list) or not entries:
        raise InputError(f"{_name(path)} is not a VBench list. For one object a line, end its name in .jsonl.")
    return [
        _shot(entry, f"{_name(path)}, entry {number}", folder, "prompt_en", {"image": "image_name"})
        for number, entry in enumerate(entries, start=1)
    ]


def _name(path: str | os.PathLike) -> str:
    return f"Prompts file '{os.fspath(path)}'"


def _read_text(path: str | os.PathLike) -> str:
    name = _name(path)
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
    return text


def _read_lines(path: str | os.PathLike) -> list[tuple[str, str]]:
    """The lines that are not blank, each after its place in the file."""
    name, numbered = _name(path), enumerate(_read_text(path).split("\n"), start=1)
    lines = [(f"{name}, line {number}", line.strip()) for number, line in numbered if line.strip()]
    if not lines:
        raise InputError(f"{name} is empty. Write one prompt a line.")
    return lines
