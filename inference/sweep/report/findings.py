"""The conclusion in plain words. The page, the Markdown and the terminal all print these sentences."""

import math
import textwrap
from types import MappingProxyType
from typing import NamedTuple

import pandas as pd

from inference.sweep.report.columns import Column, column_named
from inference.sweep.report.section import Row, Section
from inference.sweep.results import EQUAL_COST, matched_cost

VERDICTS = MappingProxyType(
    {
        "better": "Worth its cost",
        "unclear": "No clear difference",
        "worse": "Worse than its plain baseline",
        "alone": "No plain baseline of equal cost",
        "failed": "Not scored",
    }
)
SIGN_TEST_PAIRS = 6
"""Gains that are all the same have an interval of no width. Fewer than this could agree by chance."""
FROZEN = 0.5
NAMED_IN_HEADLINE = 3


class Finding(NamedTuple):
    verdict: str
    row: Row
    text: str


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def verdict_of(row: Row, metric: Column) -> str:
    if not row["pairs"]:
        return "failed"
    if not row["gain_pairs"]:
        return "alone"
    ends = metric.sign * row["gain_low"], metric.sign * row["gain_high"]
    if ends[0] == ends[1] and row["gain_pairs"] < SIGN_TEST_PAIRS:
        return "unclear"
    return "better" if min(ends) > 0 else "worse" if max(ends) < 0 else "unclear"


def case_name(video: pd.Series) -> str:
    name = f"“{textwrap.shorten(video['prompt'], 70, placeholder='…')}”"
    return f"{name if pd.isna(video['clip']) else 'clip ' + str(video['clip'])}, seed {video['seed']}"


def _savings(row: Row, metric: Column) -> str:
    shares = [(row["shares"][name], column_named(name).title) for name in ("flops", "kv_bytes_peak")]
    saved = [f"{share:.0%} of the {title}" for share, title in shares if EQUAL_COST < share < math.inf or share < 0.99]
    costs = [*saved, *([f"{1 / row['speed_up']:.0%} of the time"] if row["speed_up"] > 0 else [])]
    listed = " and ".join(filter(None, [", ".join(costs[:-1]), *costs[-1:]]))
    score = f"{metric.title} is {metric.amount(row[metric.name])}"
    return f"{score}, for {listed} that the reference takes." if costs else f"{score}."


def _comparison(row: Row, verdict: str, section: Section) -> str:
    metric, baseline = section.metric, row["baseline"]
    if baseline is None:
        return ""
    cost = column_named(matched_cost(section.row(baseline)["role"])).title
    if row["cost_ratio"] > EQUAL_COST:
        times = f"{row['cost_ratio']:.2f} times the" if row["cost_ratio"] < math.inf else "more"
        return f"It takes {times} {cost} of {baseline}, so no gain over that is claimed."
    if not row["gain_pairs"]:
        return f"Its baseline, {baseline}, was scored on none of the same prompts."
    dearer = f"{1 / row['cost_ratio']:.2f} times its" if 0 < row["cost_ratio"] < 0.99 else "the same"
    baseline += f" ({dearer} {cost})" if row["cost_ratio"] > 0 else ""
    if row["gain"] == 0 and not row["behind"]:
        return f"There is no difference from {baseline} on {counted(row['gain_pairs'], 'pair')}."
    unit = " points" if metric.is_share else f" {metric.unit}".rstrip()
    gain, low, high = (metric.number(row[key], signed=True).rstrip("%") for key in ("gain", "gain_low", "gain_high"))
    pairs = counted(row["gain_pairs"], "pair")
    if math.isnan(row["gain_low"]) or (verdict == "unclear" and row["gain_low"] == row["gain_high"]):
        evidence = f"{pairs} cannot show more, so add prompts"
    else:
        evidence = f"95% interval {low} to {high}; behind on {row['behind']} of {pairs}"
    if verdict == "unclear":
        return f"There is no clear difference from {baseline}: {gain}{unit} ({evidence})."
    return f"It {'beats' if verdict == 'better' else 'loses to'} {baseline} by {gain[1:]}{unit} ({evidence})."


def _cautions(row: Row, metric: Column) -> list[str]:
    said = [f"Worst case: {metric.amount(row['worst_video'][metric.name])} on {case_name(row['worst_video'])}."]
    if row["shares"].get("motion", 1) < FROZEN:
        said.append(f"Its videos move only {row['shares']['motion']:.0%} as much as the reference's.")
    if row["starved"]:
        said.append(f"It left chunks partly noise in {counted(row['starved'], 'video')}.")
    if row["pairs"] < row["videos"]:
        said.append(f"{metric.title} scored {row['pairs']} of its {row['videos']} videos.")
    return said


def findings_of(section: Section) -> list[Finding]:
    """By verdict, and the largest gain first. A baseline gets one only where it is all that there is to judge."""
    metric, others = section.metric, [row for row in section.rows if row["role"] != "reference"]
    found = []
    methods = [row for row in others if row["role"] == "method"]
    for row in methods or [row for row in others if row["baseline"]] or others:
        verdict = verdict_of(row, metric)
        said = [f"{metric.title} scored none of its videos."]
        if verdict != "failed":
            said = [_savings(row, metric), _comparison(row, verdict, section), *_cautions(row, metric)]
        said += [f"{counted(row['failed'], 'video')} failed."] if row["failed"] else []
        found.append(Finding(verdict, row, " ".join(filter(None, said))))

    def place(finding: Finding) -> tuple[int, float]:
        merit = finding.row["gain" if finding.row["gain_pairs"] else metric.name]
        return list(VERDICTS).index(finding.verdict), 0 if math.isnan(merit) else -metric.sign * merit

    return sorted(found, key=place)


def headline(findings: list[Finding], metric: Column) -> str:
    by = f"By {metric.title}{' (lower is better)' if metric.lower_is_better else ''}"
    verdicts = {finding.verdict for finding in findings}
    better = [finding.row["setting"] for finding in findings if finding.verdict == "better"]
    if not findings:
        return "Only the reference was run, so there is nothing to compare."
    if verdicts == {"failed"}:
        return f"{metric.title} scored no setting, so there is no conclusion."
    if verdicts <= {"alone", "failed"}:
        return f"{by}, no setting could be held to a plain baseline of equal cost."
    if not better:
        return f"{by}, no setting clearly beats the plain way to save as much."
    names, more = better[:NAMED_IN_HEADLINE], len(better) - NAMED_IN_HEADLINE
    names += [f"{more} more"] if more > 0 else []
    if len(names) == 1:
        return f"{by}, {names[0]} is worth its cost: it beats the plain way to save as much."
    return (
        f"{by}, {', '.join(names[:-1])} and {names[-1]} are worth their cost: each beats the plain way to save as much."
    )
