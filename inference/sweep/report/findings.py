"""The conclusion in plain words. The page, the Markdown and the terminal all print these sentences."""

import itertools
import math
from types import MappingProxyType
from typing import NamedTuple

from inference.sweep.metrics import TOKENS_READ
from inference.sweep.report.columns import column_named
from inference.sweep.report.section import Gain, Row, Section
from inference.sweep.results import EQUAL_COST, matched_cost

VERDICTS = MappingProxyType(
    {
        "better": "Worth its cost",
        "ahead": "Better than {standard}",
        "level": "Better than {standard}, but not than its plain baseline",
        "unclear": "No clear difference",
        "behind": "Worse than {standard}",
        "worse": "Worse than its plain baseline",
        "alone": "No plain baseline of equal cost",
        "failed": "Not scored",
    }
)
FROZEN = 0.5
MOST_NAMED = 4
FIFTHS = 5


class Finding(NamedTuple):
    verdict: str
    row: Row
    text: str


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: list[str], conjunction: str = "and") -> str:
    """Return the items as a phrase, which only counts those after the first few."""
    if len(items) > MOST_NAMED:
        items = [*items[:MOST_NAMED], f"{len(items) - MOST_NAMED} more"]
    return f" {conjunction} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def case_name(row: Row, section: Section) -> str:
    """Return the name of the setting's worst video."""
    video = row["worst_video"]
    return f"{section.case_names[video['case']]}, seed {video['seed']}"


def savings(row: Row, section: Section) -> str:
    """Return a sentence with the setting's score, and its costs as shares of the reference's."""
    metric = section.metric
    score = f"{metric.title} is {metric.amount(row[metric.name])}"
    if metric.name == "psnr" and section.scores.is_exact(row["setting"]):
        score = "Its videos equal the reference's"
    names = ["flops", "kv_bytes_peak"]
    if section.chooses_reads(row["setting"]):
        names.append(TOKENS_READ)
    shares = [(row["shares"][name], column_named(name).title) for name in names]
    costs = [f"{share:.0%} of the {title}" for share, title in shares if EQUAL_COST < share < math.inf or share < 0.99]
    if section.scores.saving(row["setting"], section.reference, "seconds").direction(section.comparisons):
        costs.append(f"{1 / row['speed_up']:.0%} of the time")
    if not costs or row["role"] == "reference":
        return f"{score}."
    return f"{score}, for {listed(costs)} of {section.called(section.reference)}."


def _difference(gain: Gain, other: str, section: Section) -> str:
    """Return a sentence on the setting's gain over the `other`, with the evidence for it."""
    metric, leads, (low, high) = section.metric, gain.lead.by_prompt, gain.estimate.interval()
    prompts = counted(len(leads), section.unit)
    if not leads.any():
        return f"There is no difference from {other} on {prompts}."
    evidence = [f"ahead on {(leads > 0).sum()} and behind on {(leads < 0).sum()} of {prompts}"]
    if gain.capped:
        evidence.append(
            f"in {counted(gain.capped, 'pair')} just one video equals the reference, which has no gain in dB"
        )
    elif not math.isnan(low):
        evidence.insert(0, f"95% interval {metric.change(low)} to {metric.change(high)}")
    if not gain.direction and gain.lead.direction():
        evidence.append(f"among {gain.comparisons} settings, that could be chance")
    elif not gain.direction and (low > 0 or high < 0 or math.isnan(low)):
        evidence.append(f"so few cannot show more, so add {section.unit}s")
    size = "" if gain.capped else metric.change(gain.estimate.mean, with_unit=True)
    if not gain.direction:
        return f"There is no clear difference from {other}{size and f': {size}'} ({'; '.join(evidence)})."
    verb = "beats" if gain.direction > 0 else "loses to"
    return f"It {verb} {other}{size and f' by {size[1:]}'} ({'; '.join(evidence)})."


def _against_baseline(row: Row, section: Section) -> str:
    if (label := row["baseline"]) is None:
        return row["no_baseline"] or ""
    baseline = section.called(label)
    cost = column_named(matched_cost(section.row(label)["role"], section.chooses_reads(row["setting"]))).title
    if row["cost_ratio"] > EQUAL_COST:
        times = f"{row['cost_ratio']:.2f} times the" if row["cost_ratio"] < math.inf else "more"
        return f"It takes {times} {cost} of {baseline}, so no gain over that as a baseline is claimed."
    if not row["over_baseline"]:
        return f"Its baseline, {baseline}, was scored on none of the same prompts."
    dearer = f"{1 / row['cost_ratio']:.2f} times its" if 0 < row["cost_ratio"] < 0.99 else "the same"
    baseline += f" ({dearer} {cost})" if row["cost_ratio"] > 0 else ""
    return _difference(row["over_baseline"], baseline, section)


def _against_standard(row: Row, section: Section) -> str:
    gain, said = row["over_standard"], row["over_baseline"]
    if not gain or (said and said.other == gain.other):
        return ""
    return _difference(gain, section.called(gain.other), section)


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
    score, ties = section.metric.amount(row["worst_video"]["score"]), row["worst_video"]["ties"]
    if section.metric.name == "psnr" and section.scores.is_exact(row["setting"]):
        return ""
    if ties == row["pairs"] > 1:
        return f"All {ties:,} videos score {score}."
    tied = f"{ties:,} of {row['pairs']:,} videos, of which the first is " if ties > 1 else ""
    return f"Worst case: {score} on {tied}{case_name(row, section)}."


def _cautions(row: Row, section: Section) -> list[str]:
    said = []
    if section.metric.name == "psnr" and 0 < row["identical"] < row["pairs"]:
        said.append(f"The mean leaves out {counted(row['identical'], 'video')} identical to the reference.")
    if row["shares"]["motion"] < FROZEN:
        whose = "the reference's" if section.compares else "those of the defaults"
        said.append(f"Its videos move only {row['shares']['motion']:.0%} as much as {whose}.")
    if row["starved"]:
        said.append(f"It left chunks partly noise in {counted(row['starved'], 'video')}.")
    if row["pairs"] < row["videos"]:
        said.append(f"{section.metric.title} scored {row['pairs']} of its {row['videos']} videos.")
    return said


def judged_rows(section: Section) -> list[Row]:
    """Return the methods, by verdict and gain. Baselines are judged only if there is no method."""
    metric, others = section.metric, [row for row in section.rows if row["role"] != "reference"]

    def place(row: Row) -> tuple[int, float]:
        merit = row["gain" if row["gain_pairs"] else metric.name]
        return list(VERDICTS).index(row["verdict"]), 0 if math.isnan(merit) else -metric.sign * merit

    methods = [row for row in others if row["role"] == "method"]
    return sorted(methods or [row for row in others if row["baseline"]] or others, key=place)


def findings_of(section: Section) -> list[Finding]:
    """Return a finding for each setting that is judged."""
    found = []
    for row in judged_rows(section):
        said = [f"{section.metric.title} scored none of its videos."]
        if row["pairs"]:
            writers = (savings, _course, _against_baseline, _against_standard, _worst_case)
            said = [*(write(row, section) for write in writers), *_cautions(row, section)]
        said += [f"{counted(row['failed'], 'video')} failed."] if row["failed"] else []
        found.append(Finding(row["verdict"], row, " ".join(filter(None, said))))
    return found


def by_verdict(findings: list[Finding], section: Section) -> list[tuple[str, str, list[Finding]]]:
    """Return each verdict with its heading and its findings."""
    standard = section.called(section.standard or section.reference)
    return [
        (verdict, VERDICTS[verdict].format(standard=standard), list(group))
        for verdict, group in itertools.groupby(findings, lambda finding: finding.verdict)
    ]


def coverage(section: Section) -> str:
    """Return a sentence on what the intervals cover, if the prompts share their noise."""
    seeds, shared = section.scores.seeds(section.metric.name)
    if shared and seeds == 1:
        return (
            "All prompts share the noise of one seed, so the intervals cover other prompts with that noise, and not "
            "other seeds."
        )
    if shared:
        return (
            f"The prompts share the noise of {counted(shared, 'seed')}, so the intervals also allow for the effect of "
            "a seed, and few seeds make them wide."
        )
    return ""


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
    better, ahead = ([each.row["title"] for each in findings if each.verdict == name] for name in ("better", "ahead"))
    standard = section.called(section.standard or section.reference)
    if len(better) == 1:
        return f"{by}, {better[0]} is worth its cost: it beats the plain way to save as much."
    if better:
        return f"{by}, {listed(better)} are worth their cost: each beats the plain way to save as much."
    if ahead:
        return f"{by}, {listed(ahead)} {'is' if len(ahead) == 1 else 'are'} better than {standard}."
    if any(finding.row["over_baseline"] for finding in findings):
        return f"{by}, no setting clearly beats the plain way to save as much."
    return f"{by}, no setting clearly beats {standard}."
