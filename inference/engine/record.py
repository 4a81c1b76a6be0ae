"""The JSON record that goes beside a video."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib import metadata
from typing import Any

from inference.engine.files import STAGES, Files
from inference.engine.record_file import RECORD_FORMAT, RECORD_VERSION
from inference.engine.stages import Stages
from inference.engine.steering import TimedPrompt
from inference.support.version import VERSION


def make_record(
    stages: Stages, prompts: Sequence[TimedPrompt], frames_shown: int, stats: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the record of a video so far. A video without an end is recorded at the length that has been shown."""
    job, objects = stages.job, stages.pipeline.objects
    config, sources = asdict(job.settings), dict(job.given.sources)
    if job.num_frames is None:
        config |= {"num_frames": max(1, frames_shown), "seconds": None}
    texts = [prompt._asdict() for prompt in prompts if prompt.text is not None]
    if embedded := [prompt.seconds for prompt in prompts if prompt.text is None]:
        sources["prompt_embeds_seconds"] = embedded
        if texts:
            sources["from_memory"] = [*sources.get("from_memory", ()), "prompt_embeds"]
    libraries = {name: metadata.version(name) for name in ("torch", "transformers", "diffusers")}
    return {
        "format": RECORD_FORMAT,
        "version": RECORD_VERSION,
        "prompt": prompts[0].text,
        "prompts": texts,
        "endless": job.endless,
        "seed": job.settings.seed,
        "prefix_latent_frames": job.prefix_frames,
        **sources,
        "overrides": list(stages.pipeline.overrides),
        "config": config,
        "revisions": Files(job.settings, [stage for stage in STAGES if stage not in objects]).revisions(),
        "objects": {name: repr(given) for name, given in objects.items()},
        "weights": dict(stages.weights),
        "device": str(stages.device),
        "versions": {"magiflow": VERSION, "python": platform.python_version(), **libraries},
        "stats": dict(stats),
    }
