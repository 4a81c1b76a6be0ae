"""report.html: one file, with no network, that reads the videos beside it."""

import itertools
import math
from collections.abc import Sequence
from importlib import resources
from typing import Any
from urllib.parse import urlencode

import jinja2
import numpy as np
import pandas as pd

from inference.evaluation.metrics import PSNR_CAP
from inference.support.version import VERSION
from inference.sweep.earlier import chunk_frames
from inference.sweep.folder import Folder
from inference.sweep.metrics import COSTS
from inference.sweep.report.columns import SPEED_UP, column_named
from inference.sweep.report.commands import case_command, setting_arguments
from inference.sweep.report.findings import VERDICTS, counted, findings_of, headline, verdict_of
from inference.sweep.report.plots import can_plot, inline_plot
from inference.sweep.report.section import Row, Section
from inference.sweep.results import EQUAL_COST, shared_overrides

FAILURES_SHOWN = 200


def _by_chunk(section: Section) -> list[tuple[Row, list[tuple[float, float]]]]:
    """Each setting's mean PSNR for each chunk, with a shade from 0 at the section's best to 1 at its worst."""
    means = []
    for row in section.rows:
        measured = section.videos[row["setting"]]["psnr_by_chunk"].dropna()
        if len(measured) and row["role"] != "reference":
            means.append((row, pd.DataFrame(list(measured)).mean().to_numpy()))
    inexact = [value for _, values in means for value in values if value < PSNR_CAP] or [0.0]
    best, spread = max(inexact), max(float(np.ptp(inexact)), 1.0)
    return [(row, [(value, max(0, (best - value) / spread)) for value in values]) for row, values in means]


def _settings(sections: Sequence[Section]) -> dict[str, Any]:
    settings = {}
    for section in sections:
        for row in section.rows:
            entry = section.entries[row["setting"]]
            settings[row["id"]] = {
                "label": row["setting"],
                "role": row["role"],
                "reference": entry["reference"],
                "baseline": entry["baseline"] if row["baseline"] else None,
                "arguments": setting_arguments(entry),
                "fps": float(entry["config"]["fps"]),
                "frames": entry["config"]["num_frames"],
            }
    return settings


def _cases(folder: Folder, sections: Sequence[Section]) -> dict[str, Any]:
    """For each prompt and seed, its videos by setting. Per-frame PSNRs are text, so that the page parses few."""
    cases: dict[str, Any] = {}
    for section in sections:
        shown = section.qualities[:2]
        for label, entry in section.entries.items():
            for result in folder.results(entry["id"]) if label in section.videos else ():
                if (name := result["case"]) not in cases:
                    cases[name] = {key: result[key] for key in ("prompt", "seed", "clip")} | {"videos": {}}
                    cases[name]["command"] = case_command(folder, result, entry["config"])
                    cases[name]["source"] = next(iter(result.get("files", {}).values()), None)
                chunks, values = chunk_frames(entry, result), result["values"]
                by_frame = result.get("psnr_by_frame") or np.repeat(result.get("psnr_by_chunk", 0), chunks or 0)
                is_reference, score = entry["role"] == "reference", values.get(section.metric.name)
                cases[name]["videos"][entry["id"]] = {
                    "merit": None if score is None else round(section.metric.sign * score, 5),
                    "scores": ", ".join(
                        f"{column.title} {column.amount(values[column.name])}"
                        for column in shown
                        if values.get(column.name) is not None and not (is_reference and column.compares)
                    ),
                    "chunks": chunks,
                    "psnr": " ".join(f"{value:.1f}" for value in by_frame),
                    "perFrame": "psnr_by_frame" in result,
                    "kept": folder.file(entry["id"], name, ".png").exists(),
                    "problem": result["error"]
                    or ("Some chunks were left partly noise." if result.get("starved_chunks") else ""),
                }
    return cases


def _watch(row: Row) -> str:
    """The address of the setting's worst video."""
    worst = {} if row["worst_video"] is None else {"case": row["worst_video"]["case"]}
    return "#" + urlencode({"setting": row["id"], **worst})


def _section(section: Section) -> dict[str, Any]:
    findings = findings_of(section)
    return {
        "section": section,
        "headline": headline(findings, section.metric),
        "findings": [
            (verdict, list(group)) for verdict, group in itertools.groupby(findings, lambda each: each.verdict)
        ],
        "plots": [(cost, inline_plot(section, cost)) for cost in section.costs if can_plot(section)],
        "by_chunk": _by_chunk(section),
    }


def page(folder: Folder, sections: Sequence[Section]) -> str:
    files = resources.files("inference.sweep.report")
    html, css, *scripts = (
        files.joinpath(name).read_text("utf-8")
        for name in ("page.html", "page.css", "clip.js", "player.js", "table.js")
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"counted": counted, "watch": _watch, "verdict": verdict_of}
    environment.tests["known"] = lambda value: value is not None and math.isfinite(value)
    results = pd.concat([section.results for section in sections])
    entries, failed = folder.entries(), results[results["status"] == "failed"]
    costs = {name: column_named(name) for name in COSTS} | {"speed_up": SPEED_UP}
    qualities = {column.name: column for section in sections for column in section.qualities}
    return environment.from_string(html).render(
        css=css,
        script="\n".join(scripts),
        name=folder.root.name,
        version=VERSION,
        models=list(dict.fromkeys(entry["config"]["model"]["name"] for entry in entries)),
        shared=shared_overrides(entries),
        videos=len(results),
        roles=set(results["role"]),
        failed=len(failed),
        failures=failed[:FAILURES_SHOWN].astype(object).where(failed.notna(), None).to_dict("records"),
        parts=[_section(section) for section in sections],
        verdicts=VERDICTS,
        equal_cost=EQUAL_COST,
        costs=costs,
        columns=[*qualities.values(), *costs.values()],
        data={"settings": list(_settings(sections).items()), "cases": list(_cases(folder, sections).items())},
    )
