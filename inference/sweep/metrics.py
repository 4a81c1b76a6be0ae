"""The columns of a result, and the metrics that users add to them."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from hydra.utils import get_object

from inference.core.settings import Settings
from inference.errors import InputError, refusing, require
from inference.evaluation.named import NAMES, WITH_REFERENCE, load_named

TOKENS_READ = "kv_tokens_read_peak"
QUALITY = ("psnr", "ssim", "following", "recall")
TIMES = ("seconds", "first_frame_seconds")
COSTS = (
    *("chunk_runs", "flops", *TIMES),
    *("kv_bytes_peak", "kv_bytes_in_flight_peak", TOKENS_READ, "peak_memory_bytes"),
)
LEADING = ("setting", "role", "reference", "baseline", "prompt", "seed", "clip", "source", "status")
TRAILING = ("starved_chunks", "psnr_by_chunk", "video", "kept_tokens", "case", "error")
SUMMARY = (
    *("pairs", "failed", "starved", "low", "high", "worst", "worst_prompt"),
    *("gain", "gain_low", "gain_high", "gain_pairs", "cost_ratio", "chooses_reads"),
    *("prompts", "identical", "speed_up", "speed_up_low", "speed_up_high", "name", "title", "common", "verdict"),
    *("id", "videos", "shares", "hidden_seconds", "cluttered", "reference_seconds", "held_tokens"),
    *("no_baseline", "traceback"),
)
LOWER_IS_BETTER = ("lpips", "drift", "colour_shift", *COSTS)
COMPARING = ("psnr", "ssim", *WITH_REFERENCE)
"""These measure nearness to the reference's frames."""
STANDALONE = ("colour_shift", "sharpness_ratio", "motion")
"""`reference=none` always measures these. Without motion, a frozen video would pass for the steadiest."""
BY_CHUNK = "_by_chunk"
"""A metric's curve has the column of its name with this ending."""
TIMING = ("later_prompts", "chunk_frames", "change_frames")
"""These columns say when things happen in a video. Results have them only if they have timed prompts or curves."""


class Metric(NamedTuple):
    """A further metric that a sweep was given."""

    function: Callable[..., Any]
    """A built-in one makes a meter for one video. A user's takes (frames, reference, prompt) and perhaps `chunks`."""
    is_built_in: bool


Metrics = dict[str, Metric]


def column_of(name: str) -> str:
    return name.rpartition(".")[2]


def with_standalone(names: Sequence[str]) -> tuple[str, ...]:
    """Return the metrics of a sweep that has no reference. One that needs a reference is refused."""
    for name in names:
        require(name not in COMPARING, f"--metric {name} needs a reference. Leave it out, or leave out reference=none.")
    return tuple(dict.fromkeys([*STANDALONE, *names]))


def takes_chunks(function: Callable[..., Any]) -> bool:
    return "chunks" in list(inspect.signature(function).parameters)[3:]


def _load_function(name: str) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = get_object(name)
    except (ImportError, ValueError) as error:
        raise InputError(
            f"Cannot import --metric {name}: {error.__cause__ or error}. "
            f"Give {', '.join(NAMES)}, or module.function on PYTHONPATH."
        ) from error
    with refusing(f"--metric {name} must be a function of (frames, reference, prompt).", TypeError, ValueError):
        further = {"chunks": ()} if takes_chunks(function) else {}
        inspect.signature(function).bind("frames", "reference", "prompt", **further)
    return function


def load_metrics(names: Sequence[str]) -> Metrics:
    """Load built-in metrics by their names, and users' own by their dotted paths. Each is under its column."""
    taken = {*QUALITY, *COSTS, *LEADING, *TRAILING, *SUMMARY, *TIMING, "preset"}
    taken |= {key.name for key in fields(Settings)}
    metrics = {}
    for name in names:
        column, is_built_in = column_of(name), name in NAMES
        require(name not in QUALITY, f"{name} is measured wherever it applies. Leave out --metric {name}.")
        require(column not in taken, f"--metric {name} would be a second column called {column}. Rename the function.")
        taken.add(column)
        metrics[column] = Metric(load_named(name) if is_built_in else _load_function(name), is_built_in)
    return metrics
