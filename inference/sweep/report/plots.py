"""One column against another, such as quality against cost, with each point named and each method's settings joined."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from inference.sweep.report.columns import Column, column_named
from inference.sweep.report.curves import Curve, curves_of, styles_of, wrapped
from inference.sweep.report.figures import INK, figure_of, legend_below
from inference.sweep.report.placing import Point, name_points
from inference.sweep.report.section import Row, Section

AXES_HEIGHT = 2.85
CROWD, NAMED_IN_A_CROWD = 30, 8
"""Names on more points than the first would hide them, so only the second many of the unbeaten ones are named."""
Panel = tuple[Section, Column, Column]
"""A section, with the columns along its x and y axes."""


def _drawn(section: Section, x: Column, y: Column) -> list[Curve]:
    """Return the curves without the points that lack a value. The reference is one, unless `y` is nearness to it."""
    reference = [row for row in section.rows if row["role"] == "reference" and not y.compares]
    name = wrapped(section.called(section.reference).removeprefix("the "))
    curves = []
    for curve in [*curves_of(section), Curve("", [(name, row) for row in reference], is_plain=False)]:
        known = [(name, row) for name, row in curve.points if not math.isnan(row[x.name] + row[y.name])]
        curves.append(curve._replace(points=sorted(known, key=lambda point: point[1][section.costs[0].name])))
    return [curve for curve in curves if curve.points]


def _scale_x(axes: Axes, x: Column, values: Sequence[float]) -> None:
    if x.is_share:
        axes.set(xlim=(-0.1, 1.1), xlabel=f"{x.heading}, higher is better")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        return
    least, most = min(values, default=0), max(values, default=0)
    if most > 4 * least > 0:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if most < 100 * least else (1,)))
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5))
        if x.unit == "s" and most:  # a scale that fits times alone would make their noise look large
            axes.set_xlim(0, 1.25 * most)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: x.number(value) if x.is_large else f"{value:g}"))
    axes.set(xmargin=0.12, xlabel=x.heading)


def _scale_y(axes: Axes, y: Column, scores: Sequence[float], has_identical: bool) -> float:
    """Fit the scale to the true scores, and return a height above them for settings that equal the reference.

    The scale takes no account of intervals, since one from a few prompts can be far wider than the means' range.
    """
    axes.set_ylabel(f"{y.heading}, {'lower' if y.lower_is_better else 'higher'} is better")
    if y.is_share:
        axes.set_ylim(-0.1, 1.12)
        axes.set_yticks(np.linspace(0, 1, 6), [f"{share}%" for share in range(0, 101, 20)])
        return math.nan
    low, high = min(scores, default=0), max(scores, default=0)
    room = 0.3 * (high - low) or 0.1 * abs(low) or 1
    axes.set_ylim(low - room, high + room)
    if has_identical:
        ticks = [tick for tick in axes.get_yticks() if scores and low - room <= tick <= high + room]
        axes.set_yticks([*ticks, high + 1.5 * room], [*(f"{tick:g}" for tick in ticks), "identical"])
        axes.set_ylim(low - room, high + 2 * room)
    return high + 1.5 * room


def _draw_intervals(axes: Axes, panel: Panel, points: Sequence[tuple[Point, Row]]) -> None:
    """Draw the 95% intervals of the points' scores. An arrowhead marks an end that lies outside the plot."""
    (section, x, y), (bottom, top) = panel, axes.get_ylim()
    for point, row in points:
        style: dict[str, Any] = {"color": point.colour, "alpha": 0.25, "linewidth": 1.2, "gid": "curve"}
        if x.is_share:
            axes.plot(np.clip(section.scores.score(row["setting"], x.name).interval(), 0, 1), [point.y] * 2, **style)
        ends = section.scores.score(row["setting"], y.name).interval()
        low, high = np.clip(ends, 0, 1) if y.is_share else ends
        axes.plot([point.x] * 2, [low, high], scaley=False, **style)
        for is_cut, edge, arrowhead in ((low < bottom, bottom, "v"), (high > top, top, "^")):
            if is_cut:
                axes.scatter(point.x, edge, 18, point.colour, marker=arrowhead, linewidths=0, clip_on=False, gid="cut")


def _name(axes: Axes, points: list[tuple[Point, Row]]) -> list[str]:
    """Name the points, and return the lines that the legend needs to explain that."""
    notes = []
    if len(points) > CROWD:
        best = sorted((each for each in points if each[1]["unbeaten"]), key=lambda each: each[0].x)
        notes.append(f"Only some of the best of {len(points)} settings are named")
        every = math.ceil(len(best) / NAMED_IN_A_CROWD) or 1
        names = {row["setting"]: wrapped(row["title"]) for _, row in best[::every]}
        points = [(point._replace(name=names.get(row["setting"], "")), row) for point, row in points]
    numbered = name_points(axes, [point for point, _ in points])
    return notes + [wrapped(f"[{index + 1}] {points[index][1]['title']}") for index in numbered]


def _draw(panel: Panel, axes: Axes) -> None:
    section, x, y = panel
    curves, styles, legend, points = _drawn(*panel), styles_of(section), [], []
    rows = [row for curve in curves for _, row in curve.points]
    identical = {row["setting"] for row in rows if y.name == "psnr" and section.scores.is_exact(row["setting"])}
    true = {row["setting"]: row[y.name] for row in rows if row["setting"] not in identical}
    ceiling = _scale_y(axes, y, list(true.values()), has_identical=bool(identical))
    for curve in curves:
        places = [(row[x.name], true.get(row["setting"], ceiling)) for _, row in curve.points]
        style: dict[str, Any] = {"linestyle": "--" if curve.is_plain else "-", "linewidth": 1.3}
        style |= styles[curve.points[0][1]["setting"]]
        (line,) = axes.plot(*zip(*places, strict=True), markevery=[], gid="curve", **style)
        legend += [(Line2D([], [], **style), "plain: " * curve.is_plain + curve.name)] * bool(curve.name)
        for (name, row), place in zip(curve.points, places, strict=True):
            own = styles[row["setting"]]
            axes.plot(*place, ms=11 if row["role"] == "reference" else 6.5, label=row["title"], **own)
            points.append((Point(name, *place, own["color"]), row))
    costs = [point.x for point, _ in points]
    for row in section.rows:
        if row["role"] == "reference" and not x.is_share and not math.isnan(row[x.name]):
            line = axes.axvline(row[x.name], color=INK, linestyle=":", linewidth=1.2, gid="curve")
            legend.append((line, wrapped(f"the cost of {section.called(section.reference)}")))
            costs.append(row[x.name])
    _scale_x(axes, x, costs)
    _draw_intervals(axes, panel, points)
    axes.set_title(section.heading)
    legend += [(Line2D([], [], linestyle="none"), note) for note in _name(axes, points)]
    legend_below(axes, legend)


def cost_panels(section: Section) -> list[Panel]:
    """Return a panel of the section's metric against each of its costs, if the metric scored anything."""
    return [(section, cost, section.metric) for cost in section.costs if any(row["pairs"] for row in section.rows)]


def recall_panels(section: Section) -> list[Panel]:
    """Return a panel of following against recall, if any setting has both."""
    has_both = any(row.get("recall", math.nan) + row.get("following", math.nan) >= 0 for row in section.rows)
    return [(section, column_named("recall"), column_named("following"))] * has_both


def scatter_figure(panels: Sequence[Sequence[Panel]]) -> Figure:
    """Return a figure with these rows of panels."""
    return figure_of([[partial(_draw, panel) for panel in row] for row in panels], AXES_HEIGHT)
