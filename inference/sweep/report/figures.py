"""The look that the report's plots share, and their files."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, GREY, GRID = "#1c2330", "#5f6b7d", "#e3e7ee"
COLOURS = ("#2456c9", "#c2410c", "#0f766e", "#9333b8", "#be185d", "#4d7c0f", "#0e7490", "#92660a")
"""The page's style sheet has a variable for each of these and the three above, for its dark theme."""
PANEL_WIDTH, PANEL_HEIGHT, LEGEND_LINE = 5.2, 3.7, 0.18
FONT_SIZE = 9


@contextmanager
def _styled() -> Iterator[None]:
    """Users' text is never mathematics, and stays text in an SVG. Publishers refuse Type 3 fonts."""
    style: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "pdf.fonttype": 42}
    style |= dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK)
    style |= {"font.size": FONT_SIZE, "svg.hashsalt": "magiflow"}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def tidy(axes: Axes) -> None:
    """Give the axes a faint grid, and no frame or ticks."""
    axes.grid(color=GRID)
    axes.set_axisbelow(True)
    axes.tick_params(which="both", length=0)
    axes.spines[:].set_visible(False)


def _saved(figure: Figure, image_format: str, **options: Any) -> bytes:
    figure.savefig(data := io.BytesIO(), format=image_format, dpi=150, bbox_inches="tight", **options)
    return data.getvalue()


def plot_files(draw: Callable[[], Figure]) -> dict[str, bytes]:
    """Return the figure's files by suffix."""
    with _styled():
        figure = draw()
        return {suffix: _saved(figure, suffix) for suffix in ("png", "svg", "pdf")}


def inline_plot(draw: Callable[[], Figure]) -> str:
    """Return the figure as an `<svg>` element, whose colours follow the page's theme."""
    with _styled():
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        svg = _saved(draw(), "svg", transparent=True, metadata=metadata).decode()
    variables = {INK: "ink", GREY: "soft", GRID: "line"} | {colour: f"c{i}" for i, colour in enumerate(COLOURS)}
    svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    return re.sub(r"(?<=: )#[0-9a-f]{6}", lambda found: f"var(--{variables.get(found[0], 'ink')})", svg)
