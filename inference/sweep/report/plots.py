"""Quality against cost, with each point named and each method's settings joined."""

import io
import itertools
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter
from matplotlib.transforms import Bbox

from inference.sweep.report.columns import Column
from inference.sweep.report.curves import Curve, curves_of
from inference.sweep.report.section import Section

INK, GREY, GRID = "#1c2330", "#5f6b7d", "#e3e7ee"
COLOURS = ("#2456c9", "#c2410c", "#0f766e", "#9333b8", "#be185d", "#4d7c0f", "#0e7490", "#92660a")
"""With the three above, the page's style sheet has a variable for each, for its dark theme."""
MARKERS, PLAIN_MARKERS = "o^vPX", "sDp"
PANEL_WIDTH, PANEL_HEIGHT, LEGEND_LINE = 5.2, 3.7, 0.18
FONT_SIZE = 9
DIRECTIONS = ((1, 1), (1, -1), (-1, 1), (-1, -1), (1, 0), (-1, 0), (0, 1), (0, -1))
REACHES = ((5, False), (16, False), (5, True), (16, True), (30, False), (30, True))
"""How far from its point a name is tried, in points, and whether it may lie on a curve. A line joins far ones."""


def _style() -> Any:
    """Users' text is never mathematics, and stays text in an SVG. Publishers refuse Type 3 fonts."""
    style = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "pdf.fonttype": 42}
    colours = dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK)
    return matplotlib.rc_context(style | colours | {"font.size": FONT_SIZE, "svg.hashsalt": "magiflow"})  # type: ignore[arg-type]


def _drawn(section: Section, cost: Column) -> list[Curve]:
    curves = []
    for curve in curves_of(section):
        known = [point for point in curve.points if not math.isnan(point[1][cost.name] + point[1][section.metric.name])]
        curves.append(curve._replace(points=sorted(known, key=lambda point: point[1][section.costs[0].name])))
    return [curve for curve in curves if curve.points]


def _scale(axes: Axes, section: Section, cost: Column, scores: Sequence[float]) -> None:
    metric, costs = section.metric, [row[cost.name] for row in section.rows if not math.isnan(row[cost.name])]
    if min(costs) > 0 and max(costs) > 4 * min(costs):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(costs) < 100 * min(costs) else (1,)))
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: cost.number(x) if cost.is_large else f"{x:g}"))
    axes.margins(0.12)
    if metric.is_share:
        axes.set_ylim(-0.1, 1.12)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif scores:  # an interval from a few pairs can be far wider than the means' range
        (low, high), room = axes.get_ylim(), 0.3 * float(np.ptp(scores)) or 0.1 * abs(scores[0]) or 1
        axes.set_ylim(max(low, min(scores) - room), min(high, max(scores) + room))
    axes.set_ylabel(f"{metric.heading}, {'lower' if metric.lower_is_better else 'higher'} is better")
    axes.set_xlabel(cost.heading)
    axes.grid(color=GRID)
    axes.set_axisbelow(True)
    axes.tick_params(which="both", length=0)
    axes.spines[:].set_visible(False)


def _draw(axes: Axes, section: Section, cost: Column) -> list[tuple[str, float, float, str]]:
    """Returns each point's name, place and colour."""
    metric, names = section.metric.name, []
    styles = zip(itertools.cycle(COLOURS), itertools.cycle(MARKERS))
    plain_styles = zip(itertools.repeat(GREY), itertools.cycle(PLAIN_MARKERS))
    lines, labels = [], []
    for curve in _drawn(section, cost):
        colour, marker = next(plain_styles if curve.is_plain else styles)
        x, y, low, high = ([row[key] for _, row in curve.points] for key in (cost.name, metric, "low", "high"))
        axes.vlines(x, low, high, color=colour, alpha=0.25, linewidth=1.2)
        dashes, face = ("--", "none") if curve.is_plain else ("-", colour)
        (line,) = axes.plot(x, y, color=colour, marker=marker, mfc=face, linestyle=dashes, linewidth=1.3, ms=6.5)
        names += [(name, row[cost.name], row[metric], colour) for name, row in curve.points]
        if len(x) > 1 or curve.name != curve.points[0][0]:
            lines.append(line)
            labels.append("plain: " * curve.is_plain + curve.name)
    for row in section.rows:
        if row["role"] == "reference" and not math.isnan(row[cost.name] + row[metric]):
            lines.append(axes.axvline(row[cost.name], color=INK, linestyle=":", linewidth=1.2))
            labels.append("the reference's cost")
            if not section.metric.compares:
                axes.plot(row[cost.name], row[metric], color=INK, marker="*", ms=11)
                names.append(("reference", row[cost.name], row[metric], INK))
    _scale(axes, section, cost, [y for _, _, y, _ in names])
    columns = 1 if max(map(len, labels), default=0) > 28 else 2
    axes.legend(
        lines, labels, loc="upper left", bbox_to_anchor=(0, -0.18), borderaxespad=0, ncols=columns, frameon=False
    )
    return names


def _name_points(axes: Axes, names: Sequence[tuple[str, float, float, str]]) -> None:
    """Each name takes the nearest place where it hides no point and no other name. With none, it is left out."""
    pixels, frame = axes.figure.dpi / 72, axes.get_window_extent()
    centres = [axes.transData.transform((x, y)) for _, x, y, _ in names]
    taken = [Bbox([centre - 4 * pixels, centre + 4 * pixels]) for centre in centres]
    paths = [axes.transData.transform(line.get_xydata()) for line in axes.lines if line.get_marker() != "None"]
    steps = [np.linspace(*ends, 30) for path in paths for ends in itertools.pairwise(path)]
    lines = np.concatenate([np.empty((0, 2)), *steps])
    for (name, x, y, colour), centre in zip(names, centres, strict=True):
        probe = axes.text(x, y, name, size=FONT_SIZE - 0.5)
        size = np.array(probe.get_window_extent().size)
        probe.remove()
        for (distance, may_cross), direction in itertools.product(REACHES, np.array(DIRECTIONS)):
            corner = centre + direction * distance * pixels + (direction - 1) * size / 2
            box = Bbox([corner, corner + size])
            fits = frame.contains(*box.p0) and frame.contains(*box.p1) and (may_cross or not box.count_contains(lines))
            if fits and not box.count_overlaps(taken):
                taken.append(box.padded(pixels))
                line = {"arrowstyle": "-", "color": colour, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 4}
                axes.annotate(
                    name,
                    (x, y),
                    tuple((corner + size / 2 - centre) / pixels),
                    textcoords="offset points",
                    ha="center",
                    va="center",
                    color=colour,
                    size=FONT_SIZE - 0.5,
                    arrowprops=line if distance > REACHES[0][0] else None,
                )
                break


def _figure(panels: Sequence[Sequence[tuple[Section, Column]]]) -> Figure:
    """Laid out by hand, in inches: names are placed in pixels, so nothing may move afterwards."""
    heights = [
        PANEL_HEIGHT
        + LEGEND_LINE
        * (1 + sum(1 + curve.name.count("\n") for curve in _drawn(*row[0]) if len(curve.points) > 1 or curve.is_plain))
        for row in panels
    ]
    width, height = PANEL_WIDTH * max(map(len, panels)), sum(heights)
    figure = Figure((width, height))
    FigureCanvasAgg(figure)
    for row, top in zip(panels, itertools.accumulate(heights, initial=0.0), strict=False):
        for index, (section, cost) in enumerate(row):
            box = index * PANEL_WIDTH + 0.7, height - top - PANEL_HEIGHT + 0.55, PANEL_WIDTH - 0.85, PANEL_HEIGHT - 0.85
            axes = figure.add_axes((box[0] / width, box[1] / height, box[2] / width, box[3] / height))
            if len(panels) > 1:
                axes.set_title(f"Against {section.reference}"[:70], loc="left", size=FONT_SIZE)
            _name_points(axes, _draw(axes, section, cost))
    return figure


def _saved(figure: Figure, image_format: str, **options: Any) -> bytes:
    figure.savefig(data := io.BytesIO(), format=image_format, dpi=150, bbox_inches="tight", **options)
    return data.getvalue()


def can_plot(section: Section) -> bool:
    return any(row["pairs"] for row in section.rows)


def plot_files(sections: Sequence[Section]) -> dict[str, bytes]:
    """By suffix, one figure with a row of panels for each section."""
    with _style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = _figure([[(section, cost) for cost in section.costs] for section in sections])
        return {suffix: _saved(figure, suffix) for suffix in ("png", "svg", "pdf")}


def inline_plot(section: Section, cost: Column) -> str:
    """One panel as an `<svg>` element, whose colours follow the page's theme."""
    with _style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        svg = _saved(
            _figure([[(section, cost)]]),
            "svg",
            transparent=True,
            metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")),
        ).decode()
    variables = {INK: "ink", GREY: "soft", GRID: "line"} | {colour: f"c{i}" for i, colour in enumerate(COLOURS)}
    svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    return re.sub(r"(?<=: )#[0-9a-f]{6}", lambda found: f"var(--{variables.get(found[0], 'ink')})", svg)
