"""Every file that is built from a sweep's results."""

from functools import partial

import pandas as pd

from inference.errors import require
from inference.sweep.folder import CSV, OVER_TIME, PLOT, REPORT, Folder, write_file
from inference.sweep.report.figures import plot_files
from inference.sweep.report.over_time import time_figure
from inference.sweep.report.page import page
from inference.sweep.report.plots import can_plot, cost_figure
from inference.sweep.report.section import Choice, Section, sections_of
from inference.sweep.report.tables import latex, markdown
from inference.sweep.results import load_results, to_csv

PAGE_ONLY = (
    *("id", "videos", "counts", "shares", "worst_video", "worst_ties", "identical"),
    *("over_baseline", "over_defaults", "is_useful", "unbeaten"),
)


def _write_plots(folder: Folder, sections: list[Section]) -> None:
    figures = {}
    if against_cost := [[(section, cost) for cost in section.costs] for section in sections if can_plot(section)]:
        figures[PLOT] = partial(cost_figure, against_cost)
    if over_time := [(section, column) for section in sections for column in section.curved]:
        figures[OVER_TIME] = partial(time_figure, over_time)
    for name, draw in figures.items():
        for suffix, data in plot_files(draw).items():
            write_file((folder.root / name).with_suffix(f".{suffix}"), data)


def write_outputs(folder: Folder, choice: Choice) -> list[Section]:
    """results.csv always holds everything; the others hold what was chosen."""
    results = load_results(folder.root)
    require(len(results), f"{folder.root} holds no results yet. Run the sweep again.")
    sections = sections_of(results, folder.entries(), choice)
    folder.check()
    folder.claim({})
    write_file(folder.root / CSV, to_csv(results))
    summary = pd.DataFrame([row for section in sections for row in section.rows])
    write_file(folder.root / "summary.csv", to_csv(summary.drop(columns=list(PAGE_ONLY))))
    texts = {"summary.md": markdown(sections), "summary.tex": latex(sections), REPORT: page(folder, sections)}
    for name, text in texts.items():
        write_file(folder.root / name, text.encode(errors="backslashreplace"))
    _write_plots(folder, sections)
    return sections
