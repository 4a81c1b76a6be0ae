"""Reading what another release put in a sweep's folder."""

from typing import Any

from inference.config.released import upgraded
from inference.sweep.folder import Json

FRAMES_A_LATENT = 4


def agrees(stored: Any, current: Any) -> bool:
    """Whether a stored config can be today's: keys may have come, gone or moved, but no value has changed.

    `compile` leaves the video as it is, and its default has changed. A user's own component must be the same,
    but for new keys that are null.
    """
    if not (isinstance(stored, dict) and isinstance(current, dict)):
        return bool(stored == current)
    if stored.get("negative_prompt") != current.get("negative_prompt"):
        return False
    if stored.get("_target_") != current.get("_target_"):
        stored, current = upgraded(stored), upgraded(current)
    if not stored.get("_target_", "inference.").startswith("inference."):
        added = {key for key, value in current.items() if value is None} - stored.keys()
        return stored == {key: value for key, value in current.items() if key not in added}
    return all(agrees(stored[key], current[key]) for key in stored.keys() & current.keys() - {"compile"})


def chunk_frames(entry: Json, result: Json) -> list[int]:
    """How many frames each of the result's `psnr_by_chunk` covers. The first release did not store it."""
    if "chunk_frames" in result or "psnr_by_chunk" not in result:
        return list(result.get("chunk_frames", []))
    config = entry["config"]
    whole, frames = FRAMES_A_LATENT * config["model"]["sampler"]["chunk_width"], config["num_frames"]
    return [min(whole, frames - start) for start in range(0, frames, whole)]
