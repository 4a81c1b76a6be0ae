"""The summary as Markdown, as LaTeX and for a terminal."""

import itertools
import math
import re
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from inference.sweep.report.advice import advice_of
from inference.sweep.report.columns import MISSING, SPEED_UP, Column, column_named
from inference.sweep.report.findings import VERDICTS, counted, findings_of, headline
from inference.sweep.report.section import Row, Section
from inference.sweep.units import scale_of

TERMINAL_WIDTH = 110
_PLAIN = str.maketrans({"–": "-", "−": "-", "“": '"', "”": '"', "…": "...", "↑": " ", "↓": " ", "×": "x"})
_MATH = str.maketrans({"–": "--", "−": "$-$", "↑": r"$\uparrow$", "↓": r"$\downarrow$", "×": r"$\times$"})


class Table(NamedTuple):
    """Text that is not yet escaped. A row's first cell is its setting's label."""

    headings: list[str]
    rows: list[list[str]]
    caption: str


def _quality(row: Row, column: Column) -> str:
    if column.compares and row["role"] == "reference":
        return MISSING
    count = row["counts"][column.name]
    return column.number(row[column.name]) + (f" (n={count})" if 0 < count < row["videos"] else "")


def _gain(row: Row, metric: Column) -> str:
    gain, low, high = (metric.number(row[key], signed=True) for key in ("gain", "gain_low", "gain_high"))
    return gain if math.isnan(row["gain_low"]) else f"{gain} [{low}, {high}]"


def _cost(rows: Sequence[Row], column: Column) -> list[str]:
    """Return a cost column's heading and cells, all in one unit."""
    values = [row[column.name] for row in rows]
    if not column.is_large:
        times = "×" * (column is SPEED_UP)
        return [column.heading, *(MISSING if math.isnan(x) else column.number(x) + times for x in values)]
    scale, prefix = scale_of(max((x for x in values if x > 0), default=0))
    heading = f"{prefix}FLOPs" if column.unit == "FLOPs" else f"{column.title.removesuffix(' bytes')} ({prefix}B)"
    return [heading, *(MISSING if math.isnan(x) else f"{x / scale:#.3g}".rstrip(".") for x in values)]


def table_of(section: Section) -> Table:
    rows, metric = section.rows, section.metric
    names = dict.fromkeys(["seconds", "kv_bytes_peak", *(cost.name for cost in section.costs if cost.name != "flops")])
    columns = [["Setting", *(row["setting"] for row in rows)]]
    columns += [_cost(rows, cost) for cost in (column_named("flops"), SPEED_UP, *map(column_named, names))]
    for column in section.qualities:
        arrow = " ↓" if column.lower_is_better else " ↑" if column.compares or column.is_share else ""
        columns.append([column.heading + arrow, *(_quality(row, column) for row in rows)])
    caption = (
        f"Means over {'up to ' * section.uneven}{counted(max(row['videos'] for row in rows), 'pair')} of prompt "
        f"and seed on {section.entries[section.reference]['config']['model']['name']}, against the first row."
    )
    if any(row["gain_pairs"] for row in rows):
        columns.append(["Gain", *(_gain(row, metric) for row in rows)])
        caption += f" Gain is the paired difference in {metric.title} from a plain baseline of no less cost,"
        caption += " with its 95% interval."
    headings, *cells = map(list, zip(*columns, strict=True))
    return Table(headings, cells, caption)


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", " ".join(text.split()))


def markdown(sections: Sequence[Section]) -> str:
    lines = []
    for section in sections:
        table, findings = table_of(section), findings_of(section)
        lines += [
            f"## Against {_markdown(section.reference)}",
            "",
            f"**{_markdown(headline(findings, section))}**",
        ]
        for advice in advice_of(section):
            lines += ["", _markdown(advice.sentence)]
        for verdict, group in itertools.groupby(findings, lambda finding: finding.verdict):
            lines += ["", f"{VERDICTS[verdict]}:", ""]
            lines += [f"- **{_markdown(each.row['setting'])}**: {_markdown(each.text)}" for each in group]
        headings, *rows = (f"| {' | '.join(map(_markdown, row))} |" for row in (table.headings, *table.rows))
        lines += [
            "",
            headings,
            "|---" + "|--:" * (len(table.headings) - 1) + "|",
            *rows,
            "",
            _markdown(table.caption),
            "",
        ]
    return "\n".join(lines)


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
    """On two lines, so that a dozen columns fit a page."""
    title, _, rest = heading.partition(" ")
    return rf"\shortstack[r]{{{_latex(title)}\\{{}}{_latex(rest)}}}" if rest else _latex(title)


def latex(sections: Sequence[Section]) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for section in sections:
        table = table_of(section)
        lines += [
            r"\begin{table*}",
            r"\centering\small\setlength{\belowcaptionskip}{6pt}",
            rf"\caption{{{_latex(table.caption)}}}",
        ]
        lines += [
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(table.headings) - 1)}}}",
        ]
        lines += [r"\toprule", " & ".join(map(_latex_heading, table.headings)) + r" \\"]
        roles = [row["role"] if row["role"] in ("reference", "method") else "plain" for row in section.rows]
        for (label, *cells), role, before in zip(table.rows, roles, [None, *roles], strict=False):
            lines += [r"\midrule"] * (role != before)
            lines.append(" & ".join([rf"\texttt{{{_latex(label, own='')}}}", *map(_latex, cells)]) + r" \\")
        lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table*}", ""]
    return "\n".join(lines)


def terminal(sections: Sequence[Section]) -> str:
    """Return the table, the conclusion, and last the advice, so that it is what stays on the screen."""
    parts = []
    flush = textwrap.TextWrapper(TERMINAL_WIDTH, break_long_words=False, break_on_hyphens=False)
    indented = textwrap.TextWrapper(TERMINAL_WIDTH, "  ", "    ", break_long_words=False, break_on_hyphens=False)
    for number, section in enumerate(sections, start=1):
        if len(sections) > 1:
            parts.append(f"Section {number} of {len(sections)}, against {section.reference}")
        table, findings = table_of(section), findings_of(section)
        cells = pd.DataFrame(table.rows, columns=table.headings).set_index("Setting").rename_axis(None)
        parts += [cells.to_string(), flush.fill(headline(findings, section))]
        for verdict, group in itertools.groupby(findings, lambda finding: finding.verdict):
            texts = [indented.fill(f"{each.row['setting']}: {each.text}") for each in group]
            parts.append("\n".join([f"{VERDICTS[verdict]}:", *texts]))
        if advice := advice_of(section):
            parts.append("\n".join(flush.fill(each.sentence) for each in advice))
    return "\n\n".join(parts).translate(_PLAIN)
