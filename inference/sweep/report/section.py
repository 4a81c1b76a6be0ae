"""The settings that share a reference, summed up once for the page, the tables and the plots."""

import fnmatch
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from inference.errors import require
from inference.sweep.folder import Json
from inference.sweep.intervals import Estimate
from inference.sweep.metrics import BY_CHUNK, COSTS, TOKENS_READ
from inference.sweep.report.columns import Column, column_named
from inference.sweep.report.names import short_names
from inference.sweep.results import EQUAL_COST, labels_of, metric_columns, summary_rows
from inference.sweep.scores import Scores
from inference.sweep.setting import is_under

Row = dict[str, Any]
VARIES = 1.02
JUDGES = ("recall", "psnr", "following", "drift", "colour_shift")
"""The conclusion is drawn from the first of these that was measured, unless another is chosen."""
USEFUL_SHARE = 0.5
"""A setting whose recall, or other share, is under this much of the best is of no use, however cheap."""


class Gain(NamedTuple):
    """A gain is one setting's mean difference from another, paired by prompt and seed."""

    other: str
    estimate: Estimate
    """It leaves out the pairs in which PSNR is only the cap."""
    capped: int
    """The number of pairs in which just one of the two videos is identical to the reference."""
    lead: Estimate
    """The gain, with higher as better. If any pair is capped, each pair counts only as a win or a loss."""
    comparisons: int
    """The number of settings that are held to such a gain, any of which might seem to differ by chance."""

    @property
    def direction(self) -> int:
        """It is 1 if the setting is clearly better, -1 if it is clearly worse, and otherwise 0."""
        return self.lead.direction(self.comparisons)


def verdict_of(row: Row) -> str:
    """Judge a setting against its plain baseline, and where that shows nothing, against the section's standard."""
    if not row["pairs"]:
        return "failed"
    baseline, standard = row["over_baseline"], row["over_standard"]
    if baseline and baseline.direction:
        return "better" if baseline.direction > 0 else "worse"
    if standard and standard.direction:
        return "behind" if standard.direction < 0 else "level" if baseline else "ahead"
    return "unclear" if baseline or standard else "alone"


@dataclass(frozen=True)
class Choice:
    """The things that `magiflow report` was asked to show. Any that are left out are chosen from the data."""

    metric: str | None = None
    costs: Sequence[str] = ()
    settings: Sequence[str] = ()
    lower_is_better: bool = False
    against: str | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    """The names to show in place of labels."""


@dataclass(frozen=True, eq=False)
class Section:
    results: pd.DataFrame
    entries: dict[str, Json]
    """The entry of each setting, by its label. Those that were not chosen are here too."""
    choice: Choice
    heading: str = ""
    """The title of its plots, which they need only if the report has other sections."""

    @cached_property
    def reference(self) -> str:
        return str(self.results["reference"].iloc[0])

    @cached_property
    def scores(self) -> Scores:
        return Scores(self.results)

    @property
    def compares(self) -> bool:
        """Whether videos were compared with the reference's. If not, the model's defaults stand in its place."""
        return bool(self.entries[self.reference]["compares"])

    @cached_property
    def standard(self) -> str | None:
        """The setting that all are held to, beside their baselines. Nearness to the reference needs none."""
        label = self.choice.against if self.choice.against in self.scores.labels else self.reference
        return None if label == self.reference and self.metric.compares else label

    @cached_property
    def common(self) -> str | None:
        """The row that one column of the tables sets every other against: the standard, or the commonest baseline."""
        baselines = [row["baseline"] for row in self.summary if row["baseline"] not in (None, self.reference)]
        return self.standard or max(baselines, key=baselines.count, default=None)

    def title(self, label: str) -> str:
        """Return the name that tables and figures give to a setting."""
        return self.choice.names.get(label, label)

    def called(self, label: str) -> str:
        """Return the name that sentences give to a setting."""
        if label == self.reference and label not in self.choice.names:
            return "the reference" if self.compares else "the defaults"
        return self.title(label)

    @property
    def unit(self) -> str:
        """What `metric`'s intervals are over."""
        return "clip" if self.metric.name == "recall" else "prompt"

    @property
    def comparisons(self) -> int:
        """The number of settings that could be held to the reference. Showing only some does not make them fewer."""
        return max(1, len(self.entries) - 1)

    def chooses_reads(self, label: str) -> bool:
        """Return whether the setting holds more history than it reads, and so is judged by the tokens read."""
        return bool(self.entries[label].get("chooses_reads"))

    def fps(self, label: str) -> float:
        return float(self.entries[label]["config"]["fps"])

    @cached_property
    def case_names(self) -> dict[str, str]:
        """A short name for each case's prompts, or for its recall clip."""
        cases = self.results.reindex(columns=["case", "prompt", "clip", "later_prompts", "hidden_seconds", "cluttered"])
        texts, clips = {}, {}
        for case, prompt, clip, later, hidden, cluttered in cases.drop_duplicates().itertuples(index=False):
            if pd.notna(clip):
                name = f"{'cluttered ' * pd.notna(cluttered)}clip {clip}"
                clips[case] = name + (f", hidden for {hidden:g} s" if pd.notna(hidden) else "")
            elif pd.notna(later):
                texts[case] = f"{prompt}; {later}"
            else:
                texts.setdefault(case, prompt)
        names = short_names(texts.values())
        return clips | {case: f"“{names[text]}”" for case, text in texts.items()}

    def _measured(self, name: str) -> bool:
        return name in self.results and bool(self.results[name].notna().any())

    @cached_property
    def metric(self) -> Column:
        """The one that conclusions are drawn from."""
        name = self.choice.metric or next(filter(self._measured, JUDGES), "psnr")
        return column_named(name, self.choice.lower_is_better)

    @cached_property
    def qualities(self) -> list[Column]:
        """`metric` first."""
        names = [name for name in metric_columns(self.results) if name not in (*COSTS, self.metric.name)]
        return [self.metric, *(column_named(name) for name in names if self._measured(name))]

    @cached_property
    def costs(self) -> list[Column]:
        """The costs that are plotted: those that the settings set out to save, and latency."""
        means = {name: [row[name] for row in self.summary if row[name] >= 0] for name in ("flops", "kv_bytes_peak")}
        varies = {name: max(each, default=0) > VARIES * min(each, default=0) for name, each in means.items()}
        kv = varies["kv_bytes_peak"] and any(is_under(key, ["kv"]) for key in self.results)
        overrides = [item for label in self.scores.labels for item in label.split() if "=" in item]
        only_kv = all(is_under(item, ["kv"]) for item in overrides)
        names = ["flops"] * bool(varies["flops"] and not (kv and only_kv)) + ["kv_bytes_peak"] * bool(kv)
        if any(self.chooses_reads(label) for label in self.scores.labels):
            names.insert(0, TOKENS_READ)
        return [column_named(name) for name in self.choice.costs or [*names, "seconds"]]

    @cached_property
    def summary(self) -> list[Row]:
        """The rows of `summarise`."""
        return summary_rows(self.scores, self.metric.name)

    def _row(self, summary: Row) -> Row:
        label, scores, metric = summary["setting"], self.scores, self.metric
        row: Row = summary | {"id": self.entries[label]["id"], "title": self.title(label)}
        row["videos"] = scores.count(label, metric.name)[1]
        shared = ("flops", "kv_bytes_peak", TOKENS_READ, "motion")
        row["shares"] = {name: scores.ratio(label, self.reference, name) for name in shared}
        merits = metric.sign * scores.of(label, metric.name)
        row["worst_video"] = None
        if row["pairs"]:
            worst = int(np.nanargmin(merits))
            row["worst_video"] = {name: scores.case(worst, name) for name in ("case", "seed")}
            row["worst_video"] |= {"score": metric.sign * merits[worst], "ties": int((merits == merits[worst]).sum())}
        methods = sum(entry["role"] == "method" for entry in self.entries.values())
        baseline = None if row["cost_ratio"] > EQUAL_COST else row["baseline"]
        row["over_baseline"] = self.gain(label, baseline, methods)
        row["over_standard"] = self.gain(label, self.standard)
        row["over_common"] = self.gain(label, self.common)
        row["verdict"] = verdict_of(row)
        return row

    @cached_property
    def rows(self) -> list[Row]:
        """The summary, with each setting's id, savings, worst video, gains and verdict."""
        rows, metric = list(map(self._row, self.summary)), self.metric
        best = max((row[metric.name] for row in rows if row["pairs"]), default=0)
        for row in rows:
            score = row[metric.name]
            row["is_useful"] = not metric.is_share or (score > 0 and score >= USEFUL_SHARE * best)
            row["unbeaten"] = row["is_useful"] and is_unbeaten(row, rows, metric, self.costs[0])
        return rows

    def gain(self, label: str, other: str | None, comparisons: int = 0) -> Gain | None:
        """Return the gain in `metric` of one setting over another, or None if no video of both was scored."""
        scores, metric = self.scores, self.metric
        signs = np.sign(scores.of(label, metric.name) - scores.of(other, metric.name))
        if other is None or other == label or np.isnan(signs).all():
            return None
        differences = scores.differences(label, other, metric.name)
        capped = int((np.isnan(differences) & (np.abs(signs) == 1)).sum())
        lead = scores.estimate(metric.sign * (signs if capped else np.where(signs == 0, 0, differences)))
        return Gain(other, scores.estimate(differences), capped, lead, comparisons or self.comparisons)

    @cached_property
    def prompted(self) -> dict[str, pd.DataFrame]:
        """Each setting's results, without those of recall clips if there are prompts too."""
        is_clip = self.results["clip"].notna()
        rows = self.results if is_clip.all() else self.results[~is_clip]
        return dict.fromkeys(self.scores.labels, rows[:0]) | dict(iter(rows.groupby("setting", sort=False)))

    def _has_curves(self, name: str) -> bool:
        if name == "psnr" or name + BY_CHUNK not in self.results:
            return False
        pairs = list(self.results[[name, name + BY_CHUNK]].dropna().itertuples(index=False))
        # A short video's `following` is judged whole. A chunk alone shows less, so its curve would belie the table.
        if name == "following" and not all(math.isclose(value, np.nanmean(curve)) for value, curve in pairs):
            return False
        return any(len(curve) > 1 for _, curve in pairs)

    @cached_property
    def curved(self) -> list[Column]:
        """The qualities that are the mean of a value for each of several chunks. PSNR has a table of its own."""
        return [column for column in self.qualities if self._has_curves(column.name)]

    def timings(self, label: str) -> list[tuple[int, ...] | None]:
        """Return the frames at which the prompt changed in each of the setting's videos, or None if it was not made."""
        videos = self.prompted[label].reindex(columns=["chunk_frames", "change_frames"])
        return [
            tuple(changes) if isinstance(changes, list) else () if isinstance(chunks, list) else None
            for chunks, changes in videos.itertuples(index=False)
        ]

    def curve(self, label: str, column: Column, changes: tuple[int, ...] | None = None) -> pd.Series:
        """Return the mean of the setting's videos, or of those with these `changes`, by the second in mid-chunk.

        Videos that continue a clip may have other chunks than the first video, and are read at the middles of its.
        """
        videos = self.prompted[label]
        rows = zip(videos[column.name + BY_CHUNK], videos["chunk_frames"], self.timings(label), strict=True)
        known = [(curve, frames) for curve, frames, own in rows if isinstance(curve, list) and changes in (None, own)]
        if not known:
            return pd.Series(dtype=float)
        middles = np.cumsum(known[0][1]) - np.array(known[0][1]) / 2
        read = [np.append(curve, math.nan)[np.cumsum(frames).searchsorted(middles, "right")] for curve, frames in known]
        return pd.DataFrame(np.array(read), columns=middles / self.fps(label)).mean().dropna()

    def row(self, label: str) -> Row:
        return next(row for row in self.rows if row["setting"] == label)

    @property
    def uneven(self) -> bool:
        """Whether the means of `metric` are over different prompts and seeds."""
        scored = (np.isnan(self.scores.of(row["setting"], self.metric.name)) for row in self.rows if row["pairs"])
        return len({each.tobytes() for each in scored}) > 1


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


def _chosen(results: pd.DataFrame, choice: Choice) -> pd.DataFrame:
    """Return the rows of the chosen settings, with their references, their baselines and the row to compare against."""
    labels, wanted = list(results["setting"].unique()), []
    for option, label in [("--against", choice.against), *(("--name", label) for label in choice.names)]:
        require(label in [None, *labels], f"{option} {label!r} is not a setting. Choose from {labels}.")
    titles = [choice.names.get(label, label) for label in labels]
    for name in choice.names.values():
        require(name.strip() and titles.count(name) == 1, f"--name {name!r} is empty, or names two rows. Give another.")
    for pattern in choice.settings:
        found = [pattern] if pattern in labels else fnmatch.filter(labels, pattern)
        require(found, f"--setting {pattern!r} matches no setting. Choose from {labels}, or use * as in 'kv=window*'.")
        wanted += found
    picked = results[results["setting"].isin(wanted or labels)].drop_duplicates(["reference", "setting"])
    kept = {
        (reference, label)
        for reference, *others in picked[["reference", "setting", "baseline"]].itertuples(index=False)
        for label in (reference, *others, choice.against)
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
    labels, sections = labels_of(entries), []
    groups = _chosen(results, choice).groupby("reference", sort=False)
    for label, rows in groups:
        own = {labels[each["id"]]: each for each in entries if labels[each["reference"]] == label}
        heading = f"Against {choice.names.get(label, label)}"[:70] if len(groups) > 1 else ""
        sections.append(Section(rows, own, choice, heading))
    return sections
