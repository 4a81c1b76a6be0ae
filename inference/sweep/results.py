"""A sweep's folder as tables."""

import functools
import math
import os
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from inference.config.overrides import key_of
from inference.errors import require
from inference.evaluation.named import NAMES
from inference.sweep.folder import Folder, Json
from inference.sweep.metrics import BY_CHUNK, COSTS, LEADING, LOWER_IS_BETTER, QUALITY, TOKENS_READ, TRAILING
from inference.sweep.setting import WITHOUT_EFFECT, is_under, lossy_groups, without

if TYPE_CHECKING:
    import pandas as pd

    from inference.sweep.scores import Scores

ROLES = ("reference", "method", "fewer steps", "window", "native")
DEFAULT_CHOICES = ("preset=none", "reuse=none", "quant=none", "vae=model")
OCCASIONAL = (
    *("name", "hidden_seconds", "cluttered", "reference_seconds", "reference_first_frame_seconds"),
    *("held_tokens", "chooses_reads", "no_baseline", "traceback"),
)
"""Results have each of these columns only if some video has a value in it."""
EQUAL_COST = 1.01
"""A setting that costs over this many times its baseline has no gain over it."""


def shown_overrides(entry: Json) -> list[str]:
    return [item for item in without(entry["overrides"], "hydra", *WITHOUT_EFFECT) if item not in DEFAULT_CHOICES]


def shared_overrides(entries: Sequence[Json]) -> list[str]:
    """Return the overrides of every reference that every other entry has too, or replaces. None of them is lossy."""
    references = [entry["overrides"] for entry in entries if entry["role"] == "reference"]
    keys = set.intersection(*(set(map(key_of, entry["overrides"])) for entry in entries))
    lossy = lossy_groups(entries[0]["overrides"])
    shared = (item for item in shown_overrides(entries[0]) if key_of(item) in keys and not is_under(item, lossy))
    return [item for item in shared if all(item in overrides for overrides in references)]


def labels_of(entries: Sequence[Json]) -> dict[str, str]:
    """Return each entry's label by its id. A label is the overrides that are not shared.

    No two entries have both the same label and the same reference.
    """
    shared = shared_overrides(entries)
    labels, seen = {}, Counter[tuple[str, str]]()
    for entry in entries:
        is_reference = entry["role"] == "reference"
        own = " ".join(item for item in shown_overrides(entry) if item not in shared)
        label = own or ("exact" if entry["compares"] else "defaults")
        scopes = [(entry["reference"], label), *([("references", label)] if is_reference else [])]
        seen.update(scopes)
        count = max(seen[scope] for scope in scopes)
        labels[entry["id"]] = label if count == 1 else f"{label} ({count})"
    return labels


def _value_of(entry: Json, key: str) -> Any:
    """The resolved value; for a config group, the choice as it was written."""
    value = entry["config"]
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    if value is not None and not isinstance(value, dict):
        return str(value) if isinstance(value, list) else value
    written = {key_of(item): item.partition("=")[2] for item in entry["overrides"]}
    return None if written.get(key) == "null" else written.get(key)


def _place(entry: Json) -> tuple[int, int]:
    steps = entry["config"]["num_inference_steps"] if entry["role"] == "fewer steps" else 0
    return ROLES.index(entry["role"]), steps


def result_order(result: Json) -> tuple[str, int, int, str]:
    """Return the key by which a setting's results are listed everywhere."""
    return result["prompt"], result["clip"] or 0, result["seed"], result["case"]


def _key_column(key: str, measured: Collection[str]) -> str:
    """Return the column of an overridden key. The length `seconds` must not be taken for the latency `seconds`."""
    return f"config.{key}" if key in (*LEADING, *COSTS, *TRAILING, *measured) else key


def _result_row(folder: Folder, entry: Json, result: Json) -> Json:
    row: Json = result | result["values"] | {"status": "failed" if result["error"] else "ok"}
    row["source"] = next(iter(result.get("files", {}).values()), None)
    row["later_prompts"] = "; ".join(f"{seconds:g} s: {text}" for seconds, text in result.get("changes", ())) or None
    for name, curve in result.get("curves", {}).items():
        row[name + BY_CHUNK] = [math.nan if value is None else value for value in curve]
    row |= {f"reference_{name}": seconds for name, seconds in (result.get("reference_times") or {}).items()}
    for column, suffix in (("video", ".mp4"), ("kept_tokens", ".png"), ("held_tokens", ".held.npz")):
        path = folder.file(entry["id"], result["case"], suffix)
        row[column] = path.relative_to(folder.root).as_posix() if path.exists() else None
    return row


def load_results(folder: str | os.PathLike[str]) -> "pd.DataFrame":
    """Return a row for each setting, prompt and seed, with the columns of results.csv. Text is as it was given."""
    import pandas as pd

    source = Folder.existing(folder)
    entries = source.entries()
    require(entries, f"{folder} holds no results yet. Run the sweep again.")
    labels = labels_of(entries)
    stored = [
        (entry, result)
        for entry in sorted(entries, key=_place)
        for result in sorted(source.results(entry["id"]), key=result_order)
    ]
    measured = {name for _, result in stored for name, value in result["values"].items() if value is not None}
    keys = {key_of(item): _key_column(key_of(item), measured) for entry in entries for item in shown_overrides(entry)}
    about = {}
    for entry in entries:
        about[entry["id"]] = {
            "setting": labels[entry["id"]],
            "role": entry["role"],
            "chooses_reads": entry.get("chooses_reads", False),
            "no_baseline": entry.get("no_baseline"),
            **{name: labels.get(entry[name]) for name in ("reference", "baseline")},
            **{column: _value_of(entry, key) for key, column in keys.items()},
        }
    rows = [_result_row(source, entry, result) | about[entry["id"]] for entry, result in stored]
    quality = [name for name in (*QUALITY, *NAMES) if name in measured or name in ("psnr", "ssim")]
    metrics = [*quality, *sorted(measured - {*quality, *COSTS}), *COSTS]
    curved = {name for _, result in stored for name in result.get("curves", ())}
    over_time = [name + BY_CHUNK for name in metrics if name in curved and name + BY_CHUNK not in metrics]
    if over_time:
        over_time.append("chunk_frames")
    if any(row["later_prompts"] for row in rows):
        over_time += ["later_prompts", "change_frames"]
    occasional = [name for name in OCCASIONAL if any(row.get(name) for row in rows)]
    columns = [*LEADING, *keys.values(), *metrics, *TRAILING, *over_time, *occasional]
    results = pd.DataFrame(rows, columns=columns)
    return results.astype({"clip": "Int64", "starved_chunks": "Int64", **dict.fromkeys(metrics, float)})


def metric_columns(results: "pd.DataFrame") -> list[str]:
    """Quality, the user's metrics, and costs."""
    columns = list(results.columns)
    return columns[columns.index("psnr") : columns.index("starved_chunks")]


def matched_cost(role: str, chooses_reads: bool = False) -> str:
    """Return the column in which a baseline of this role must cost no less than the setting that is held to it."""
    if role == "fewer steps":
        return "flops"
    return TOKENS_READ if chooses_reads else "kv_bytes_peak"


def _baseline_of(scores: "Scores", settings: dict[str, Json], label: str) -> Json:
    """Return the setting's `baseline` and `cost_ratio`, or in `no_baseline` why it has none."""
    own, found = settings[label], {"baseline": None, "cost_ratio": math.nan}
    if (baseline := own["baseline"]) not in settings:
        return found | {"no_baseline": own["no_baseline"] if isinstance(own.get("no_baseline"), str) else None}
    cost = matched_cost(settings[baseline]["role"], own.get("chooses_reads", False))
    saves = scores.ratio(own["reference"], baseline, cost) > EQUAL_COST
    if baseline != own["reference"] and not saves and scores.is_exact(baseline):
        return found | {"no_baseline": f"The plain {baseline} saves nothing here, and equals the reference."}
    return {"baseline": baseline, "cost_ratio": scores.ratio(label, baseline, cost), "no_baseline": None}


def summary_rows(scores: "Scores", metric: str, against: str | None = None) -> list[Json]:
    """Return `summarise`'s rows for the settings of one reference."""
    results, rows = scores.results, []
    facts = [name for name in ("setting", "role", "reference", "baseline", *OCCASIONAL) if name in results]
    settings = {each["setting"]: each for each in results.drop_duplicates("setting")[facts].to_dict("records")}
    failed = Counter(results["setting"][results["status"] == "failed"])
    starved = Counter(results["setting"][results["starved_chunks"].fillna(0) > 0])
    columns = metric_columns(results)
    for label, own in settings.items():
        score = scores.score(label, metric)
        row = {name: own[name] for name in ("setting", "role", "reference")}
        row |= {"pairs": scores.count(label, metric)[0], "prompts": len(score.by_prompt)}
        row |= {"failed": failed[label], "starved": starved[label]}
        row["identical"] = int(scores.identical(label, "psnr").sum())
        row |= {name: scores.score(label, name).mean for name in columns}
        row["low"], row["high"] = score.interval()
        row |= _baseline_of(scores, settings, label)
        if against:
            row |= {"baseline": against, "cost_ratio": math.nan, "no_baseline": None}
        differences = scores.differences(label, None if row["cost_ratio"] > EQUAL_COST else row["baseline"], metric)
        gain = scores.estimate(differences)
        row["gain"], (row["gain_low"], row["gain_high"]) = gain.mean, gain.interval()
        row["gain_pairs"] = sum(not math.isnan(value) for value in differences)
        row["worst_prompt"], row["worst"] = scores.worst_prompt(label, metric, -1 if metric in LOWER_IS_BETTER else 1)
        saving = scores.saving(label, own["reference"], "seconds")
        row["speed_up"], row["speed_up_low"], row["speed_up_high"] = map(math.exp, (saving.mean, *saving.interval()))
        rows.append(row)
    return rows


def summarise(results: "pd.DataFrame", metric: str = "psnr", against: str | None = None) -> "pd.DataFrame":
    """Return a row for each setting, with the mean over the prompts of every measured column.

    `pairs` counts the videos that `metric` scored, and `low` and `high` bound its mean at 95%, with the prompt as the
    unit. `gain`, `gain_low` and `gain_high` are its difference from the setting's `baseline`, or from the setting
    labelled `against`, over the `gain_pairs` prompts and seeds on which both were scored. `cost_ratio` is the setting's
    cost over its baseline's. Where that is over 1.01 there is no gain, unless `against` asks for it. Videos that are
    `identical` to the reference enter no gain in PSNR, and its mean only if there are no others.
    """
    import pandas as pd

    from inference.sweep.scores import Scores

    columns, labels = metric_columns(results), list(results["setting"].unique())
    require(metric in columns, f"metric={metric!r} was not measured. Choose from {', '.join(columns)}.")
    require(against in [None, *labels], f"against={against!r} is not a setting. Choose from {labels}.")
    sections = (Scores(rows) for _, rows in results.groupby("reference", sort=False))
    return pd.DataFrame([row for scores in sections for row in summary_rows(scores, metric, against)])


def _cell(value: object, spec: str) -> object:
    """Return a list of numbers as one text. Text that a spreadsheet would run gets an apostrophe before it."""
    if isinstance(value, list):
        value = " ".join(format(number, spec) for number in value)
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r", "'")) else value


def to_csv(table: "pd.DataFrame") -> bytes:
    """Return the results, or their summary, as the bytes of a CSV file."""
    table = table.copy()
    for column in table.select_dtypes(exclude=["number", "bool"]):
        table[column] = table[column].map(functools.partial(_cell, spec=".2f" if column == "psnr_by_chunk" else ".6g"))
    return str(table.to_csv(index=False, float_format="%.15g")).encode("utf-8-sig", errors="backslashreplace")
