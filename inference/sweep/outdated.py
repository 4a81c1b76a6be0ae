"""Setting aside the results that were made or scored by code that has been edited since."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from inference.evaluation.named import NAMES
from inference.sweep.checks import fingerprint
from inference.sweep.folder import Folder, Json
from inference.sweep.metrics import column_of
from inference.sweep.setting import digest
from inference.sweep.sources import Source, source_of


def _plug_ins(config: Any) -> Iterator[tuple[str, Json]]:
    """Yield the dotted name and the keys of each component or family in a config that is not magiflow's own."""
    if isinstance(config, dict):
        for name in (config.get("_target_"), config.get("family")):
            if isinstance(name, str) and not name.startswith("inference."):
                yield name, config
        for value in config.values():
            yield from _plug_ins(value)


def _has_changed(source: Source, stored: str | None, made_ns: int) -> bool:
    """Compare the fingerprints. Where the folder has none, as before they were stored, the files' times must tell."""
    return source.edited_ns > made_ns if stored is None else source.digest != stored


class Edits:
    """Finds what has been edited since a folder's results were made.

    Each source is read once, as Python imports it once. So an edit while the sweep runs is left for the next.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._source_of = folder, functools.cache(source_of)

    def _source(self, configs: Iterable[Json]) -> Source | None:
        """Return one fingerprint of the configs' plug-ins and the files that their keys name, if all can be read."""
        parts, edited = set(), 0
        for name, keys in (plug_in for config in configs for plug_in in _plug_ins(config)):
            if (source := self._source_of(name)) is None:
                return None
            files = [value for value in keys.values() if isinstance(value, str) and os.path.isfile(value)]
            parts |= {source.digest, *map(fingerprint, files)}
            edited = max(edited, source.edited_ns)
        return Source(digest(sorted(parts)), edited) if parts else None

    def set_aside_videos(self) -> int:
        """Set aside the videos of each entry whose plug-ins have changed, and return how many there were.

        It looks at the whole folder, since one report must not mix two versions of a method.
        """
        entries, count = {entry["id"]: entry for entry in self._folder.entries()}, 0
        for name, entry in entries.items():
            reference = entries.get(entry["reference"], entry) if entry["compares"] else entry
            source = self._source([entry["config"], reference["config"]])
            if source is None or source.digest == entry.get("code"):
                continue
            if _has_changed(source, entry.get("code"), entry["added"]):
                count += self._folder.set_aside(name)
            self._folder.amend(name, code=source.digest)
        return count

    def forget_scores(self, metrics: Sequence[str]) -> list[str]:
        """Remove the scores of each of these metrics that has changed, and return the columns that had any."""
        codes, forgotten = self._folder.header().get("metrics", {}), []
        made_ns = min((entry["added"] for entry in self._folder.entries()), default=0)
        for name in metrics:
            column, source = column_of(name), Source(name, 0) if name in NAMES else self._source_of(name)
            if source is None:
                continue
            if _has_changed(source, codes.get(column), made_ns) and self._folder.forget(column):
                forgotten.append(column)
            codes[column] = source.digest
            self._folder.amend_header(metrics=codes)
        return forgotten
