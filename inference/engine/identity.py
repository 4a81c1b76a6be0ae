"""Whether two runs make the same video: their files' contents, and the settings that matter."""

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
    """Of the contents of files, and of the files in folders. One over 64 MiB is sampled at 1024 places."""
    digest = hashlib.sha256()
    for path in paths:
        for file in sorted(filter(Path.is_file, path.glob("[!.]*"))) if path.is_dir() else [path]:
            size = file.stat().st_size
            digest.update(str(size).encode())
            with file.open("rb") as contents:
                for start in range(0, size, max(BLOCK_BYTES, size // BLOCKS)):
                    contents.seek(start)
                    digest.update(contents.read(BLOCK_BYTES))
    return digest.hexdigest()[:32]


def differences(saved: Any, now: Any, name: str = "") -> Iterator[str]:
    """Keys that only `now` has were added by a later release, and are no difference."""
    if name in INCIDENTAL or saved == now:
        return
    if isinstance(saved, dict) and isinstance(now, dict):
        for key, value in saved.items():
            yield from differences(value, now.get(key), f"{name}.{key}".lstrip("."))
    elif name.startswith("weights."):
        yield from [f"the {name.removeprefix('weights.').replace('_', ' ')}'s weights have changed"] if now else []
    else:
        yield "the prompt or the prefix differs" if name == "inputs" else f"{name} was {saved}, not {now}"
