"""The data that the page's player is given on each setting and each video."""

import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from inference.sweep.folder import Folder, Json
from inference.sweep.report.commands import case_command, setting_arguments
from inference.sweep.report.section import Section
from inference.sweep.results import result_order


def _settings(sections: Sequence[Section]) -> dict[str, Json]:
    settings = {}
    for section in sections:
        for row in section.rows:
            entry = section.entries[row["setting"]]
            settings[row["id"]] = {
                "label": row["title"],
                "role": row["role"],
                "reference": entry["reference"],
                "compares": section.compares,
                "metric": section.metric.name,
                "baseline": entry["baseline"] if row["baseline"] else None,
                "arguments": setting_arguments(entry),
                "fps": float(entry["config"]["fps"]),
                "frames": entry["config"]["num_frames"],
            }
    return settings


def _curves(result: Json, chunks: list[int], section: Section, is_reference: bool) -> dict[str, str]:
    """Return each curve as text, so that the page parses few. PSNR has a value a frame, and the others one a chunk."""
    curves = {}
    if "psnr_by_chunk" in result and not is_reference:
        by_frame = result.get("psnr_by_frame") or np.repeat(result["psnr_by_chunk"], chunks)
        curves["psnr"] = " ".join(f"{value:.1f}" for value in by_frame)
    for column in section.curved:
        curve = result.get("curves", {}).get(column.name, ())
        if len(curve) > 1 and not (is_reference and column.compares):
            curves[column.name] = " ".join("NaN" if value is None else f"{value:.4g}" for value in curve)
    return curves


def _video(folder: Folder, section: Section, entry: Json, result: Json) -> Json:
    chunks, values = result.get("chunk_frames", []), result["values"]
    is_reference, score = entry["role"] == "reference", values.get(section.metric.name)
    scores = [
        f"{column.title} {column.amount(values[column.name])}"
        for column in section.qualities[:2]
        if values.get(column.name) is not None and not (is_reference and column.compares)
    ]
    problem = result["error"] or ""
    if not problem and result.get("starved_chunks"):
        problem = "Some chunks were left partly noise."
    texts = [text for _, text in result.get("changes", ())]
    return {
        "merit": None if score is None else section.metric.sign * score,
        "scores": ", ".join(scores),
        "chunks": chunks,
        "curves": _curves(result, chunks, section, is_reference),
        "perFrame": "psnr_by_frame" in result,
        "changes": list(zip(result.get("change_frames", ()), texts, strict=False)),
        "kept": folder.file(entry["id"], result["case"], ".png").exists(),
        "problem": problem,
    }


def _cases(folder: Folder, sections: Sequence[Section]) -> dict[str, Json]:
    """Return each prompt and seed with its videos by setting, in the order of the results, which breaks ties."""
    found = [
        (section, entry, result)
        for section in sections
        for label, entry in section.entries.items()
        if label in section.scores.labels
        for result in folder.results(entry["id"])
    ]
    cases: dict[str, Json] = {}
    commands: dict[tuple[object, ...], str] = {}
    for section, entry, result in sorted(found, key=lambda each: result_order(each[2])):
        name, config = result["case"], entry["config"]
        # Most settings share a case's command, and a recall clip's is slow to make.
        facts = name, config["fps"], config["num_frames"], config.get("strength"), str(result.get("changes"))
        if facts not in commands:
            commands[facts] = case_command(folder, result, config)
        if name not in cases:
            cases[name] = {key: result[key] for key in ("prompt", "seed", "clip")}
            cases[name] |= {"name": section.case_names[name], "command": commands[facts], "videos": {}}
            cases[name]["overrides"] = shlex.join(result.get("overrides", ()))
            cases[name]["source"] = next(iter(result.get("files", {}).values()), None)
        video = cases[name]["videos"][entry["id"]] = _video(folder, section, entry, result)
        if commands[facts] != cases[name]["command"]:  # prompts that take turns change later in a longer video
            video["command"] = commands[facts]
    return cases


def player_data(folder: Folder, sections: Sequence[Section]) -> dict[str, Any]:
    """Return the JSON that the page holds. Its maps are lists of pairs, which keep their order."""
    columns = {column.name: column for section in sections for column in section.qualities}
    metrics = {
        name: {"title": each.title, "unit": each.unit, "isShare": each.is_share} for name, each in columns.items()
    }
    return {
        "settings": list(_settings(sections).items()),
        "cases": list(_cases(folder, sections).items()),
        "metrics": list(metrics.items()),
    }
