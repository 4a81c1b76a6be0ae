"""Which setting to take, for the best quality and for the least cost."""

import math
from typing import NamedTuple

from inference.sweep.report.columns import Column
from inference.sweep.report.findings import FROZEN, savings
from inference.sweep.report.section import Row, Section, verdict_of
from inference.sweep.results import EQUAL_COST

SAMPLED = ("seconds", "first_frame_seconds", "peak_memory_bytes")
EQUAL_SAMPLES = 1.1
"""The sampled costs vary from run to run, so those within this ratio count as equal."""


class Advice(NamedTuple):
    aim: str
    row: Row
    reason: str

    @property
    def sentence(self) -> str:
        return f"For {self.aim}, take {self.row['setting']}. {self.reason}"


def _margin(cost: Column) -> float:
    """Return the ratio within which two costs count as equal."""
    return EQUAL_SAMPLES if cost.name in SAMPLED else EQUAL_COST


def _saves(row: Row, section: Section) -> bool:
    """Return whether the setting costs less than the reference in the first plot, or in another that is exact."""
    first, *others = section.costs
    reference = section.row(section.reference)
    costs = [first, *(cost for cost in others if cost.name not in SAMPLED)]
    return any(row[cost.name] * _margin(cost) < reference[cost.name] for cost in costs)


def _is_sound(row: Row, section: Section) -> bool:
    """Return whether nothing that was measured speaks against taking the setting."""
    if math.isnan(row[section.metric.name] + row[section.costs[0].name]) or not row["is_useful"]:
        return False
    is_frozen = row["shares"].get("motion", 1) < FROZEN
    return not (is_frozen or row["starved"] or verdict_of(row, section.metric) == "worse")


def _has_an_advantage(row: Row, section: Section) -> bool:
    """Return whether the setting costs less than the reference, or is clearly better."""
    gain = section.gain(row["setting"], section.reference)
    return _saves(row, section) or gain.direction(section.metric) > 0


def _candidates(section: Section) -> list[Row]:
    """Return the settings to choose from.

    The reference wins any metric of nearness to itself, so it is then left out, with every setting that costs as much.
    """
    sound = [row for row in section.rows if _is_sound(row, section)]
    if not section.metric.compares:
        return [row for row in sound if row["role"] == "reference" or _has_an_advantage(row, section)]
    savers = [row for row in sound if _saves(row, section)]
    return savers or [row for row in sound if row["role"] == "reference"]


def _doubt(best: Row, other: Row, section: Section) -> str:
    """Say so if the cheaper setting may be just as good."""
    gain = section.gain(best["setting"], other["setting"])
    if gain.direction(section.metric) > 0:
        return ""
    return f" Its lead over {other['setting']} is not clear."


def advice_of(section: Section) -> list[Advice]:
    """Return one piece of advice for each aim, or one for both. There is none if there is nothing to choose from."""
    if len(section.rows) < 2 or section.reference not in section.videos:
        return []
    candidates = _candidates(section)
    if not candidates:
        return []
    metric, cost = section.metric, section.costs[0]

    def rank(row: Row) -> tuple[float, float]:
        return metric.sign * row[metric.name], -row[cost.name]

    least = min(row[cost.name] for row in candidates)
    best = max(candidates, key=rank)
    cheapest = max((row for row in candidates if row[cost.name] <= least * _margin(cost)), key=rank)
    if metric.compares and best["role"] == "reference":
        return [
            Advice("the best quality and the least cost", best, "Every other setting saves nothing, or has a fault.")
        ]
    quality = "the best quality"
    if metric.compares:
        quality += " short of the reference"
    thrift = f"the least cost in {cost.title}"
    if best is cheapest:
        return [Advice(f"{quality} and {thrift}", best, savings(best, section))]
    return [
        Advice(quality, best, savings(best, section) + _doubt(best, cheapest, section)),
        Advice(thrift, cheapest, savings(cheapest, section)),
    ]
