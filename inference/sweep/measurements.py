"""What a folder has measured of the cases of one sweep."""

from collections.abc import Sequence
from dataclasses import dataclass

from inference.evaluation.meter import mean_of_known
from inference.sweep.folder import Folder
from inference.sweep.setting import Case, Entry


@dataclass(frozen=True)
class Measurements:
    folder: Folder
    cases: Sequence[Case]

    def _values(self, entry: Entry, column: str) -> dict[str, float]:
        results = filter(None, (self.folder.result(entry.id, case.id) for case in self.cases))
        return {item["case"]: item["values"][column] for item in results if item["values"].get(column) is not None}

    def mean(self, entry: Entry, column: str) -> float:
        """Return the column's mean. Recall clips count only for recall, unless there are no prompts."""
        values = self._values(entry, column)
        of_prompts = [values[case.id] for case in self.cases if case.clip is None and case.id in values]
        return mean_of_known(of_prompts or values.values())

    def peak(self, entry: Entry, column: str) -> float:
        return max(self._values(entry, column).values(), default=0)

    def paired_means(self, entry: Entry, other: Entry, column: str) -> tuple[float, float]:
        """Return the two entries' means over the cases that both have, or NaN if there are none."""
        own, theirs = self._values(entry, column), self._values(other, column)
        cases = [case for case in own if case in theirs]
        return mean_of_known(own[case] for case in cases), mean_of_known(theirs[case] for case in cases)
