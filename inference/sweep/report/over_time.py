"""Each metric over the length of the video, with the changes of prompt marked."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from inference.sweep.report.columns import Column
from inference.sweep.report.curves import styles_of, wrapped
from inference.sweep.report.figures import COLOURS, GREY, figure_of, legend_below
from inference.sweep.report.findings import judged_rows
from inference.sweep.report.section import Row, Section

AXES_HEIGHT = 2.2
MOST_TIMINGS = 6
"""If the videos change prompt in more ways than this, only the commonest get a panel."""
MOST_TIMES = 4
"""A panel's title names at most this many changes of prompt."""
PANELS_A_ROW = 2
MARKERS_A_LINE = 8
DASHES = ("-", "--", ":", "-.", (0, (7, 2)), (0, (4, 1, 1, 1, 1, 1)), (0, (1, 3)), (0, (3, 4)))


class TimePanel(NamedTuple):
    section: Section
    column: Column
    changes: tuple[int, ...] | None = None
    """The frames at which the prompt changes in every video that is drawn. With None, all videos are, unmarked."""
    title: str = ""


def rows_over_time(section: Section) -> list[Row]:
    """Return the settings that are drawn: the reference, and as many others as there are colours, the best first."""
    rows = {row["setting"]: row for row in [*section.rows[:1], *judged_rows(section), *section.rows]}
    return list(rows.values())[: 1 + len(COLOURS)]


def time_panels(section: Section) -> list[TimePanel]:
    """Return a panel for each metric that has curves.

    A mark over the mean of videos that change prompt at different times would seem to explain another video's jump.
    Such a mean has no marks, and the first metric gets a further panel for each timing.
    """
    if not section.curved:
        return []
    timings = Counter(each for row in rows_over_time(section) for each in section.timings(row["setting"]))
    del timings[None]
    if len(timings) == 1:
        return [TimePanel(section, column, next(iter(timings)), section.heading) for column in section.curved]
    first, *others = (TimePanel(section, column, None, section.heading) for column in section.curved)
    apart = []
    for frames in [frames for frames, _ in timings.most_common() if frames][:MOST_TIMINGS]:
        times = [f"{frame / section.fps(section.reference):.3g}" for frame in frames]
        shown = ", ".join(times if len(times) <= MOST_TIMES else [*times[:MOST_TIMES], "…"])
        title = f"{section.heading}\nPrompts that change at {shown} s"
        apart.append(first._replace(changes=frames, title=title.strip()))
    return [first, *apart, *others]


def _draw(panel: TimePanel, axes: Axes) -> None:
    section, column, changes, title = panel
    styles, legend, drawn = styles_of(section), [], Counter[str]()
    for row in rows_over_time(section):
        curve, style = section.curve(row["setting"], column, changes), styles[row["setting"]]
        dashes = DASHES[(drawn[style["color"]] + (style["color"] == GREY)) % len(DASHES)]
        drawn[style["color"]] += 1
        if len(curve) and not (column.compares and row["role"] == "reference"):
            every = 1 + len(curve) // MARKERS_A_LINE
            (line,) = axes.plot(curve.index, curve, linewidth=1.4, ms=4.5, markevery=every, linestyle=dashes, **style)
            legend.append((line, wrapped(row["title"])))
    times = [frame / section.fps(section.reference) for frame in changes or ()]
    marks = [axes.axvline(seconds, color=GREY, linestyle=":", linewidth=1.2, gid="change") for seconds in times]
    if column.is_share:
        axes.set_ylim(-0.05, 1.05)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlim=(0, None), xlabel="Seconds into the video", ylabel=column.heading, title=title)
    axes.grid(visible=False, axis="x")  # the only upright lines are the changes of prompt
    legend_below(axes, legend + [(line, "a change of prompt") for line in marks[:1]])


def time_figure(panels: Sequence[TimePanel]) -> Figure:
    """Return a figure of these panels."""
    draws = [partial(_draw, panel) for panel in panels]
    return figure_of([draws[at : at + PANELS_A_ROW] for at in range(0, len(draws), PANELS_A_ROW)], AXES_HEIGHT)
