"""Every file that is built from a sweep's results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from inference.errors import require
from inference.sweep.folder import CSV, FIGURE_FORMATS, REPORT, Folder, write_file
from inference.sweep.report.figures import plot_files
from inference.sweep.report.holdings import held_figure, held_rows
from inference.sweep.report.over_time import time_figure, time_panels
from inference.sweep.report.page import page
from inference.sweep.report.plots import cost_panels, recall_panels, scatter_figure
from inference.sweep.report.section import Choice, Section, sections_of
from inference.sweep.report.tables import latex, markdown
from inference.sweep.results import load_results, to_csv


def _summary(section: Section) -> pd.DataFrame:
    """Return `summarise`'s table, with each row's name and its gain over the common row."""
    gains = [row["over_common"] and row["over_common"].estimate for row in section.rows]
    ends = [(gain.mean, *gain.interval()) if gain else (None,) * 3 for gain in gains]
    table = pd.DataFrame(section.summary).assign(name=[row["title"] for row in section.rows], common=section.common)
    return table.join(pd.DataFrame(ends, columns=["common_gain", "common_gain_low", "common_gain_high"], dtype=float))


def _write_figures(folder: Folder, sections: list[Section]) -> None:
    figures: dict[str, tuple[Callable[[Any], Figure], list[Any]]] = {
        "quality_cost": (scatter_figure, list(filter(None, map(cost_panels, sections)))),
        "following_recall": (scatter_figure, list(filter(None, map(recall_panels, sections)))),
        "over_time": (time_figure, [panel for section in sections for panel in time_panels(section)]),
        "held": (held_figure, [row for section in sections for row in held_rows(folder, section)]),
    }
    for name, (draw, parts) in figures.items():
        if parts:
            for suffix, data in plot_files(partial(draw, parts)).items():
                write_file(folder.root / f"{name}.{suffix}", data)
        else:  # an earlier report's figure would not agree with this one's tables
            for suffix in FIGURE_FORMATS:
                (folder.root / f"{name}.{suffix}").unlink(missing_ok=True)


def write_outputs(folder: Folder, choice: Choice) -> list[Section]:
    """results.csv always holds everything; the others hold what was chosen."""
    results = load_results(folder.root)
    require(len(results), f"{folder.root} holds no results yet. Run the sweep again.")
    sections = sections_of(results, folder.entries(), choice)
    folder.check()
    folder.claim({})
    write_file(folder.root / CSV, to_csv(results))
    write_file(folder.root / "summary.csv", to_csv(pd.concat(map(_summary, sections))))
    texts = {"summary.md": markdown(sections), "summary.tex": latex(sections), REPORT: page(folder, sections)}
    for name, text in texts.items():
        write_file(folder.root / name, text.encode(errors="backslashreplace"))
    _write_figures(folder, sections)
    return sections
