"""Each metric over the length of the video, with the changes of prompt marked."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from inference.sweep.report.columns import Column
from inference.sweep.report.figures import COLOURS, FONT_SIZE, GREY, INK, LEGEND_LINE, PANEL_WIDTH, tidy
from inference.sweep.report.findings import findings_of
from inference.sweep.report.section import Row, Section

AXES_HEIGHT, AXIS_ROOM, TITLE_ROOM = 2.2, 0.6, 0.3
MOST_CHANGES = 24
"""If the videos change prompt at more different times than this, only the commonest are marked."""
PANELS_A_ROW = 2


def rows_over_time(section: Section) -> list[Row]:
    """Return the settings that are drawn: the reference, and as many others as there are colours, the best first."""
    judged = [finding.row["setting"] for finding in findings_of(section)]
    labels = dict.fromkeys([section.reference, *judged, *section.videos])
    return [section.row(label) for label in labels if label in section.videos][: 1 + len(COLOURS)]


def change_seconds(section: Section) -> list[float]:
    """Return the times at which a prompt took over in any of the videos."""
    if "change_frames" not in section.results:
        return []
    frames = section.results["change_frames"].dropna().explode().value_counts().index[:MOST_CHANGES]
    return sorted(frame / section.fps(section.reference) for frame in frames)


def _line_style(row: Row, number: int) -> dict[str, str]:
    if row["role"] == "reference":
        return {"color": INK}
    colour = COLOURS[(number - 1) % len(COLOURS)]
    return {"color": colour, "linestyle": "-" if row["role"] == "method" else "--"}


def _draw(axes: Axes, section: Section, column: Column) -> None:
    lines, labels = [], []
    for number, row in enumerate(rows_over_time(section)):
        curve = section.curve(row["setting"], column)
        if curve.empty or (column.compares and row["role"] == "reference"):
            continue
        marker = "o" if len(curve) < 10 else None
        lines += axes.plot(curve.index, curve, linewidth=1.4, marker=marker, ms=4, **_line_style(row, number))  # type: ignore[arg-type]
        labels.append(textwrap.shorten(row["setting"], 70, placeholder="…"))
    changes = [axes.axvline(seconds, color=GREY, linestyle=":", linewidth=1.2) for seconds in change_seconds(section)]
    if changes:
        lines.append(changes[0])
        labels.append("a change of prompt")
    if column.is_share:
        axes.set_ylim(-0.05, 1.05)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlim(left=0)
    axes.set_xlabel("Seconds into the video")
    axes.set_ylabel(column.heading)
    tidy(axes)
    axes.grid(visible=False, axis="x")  # the only upright lines are the changes of prompt
    below = (0, -0.8 * AXIS_ROOM / AXES_HEIGHT)
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=below, borderaxespad=0, frameon=False)


def time_figure(panels: Sequence[tuple[Section, Column]]) -> Figure:
    """Return a figure with a panel for each metric of each section. It is laid out in inches."""
    legend_lines = 1 + max(len(rows_over_time(section)) for section, _ in panels)
    panel_height = TITLE_ROOM + AXES_HEIGHT + AXIS_ROOM + LEGEND_LINE * legend_lines
    width = PANEL_WIDTH * min(len(panels), PANELS_A_ROW)
    height = panel_height * np.ceil(len(panels) / PANELS_A_ROW)
    figure = Figure((width, height))
    has_sections = len({section.reference for section, _ in panels}) > 1
    for index, (section, column) in enumerate(panels):
        row, place = divmod(index, PANELS_A_ROW)
        left, bottom = place * PANEL_WIDTH + 0.7, height - row * panel_height - TITLE_ROOM - AXES_HEIGHT
        axes = figure.add_axes((left / width, bottom / height, (PANEL_WIDTH - 0.85) / width, AXES_HEIGHT / height))
        if has_sections:
            axes.set_title(f"Against {section.reference}"[:70], loc="left", size=FONT_SIZE)
        _draw(axes, section, column)
    return figure
