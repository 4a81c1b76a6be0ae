"""The JSON record that goes beside a video."""

import platform
from collections.abc import Mapping
from dataclasses import asdict
from importlib import metadata
from typing import Any

from inference.engine.files import STAGES, Files
from inference.engine.record_file import RECORD_FORMAT, RECORD_VERSION
from inference.engine.request import Request
from inference.support.version import VERSION


def make_record(
    request: Request,
    objects: Mapping[str, object],
    weights: Mapping[str, str],
    device: str,
    stats: Mapping[str, Any],
) -> dict[str, Any]:
    cues = request.cues
    libraries = {name: metadata.version(name) for name in ("torch", "transformers", "diffusers")}
    return {
        "format": RECORD_FORMAT,
        "version": RECORD_VERSION,
        "prompt": cues[0].text if cues else None,
        "prompts": [asdict(cue) | {"cleaned": text} for cue, text in zip(cues, request.cleaned, strict=True)],
        "seed": request.settings.seed,
        "prefix_latent_frames": request.prefix_length,
        **request.sources,
        "config": asdict(request.settings),
        "revisions": Files(request.settings, [stage for stage in STAGES if stage not in objects]).revisions(),
        "objects": {name: repr(given) for name, given in objects.items()},
        "weights": dict(weights),
        "device": device,
        "versions": {"magiflow": VERSION, "python": platform.python_version(), **libraries},
        "stats": dict(stats),
    }
