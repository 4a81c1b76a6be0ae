"""The conclusion in plain words. The page, the Markdown and the terminal all print these sentences."""

import math
from types import MappingProxyType
from typing import NamedTuple

from inference.sweep.metrics import TOKENS_READ
from inference.sweep.report.columns import Column, column_named
from inference.sweep.report.section import Gain, Row, Section, verdict_of
from inference.sweep.results import EQUAL_COST, matched_cost

VERDICTS = MappingProxyType(
    {
        "better": "Worth its cost",
        "ahead": "Better than the defaults",
        "unclear": "No clear difference",
        "behind": "Worse than the defaults",
        "worse": "Worse than its plain baseline",
        "alone": "No plain baseline of equal cost",
        "failed": "Not scored",
    }
)
FROZEN = 0.5
NAMED_IN_HEADLINE = 3
FIFTHS = 5


class Finding(NamedTuple):
    verdict: str
    row: Row
    text: str


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def case_name(row: Row, section: Section) -> str:
    """Return the name of the setting's worst video."""
    video = row["worst_video"]
    return f"{section.case_names[video['case']]}, seed {video['seed']}"


def savings(row: Row, section: Section) -> str:
    """Return a sentence with the setting's score, and its costs as shares of the reference's."""
    metric = section.metric
    score = f"{metric.title} is {metric.amount(row[metric.name])}"
    names = ["flops", "kv_bytes_peak"]
    if section.chooses_reads(row["setting"]):
        names.append(TOKENS_READ)
    shares = [(row["shares"][name], column_named(name).title) for name in names]
    costs = [f"{share:.0%} of the {title}" for share, title in shares if EQUAL_COST < share < math.inf or share < 0.99]
    if row["speed_up"] > 0:
        costs.append(f"{1 / row['speed_up']:.0%} of the time")
    if not costs or row["role"] == "reference":
        return f"{score}."
    return f"{score}, for {_listed(costs)} that {section.standard} {'takes' if section.compares else 'take'}."


def _difference(gain: Gain, other: str, metric: Column) -> str:
    """Return a sentence on the setting's gain over the `other`, with the evidence for it."""
    pairs, direction = counted(gain.pairs, "pair"), gain.direction(metric)
    if gain.mean == 0 and not gain.behind:
        return f"There is no difference from {other} on {pairs}."
    unit = " points" if metric.is_share else f" {metric.unit}".rstrip()
    mean, low, high = (metric.number(value, signed=True).rstrip("%") for value in (gain.mean, gain.low, gain.high))
    if math.isnan(gain.low) or (direction == 0 and gain.low == gain.high):
        evidence = f"{pairs} cannot show more, so add prompts"
    else:
        evidence = f"95% interval {low} to {high}; behind on {gain.behind} of {pairs}"
    if direction == 0:
        return f"There is no clear difference from {other}: {mean}{unit} ({evidence})."
    return f"It {'beats' if direction > 0 else 'loses to'} {other} by {mean[1:]}{unit} ({evidence})."


def _against_baseline(row: Row, section: Section) -> str:
    baseline = row["baseline"]
    if baseline is None or (baseline == section.reference and row["over_defaults"]):
        return ""
    cost = column_named(matched_cost(section.row(baseline)["role"], section.chooses_reads(row["setting"]))).title
    if row["cost_ratio"] > EQUAL_COST:
        times = f"{row['cost_ratio']:.2f} times the" if row["cost_ratio"] < math.inf else "more"
        return f"It takes {times} {cost} of {baseline}, so no gain over that is claimed."
    if not row["gain_pairs"]:
        return f"Its baseline, {baseline}, was scored on none of the same prompts."
    dearer = f"{1 / row['cost_ratio']:.2f} times its" if 0 < row["cost_ratio"] < 0.99 else "the same"
    baseline += f" ({dearer} {cost})" if row["cost_ratio"] > 0 else ""
    return _difference(row["over_baseline"], baseline, section.metric)


def _against_defaults(row: Row, section: Section) -> str:
    if not row["over_defaults"]:
        return ""
    return _difference(row["over_defaults"], "the defaults", section.metric)


def _course(row: Row, section: Section) -> str:
    """Return a sentence on how the metric changes over a long video."""
    metric = section.metric
    if metric not in section.curved:
        return ""
    curve = section.curve(row["setting"], metric).to_numpy()
    fifth = len(curve) // FIFTHS
    if fifth < 2:
        return ""
    first, last = metric.amount(curve[:fifth].mean()), metric.amount(curve[-fifth:].mean())
    return f"It is {first} in the first fifth of a video, and {last} in the last."


def _worst_case(row: Row, section: Section) -> str:
    score, ties = section.metric.amount(row["worst_video"][section.metric.name]), row["worst_ties"]
    if ties == 1:
        return f"Worst case: {score} on {case_name(row, section)}."
    if ties == row["pairs"]:
        return f"All {ties:,} videos score {score}."
    return (
        f"Worst case: {score} on {ties:,} of {row['pairs']:,} videos, of which the first is {case_name(row, section)}."
    )


def _cautions(row: Row, section: Section) -> list[str]:
    said = []
    if section.metric.name == "psnr" and 0 < row["identical"] < row["pairs"]:
        said.append(f"The mean counts 100 dB for {counted(row['identical'], 'video')} identical to the reference.")
    if row["shares"].get("motion", 1) < FROZEN:
        whose = "the reference's" if section.compares else "those of the defaults"
        said.append(f"Its videos move only {row['shares']['motion']:.0%} as much as {whose}.")
    if row["starved"]:
        said.append(f"It left chunks partly noise in {counted(row['starved'], 'video')}.")
    if row["pairs"] < row["videos"]:
        said.append(f"{section.metric.title} scored {row['pairs']} of its {row['videos']} videos.")
    return said


def findings_of(section: Section) -> list[Finding]:
    """Return a finding for each method, by verdict and gain. Baselines get one only if there is no method."""
    metric, others = section.metric, [row for row in section.rows if row["role"] != "reference"]
    found = []
    methods = [row for row in others if row["role"] == "method"]
    for row in methods or [row for row in others if row["baseline"]] or others:
        verdict = verdict_of(row, metric)
        said = [f"{metric.title} scored none of its videos."]
        if verdict != "failed":
            writers = (savings, _course, _against_baseline, _against_defaults, _worst_case)
            said = [*(write(row, section) for write in writers), *_cautions(row, section)]
        said += [f"{counted(row['failed'], 'video')} failed."] if row["failed"] else []
        found.append(Finding(verdict, row, " ".join(filter(None, said))))

    def place(finding: Finding) -> tuple[int, float]:
        merit = finding.row["gain" if finding.row["gain_pairs"] else metric.name]
        return list(VERDICTS).index(finding.verdict), 0 if math.isnan(merit) else -metric.sign * merit

    return sorted(found, key=place)


def _named(findings: list[Finding], verdict: str) -> tuple[str, int]:
    """Return the settings that have this verdict, as a phrase and as a count."""
    labels = [finding.row["setting"] for finding in findings if finding.verdict == verdict]
    names = labels[:NAMED_IN_HEADLINE]
    if len(labels) > NAMED_IN_HEADLINE:
        names.append(f"{len(labels) - NAMED_IN_HEADLINE} more")
    return _listed(names), len(labels)


def headline(findings: list[Finding], section: Section) -> str:
    metric = section.metric
    by = f"By {metric.title}{' (lower is better)' if metric.lower_is_better else ''}"
    verdicts = {finding.verdict for finding in findings}
    if not findings:
        only = "the reference was" if section.compares else "the defaults were"
        return f"Only {only} run, so there is nothing to compare."
    if verdicts == {"failed"}:
        return f"{metric.title} scored no setting, so there is no conclusion."
    if verdicts <= {"alone", "failed"}:
        return f"{by}, no setting could be held to a plain baseline of equal cost."
    names, count = _named(findings, "better")
    if count == 1:
        return f"{by}, {names} is worth its cost: it beats the plain way to save as much."
    if count:
        return f"{by}, {names} are worth their cost: each beats the plain way to save as much."
    names, count = _named(findings, "ahead")
    if count:
        return f"{by}, {names} {'is' if count == 1 else 'are'} better than the model's defaults."
    if section.compares or any(finding.row["gain_pairs"] for finding in findings):
        return f"{by}, no setting clearly beats the plain way to save as much."
    return f"{by}, no setting clearly beats the model's defaults."
