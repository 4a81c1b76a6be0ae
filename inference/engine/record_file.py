"""A record as text, and what a replay reads from one. Importing this does not load torch."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inference.engine.identity import fingerprint
from inference.errors import InputError, MagiflowWarning, require
from inference.media.prompts import Cue

RECORD_FORMAT, RECORD_VERSION = "magiflow.record", 1
MAX_RECORD_BYTES = 2**30


def record_text(record: Mapping[str, Any]) -> str:
    return json.dumps(record, indent=2, ensure_ascii=False) + "\n"


def read_record(path: Path) -> dict[str, Any]:
    """With the fields that a replay reads checked, and present even if an earlier release left them out."""
    damaged = f"'{path}' is damaged, or is no record. Give the .json file that was written beside a video."
    try:
        require(path.stat().st_size <= MAX_RECORD_BYTES, damaged)
        record = json.loads(path.read_bytes())
        require(record["format"] == RECORD_FORMAT, damaged)
        require(record["version"] <= RECORD_VERSION, f"'{path}' is from a newer magiflow. Upgrade to read it.")
        record = {"weights": {}, "revisions": {}, "input": {}, "from_memory": [], "join": False} | record
        config, file = record["config"], record["input"]
        texts = [
            *(cue["text"] for cue in record["prompts"]),
            *file.values(),
            *record["revisions"].values(),
            *record["from_memory"],
        ]
        texts += [record[name] for name in ("image", "video") if name in record]
        tables = (config["model"]["text_encoder"], record["objects"], record["weights"])
        require(all(isinstance(text, str) for text in texts) and all(isinstance(t, dict) for t in tables), damaged)
        require(all(isinstance(cue["seconds"], int | float) for cue in record["prompts"]), damaged)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"The record '{path}' cannot be read: {error.strerror}. Check the path.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(damaged) from None
    return record


def recorded_cues(record: Mapping[str, Any]) -> list[Cue]:
    return [Cue(cue["seconds"], cue["text"]) for cue in record["prompts"]]


def recorded_input(record: Mapping[str, Any], folder: Path) -> dict[str, Path]:
    """The `image` or `video`, looked for as it was named, where it was, and in the record's `folder`."""
    kind = next((name for name in ("image", "video") if name in record), None)
    if kind is None:
        require(
            not record.get("prefix_latent_frames"),
            "The record continues an image or a clip that was not a file. Give it with --image or --video.",
        )
        return {}
    named, then = Path(record[kind]), record["input"].get("fingerprint")
    places = (named, Path(record["input"].get("path", named)), folder / named, folder / named.name)
    found = [place for place in places if place.is_file()]
    require(found, f"The record's {kind} '{named}' is missing. Give it with --{kind}.")
    same = next((place for place in found if then in (None, fingerprint([place]))), None)
    if same is None:
        warnings.warn(f"The {kind} '{found[0]}' has changed since the record.", MagiflowWarning, stacklevel=2)
    return {kind: same or found[0]}
