"""Tells whether two runs make the same video, from their files' contents and the settings that matter."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

INCIDENTAL = (
    "progress",
    "save_every_seconds",
    "cache_dir",
    "check_memory",
    "device",
    "compile",
    "offload",
    "seconds",
    "size",
    "kv.offload",
    "model.vae.tile_batch",
    "vae.cache_dir",
    "model.text_encoder.device",
    "model.text_encoder.keep_loaded",
    "model.text_encoder.cache_dir",
)
"""Settings that change the video by no more than rounding, or only through other keys."""
BLOCK_BYTES, BLOCKS = 2**16, 1024


def fingerprint(paths: Iterable[Path]) -> str:
    """Return a hash of these files, and of the files in these folders. A file over 64 MiB is sampled at 1024 places."""
    digest = hashlib.sha256()
    for path in paths:
        files = [path]
        if path.is_dir():
            files = sorted(filter(Path.is_file, path.glob("[!.]*")))
        for file in files:
            size = file.stat().st_size
            digest.update(str(size).encode())
            with file.open("rb") as contents:
                for start in range(0, size, max(BLOCK_BYTES, size // BLOCKS)):
                    contents.seek(start)
                    digest.update(contents.read(BLOCK_BYTES))
    return digest.hexdigest()[:32]


def differences(saved: Any, now: Any, name: str = "") -> Iterator[str]:
    """Yield a phrase for each way in which a saved run differs from this one.

    Keys that only `now` has were added by a later release, and are no difference.
    """
    if name in INCIDENTAL or saved == now:
        return
    if isinstance(saved, dict) and isinstance(now, dict):
        for key, value in saved.items():
            yield from differences(value, now.get(key), f"{name}.{key}".lstrip("."))
    elif name.startswith("weights."):
        if now:
            stage = name.removeprefix("weights.").replace("_", " ")
            yield f"the {stage}'s weights have changed"
    elif name == "inputs":
        yield "the prompt or the prefix differs"
    else:
        yield f"{name} was {saved}, not {now}"
