"""`generate --like`: the request that a record stands for."""

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from inference.cli.writing import Request
from inference.config.overrides import key_of
from inference.config.replay import replay
from inference.config.revisions import pinned
from inference.engine.record_file import read_record, recorded_cues, recorded_file, recorded_input, warn_of_idle_edits
from inference.errors import require
from inference.media.outputs import FILE_SUFFIXES, record_path, repair

NAMES_WEIGHTS = re.compile(r"model|vae|denoiser|quant|lora|\w+\.weights")
"""The starts of the keys with which a command chooses weights."""
STAND_INS = MappingProxyType(
    {
        "latents": "seed",
        "renoise": "seed",
        "prompt_embeds": "prompt",
        "negative_prompt_embeds": "negative_prompt",
        "text_encoder": "model",
    }
)
"""This table names the key that replaces each argument from Python, since a record cannot hold those.

An argument that is not listed is replaced by the key of its own name.
"""


def replayed(args: argparse.Namespace, prompt: Any, inputs: Mapping[str, Path], overrides: Sequence[str]) -> Request:
    """Return the request that a record stands for, with what was typed in place of the record's own."""
    repair(args.like.with_suffix("") if args.like.suffix == ".json" else args.like)  # its record may still be waiting
    path = record_path(args.like) if args.like.suffix.lower() in FILE_SUFFIXES or args.like.is_dir() else args.like
    record = read_record(path)
    settings, all_overrides = replay(pinned(record["config"], record["revisions"]), overrides, record["overrides"])
    typed = [*map(key_of, overrides), *(["prompt"] if prompt else [])]
    warn_of_idle_edits(record, typed, settings.geometry.side_step)
    prompt = recorded_cues(record) if prompt is None else prompt
    require(prompt != [], "The record was made from prompt_embeds. Give a prompt.")
    replaced = {key.split(".")[0] for key in typed} | {"image", "last_image", "video", "prefix_latents"}
    require(
        args.last_image or "last_image" not in record["from_memory"],
        "The record ends on an image that was not a file. Give it with --last-image.",
    )
    for lost in (*record["objects"], *record["from_memory"]):
        key = STAND_INS.get(lost, lost)
        require(
            key in replaced,
            f"The record cannot hold the {lost} given in Python, so it would make another video. "
            f"Repeat the call in Python, or give {'a prompt' if key == 'prompt' else f'{key}='} in its place.",
        )
    inputs = inputs or recorded_input(record, path.parent)
    join = args.join or bool(record["join"] and "video" in inputs)
    arguments = {"prompt": prompt, "endless": record["endless"], **inputs}
    if args.last_image or "last_image" in record:
        arguments["last_image"] = args.last_image or recorded_file(record, "last_image", path.parent)
    if not replaced & {"num_frames", "seconds"}:
        arguments["stop_after"] = record.get("stop_after")
        if settings.strength is not None and not args.video:  # or it would take the length of the whole source
            arguments["num_frames"] = settings.num_frames
    names_weights = any(map(NAMES_WEIGHTS.match, typed))
    return Request(settings, all_overrides, arguments, join, [path, args.prompts], record["weights"], names_weights)
