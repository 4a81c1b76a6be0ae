"""The look that the report's plots share, and their files."""

import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from inference.sweep.folder import FIGURE_FORMATS

INK, GREY, GRID = "#1c2330", "#5f6b7d", "#e3e7ee"
COLOURS = ("#2456c9", "#c2410c", "#0f766e", "#9333b8", "#be185d", "#4d7c0f", "#0e7490", "#92660a")
"""The page's style sheet has a variable for each of these and the three above, for its dark theme."""
AXES_WIDTH, PANEL_WIDTH, ROW_GAP = 4.35, 5.2, 0.55
FONT_SIZE, DPI = 9, 200


@contextmanager
def _styled() -> Iterator[None]:
    """Users' text is never mathematics, and stays text in an SVG. Publishers refuse Type 3 fonts."""
    style: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "pdf.fonttype": 42}
    style |= dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK)
    style |= {"axes.grid": True, "axes.axisbelow": True, "grid.color": GRID, "legend.frameon": False}
    style |= {f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")}
    style |= {"xtick.major.size": 0, "ytick.major.size": 0, "axes.titlelocation": "left", "axes.titlesize": FONT_SIZE}
    style |= {"font.size": FONT_SIZE, "svg.hashsalt": "magiflow"}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def figure_of(rows: Sequence[Sequence[Callable[[Axes], None]]], height: float) -> Figure:
    """Return a figure with rows of panels, each drawn by a function, on axes that are so many inches high.

    Names are placed around points while a panel is drawn, so no axes may move afterwards. The figure is therefore one
    inch square, each row hangs below the last, and saving takes in whatever was drawn.
    """
    figure, top = Figure((1, 1)), 0.0
    FigureCanvasAgg(figure)
    for row in rows:
        panels = [figure.add_axes((index * PANEL_WIDTH, top - height, AXES_WIDTH, height)) for index in range(len(row))]
        for axes, draw in zip(panels, row, strict=True):
            draw(axes)
        top = min(box.y0 for axes in panels if (box := axes.get_tightbbox())) / figure.dpi - ROW_GAP
    return figure


def legend_below(axes: Axes, entries: Sequence[tuple[Any, str]]) -> None:
    """Put a legend of lines and their labels under the axes."""
    lines, labels = [line for line, _ in entries], [label for _, label in entries]
    columns = 1 if max(map(len, labels), default=0) > 28 else 2
    below = (0, -0.5 * axes.figure.dpi / axes.bbox.height)
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=below, borderaxespad=0, ncols=columns, handlelength=2.8)


def _saved(figure: Figure, formats: Sequence[str], **options: Any) -> dict[str, bytes]:
    """Return the figure's files by suffix. Its extent is measured once, since that costs as much as drawing it."""
    files, extent = {}, figure.get_tightbbox().padded(0.1)
    for suffix in formats:
        figure.savefig(data := io.BytesIO(), format=suffix, dpi=DPI, bbox_inches=extent, **options)
        files[suffix] = data.getvalue()
    return files


def plot_files(draw: Callable[[], Figure]) -> dict[str, bytes]:
    """Return the figure's files by suffix."""
    with _styled():
        return _saved(draw(), FIGURE_FORMATS)


def inline_plot(draw: Callable[[], Figure]) -> str:
    """Return the figure as an `<svg>` element, whose colours follow the page's theme."""
    with _styled():
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        svg = _saved(draw(), ["svg"], transparent=True, metadata=metadata)["svg"].decode()
    variables = {INK: "ink", GREY: "soft", GRID: "line"} | {colour: f"c{i}" for i, colour in enumerate(COLOURS)}
    svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    return re.sub(r"(?<=: )#[0-9a-f]{6}", lambda found: f"var(--{variables.get(found[0], 'ink')})", svg)
