"""Prompts files: a list of prompts, with or without pictures to continue, or prompts that take over at given times."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from inference.core.cue import Cue
from inference.errors import REASON, InputError, refusing, require, warn_if
from inference.media.cue_options import checked_cue, split_options
from inference.media.strict_json import parsed
from inference.media.tables import find_header, is_skipped, numbered_lines, read_rows
from inference.media.times import looks_timed, split_time

MAX_PROMPT_CHARS = 20_000  # about five times what the text encoder's 800 tokens hold
MAX_FILE_BYTES = 64 * 2**20
MAX_NAME_BYTES = 255
MAX_CUES, MAX_VIDEO_CHARS, MAX_SECONDS = 10_000, 4_000_000, 1_000_000
"""The limits of one video's timed prompts. They keep a file that was given by mistake from filling the memory."""
TABLE_SUFFIXES = (".csv", ".tsv")
OTHER_SUFFIXES = (".srt", ".vtt", ".yaml", ".yml", ".toml", ".xml", ".html", ".rtf")
TIME_COLUMNS = ("time", "start", "seconds")
TIMED_LINE = '{"prompt": [[0, "a fox sleeps"], [2.5, "the fox wakes"]]}'

_KEYS = ("prompt", "prompts", "image", "video", "name")
_MEANT_TO_ACT = re.compile(
    r"(last[_ ]?)?(images?|img|picture|photo|videos?|clip)([_ ]?(path|file|name|url))?|negative([_ ]?prompt)?"
    r"|seeds?|cut|blend|strength|seconds|duration|num_frames|size|width|height|fps|steps|num_inference_steps"
    r"|guidance_scale",
    re.IGNORECASE,
)
"""Keys whose author expects them to change the video, which would be wrong if they were ignored."""


@dataclass(frozen=True)
class Shot:
    """A shot is one video to make: its prompts, and at most one file to continue.

    `pipe(**shot.lasting(seconds).arguments)` makes it.
    """

    prompt: str
    """The prompt with which the video starts."""
    image: Path | None = None
    video: Path | None = None
    changes: tuple[Cue, ...] = ()
    """The later prompts, when the file gives their times."""
    turns: tuple[str, ...] = ()
    """The later prompts, when all take equal turns. `lasting` gives them their times."""
    name: str | None = None
    """What to call the video's file in VBench's manner: the prompt of a VBench list, or an entry's "name"."""
    options: tuple[tuple[str, Any], ...] = ()
    """The options of the first prompt, such as its seed."""

    def lasting(self, seconds: float) -> "Shot":
        """Return the shot for a video of this length, with any `turns` as `changes`."""
        if not self.turns:
            return self
        turn = seconds / (len(self.turns) + 1)
        changes = tuple(Cue(number * turn, text) for number, text in enumerate(self.turns, start=1))
        return replace(self, changes=changes, turns=())

    @property
    def cues(self) -> tuple[Cue, ...]:
        """Return every prompt with its time, the first included."""
        if self.turns:
            raise ValueError("Prompts that take equal turns have no times yet. Call lasting(seconds) first.")
        return (Cue(0.0, self.prompt, **dict(self.options)), *self.changes)

    @property
    def arguments(self) -> dict[str, Any]:
        """Return the arguments of the call that makes this video."""
        arguments: dict[str, Any] = {"prompt": self.prompt, "image": self.image, "video": self.video}
        if len(self.cues) > 1 or self.options:
            arguments["prompt"] = self.cues
        return {name: value for name, value in arguments.items() if value is not None}


def check_text(text: str, name: str) -> None:
    """Refuse text that cannot be written as UTF-8, which no tokenizer reads and no record holds."""
    if broken := re.search(r"[\ud800-\udfff]", text):
        raise InputError(
            f"{name} has {broken[0]!a} at character {broken.start() + 1}, which is half an emoji or a byte that is "
            "not UTF-8. Remove it, or give the text as UTF-8."
        )


def check_prompt(text: str) -> None:
    """Refuse a prompt that is blank, too long, or not valid text."""
    if len(text) > MAX_PROMPT_CHARS:
        raise InputError(f"The prompt has {len(text):,} characters. Shorten it to {MAX_PROMPT_CHARS:,}.")
    require(text.strip(), "The prompt is blank. Describe the video, such as 'a red circle moves right'.")
    check_text(text, "The prompt")


def read_shots(path: str | os.PathLike) -> list[Shot]:
    """Return the file's videos in order, repeats included. docs/inputs.md describes the formats."""
    shots = list(_shots(Path(path), is_one_video=False))
    require(shots, f"{_name(path)} is empty. Write one prompt a line; lines that start with # are comments.")
    return shots


def read_shot(path: str | os.PathLike) -> Shot:
    """Return the one video that a file describes: by timed lines, by a table with times, or by a line of JSON."""
    shots = list(itertools.islice(_shots(Path(path), is_one_video=True), 2))
    require(shots, f"{_name(path)} is empty. Write lines such as '0 a red circle moves right'.")
    require(len(shots) == 1, f"{_name(path)} describes several videos. Give it to --batch, or give its prompts times.")
    return shots[0]


def read_prompts(path: str | os.PathLike) -> list[str]:
    """Return the prompts of `read_shots`, for a command that takes one text for each video and nothing else."""
    shots = read_shots(path)
    if any(shot.image or shot.video for shot in shots):
        raise InputError(f"{_name(path)} names images or videos, and only text is taken here. Remove them.")
    if any(shot.changes or shot.turns or shot.options for shot in shots):
        raise InputError(f"{_name(path)} changes prompts within a video, which is not done here. Give one a line.")
    return [shot.prompt for shot in shots]


def vbench_name(prompt: str, index: int) -> str:
    """Return the name under which VBench's scorer looks for a prompt's `index`th video, if a file can have it."""
    name = f"{prompt}-{index}.mp4"
    forbidden = r'[\0-\x1f\\/:*?"<>|]' if os.name == "nt" else r"[\0/]"
    require(
        not re.search(forbidden, name) and len(os.fsencode(name)) <= MAX_NAME_BYTES,
        f"VBench names a video after its prompt, and {prompt[:80]!r} cannot name a file. Reword it, in under "
        f"{MAX_NAME_BYTES} bytes and without a slash.",
    )
    return name


def _shots(path: Path, is_one_video: bool) -> Iterator[Shot]:
    """Yield a file's videos. Its suffix gives the format, and its first lines tell a list from timed prompts."""
    name, text, suffix, folder = _name(path), _read_text(path), path.suffix.lower(), path.absolute().parent
    lines = ((f"{name}, line {number}", line.strip()) for number, line in numbered_lines(text) if not is_skipped(line))
    is_json = re.match(r'\s*(\[\s*)?[{\[]\s*"|\s*\[\s*\[', text)
    if suffix == ".json":
        yield from _listed_shots(path, text)
    elif suffix == ".jsonl" or (is_one_video and is_json):
        yield from _entries_shots(((place, _parsed_line(line, place)) for place, line in lines), name, folder)
    elif header := find_header(text, is_table=suffix in TABLE_SUFFIXES):
        yield from _table_shots(read_rows(text, *header, name), name, folder)
    elif suffix in TABLE_SUFFIXES and not text.startswith("0"):
        raise InputError(f"{name} has no column called 'prompt', 'caption' or 'text'. Put that name above the prompts.")
    elif suffix not in OTHER_SUFFIXES and (is_one_video or suffix in TABLE_SUFFIXES or looks_timed(text)):
        yield from _timed_shots(_timed(place, *split_time(line, place)) for place, line in lines)
    else:
        require(
            suffix not in OTHER_SUFFIXES and not is_json,
            f"{name} is not a prompt a line, and its marks would become prompt text. Put the prompts alone in a .txt "
            'file, or write lines such as {"prompt": "a fox"} in a .jsonl file.',
        )
        yield from (Shot(_checked(line, place)) for place, line in lines)


class _Timed(NamedTuple):
    """A cue as a file has it, at the `place` that an error names."""

    place: str
    seconds: float
    text: str
    options: Mapping[str, Any] = MappingProxyType({})


def _timed(place: str, seconds: float, text: str) -> _Timed:
    options, prompt = split_options(text.strip(), place)
    return _Timed(place, seconds, prompt, options)


def _timed_shots(timed: Iterable[_Timed]) -> list[Shot]:
    """Return the one video that these cues make, or none if there are none."""
    cues: list[Cue] = []
    characters = 0
    for place, seconds, text, options in timed:
        characters += len(text)
        require(
            len(cues) < MAX_CUES and characters <= MAX_VIDEO_CHARS,
            f"{place}: a video can have {MAX_CUES:,} timed prompts of {MAX_VIDEO_CHARS:,} characters in all. Split it.",
        )
        require(seconds <= MAX_SECONDS, f"{place}: {seconds:g} is not a time. Give 0 to {MAX_SECONDS:,} seconds.")
        require(cues or seconds == 0, f"{place}: the first prompt starts at {seconds:g} s. Start it at 0.")
        if cues and seconds <= cues[-1].seconds:
            raise InputError(
                f"{place}: {seconds:g} s is not after {cues[-1].seconds:g} s. "
                "Give each prompt a later time than the one before."
            )
        keeps_prompt = cues and options and not text.strip()
        prompt = None if keeps_prompt else _checked(text.strip(), place)
        cues.append(checked_cue(float(seconds), prompt, options, place))
    return [Shot(cues[0].prompt, changes=tuple(cues[1:]), options=tuple(cues[0].options.items()))] if cues else []


def _table_shots(rows: Iterator[tuple[str, dict[str, str]]], name: str, folder: Path) -> Iterable[Shot]:
    """Return a video for each row, or one video if the table has a column of times."""
    rows, ahead = itertools.tee(rows)
    _, first = next(ahead, ("", {}))
    times = next((column for column in TIME_COLUMNS if column in first), None)
    if times is None:
        return _entries_shots(rows, name, folder)
    _check_unread(first.keys() - {"prompt", times}, name, f"prompt and {times}")
    return _timed_shots(_timed(place, _time_in(row[times], place), row["prompt"]) for place, row in rows)


def _time_in(cell: str, place: str) -> float:
    require(cell, f"{place} has no time. Give the seconds from the video's start.")
    seconds, rest = split_time(cell, place)
    require(not rest, f"{place}: {cell[:40]!r} is not a time. Give the seconds from the video's start.")
    return seconds


def _entries_shots(entries: Iterable[tuple[str, Any]], name: str, folder: Path) -> Iterator[Shot]:
    """Yield a video for each of these JSON lines or rows."""
    unread: set[str] = set()
    for place, entry in entries:
        yield _shot_of_entry(entry, place, folder)
        unread |= {key for key, value in entry.items() if key not in _KEYS and value not in (None, "")}
    _check_unread(unread, name, ", ".join(_KEYS))


def _check_unread(keys: Iterable[str], name: str, read: str) -> None:
    """Refuse keys that were meant to change the video, and name the others, which may be mere notes."""
    unread = sorted(keys)
    for key in filter(_MEANT_TO_ACT.fullmatch, unread):
        raise InputError(
            f"{name} has {key!r}, which would be ignored: only {read} are read. Rename it or remove it, and give "
            "settings as overrides, such as seed=3, or as a timed prompt's options."
        )
    warn_if(unread, f"{name}: only {read} are read, not {', '.join(unread)[:200]}.")


def _checked(text: str, place: str) -> str:
    with refusing(f"{place}: {REASON}", InputError):
        check_prompt(text)
    return text


def _parsed_line(line: str, place: str) -> Any:
    require(len(line) <= MAX_VIDEO_CHARS, f"{place} is over {MAX_VIDEO_CHARS:,} characters. Split the video.")
    return parsed(line, place)


def _text_in(entry: Any, key: str, place: str) -> str:
    if not isinstance(entry, dict) or not isinstance(entry.get(key), str):
        raise InputError(f'{place} has no "{key}" text. Write it as {{"{key}": "a fox"}}.')
    return _checked(entry[key].strip(), place)


def _file_in(entry: dict[str, Any], key: str, place: str, folder: Path) -> Path | None:
    name = entry.get(key)
    if name in (None, ""):
        return None
    require(isinstance(name, str), f'{place}: the {key} is not a path. Write it as {{"{key}": "pictures/fox.png"}}.')
    file = folder / os.path.expanduser(str(name))
    require(os.path.isfile(file), f"{place}: the {key} {name!r} is not a file. Paths start from {folder}.")
    return file


def _timed_in_json(item: Any, place: str, problem: str) -> _Timed:
    match item:
        case [int(seconds) | float(seconds), str(text)] if not isinstance(seconds, bool):
            return _Timed(place, seconds, text)
        case [int(seconds) | float(seconds), str() | None as text, dict(options)] if not isinstance(seconds, bool):
            return _Timed(place, seconds, text or "", options)
    raise InputError(problem)


def _shot_of_entry(entry: Any, place: str, folder: Path) -> Shot:
    """Return the video of one JSON line, or of one row of a table."""
    remedy = f'Write {TIMED_LINE}, or {{"prompts": ["first", "second"]}} for equal turns.'
    match entry:
        case {"prompt": _, "prompts": _}:
            raise InputError(f'{place} has both "prompt" and "prompts". Keep one.')
        case {"prompts": texts}:
            is_texts = isinstance(texts, list) and set(map(type, texts)) == {str}
            require(is_texts, f'{place}: "prompts" is not a list of texts. {remedy}')
            [shot] = _timed_shots(_Timed(place, turn, text) for turn, text in enumerate(texts))  # for its checks
            shot = Shot(shot.prompt, turns=tuple(cue.prompt for cue in shot.changes))
        case {"prompt": list(pairs)}:
            problem = f"{place}: the prompt is a list, but not of [seconds, text] pairs. {remedy}"
            require(pairs, problem)
            [shot] = _timed_shots(_timed_in_json(pair, place, problem) for pair in pairs)
        case _:
            shot = Shot(_text_in(entry, "prompt", place))
    image, video = _file_in(entry, "image", place, folder), _file_in(entry, "video", place, folder)
    require(not (image and video), f"{place} has both an image and a video. Keep one.")
    name = None if entry.get("name") in (None, "") else _text_in(entry, "name", place)
    return replace(shot, image=image, video=video, name=name)


def _listed_shots(path: Path, text: str) -> Iterator[Shot]:
    """Yield the videos of one of VBench's lists, or of Causal Forcing's list of images."""
    folder = path.absolute().parent
    entries = re.match(r"\s*\[\s*\{", text) and parsed(text, _name(path))  # a huge file of another kind is not parsed
    if not entries:
        raise InputError(
            f"{_name(path)} is not a VBench list, nor Causal Forcing's. For one object a line, end its name in .jsonl."
        )
    is_vbench = "prompt_en" in entries[0] or "caption" not in entries[0]
    text_key, image_key = ("prompt_en", "image_name") if is_vbench else ("caption", "file_name")
    if not is_vbench and (aspect := re.fullmatch(r"target_crop_info_(.+)", path.stem)):
        folder = folder / aspect[1]  # its images are in a folder beside it
    for number, entry in enumerate(entries, start=1):
        place = f"{_name(path)}, entry {number}"
        prompt = _text_in(entry, text_key, place)
        yield Shot(prompt, _file_in(entry, image_key, place, folder), name=prompt if is_vbench else None)


def _name(path: str | os.PathLike) -> str:
    return f"Prompts file '{os.fspath(path)}'"


def _read_text(path: str | os.PathLike) -> str:
    name = _name(path)
    not_utf8 = f"{name} is not UTF-8 text. Save it as plain text with the UTF-8 encoding."
    unreadable = f"{name} cannot be read: {REASON}. Check the path."
    with (
        refusing(unreadable, OSError),
        refusing(not_utf8, UnicodeDecodeError),
        open(path, encoding="utf-8-sig") as file,
    ):
        text = file.read(MAX_FILE_BYTES + 1)  # a pipe has no size to ask for
    require(len(text) <= MAX_FILE_BYTES, f"{name} is over {MAX_FILE_BYTES // 2**20} MiB. Split it, or check the path.")
    require("\0" not in text, not_utf8)  # English in UTF-16 is also valid UTF-8, with a zero after each letter
    require("\x1b" not in text, f"{name} holds a terminal's colour codes. Save it as plain text.")
    return text.replace("\N{NO-BREAK SPACE}", " ")  # text that is copied from a web page has them
