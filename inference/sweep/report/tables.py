"""The summary as Markdown, as LaTeX and for a terminal."""

import math
import re
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from inference.support.units import scale_of
from inference.sweep.report.advice import advice_of
from inference.sweep.report.columns import MISSING, SPEED_UP, Column, column_named
from inference.sweep.report.findings import by_verdict, counted, coverage, findings_of, headline, listed
from inference.sweep.report.section import Gain, Row, Section

TERMINAL_WIDTH = 110
LONGEST_CELL = 32
"""In LaTeX, a longer name is set on several lines, so that the table need not shrink to fit it."""
NAMES = ("Setting", "Baseline")
LATEX_BREAK = r"\\{}"
_PLAIN = str.maketrans({"–": "-", "−": "-", "“": '"', "”": '"', "…": "...", "↑": " ", "↓": " ", "×": "x"})
_MATH = str.maketrans({"–": "--", "−": "$-$", "↑": r"$\uparrow$", "↓": r"$\downarrow$", "×": r"$\times$"})


class Table(NamedTuple):
    """A table holds text that is not yet escaped. The columns that are headed by one of `NAMES` name settings."""

    headings: list[str]
    rows: list[list[str]]
    caption: str


def _quality(row: Row, column: Column, section: Section) -> str:
    if column.compares and row["role"] == "reference":
        return MISSING
    count, videos = section.scores.count(row["setting"], column.name)
    if column.name == "psnr" and row["identical"]:
        count -= row["identical"]
        if not count:
            return "identical"
    return column.number(row[column.name]) + (f" (n={count})" if 0 < count < videos else "")


def _gain(gain: Gain | None, metric: Column) -> str:
    if gain is None or math.isnan(gain.estimate.mean):
        return MISSING
    low, high = gain.estimate.interval()
    mean = metric.change(gain.estimate.mean) + "*" * bool(gain.direction)
    return mean if math.isnan(low) else f"{mean} [{metric.change(low)}, {metric.change(high)}]"


def _speed_up(row: Row) -> str:
    mean, low, high = (SPEED_UP.number(row[key]) for key in ("speed_up", "speed_up_low", "speed_up_high"))
    return MISSING if mean == MISSING else f"{mean}×" + f" [{low}, {high}]" * (low != MISSING)


def _cost(rows: Sequence[Row], column: Column) -> list[str]:
    """Return a cost column's heading and cells, all in one unit."""
    values = [row[column.name] for row in rows]
    if not column.is_large:
        return [column.heading, *map(column.number, values)]
    scale, prefix = scale_of(max((x for x in values if x > 0), default=0))
    heading = f"{prefix}FLOPs" if column.unit == "FLOPs" else f"{column.title.removesuffix(' bytes')} ({prefix}B)"
    return [heading, *(MISSING if math.isnan(x) else f"{x / scale:#.3g}".rstrip(".") for x in values)]


def _caption(section: Section, has_gains: bool) -> str:
    rows, metric = section.rows, section.metric
    prompts, videos = (max(row[key] for row in rows) for key in ("prompts", "pairs"))
    over = f"{'up to ' * section.uneven}{counted(prompts, section.unit)} ({counted(videos, 'video')})"
    model = section.entries[section.reference]["config"]["model"]["name"]
    said = [
        f"Means over {over} on {model}, with {section.title(section.reference)} as the reference.",
        f"Brackets hold 95% intervals, with the {section.unit} as the unit.",
        "Recall is measured on clips, and all else on prompts." * (section.results["clip"].isna().nunique() > 1),
        coverage(section),
    ]
    if "hidden_seconds" in section.results:
        hidden = section.results.dropna(subset="clip")["hidden_seconds"].sort_values().unique()
        times = ["the usual time" if math.isnan(seconds) else f"{seconds:g} s" for seconds in hidden]
        said += [f"Recall is over all clips, whose shapes stay hidden for {listed(times, 'or')}."] * bool(times)
    if any(row["role"] != "reference" and math.isnan(row["speed_up_low"]) for row in rows):
        said.append("A speed-up without an interval may be timing noise.")
    if any(0 < row["identical"] < section.scores.count(row["setting"], "psnr")[0] for row in rows):
        said.append("PSNR leaves out videos that are identical to the reference.")
    if has_gains:
        said.append(
            f"A gain is the paired difference in {metric.title}{', in percentage points' * metric.is_share}"
            f"{', and lower is better' * metric.lower_is_better}. A star marks one that is clear when the number of "
            "settings is allowed for."
        )
    if any(row["over_baseline"] for row in rows):
        said.append("A baseline is the plain way to save as much.")
    return " ".join(filter(None, said))


def table_of(section: Section) -> Table:
    rows, metric = section.rows, section.metric
    names = dict.fromkeys(["seconds", "kv_bytes_peak", *(cost.name for cost in section.costs if cost.name != "flops")])
    columns = [["Setting", *(row["title"] for row in rows)], _cost(rows, column_named("flops"))]
    columns += [[SPEED_UP.title, *map(_speed_up, rows)], *(_cost(rows, column_named(name)) for name in names)]
    for column in section.qualities:
        arrow = " ↓" if column.lower_is_better else " ↑" if column.compares or column.is_share else ""
        columns.append([column.heading + arrow, *(_quality(row, column, section) for row in rows)])
    gains = []
    if section.common:
        heading = f"Gain over {section.title(section.common)}"
        gains.append([heading, *(_gain(row["over_common"], metric) for row in rows)])
    if any(plain := [row["over_baseline"] for row in rows]):
        gains.append(["Gain over baseline", *(_gain(gain, metric) for gain in plain)])
        gains.append(["Baseline", *(section.title(gain.other) if gain else MISSING for gain in plain)])
    headings, *cells = map(list, zip(*columns, *gains, strict=True))
    return Table(headings, cells, _caption(section, bool(gains)))


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", " ".join(text.split()))


def _markdown_table(table: Table) -> str:
    headings, *rows = (f"| {' | '.join(map(_markdown, row))} |" for row in (table.headings, *table.rows))
    alignments = "".join("|---" if heading in NAMES else "|--:" for heading in table.headings) + "|"
    return "\n".join([headings, alignments, *rows])


def markdown(sections: Sequence[Section]) -> str:
    paragraphs = []
    for section in sections:
        table, findings = table_of(section), findings_of(section)
        paragraphs.append(f"## Against {_markdown(section.title(section.reference))}")
        paragraphs.append(f"**{_markdown(headline(findings, section))}**")
        paragraphs += [_markdown(advice.sentence) for advice in advice_of(section)]
        for _, heading, group in by_verdict(findings, section):
            items = [f"- **{_markdown(each.row['title'])}**: {_markdown(each.text)}" for each in group]
            paragraphs += [f"{_markdown(heading)}:", "\n".join(items)]
        paragraphs += [_markdown_table(table), _markdown(table.caption)]
    return "\n\n".join(paragraphs) + "\n"


def _latex_character(character: str) -> str:
    if character in "_%&#":
        return "\\" + character
    if character in '\\{}$^~<>|"`':  # the typewriter font has each at its ASCII place, in any font encoding
        return rf"\texttt{{\symbol{{{ord(character)}}}}}"
    is_accented = "À" <= character <= "ÿ" and unicodedata.decomposition(character)
    return character if " " <= character <= "~" or is_accented else f"U+{ord(character):04X}"


def _latex(text: str, own: str = "–−↑↓×") -> str:
    """Escape text for LaTeX. A character for which plain pdflatex has no glyph is given as its code point."""
    return "".join(each.translate(_MATH) if each in own else _latex_character(each) for each in text)


def _latex_heading(heading: str) -> str:
    """Return the heading on several lines, so that a dozen columns fit a page."""
    words = heading.split(" ", 2 if heading.startswith("Gain over") else 1)
    lines = [" ".join(words[:-1]), *textwrap.wrap(words[-1], LONGEST_CELL // 2, break_long_words=False)]
    return rf"\shortstack[r]{{{LATEX_BREAK.join(map(_latex, lines))}}}" if lines[0] else _latex(heading)


def _latex_name(name: str, section: Section) -> str:
    """Return the name of a setting. Overrides are set as code, and a name that the user gave as text."""
    if name == MISSING:
        return _latex(name)
    lines = textwrap.wrap(name, LONGEST_CELL, break_long_words=False, break_on_hyphens=False)
    is_given = name in section.choice.names.values()
    text = LATEX_BREAK.join(_latex(line) if is_given else rf"\texttt{{{_latex(line, own='')}}}" for line in lines)
    if len(lines) > 1:
        return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{text}\end{{tabular}}"
    # After a row's \\, LaTeX would read a bracket or a star as that command's own.
    return "{}" + text if text[0] in "[*" else text


def latex(sections: Sequence[Section]) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for section in sections:
        table = table_of(section)
        lines += [
            r"\begin{table*}",
            r"\centering\small\setlength{\belowcaptionskip}{6pt}",
            rf"\caption{{{_latex(table.caption)}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join('l' if heading in NAMES else 'r' for heading in table.headings)}}}",
            r"\toprule",
            " & ".join(map(_latex_heading, table.headings)) + r" \\",
        ]
        roles = [row["role"] if row["role"] in ("reference", "method") else "plain" for row in section.rows]
        for cells, role, before in zip(table.rows, roles, [None, *roles], strict=False):
            pairs = zip(table.headings, cells, strict=True)
            texts = [_latex_name(cell, section) if heading in NAMES else _latex(cell) for heading, cell in pairs]
            lines += [r"\midrule"] * (role != before) + [" & ".join(texts) + r" \\"]
        lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table*}", ""]
    return "\n".join(lines)


def terminal(sections: Sequence[Section]) -> str:
    """Return the table, the conclusion, and last the advice, so that it is what stays on the screen."""
    parts = []
    flush = textwrap.TextWrapper(TERMINAL_WIDTH, break_long_words=False, break_on_hyphens=False)
    indented = textwrap.TextWrapper(TERMINAL_WIDTH, "  ", "    ", break_long_words=False, break_on_hyphens=False)
    for number, section in enumerate(sections, start=1):
        if len(sections) > 1:
            parts.append(f"Section {number} of {len(sections)}, against {section.title(section.reference)}")
        table, findings = table_of(section), findings_of(section)
        cells = pd.DataFrame(table.rows, columns=table.headings).set_index("Setting").rename_axis(None)
        parts += [cells.to_string(), flush.fill(table.caption), flush.fill(headline(findings, section))]
        for _, heading, group in by_verdict(findings, section):
            texts = [indented.fill(f"{each.row['title']}: {each.text}") for each in group]
            parts.append("\n".join([f"{heading}:", *texts]))
        if advice := advice_of(section):
            parts.append("\n".join(flush.fill(each.sentence) for each in advice))
    return "\n\n".join(parts).translate(_PLAIN)
