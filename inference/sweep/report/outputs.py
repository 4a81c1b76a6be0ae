"""Every file that is built from a sweep's results."""

import pandas as pd

from inference.errors import require
from inference.sweep.folder import CSV, PLOT, REPORT, Folder, write_file
from inference.sweep.report.page import page
from inference.sweep.report.plots import can_plot, plot_files
from inference.sweep.report.section import Choice, Section, sections_of
from inference.sweep.report.tables import latex, markdown
from inference.sweep.results import load_results, to_csv

PAGE_ONLY = ("id", "videos", "counts", "shares", "worst_video", "behind", "unbeaten")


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
    if plotted := list(filter(can_plot, sections)):
        for suffix, data in plot_files(plotted).items():
            write_file((folder.root / PLOT).with_suffix(f".{suffix}"), data)
    return sections
