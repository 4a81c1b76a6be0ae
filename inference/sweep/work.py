"""The planner's estimates for a sweep's videos, before they are made."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from inference.core.settings import Settings
from inference.job import job_for
from inference.planning.work import count_work
from inference.support.units import engineering
from inference.sweep.setting import Case, Entry

MP4_SHARE = 0.1
"""An mp4's share of the raw frames' bytes, for a detailed picture at the quality that is written."""
FRAMES_SHARE = 0.1
"""The share of the free disk that may go to frames which are kept only so that a metric can be scored again."""


def planned_flops(settings: Settings) -> float:
    """Return the FLOPs of one video from text. Work that a method skips by looking at the video is counted as done."""
    return count_work(job_for(settings)).flops


def step_counts(settings: Settings) -> Sequence[int]:
    """Return the step counts that the model accepts, rising to its own."""
    unit = settings.model.step_unit
    return range(unit, settings.num_inference_steps + 1, unit)


def raw_bytes(settings: Settings) -> int:
    return 3 * settings.height * settings.width * settings.num_frames


def frames_fit(entries: Sequence[Entry], cases: int, folder: Path) -> bool:
    """Return whether the raw frames of so many videos of each entry take only a small share of the free disk."""
    needed = cases * sum(raw_bytes(entry.setting.settings) for entry in entries)
    return needed <= FRAMES_SHARE * shutil.disk_usage(folder).free


def forecast(lacking: Sequence[tuple[Entry, Case]], baselines: bool, keeps_frames: bool, folder: Path) -> str:
    """Describe the work and the disk that these videos will take. Recall clips, which are short, are only counted."""
    entries = {entry.id: entry for entry, _ in lacking}
    videos, flops, disk = Counter(entry.id for entry, case in lacking if case.clip is None), 0.0, 0.0
    for name, count in videos.items():
        settings = entries[name].setting.settings
        flops += count * planned_flops(settings)
        disk += count * raw_bytes(settings) * (MP4_SHARE + (keeps_frames or entries[name].keeps_frames))
    clips, then = len(lacking) - videos.total(), ", and then their baselines" if baselines else ""
    if not videos:
        return f"To make: {clips:,} recall clips{then}."
    free = shutil.disk_usage(folder).free
    return (
        f"To make: {videos.total():,} videos, of about {engineering(flops, 'FLOPs')} at most"
        f"{f', and {clips:,} recall clips' if clips else ''}{then}. "
        f"They take up to {engineering(disk, 'B')} of disk, and {'only ' if disk > free else ''}"
        f"{engineering(free, 'B')} is free."
    )
