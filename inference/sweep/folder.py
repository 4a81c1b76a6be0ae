"""A sweep's folder. Every file is whole or absent, and no two jobs write the same one."""

import json
import os
import shutil
import time
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inference.errors import REASON, refusing, require
from inference.media.files import replacing, writing
from inference.migrations.sweeps import with_chunk_frames
from inference.support.version import VERSION
from inference.sweep.setting import Case, Entry

FORMAT = "magiflow.sweep"
FORMAT_VERSION = 1
CSV, REPORT = "results.csv", "report.html"
FIGURES, FIGURE_FORMATS = ("quality_cost", "following_recall", "over_time", "held"), ("png", "svg", "pdf")
OUTPUTS = (
    *(CSV, REPORT, "summary.csv", "summary.md", "summary.tex"),
    *(f"{figure}.{suffix}" for figure in FIGURES for suffix in FIGURE_FORMATS),
)
FIRST_OUTPUTS = (CSV, REPORT, "quality_cost.png")
"""Every release wrote these. Any other output that a folder's header does not list can only be the user's."""
OUTDATED = "outdated"
"""The folder of the videos that a plug-in made before it was last edited."""

Json = dict[str, Any]


def write_file(path: Path, data: bytes) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as [scratch]:
            scratch.write_bytes(data)


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    write_file(path, json.dumps(value, indent=1).encode())


def _read_json(path: Path) -> Json:
    """Return the file's object, which is empty if there is no such file."""
    problem = f"Cannot read {path}: {REASON}. Delete it, and run the sweep again."
    with refusing(problem, OSError, ValueError, TypeError), suppress(FileNotFoundError, NotADirectoryError):
        return dict(json.loads(path.read_bytes()))
    return {}


def is_whole(video: Path, result: Json) -> bool:
    size = video.stat().st_size if video.exists() else 0
    return size > 0 and size == result.get("video_bytes", size)


@dataclass(frozen=True)
class Folder:
    root: Path

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "Folder":
        folder = cls(Path(path))
        require(folder.header(), f"{path} holds no sweep. Give the folder that `magiflow sweep -o` wrote.")
        return folder

    def header(self) -> Json:
        """Return what sweep.json says of the whole folder. It is empty before the first sweep."""
        if not (path := self.root / "sweep.json").exists():
            return {}
        header = _read_json(path)
        require(
            (header.get("format"), header.get("version")) == (FORMAT, FORMAT_VERSION),
            f"{path} is not version {FORMAT_VERSION} of {FORMAT}. Upgrade magiflow, or choose another folder.",
        )
        return header

    def check(self) -> None:
        """Refuse a folder whose files a sweep would overwrite. Creates nothing."""
        require(self.root.is_dir() or not self.root.exists(), f"{self.root} is a file. Give -o a folder.")
        header = self.header()
        ours = [*(FIRST_OUTPUTS if header else ()), *header.get("summaries", ())]
        taken = [name for name in OUTPUTS if name not in ours and (self.root / name).exists()]
        require(
            not taken,
            f"{self.root} holds {' and '.join(taken)}, which no sweep wrote. Move that away, or choose another folder.",
        )

    def claim(self, weights: Mapping[str, str]) -> None:
        """`weights` has a fingerprint for each location. Kept references hold only while these stay the same."""
        known = self.header().get("weights", {})
        for location, fingerprint in weights.items():
            require(
                known.get(location, fingerprint) == fingerprint,
                f"The weights in {location} have changed since {self.root} was written. Choose another -o.",
            )
        self.amend_header(format=FORMAT, version=FORMAT_VERSION, weights={**known, **weights}, summaries=OUTPUTS)

    def amend_header(self, **facts: object) -> None:
        _write_json(self.root / "sweep.json", self.header() | facts)

    def _entry_path(self, entry: str) -> Path:
        return self.root / "settings" / f"{entry}.json"

    def register(self, entry: Entry, **facts: str | None) -> None:
        """Add the entry, or add a `role` or a `baseline` to it. It keeps the overrides that first named it."""
        first = {
            "id": entry.id,
            "release": VERSION,
            "added": time.time_ns(),
            "reference": entry.reference_entry.id,
            "role": "method",
            "baseline": None,
            "compares": entry.compares,
            "chooses_reads": entry.setting.chooses_reads,
            "overrides": entry.setting.overrides,
            "config": entry.setting.config,
        }
        _write_json(self._entry_path(entry.id), (_read_json(self._entry_path(entry.id)) or first) | facts)

    def amend(self, entry: str, **facts: str) -> None:
        """Add facts to an entry that the folder has."""
        _write_json(self._entry_path(entry), _read_json(self._entry_path(entry)) | facts)

    def entries(self) -> list[Json]:
        """Return the entries in the order of their coming. Those of earlier releases all had a reference."""
        found = filter(None, map(_read_json, self.root.glob("settings/*.json")))
        return sorted(({"compares": True} | entry for entry in found), key=lambda entry: entry["added"])

    def file(self, entry: str, case: str, suffix: str) -> Path:
        """Return the path of a result (.json), or its video (.mp4), frames (.npz) or tokens (.png, .held.npz)."""
        return self.root / "videos" / entry / f"{case}{suffix}"

    def result(self, entry: str, case: str) -> Json:
        """Return what is stored of one video. It is empty if the video has not been tried."""
        result = _read_json(self.file(entry, case, ".json"))
        return with_chunk_frames(result, lambda: _read_json(self._entry_path(entry)))

    def results(self, entry: str) -> list[Json]:
        return list(filter(None, (self.result(entry, path.stem) for path in self.root.glob(f"videos/{entry}/*.json"))))

    def lacks(self, entry: Entry, case: Case, columns: Iterable[str]) -> bool:
        """Whether the result is missing, failed or without these columns, or a file of it is gone or cut short."""
        result, video = self.result(entry.id, case.id), self.file(entry.id, case.id, ".mp4")
        if not result or result["error"] or any(column not in result["values"] for column in columns):
            return True
        return not is_whole(video, result) or (entry.keeps_frames and not zipfile.is_zipfile(video.with_suffix(".npz")))

    def store(self, entry: str, case: str, result: Json) -> None:
        _write_json(self.file(entry, case, ".json"), result)

    def set_aside(self, entry: str) -> int:
        """Move the entry's results to `OUTDATED`, in place of any that went there before, and return their number."""
        count, aside = len(self.results(entry)), self.root / OUTDATED / entry
        if count:
            with refusing(f"Cannot write {aside}: {REASON}. Choose another -o.", OSError):
                shutil.rmtree(aside, ignore_errors=True)
                aside.parent.mkdir(exist_ok=True)
                (self.root / "videos" / entry).rename(aside)
        return count

    def forget(self, column: str) -> bool:
        """Remove a metric's scores from every result, and return whether there were any."""
        found = False
        for entry in self.entries():
            for result in self.results(entry["id"]):
                if column in result["values"]:
                    del result["values"][column]
                    result.get("curves", {}).pop(column, None)
                    self.store(entry["id"], result["case"], result)
                    found = True
        return found
