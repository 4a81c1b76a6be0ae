"""Quality against cost."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from inference.sweep.results import summarise

INK, FAINT, FRONT = "#1c2330", "#e6e9ef", "#9db7f0"
STYLES = (  # role, colour, marker
    ("method", "#2456c9", "o"),
    ("fewer steps", "#b45309", "s"),
    ("window", "#0f766e", "D"),
    ("native", "#7e3fb5", "h"),
)
TITLES = (
    ("psnr", "PSNR against the reference (dB)"),
    ("recall", "Recall"),
    ("chunk_runs", "Chunk runs"),
    ("kv_bytes_peak", "KV bytes"),
    ("seconds", "Seconds"),
)
PANEL_WIDTH, PANEL_HEIGHT, LINE_HEIGHT = 5.6, 4.0, 0.19


class Panel(NamedTuple):
    quality: str
    cost: str


def panels_of(results: pd.DataFrame) -> list[Panel]:
    """The costs that the settings differ in, and seconds if that leaves room."""
    means = results.groupby("setting")[["chunk_runs", "kv_bytes_peak"]].mean()
    varying = [cost for cost in means if means[cost].max() > 1.02 * means[cost].min()]
    if not any(column == "kv" or column.startswith("kv.") for column in results):
        varying = [cost for cost in varying if cost != "kv_bytes_peak"]
    if "recall" in results and results["recall"].notna().any():
        return [Panel(quality, (varying or ["seconds"])[-1]) for quality in ("recall", "psnr")]
    return [Panel("psnr", cost) for cost in [*varying, "seconds"][:2]]


def pareto_front(summary: pd.DataFrame, panel: Panel) -> pd.DataFrame:
    """The settings, bar the reference, that no other matches in both cost and quality and beats in one."""
    rows = summary[summary["role"] != "reference"].dropna(subset=list(panel))
    merits = rows[list(panel)].to_numpy() * [1, -1]
    lead = merits[None] - merits[:, None]
    beaten = (lead >= 0).all(axis=2) & (lead > 0).any(axis=2)
    return rows[~beaten.any(axis=1)].sort_values(panel.cost)


def _scale(axes: Axes, costs: pd.Series, panel: Panel) -> None:
    if costs.min() > 0 and costs.max() > 4 * costs.min():
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    in_bytes = panel.cost == "kv_bytes_peak"
    axes.xaxis.set_major_formatter(EngFormatter("B") if in_bytes else FuncFormatter(lambda value, _: f"{value:g}"))
    if panel.quality == "recall":
        axes.set_ylim(-0.06, 1.06)
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _draw(axes: Axes, results: pd.DataFrame, panel: Panel) -> None:
    summary = summarise(results, panel.quality)
    drawn, (quality, cost) = summary.dropna(subset=list(panel)), panel
    front = pareto_front(summary, panel)
    axes.step(front[cost], front[quality], where="post", color=FRONT, linewidth=4, alpha=0.6, zorder=1)
    for role, colour, marker in STYLES:
        rows = drawn[drawn["role"] == role].sort_values(cost)
        if role in ("fewer steps", "window"):
            axes.plot(rows[cost], rows[quality], color=colour, linestyle="--", linewidth=1, zorder=2)
        axes.vlines(rows[cost], rows["low"], rows["high"], color=colour, alpha=0.35, linewidth=1.2, zorder=2)
        for number, x, y in zip(rows.index, rows[cost], rows[quality], strict=True):
            layer = 3 + (role == "method") + number / len(summary)
            axes.scatter(x, y, s=130 if marker in "sD" else 185, c=colour, marker=marker, ec="white", zorder=layer)
            axes.text(
                x,
                y,
                str(number),
                color="white",
                size=7.5,
                weight="bold",
                ha="center",
                va="center_baseline",
                zorder=layer,
            )
    for _, row in drawn[drawn["role"] == "reference"].iterrows():
        axes.axvline(row[cost], color=INK, linestyle=":", linewidth=1.2)
        if quality != "psnr":
            axes.scatter(row[cost], row[quality], s=170, c=INK, marker="*", zorder=3)
    axes.margins(0.08)
    others = drawn.loc[drawn["role"] != "reference", quality]
    if len(others):  # an interval from a few pairs can be far wider than the means' range
        (low, high), room = axes.get_ylim(), max(0.35 * float(np.ptp(others)), 3)
        axes.set_ylim(max(low, others.min() - room), min(high, others.max() + room))
    _scale(axes, drawn[cost], panel)
    axes.set_title(dict(TITLES)[quality], loc="left", size=10.5, weight="bold", color=INK)
    axes.set_xlabel(dict(TITLES)[cost], color=INK)
    axes.grid(color=FAINT)
    axes.set_axisbelow(True)
    axes.tick_params(which="both", length=0, labelsize=9)
    axes.spines[:].set_visible(False)


def _legend(results: pd.DataFrame) -> list[Line2D]:
    roles = set(results["role"])
    handles = [
        Line2D([], [], color=colour, marker=marker, linestyle="", markersize=7, label=role)
        for role, colour, marker in STYLES
        if role in roles
    ]
    handles.append(Line2D([], [], color=FRONT, linewidth=4, alpha=0.6, label="Pareto front"))
    return [*handles, Line2D([], [], color=INK, linestyle=":", label="the reference's cost")]


def _key(results: pd.DataFrame) -> list[str]:
    labels = list(results["setting"].unique())
    return [f"{number:>2}  {textwrap.shorten(label, 64)}" for number, label in enumerate(labels)]


def plot(sections: Sequence[pd.DataFrame], image_format: str, with_key: bool) -> bytes:
    """A row of panels for the results of each reference. Points are numbered in the order of `summarise`."""
    keys = [_key(results) if with_key else [] for results in sections]
    lines = [-(-len(key) // 2) for key in keys]
    heights = [PANEL_HEIGHT + LINE_HEIGHT * (count + bool(count)) for count in lines]
    figure = Figure((2 * PANEL_WIDTH, sum(heights)), layout="constrained")
    parts: Any = figure.subfigures(len(sections), height_ratios=heights, squeeze=False)
    for part, results, key, count, height in zip(parts[:, 0], sections, keys, lines, heights, strict=True):
        if key:
            part, below = part.subfigures(2, height_ratios=[PANEL_HEIGHT, height - PANEL_HEIGHT])
            for x, half in ((0.03, key[:count]), (0.53, key[count:])):
                below.text(
                    x, 0.95, "\n".join(half), family="monospace", size=9, va="top", linespacing=1.4, parse_math=False
                )
        panels = panels_of(results)
        for axes, panel in zip(part.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            _draw(axes, results, panel)
        part.legend(handles=_legend(results), loc="outside lower center", ncols=6, frameon=False, fontsize=9)
    figure.savefig(data := io.BytesIO(), format=image_format, dpi=130)
    return data.getvalue()
