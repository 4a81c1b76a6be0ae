"""MAGI-1's JSON config and FlowCache's settings, translated into overrides."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from inference.config.compose import quoted
from inference.config.settings import SamplerSettings, require
from inference.errors import InputError
from inference.model.shape import TIME_FACTOR, DitShape


def read_magi_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of its three sections, together."""
    try:
        config = json.loads(Path(path).read_bytes())
        return {**config["model_config"], **config["runtime_config"], **config["engine_config"]}
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as JSON: {error}. Give a MAGI-1 config file.") from error
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} lacks model_config, runtime_config or engine_config. Give a MAGI-1 config."
        ) from error


def _override(key: str, value: Any) -> str:
    return f"{key}={quoted(value) if isinstance(value, str) else json.dumps(value)}"


def _folder(location: str, config: Path) -> str:
    """Upstream reads a relative path from the working folder; failing that, it is looked for around the config."""
    candidates = (base / location for base in (Path.cwd(), *config.resolve().parents))
    return str(next((path for path in candidates if path.exists()), location))


def _model(config: Mapping[str, Any], path: Path) -> dict[str, Any]:
    fixed = {"t_patch_size": 1, "xattn_cond_hidden_ratio": 1, "cond_gating_ratio": 1}
    for key, value in (fixed | {"temporal_downsample_factor": TIME_FACTOR}).items():
        require(config.get(key, value) == value, f"{path} has {key}={config.get(key)}. Only {value} is supported.")
    dtype = str(config["params_dtype"]).removeprefix("torch.")
    return {
        **{f"model.shape.{field.name}": config[field.name] for field in fields(DitShape)},
        **{f"model.sampler.{field.name}": config[field.name] for field in fields(SamplerSettings)},
        "model.name": path.stem,
        "model.dtype": dtype,
        "model.distill": config["distill"],
        "model.fp8": config["fp8_quant"],
        "model.weights": _folder(config["load"], path),
        "model.text_encoder.path": _folder(config["t5_pretrained"], path),
        "model.text_encoder.device": config["t5_device"],
        "model.vae.path": _folder(config["vae_pretrained"], path),
        "model.vae.dtype": dtype,
        "model.vae.scale_factor": config["scale_factor"],
        "height": config["video_size_h"],
        "width": config["video_size_w"],
        "num_frames": config["num_frames"],
        "num_inference_steps": config["num_steps"],
        "seed": config["seed"],
        "fps": config["fps"],
    }


def _flowcache(flowcache: Mapping[str, Any], window: int) -> list[str]:
    reuse = {"rel_l1_thresh": "reuse.threshold", "warmup_steps": "reuse.warmup_steps"}
    kv = {
        "compress_strategy": "kv.strategy",
        "mix_lambda": "kv.mix_lambda",
        "query_granularity": "kv.granularity",
        "score_weighting_method": "kv.weighting",
        "power": "kv.power",
    }
    known = [*reuse, *kv, "discard_nearly_clean_chunk", "compress_kv_cache", "total_cache_chunk_nums"]
    for key in flowcache:
        require(key in known, f"{key!r} is no FlowCache setting. They are: {', '.join(known)}.")
    overrides = [
        "reuse=flowcache",
        _override("reuse.alone_runs", not flowcache.get("discard_nearly_clean_chunk")),
    ]
    overrides += [_override(ours, flowcache[theirs]) for theirs, ours in reuse.items() if theirs in flowcache]
    if flowcache.get("compress_kv_cache"):
        total = flowcache.get("total_cache_chunk_nums", window + 1)
        require(
            isinstance(total, int | float) and total > window,
            f"total_cache_chunk_nums={total} leaves no history beside the window of {window}. Use {window + 1}.",
        )
        overrides += ["kv=importance", f"kv.budget={total - window}", "kv.cut=on_entry"]
        overrides += [_override(ours, flowcache[theirs]) for theirs, ours in kv.items() if theirs in flowcache]
    return overrides


def magi_overrides(
    path: str | os.PathLike[str],
    special_tokens: str | os.PathLike[str] | None = None,
    flags: Sequence[str] = (),
    flowcache: Mapping[str, Any] | None = None,
) -> list[str]:
    config = read_magi_config(path)
    try:
        values = _model(config, Path(path))
    except KeyError as error:
        raise InputError(f"{path} has no field {error}. Add it, as in MAGI-1's own configs.") from error
    values["model.flags"] = list(flags)
    if special_tokens is not None or not flags:
        values["model.special_tokens"] = special_tokens and os.fspath(special_tokens)
    overrides = ["model=magi_4.5b_base", *(_override(key, value) for key, value in values.items())]
    return overrides + (_flowcache(flowcache, config["window_size"]) if flowcache is not None else [])
