"""The columns of a result, and the metrics that users add to them."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from hydra.utils import get_object

from inference.core.settings import Settings
from inference.errors import InputError, require
from inference.evaluation.named import NAMES, WITHOUT_REFERENCE, load_named

Metric = Callable[[Any, Any, str], float | None]
"""(frames, the reference's frames, the prompt) -> a number, or None where it does not apply."""

QUALITY = ("psnr", "ssim", "following", "recall")
COSTS = (
    *("chunk_runs", "flops", "seconds", "first_frame_seconds"),
    *("kv_bytes_peak", "kv_bytes_in_flight_peak", "peak_memory_bytes"),
)
LEADING = ("setting", "role", "reference", "baseline", "prompt", "seed", "clip", "source", "status")
TRAILING = ("starved_chunks", "psnr_by_chunk", "video", "kept_tokens", "case", "error")
SUMMARY = (
    *("pairs", "failed", "starved", "low", "high", "worst", "worst_prompt"),
    *("gain", "gain_low", "gain_high", "gain_pairs", "cost_ratio"),
)
LOWER_IS_BETTER = ("lpips", "drift", *COSTS)


def column_of(name: str) -> str:
    return name.rpartition(".")[2]


def _named(name: str) -> Metric:
    function, clips = load_named(name), 1 if name in WITHOUT_REFERENCE else 2
    return lambda frames, reference, prompt: function(*(frames, reference)[:clips])


def load_metrics(names: Sequence[str]) -> dict[str, Metric]:
    """By column, from built-in names and dotted ones."""
    taken = {*QUALITY, *COSTS, *LEADING, *TRAILING, *SUMMARY, "preset", *(field.name for field in fields(Settings))}
    metrics: dict[str, Metric] = {}
    for name in names:
        column = column_of(name)
        require(name not in QUALITY, f"{name} is measured wherever it applies. Leave out --metric {name}.")
        require(
            column not in taken and column not in metrics,
            f"--metric {name} would be a second column called {column}. Rename the function.",
        )
        if name in NAMES:
            metrics[column] = _named(name)
            continue
        try:
            metrics[column] = get_object(name)
        except (ImportError, ValueError) as error:
            raise InputError(
                f"Cannot import --metric {name}. Give {', '.join(NAMES)}, or module.function on PYTHONPATH."
            ) from error
        try:
            inspect.signature(metrics[column]).bind("frames", "reference", "prompt")
        except TypeError as error:
            raise InputError(f"--metric {name} must be a function of (frames, reference, prompt).") from error
    return metrics
