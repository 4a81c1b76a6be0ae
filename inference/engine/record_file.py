"""Reads a record, and finds what a replay needs in it. Importing this does not load torch."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from inference.checkpoint.files import is_shallow
from inference.core.cue import Cue
from inference.engine.identity import fingerprint
from inference.errors import REASON, InputError, refusing, require, warn_if
from inference.migrations.records import upgraded_record

RECORD_FORMAT, RECORD_VERSION = "magiflow.record", 1
MAX_RECORD_BYTES = 2**30


def file_entry(argument: str) -> str:
    """Return the record's entry that has the place and the fingerprint of the file which a call's argument named."""
    return "last_input" if argument == "last_image" else "input"


def read_record(path: Path) -> dict[str, Any]:
    """Return a record in which the fields that a replay reads are checked, and present even if it is an old one."""
    damaged = f"'{path}' is damaged, or is no record. Give the .json file that was written beside a video."
    malformed = ValueError, KeyError, TypeError, AttributeError, RecursionError
    unreadable = f"The record '{path}' cannot be read: {REASON}. Check the path."
    with refusing(unreadable, OSError), refusing(damaged, *malformed):
        require(path.stat().st_size <= MAX_RECORD_BYTES, damaged)
        record: dict[str, Any] = json.loads(path.read_bytes())
        require(record["format"] == RECORD_FORMAT, damaged)
        is_known = record["version"] <= RECORD_VERSION
    require(is_known, f"'{path}' is from a newer magiflow. Upgrade to read it.")
    with refusing(damaged, *malformed):
        require(is_shallow(record["config"]), damaged)
        record = {"input": {}, "last_input": {}, "from_memory": [], "join": False, **upgraded_record(record)}
        require(isinstance(record["overrides"], list | None) and isinstance(record["endless"], bool), damaged)
        config = record["config"]
        texts = [
            *(cue["text"] for cue in record["prompts"] if cue["text"] is not None),
            *record["input"].values(),
            *record["last_input"].values(),
            *record["revisions"].values(),
            *record["from_memory"],
            *(record["overrides"] or ()),
        ]
        texts += [record[name] for name in ("image", "video", "last_image") if name in record]
        tables = (config["model"]["text_encoder"], record["objects"], record["weights"])
        require(all(isinstance(text, str) for text in texts) and all(isinstance(t, dict) for t in tables), damaged)
        require(all(isinstance(cue["seconds"], int | float) for cue in record["prompts"]), damaged)
    return record


def warn_of_idle_edits(record: Mapping[str, Any], replaced: Collection[str], side_step: int) -> None:
    """Warn where a record says one thing twice, and the copy that a replay does not read disagrees.

    `replaced` has the keys that the command line sets, and "prompt" if it gives one.
    """
    config = record["config"]
    first_text = record["prompts"][0]["text"] if record["prompts"] else None
    warn_if(
        "prompt" not in replaced and record.get("prompt", first_text) != first_text,
        f'The record\'s top-level "prompt" is not read, and {first_text!r:.80} is used. '
        'Edit "text" under "prompts" instead, or give the prompt on the command line.',
    )
    warn_if(
        "seed" not in replaced and record.get("seed", config.get("seed")) != config.get("seed"),
        f'The record\'s top-level "seed" is not read, and {config.get("seed")!r:.80} is used. '
        'Edit "seed" under "config" instead, or give seed= on the command line.',
    )
    sides = re.fullmatch(r"(\d{1,5})x(\d{1,5})|(\d{1,5})p", str(config.get("size")))
    width, height = config.get("width"), config.get("height")
    if sides and isinstance(width, int) and isinstance(height, int):
        asked = (int(sides[1] or width), int(sides[2] or sides[3]))
        # Sides are rounded to a multiple of the model's step, and to at least two steps.
        pairs = zip(asked, (width, height), strict=True)
        is_off = any(abs(max(side, 2 * side_step) - made) > side_step / 2 for side, made in pairs)
        warn_if(
            is_off and not {"size", "width", "height"} & set(replaced),
            f'The record\'s "size" is not read, and the video is {width}x{height}. '
            'Edit "width" and "height" instead, or give size= on the command line.',
        )
    seconds, fps, frames = (config.get(key) for key in ("seconds", "fps", "num_frames"))
    if all(isinstance(number, int | float) for number in (seconds, fps, frames)):
        warn_if(
            not {"seconds", "num_frames"} & set(replaced) and abs(seconds * fps - frames) > 1,
            f'The record\'s "seconds" is not read, and {frames} frames are made. '
            'Edit "num_frames" instead, or give seconds= on the command line.',
        )


def recorded_cues(record: Mapping[str, Any]) -> list[Cue]:
    options = set(Cue.option_names())
    return [
        Cue(entry["seconds"], entry["text"], **{name: entry[name] for name in options & entry.keys()})
        for entry in record["prompts"]
    ]


def recorded_input(record: Mapping[str, Any], folder: Path) -> dict[str, Path]:
    """Return the record's `image` or `video`, under the name of the call's argument."""
    kind = next((name for name in ("image", "video") if name in record), None)
    if kind is None:
        require(
            not record.get("prefix_latent_frames"),
            "The record continues an image or a clip that was not a file. Give it with --image or --video.",
        )
        require(
            record["config"].get("strength") is None,
            "The record restyles frames that were not a file, such as a camera's. Give a recording with --video.",
        )
        return {}
    return {kind: recorded_file(record, kind, folder)}


def recorded_file(record: Mapping[str, Any], kind: str, folder: Path) -> Path:
    """Find one of the record's inputs: under the name that it was given, where it was, or in `folder`."""
    named, file, flag = Path(record[kind]), record[file_entry(kind)], f"--{kind.replace('_', '-')}"
    places = (named, Path(file.get("path", named)), folder / named, folder / named.name)
    found = [place for place in places if place.is_file()]
    require(found, f"The record's {kind} '{named}' is missing. Give it with {flag}.")
    for place in found:
        if file.get("fingerprint") in (None, fingerprint([place])):
            return place
    raise InputError(f"The {kind} '{found[0]}' has changed since the record. To use it anyway, name it with {flag}.")
