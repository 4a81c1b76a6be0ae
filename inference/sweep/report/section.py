"""The settings that share a reference, summed up once for the page, the tables and the plots."""

import fnmatch
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from inference.errors import require
from inference.sweep.folder import Json
from inference.sweep.metrics import COSTS
from inference.sweep.report.columns import Column, column_named
from inference.sweep.results import labels_of, metric_columns, paired, ratio, summarise
from inference.sweep.setting import is_under

Row = dict[str, Any]
VARIES = 1.02


@dataclass(frozen=True)
class Choice:
    """What `magiflow report` was asked to show. What is left out is chosen from the data."""

    metric: str | None = None
    costs: Sequence[str] = ()
    settings: Sequence[str] = ()
    lower_is_better: bool = False


@dataclass(frozen=True, eq=False)
class Section:
    results: pd.DataFrame
    entries: dict[str, Json]
    """By label."""
    choice: Choice

    @property
    def reference(self) -> str:
        return str(self.results["reference"].iloc[0])

    @cached_property
    def videos(self) -> dict[str, pd.DataFrame]:
        """Each setting's results."""
        return dict(iter(self.results.groupby("setting", sort=False)))

    def _measured(self, name: str) -> bool:
        return name in self.results and bool(self.results[name].notna().any())

    @cached_property
    def metric(self) -> Column:
        """The one that conclusions are drawn from."""
        name = self.choice.metric or ("recall" if self._measured("recall") else "psnr")
        return column_named(name, self.choice.lower_is_better)

    @cached_property
    def qualities(self) -> list[Column]:
        """`metric` first."""
        names = [name for name in metric_columns(self.results) if name not in (*COSTS, self.metric.name)]
        return [self.metric, *(column_named(name) for name in names if self._measured(name))]

    @cached_property
    def costs(self) -> list[Column]:
        """Those that are plotted: what the settings set out to save, and latency."""
        means = self.results.groupby("setting")[["flops", "kv_bytes_peak"]].mean()
        varies = means.max() > VARIES * means.min()
        kv = varies["kv_bytes_peak"] and any(is_under(key, ["kv"]) for key in self.results)
        only_kv = all(is_under(item, ["kv"]) for label in self.videos if label != "exact" for item in label.split())
        names = ["flops"] * bool(varies["flops"] and not (kv and only_kv)) + ["kv_bytes_peak"] * bool(kv)
        return [column_named(name) for name in self.choice.costs or [*names, "seconds"]]

    @cached_property
    def rows(self) -> list[Row]:
        """`summarise`, with each setting's id, savings, counts and worst video."""
        metric, none = self.metric, self.results[:0]
        exact, rows = self.videos.get(self.reference, none), summarise(self.results, metric.name).to_dict("records")
        for row in rows:
            own = self.videos[row["setting"]]
            row["id"], row["videos"], row["counts"] = self.entries[row["setting"]]["id"], len(own), own.count()
            row["baseline"] = row["baseline"] if row["baseline"] in self.videos else None
            row["speed_up"] = ratio(exact, own, "seconds")
            shared = [name for name in ("flops", "kv_bytes_peak", "motion") if name in own]
            row["shares"] = {name: ratio(own, exact, name) for name in shared}
            merits = (metric.sign * own[metric.name]).dropna()
            row["worst_video"] = own.loc[merits.idxmin()] if len(merits) else None
            pairs = paired(own, self.videos.get(row["baseline"], none), metric.name)
            row["behind"] = int((metric.sign * (pairs["own"] - pairs["other"]) < 0).sum())
        for row in rows:
            row["unbeaten"] = is_unbeaten(row, rows, metric, self.costs[0])
        return list(rows)

    def row(self, label: str) -> Row:
        return next(row for row in self.rows if row["setting"] == label)

    @property
    def uneven(self) -> bool:
        """Whether the means of `metric` are over different prompts and seeds."""
        scored = self.results.dropna(subset=self.metric.name).groupby("setting")["case"]
        return len({frozenset(cases) for _, cases in scored}) > 1


def is_unbeaten(row: Row, rows: Sequence[Row], metric: Column, cost: Column) -> bool:
    """Whether no other setting, bar the reference, matches it in both and beats it in one."""
    own, *others = (
        (metric.sign * each[metric.name], -each[cost.name])
        for each in (row, *rows)
        if each["role"] != "reference" or each is row
    )
    beaten = any(other != own and other[0] >= own[0] and other[1] >= own[1] for other in others)
    return row["role"] != "reference" and not beaten and not any(map(math.isnan, own))


def _chosen(results: pd.DataFrame, patterns: Sequence[str]) -> pd.DataFrame:
    """With their references and baselines."""
    labels, wanted = list(results["setting"].unique()), []
    for pattern in patterns:
        found = [pattern] if pattern in labels else fnmatch.filter(labels, pattern)
        require(found, f"--setting {pattern!r} matches no setting. Choose from {labels}, or use * as in 'kv=window*'.")
        wanted += found
    picked = results[results["setting"].isin(wanted)]
    kept = {
        pair
        for name in ("setting", "baseline", "reference")
        for pair in zip(picked["reference"], picked[name], strict=True)
    }
    return results[[pair in kept for pair in zip(results["reference"], results["setting"], strict=True)]]


def sections_of(results: pd.DataFrame, entries: Sequence[Json], choice: Choice) -> list[Section]:
    qualities = [name for name in metric_columns(results) if name not in COSTS]
    require(
        choice.metric in [None, *qualities],
        f"--metric {choice.metric} was not measured. Choose from {', '.join(qualities)}, or repeat the sweep with it.",
    )
    labels = labels_of(entries)
    shown = _chosen(results, choice.settings) if choice.settings else results
    return [
        Section(rows, {labels[each["id"]]: each for each in entries if labels[each["reference"]] == label}, choice)
        for label, rows in shown.groupby("reference", sort=False)
    ]
