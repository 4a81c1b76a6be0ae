"""results.csv, the plot and report.html, from all that a sweep's folder holds."""

import base64
import json
import math
from importlib import resources
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from matplotlib.ticker import EngFormatter

from inference.core.version import VERSION
from inference.evaluation.metrics import PSNR_CAP
from inference.sweep.folder import CSV, PLOT, REPORT, Folder, write_file
from inference.sweep.metrics import COSTS, QUALITY
from inference.sweep.plots import panels_of, pareto_front, plot
from inference.sweep.results import CASE, load_results, metric_columns, shared_overrides, summarise, to_csv

FAILURES_SHOWN = 200


def _number(value: float, spec: str) -> str:
    return "–" if pd.isna(value) else format(value, spec).replace("-", "−")


def _size(value: float, unit: str = "B") -> str:
    return "–" if pd.isna(value) else str(EngFormatter(unit)(float(f"{value:.3g}")))


def _records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """With None for what is missing."""
    return list(json.loads(table.to_json(orient="records")))


def _by_chunk(results: pd.DataFrame) -> list[dict[str, Any]]:
    """Each setting's mean PSNR for each chunk, with a shade from 0 at the section's best to 1 at its worst."""
    means = {}
    for number, (label, rows) in enumerate(results.groupby("setting", sort=False)):
        measured = rows["psnr_by_chunk"].dropna()
        if len(measured) and rows["role"].iloc[0] != "reference":
            means[number, label, rows["role"].iloc[0]] = pd.DataFrame(list(measured)).mean().to_numpy()
    inexact = [value for row in means.values() for value in row if value < PSNR_CAP] or [0.0]
    best, spread = max(inexact), max(float(np.ptp(inexact)), 1.0)
    return [
        {"number": number, "setting": label, "role": role, "cells": [(x, max(0, (best - x) / spread)) for x in row]}
        for (number, label, role), row in means.items()
    ]


def _viewer(results: pd.DataFrame) -> dict[str, Any]:
    """For the page's script: the settings, and for each case its videos. The worst case is first."""
    settings = results.drop_duplicates("setting")
    numbers = {label: number for number, label in enumerate(settings["setting"])}
    shown = ["psnr", "recall", "starved_chunks", "video", "kept_tokens", "error"]
    cases = []
    for _, rows in results.groupby(CASE, dropna=False, sort=False):
        case = _records(rows[CASE][:1])[0]
        mean = rows.loc[rows["role"] != "reference", "psnr"].mean()
        videos = _records(rows.reindex(columns=shown).assign(number=rows["setting"].map(numbers)))
        cases.append(case | {"psnr": None if pd.isna(mean) else mean, "videos": videos})
    cases.sort(key=lambda case: math.inf if case["psnr"] is None else case["psnr"])
    return {"settings": _records(settings[["setting", "role"]]), "cases": cases}


def _section(results: pd.DataFrame) -> dict[str, Any]:
    summary, panel = summarise(results), panels_of(results)[0]
    measured = [name for name in metric_columns(results) if results[name].notna().any()]
    numbers = {label: number for number, label in enumerate(summary["setting"])}
    rows = summary.assign(
        front=summary.index.isin(pareto_front(summary, panel).index),
        fewer_runs=summary.loc[summary["role"] == "reference", "chunk_runs"].mean() / summary["chunk_runs"],
        baseline_number=summary["baseline"].map(numbers),
    )
    pairs = summary.loc[summary["pairs"] > 0, "pairs"]
    return {
        "reference": results["reference"].iloc[0],
        "rows": rows.to_dict("records"),
        "recall": summarise(results, "recall").to_dict("records") if "recall" in measured else None,
        "following": "following" in measured,
        "own_metrics": [name for name in measured if name not in (*QUALITY, *COSTS)],
        "pairs": int(summary["pairs"].max()),
        "uneven": pairs.nunique() > 1,
        "plot": base64.b64encode(plot([results], "svg", with_key=False)).decode() if len(pairs) else None,
        "by_chunk": _by_chunk(results),
        "has_kept": bool(results["kept_tokens"].notna().any()),
        "viewer": _viewer(results),
    }


def _page(folder: Folder, results: pd.DataFrame, sections: list[pd.DataFrame]) -> str:
    files = resources.files("inference.sweep")
    html, css, script = (files.joinpath(f"report.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"number": _number, "size": _size}
    environment.tests["known"] = pd.notna
    entries, failed = folder.entries(), results[results["status"] == "failed"]
    return environment.from_string(html).render(
        css=css,
        script=script,
        name=folder.root.name,
        version=VERSION,
        models=list(dict.fromkeys(entry["config"]["model"]["name"] for entry in entries)),
        shared=shared_overrides(entries),
        videos=len(results),
        failed=len(failed),
        failures=_records(failed[["setting", *CASE, "error"]][:FAILURES_SHOWN]),
        sections=[_section(section) for section in sections],
    )


def _brief(results: pd.DataFrame) -> str:
    """The summary for a terminal."""
    summary = summarise(results)
    table = summary[["role", "pairs"]].assign(
        runs=summary["chunk_runs"].map(lambda value: _number(value, ".0f")),
        seconds=summary["seconds"].map(lambda value: _number(value, ".2f")),
        KV=summary["kv_bytes_peak"].map(_size),
        PSNR=summary["psnr"].where(summary["role"] != "reference").map(lambda value: _number(value, ".1f")),
    )
    for name in ("following", "recall"):
        if name in summary and summary[name].notna().any():
            table[name] = summary[name].map(lambda value: _number(value, ".0%"))
    table = table.join(summary[[name for name in ("starved", "failed") if summary[name].any()]])
    return str(table.set_axis(list(summary["setting"])).to_string()).replace("–", "-")


def write_outputs(folder: Folder) -> str:
    """Returns a short table."""
    results = load_results(folder.root)
    write_file(folder.root / CSV, to_csv(results))
    sections = [section for _, section in results.groupby("reference", sort=False)]
    if measured := [section for section in sections if section["psnr"].notna().any()]:
        write_file(folder.root / PLOT, plot(measured, "png", with_key=True))
    write_file(folder.root / REPORT, _page(folder, results, sections).encode(errors="backslashreplace"))
    return "\n\n".join(map(_brief, sections))
