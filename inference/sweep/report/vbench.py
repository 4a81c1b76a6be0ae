"""A sweep's videos under the names that VBench's scorer looks for."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from inference.errors import InputError
from inference.media.prompts import vbench_name
from inference.sweep.folder import Folder
from inference.sweep.report.section import Section

LONGEST_FOLDER_NAME = 80


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        shutil.copyfile(source, target)


def write_vbench(folder: Folder, sections: Sequence[Section]) -> Path:
    """A folder for each setting. A prompt's videos are numbered from 0 by seed, the same in every folder."""
    links = []
    for section in sections:
        cases = section.results.drop_duplicates("case").sort_values(["seed", "case"])
        seen, names = Counter[str](), {}
        for case, prompt in zip(cases["case"], cases["prompt"], strict=True):
            names[case] = vbench_name(prompt, seen[prompt])
            seen[prompt] += 1
        for label, videos in section.videos.items():
            name = re.sub(r"[^\w=.+]+", "_", label, flags=re.ASCII)[:LONGEST_FOLDER_NAME].lstrip(".")
            own = folder.root / "vbench" / f"{name}-{section.entries[label]['id']}"
            made = videos.dropna(subset="video")
            links += [
                (folder.root / video, own / names[case])
                for case, video in zip(made["case"], made["video"], strict=True)
            ]
    for source, target in links:
        try:
            _link(source, target)
        except OSError as error:
            raise InputError(f"Cannot write {target}: {error.strerror}. Free some space.") from error
    return folder.root / "vbench"
