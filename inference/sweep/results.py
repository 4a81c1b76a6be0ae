"""A sweep's folder as tables."""

import functools
import math
import os
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from inference.errors import require
from inference.evaluation.named import NAMES
from inference.sweep.folder import Folder, Json
from inference.sweep.metrics import BY_CHUNK, COSTS, LEADING, LOWER_IS_BETTER, QUALITY, TOKENS_READ, TRAILING
from inference.sweep.setting import WITHOUT_EFFECT, is_under, key_of, lossy_groups, without

if TYPE_CHECKING:
    import pandas as pd

CASE = ["prompt", "seed", "clip"]
ROLES = ("reference", "method", "fewer steps", "window", "native")
DEFAULT_CHOICES = ("preset=none", "reuse=none", "quant=none", "vae=model")
EQUAL_COST = 1.01
"""A setting that costs over this many times its baseline has no gain over it."""


def compares(entry: Json) -> bool:
    """Return whether the entry's videos were compared with a reference, as all were in earlier releases."""
    return bool(entry.get("compares", True))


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
        label = " ".join(item for item in shown_overrides(entry) if item not in shared)
        if not label:
            label = "exact" if compares(entry) else "defaults"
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
    for column, suffix in (("video", ".mp4"), ("kept_tokens", ".png")):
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
    columns = [*LEADING, *keys.values(), *metrics, *TRAILING, *over_time]
    if any(row["chooses_reads"] for row in rows):
        columns.append("chooses_reads")
    results = pd.DataFrame(rows, columns=columns)
    return results.astype({"clip": "Int64", "starved_chunks": "Int64", **dict.fromkeys(metrics, float)})


def metric_columns(results: "pd.DataFrame") -> list[str]:
    """Quality, the user's metrics, and costs."""
    columns = list(results.columns)
    return columns[columns.index("psnr") : columns.index("starved_chunks")]


def interval(values: "pd.Series") -> tuple[float, float, float]:
    """Return the mean of the known values, and the ends of its 95% interval."""
    from inference.evaluation.metrics import paired_interval

    return paired_interval(values.dropna()) if values.notna().any() else (math.nan,) * 3


def paired(rows: "pd.DataFrame", others: "pd.DataFrame", column: str) -> "pd.DataFrame":
    """`own` and `other` values of the column, for each prompt and seed on which both have one."""
    keys = ["case"] if "case" in rows else CASE
    own, other = (side[[*keys, column]].dropna(subset=column) for side in (rows, others))
    return own.rename(columns={column: "own"}).merge(other.rename(columns={column: "other"}), on=keys)


def ratio(rows: "pd.DataFrame", others: "pd.DataFrame", column: str) -> float:
    """Return the ratio of the column's means, over the prompts and seeds that both have."""
    own, other = paired(rows, others, column)[["own", "other"]].sum()
    return float(own / other) if other else math.inf if own else math.nan


def matched_cost(role: str, chooses_reads: bool = False) -> str:
    """Return the column in which a baseline of this role must cost no less than the setting that is held to it."""
    if role == "fewer steps":
        return "flops"
    return TOKENS_READ if chooses_reads else "kv_bytes_peak"


def summarise(results: "pd.DataFrame", metric: str = "psnr", against: str | None = None) -> "pd.DataFrame":
    """A row for each setting, with the mean of every measured column.

    `pairs` counts the videos that `metric` scored, and `low` and `high` bound its mean at 95%. `gain`, `gain_low`
    and `gain_high` are its difference from the setting's `baseline`, or from the setting labelled `against`, over
    the `gain_pairs` prompts and seeds on which both were scored. `cost_ratio` is the setting's cost over its
    baseline's. Where that is over 1.01 there is no gain, unless `against` asks for it.
    """
    import pandas as pd

    columns, labels = metric_columns(results), list(results["setting"].unique())
    require(metric in columns, f"metric={metric!r} was not measured. Choose from {', '.join(columns)}.")
    require(against in [None, *labels], f"against={against!r} is not a setting. Choose from {labels}.")
    groups = dict(iter(results.groupby(["reference", "setting"], sort=False)))
    summary = []
    for (reference, label), rows in groups.items():
        row = {"setting": label, "role": rows["role"].iloc[0], "reference": reference}
        row |= {"pairs": int(rows[metric].count()), "failed": int((rows["status"] == "failed").sum())}
        row |= {"starved": int((rows["starved_chunks"] > 0).sum()), **rows[columns].mean()}
        _, row["low"], row["high"] = interval(rows[metric])
        row["baseline"] = against or rows["baseline"].iloc[0]
        others = groups.get((reference, row["baseline"]), rows[:0])
        cost = None
        if len(others) and not against:
            cost = matched_cost(others["role"].iloc[0], "chooses_reads" in rows and rows["chooses_reads"].any())
        row["cost_ratio"] = ratio(rows, others, cost) if cost and cost in rows else math.nan
        pairs = paired(rows, others[:0] if row["cost_ratio"] > EQUAL_COST else others, metric)
        row["gain"], row["gain_low"], row["gain_high"] = interval(pairs["own"] - pairs["other"])
        row["gain_pairs"] = len(pairs)
        by_prompt = rows.groupby("prompt")[metric].mean().dropna().sort_values(ascending=metric not in LOWER_IS_BETTER)
        row["worst_prompt"], row["worst"] = next(iter(by_prompt.items()), (None, math.nan))
        summary.append(row)
    return pd.DataFrame(summary)


def _inert(cell: object) -> object:
    """Spreadsheets run a cell that starts like a formula. An apostrophe before it makes it text."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r", "'")) else cell


def _spaced(cell: object, spec: str) -> object:
    """Return a list of numbers as one text, and any other cell as it is."""
    return " ".join(format(number, spec) for number in cell) if isinstance(cell, list) else cell


def to_csv(table: "pd.DataFrame") -> bytes:
    """Return the results, or their summary, as the bytes of a CSV file."""
    table = table.copy()
    for column in table.columns[table.dtypes == "object"]:
        spec = ".2f" if column == "psnr_by_chunk" else ".6g"
        table[column] = table[column].map(functools.partial(_spaced, spec=spec)).astype(object)
    table = table.astype(object).map(_inert).astype(table.dtypes.to_dict())
    return str(table.to_csv(index=False, float_format="%.15g")).encode("utf-8-sig", errors="backslashreplace")
