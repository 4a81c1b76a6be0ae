"""The JSON record that goes beside a video."""

import json
import platform
from collections.abc import Mapping
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from inference.core.version import VERSION
from inference.engine.request import Request
from inference.errors import InputError

RECORD_VERSION = 1


def make_record(
    request: Request, objects: Mapping[str, object], device: str, stats: Mapping[str, Any]
) -> dict[str, Any]:
    cues = request.cues
    libraries = {name: metadata.version(name) for name in ("torch", "transformers", "diffusers")}
    return {
        "format": "magiflow.record",
        "version": RECORD_VERSION,
        "prompt": cues[0].text if cues else None,
        "prompts": [asdict(cue) | {"cleaned": text} for cue, text in zip(cues, request.cleaned, strict=True)],
        "seed": request.settings.seed,
        "prefix_latent_frames": request.prefix_length,
        "config": asdict(request.settings),
        "objects": {name: repr(given) for name, given in objects.items()},
        "device": device,
        "versions": {"magiflow": VERSION, "python": platform.python_version(), **libraries},
        "stats": dict(stats),
    }


def record_path(video: Path) -> Path:
    """out.mp4.json, not out.json, which may be some other file of the user's."""
    return video.with_name(video.name + ".json")


def write_record(video: Path, record: Mapping[str, Any]) -> None:
    path = record_path(video)
    text = json.dumps(record, indent=2, ensure_ascii=False) + "\n"
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Free some space, or choose another name.") from error
