"""Which settings make one method's curve, and what the curve and its points are called."""

import textwrap
from collections import Counter
from typing import NamedTuple

from inference.config.released import upgraded
from inference.sweep.report.section import Row, Section
from inference.sweep.setting import key_of

METHOD_GROUPS = ("reuse", "kv", "attention", "denoiser")
LONGEST_NAME = 44
MANY_POINTS = 4
"""On a curve with more, the legend names the key, and the points only its values."""


class Curve(NamedTuple):
    name: str
    points: list[tuple[str, Row]]
    """Each with what sets it apart on its curve."""
    is_plain: bool


def _short(text: str) -> str:
    return "\n".join(textwrap.wrap(text, LONGEST_NAME, max_lines=2, placeholder="…"))


def _point_name(items: list[str]) -> str:
    names = []
    for item in items:
        key, value = key_of(item).rpartition(".")[2], item.partition("=")[2]
        named = f"{key} {value}" if value[:1].isdigit() or value in ("true", "false", "null") else value
        names.append(f"{value} steps" if key == "num_inference_steps" else named or item)
    return _short(", ".join(names))


def _curves(rows: list[Row]) -> list[Curve]:
    """Return one method's curves. Where several keys vary, a curve follows the one with the most values."""
    values = Counter(key_of(item) for item in {item for row in rows for item in row["setting"].split()})
    along, count = min(values.items(), key=lambda each: (-each[1], each[0]))
    if rows[0]["role"] == "fewer steps":
        along, count = "num_inference_steps", 2
    groups: dict[str, list[tuple[str, Row]]] = {}
    for row in rows:
        items = row["setting"].split()
        own = [item for item in items if key_of(item) == along and count > 1]
        groups.setdefault(" ".join(item for item in items if item not in own), []).append((_point_name(own), row))
    found = []
    for name, points in groups.items():
        role = points[0][1]["role"]
        name = f"{role} {name}".strip() if role == "fewer steps" else name or along
        if len(points) == 1 and role != "fewer steps":
            name, points = points[0][1]["setting"], [(_short(points[0][1]["setting"]), points[0][1])]
        elif len(points) > MANY_POINTS:
            key = "steps" if along == "num_inference_steps" else along.rpartition(".")[2]
            name += f", by {key}" * (role != "fewer steps")
            points = [(point.replace(key, "").strip(), row) for point, row in points]
        found.append(Curve(_short(name), points, role != "method"))
    return found


def curves_of(section: Section) -> list[Curve]:
    """Without the reference."""
    methods: dict[tuple[str, ...], list[Row]] = {}
    for row in section.rows:
        config = upgraded(section.entries[row["setting"]]["config"])
        if row["role"] != "reference":
            targets = (config[group]["_target_"] for group in METHOD_GROUPS)
            methods.setdefault((row["role"], *targets), []).append(row)
    return [curve for rows in methods.values() for curve in _curves(rows)]
