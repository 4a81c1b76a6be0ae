"""The settings that share a reference, summed up once for the page, the tables and the plots."""

import fnmatch
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from inference.errors import require
from inference.evaluation.metrics import PSNR_CAP
from inference.sweep.folder import Json
from inference.sweep.metrics import BY_CHUNK, COSTS, TOKENS_READ
from inference.sweep.report.columns import Column, column_named
from inference.sweep.report.names import short_names
from inference.sweep.results import compares, interval, labels_of, metric_columns, paired, ratio, summarise
from inference.sweep.setting import is_under

Row = dict[str, Any]
VARIES = 1.02
JUDGES = ("recall", "psnr", "following", "drift", "colour_shift")
"""The conclusion is drawn from the first of these that was measured, unless another is chosen."""
USEFUL_SHARE = 0.5
"""A setting whose recall, or other share, is under this much of the best is of no use, however cheap."""
SIGN_TEST_PAIRS = 6
"""Gains that are all the same have an interval of no width. Fewer than this could agree by chance."""


class Gain(NamedTuple):
    """A gain is one setting's mean difference from another, paired by prompt and seed, with its 95% interval."""

    mean: float
    low: float
    high: float
    pairs: int
    behind: int
    """The number of pairs on which the setting did worse."""

    def direction(self, metric: Column) -> int:
        """Return 1 if the setting is clearly better, -1 if it is clearly worse, and otherwise 0."""
        ends = metric.sign * self.low, metric.sign * self.high
        if math.isnan(self.low) or (self.low == self.high and self.pairs < SIGN_TEST_PAIRS):
            return 0
        return int(min(ends) > 0) - int(max(ends) < 0)


def verdict_of(row: Row, metric: Column) -> str:
    """Judge a setting against its plain baseline. Without one, it is judged against the defaults if they stand in for
    a reference."""
    if not row["pairs"]:
        return "failed"
    if row["gain_pairs"]:
        return {1: "better", 0: "unclear", -1: "worse"}[row["over_baseline"].direction(metric)]
    if row["over_defaults"]:
        return {1: "ahead", 0: "unclear", -1: "behind"}[row["over_defaults"].direction(metric)]
    return "alone"


@dataclass(frozen=True)
class Choice:
    """The things that `magiflow report` was asked to show. Any that are left out are chosen from the data."""

    metric: str | None = None
    costs: Sequence[str] = ()
    settings: Sequence[str] = ()
    lower_is_better: bool = False


@dataclass(frozen=True, eq=False)
class Section:
    results: pd.DataFrame
    entries: dict[str, Json]
    """Each setting's entry, by its label."""
    choice: Choice

    @property
    def reference(self) -> str:
        return str(self.results["reference"].iloc[0])

    @property
    def compares(self) -> bool:
        """Whether videos were compared with the reference's. If not, the model's defaults stand in its place."""
        return compares(self.entries[self.reference])

    @property
    def standard(self) -> str:
        """The name that sentences give to the setting that the others are held to."""
        return "the reference" if self.compares else "the defaults"

    def chooses_reads(self, label: str) -> bool:
        """Return whether the setting holds more history than it reads, and so is judged by the tokens read."""
        return bool(self.entries[label].get("chooses_reads"))

    def fps(self, label: str) -> float:
        return float(self.entries[label]["config"]["fps"])

    @cached_property
    def case_names(self) -> dict[str, str]:
        """A short name for each case's prompts, or for its recall clip."""
        cases = self.results.reindex(columns=["case", "prompt", "clip", "later_prompts"])
        texts, clips = {}, {}
        for case, prompt, clip, later in cases.itertuples(index=False):
            if pd.notna(clip):
                clips[case] = f"clip {clip}"
            elif pd.notna(later):
                texts[case] = f"{prompt}; {later}"
            else:
                texts.setdefault(case, prompt)
        names = short_names(texts.values())
        return clips | {case: f"“{names[text]}”" for case, text in texts.items()}

    @cached_property
    def videos(self) -> dict[str, pd.DataFrame]:
        """Each setting's results."""
        return dict(iter(self.results.groupby("setting", sort=False)))

    def _measured(self, name: str) -> bool:
        return name in self.results and bool(self.results[name].notna().any())

    @cached_property
    def metric(self) -> Column:
        """The one that conclusions are drawn from."""
        usual = "psnr" if self.compares else JUDGES[-1]
        name = self.choice.metric or next(filter(self._measured, JUDGES), usual)
        return column_named(name, self.choice.lower_is_better)

    @cached_property
    def qualities(self) -> list[Column]:
        """`metric` first."""
        names = [name for name in metric_columns(self.results) if name not in (*COSTS, self.metric.name)]
        return [self.metric, *(column_named(name) for name in names if self._measured(name))]

    @cached_property
    def costs(self) -> list[Column]:
        """The costs that are plotted: those that the settings set out to save, and latency."""
        means = self.results.groupby("setting")[["flops", "kv_bytes_peak"]].mean()
        varies = means.max() > VARIES * means.min()
        kv = varies["kv_bytes_peak"] and any(is_under(key, ["kv"]) for key in self.results)
        overrides = [item for label in self.videos for item in label.split() if "=" in item]
        only_kv = all(is_under(item, ["kv"]) for item in overrides)
        names = ["flops"] * bool(varies["flops"] and not (kv and only_kv)) + ["kv_bytes_peak"] * bool(kv)
        if any(self.chooses_reads(label) for label in self.videos):
            names.insert(0, TOKENS_READ)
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
            shared = [name for name in ("flops", "kv_bytes_peak", TOKENS_READ, "motion") if name in own]
            row["shares"] = {name: ratio(own, exact, name) for name in shared}
            merits = (metric.sign * own[metric.name]).dropna()
            row["worst_video"] = own.loc[merits.idxmin()] if len(merits) else None
            row["worst_ties"] = int((merits == merits.min()).sum())
            row["identical"] = int((own["psnr"] == PSNR_CAP).sum())
            row["over_baseline"] = self.gain(row["setting"], row["baseline"])
            row["over_defaults"] = None
            if not self.compares and row["role"] != "reference":
                over_defaults = self.gain(row["setting"], self.reference)
                row["over_defaults"] = over_defaults if over_defaults.pairs else None
        best = max((row[metric.name] for row in rows if row["pairs"]), default=0)
        for row in rows:
            score = row[metric.name]
            row["is_useful"] = not metric.is_share or (score > 0 and score >= USEFUL_SHARE * best)
            row["unbeaten"] = row["is_useful"] and is_unbeaten(row, rows, metric, self.costs[0])
        return list(rows)

    def gain(self, label: str, other: str | None) -> Gain:
        """Return the gain in `metric` of one setting over another."""
        pairs = paired(self.videos[label], self.videos.get(other or "", self.results[:0]), self.metric.name)
        differences = pairs["own"] - pairs["other"]
        behind = int((self.metric.sign * differences < 0).sum())
        return Gain(*interval(differences), len(pairs), behind)

    @cached_property
    def curved(self) -> list[Column]:
        """The qualities that have a value for each of several chunks. PSNR by chunk has a table of its own."""
        found = []
        for column in self.qualities:
            curves = self.results.get(column.name + BY_CHUNK)
            if column.name != "psnr" and curves is not None and any(len(curve) > 1 for curve in curves.dropna()):
                found.append(column)
        return found

    def curve(self, label: str, column: Column) -> pd.Series:
        """Return the setting's mean over its videos, by the second at the middle of each chunk.

        Videos that continue a clip may have other chunks than the rest, so the mean is taken frame by frame.
        """
        videos = self.videos[label].dropna(subset=column.name + BY_CHUNK)
        if videos.empty:
            return pd.Series(dtype=float)
        by_frame = pd.DataFrame(map(np.repeat, videos[column.name + BY_CHUNK], videos["chunk_frames"])).mean()
        lengths = np.array(videos["chunk_frames"].iloc[0])
        middles = np.cumsum(lengths) - lengths / 2
        return pd.Series(by_frame.to_numpy()[middles.astype(int)], middles / self.fps(label)).dropna()

    def row(self, label: str) -> Row:
        return next(row for row in self.rows if row["setting"] == label)

    @property
    def uneven(self) -> bool:
        """Whether the means of `metric` are over different prompts and seeds."""
        scored = self.results.dropna(subset=self.metric.name).groupby("setting")["case"]
        return len({frozenset(cases) for _, cases in scored}) > 1


def is_unbeaten(row: Row, rows: Sequence[Row], metric: Column, cost: Column) -> bool:
    """Return whether no other setting matches it in both and beats it in one.

    The reference takes no part if the metric is of nearness to it.
    """
    if metric.compares:
        if row["role"] == "reference":
            return False
        rows = [each for each in rows if each["role"] != "reference"]
    own, *others = ((metric.sign * each[metric.name], -each[cost.name]) for each in (row, *rows))
    beaten = any(other != own and other[0] >= own[0] and other[1] >= own[1] for other in others)
    return not beaten and not any(map(math.isnan, own))


def _chosen(results: pd.DataFrame, patterns: Sequence[str]) -> pd.DataFrame:
    """Return the rows of the settings that match the patterns, with their references and baselines."""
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
    require(
        choice.metric != "sharpness_ratio",
        "--metric sharpness_ratio cannot rank settings, as both blur and noise take it from 1. Choose another, and "
        "read its curves.",
    )
    labels = labels_of(entries)
    shown = _chosen(results, choice.settings) if choice.settings else results
    return [
        Section(rows, {labels[each["id"]]: each for each in entries if labels[each["reference"]] == label}, choice)
        for label, rows in shown.groupby("reference", sort=False)
    ]
