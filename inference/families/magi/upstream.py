"""MAGI-1's JSON config and FlowCache's settings, translated into overrides."""

import difflib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from types import MappingProxyType
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from inference.config.compose import quoted
from inference.core.settings import MAX_STEPS
from inference.errors import REASON, InputError, refusing, require, require_whole, warn
from inference.families.magi.settings import FLAGS, SamplerSettings
from inference.families.magi.shape import TIME_FACTOR, DitShape

ON, OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off", "")
NUMBER, SWITCH, NAME = "a number", "true or false", "a name"
FLOWCACHE_KEYS = MappingProxyType(
    {
        "rel_l1_thresh": (NUMBER, "reuse.threshold"),
        "warmup_steps": (NUMBER, "reuse.warmup_steps"),
        "discard_nearly_clean_chunk": (SWITCH, ""),
        "compress_kv_cache": (SWITCH, ""),
        "total_cache_chunk_nums": (NUMBER, ""),
        "compress_strategy": (NAME, "kv.strategy"),
        "mix_lambda": (NUMBER, "kv.mix_lambda"),
        "query_granularity": (NAME, "kv.granularity"),
        "score_weighting_method": (NAME, "kv.weighting"),
        "power": (NUMBER, "kv.power"),
    }
)
"""The kind of value that each of FlowCache's keys takes, and our key if the value carries over as it is."""


def read_magi_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the fields of a MAGI-1 config's three sections, together."""
    with refusing(f"Cannot read {path} as JSON: {REASON}. Give a MAGI-1 config file.", OSError, ValueError):
        config = json.loads(Path(path).read_bytes())
    incomplete = f"{path} lacks model_config, runtime_config or engine_config. Give a MAGI-1 config."
    with refusing(incomplete, KeyError, TypeError):
        return {**config["model_config"], **config["runtime_config"], **config["engine_config"]}


def read_flowcache(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:  # OmegaConf's loader, because PyYAML's own takes 1e-2 for text
            settings: Any = OmegaConf.to_container(OmegaConf.load(file), resolve=False)
    except (OSError, YAMLError, OmegaConfBaseException) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"Cannot read {path} as YAML: {reason}. Give a file of FlowCache's settings.") from error
    require(
        isinstance(settings, dict) and settings.keys() & FLOWCACHE_KEYS.keys(),
        f"{path} has none of FlowCache's settings at its top level. Write lines such as 'rel_l1_thresh: 0.015'.",
    )
    return {str(key): value for key, value in settings.items()}


def flags_in(environment: Mapping[str, str]) -> list[str]:
    values = {flag: environment.get(flag, "").strip().lower() for flag in FLAGS}
    for flag, value in values.items():
        require(value in ON + OFF, f"{flag}={environment.get(flag)} is neither on nor off. Set it to true or false.")
    return [flag for flag, value in values.items() if value in ON]


def unused_settings(config: Mapping[str, Any]) -> dict[str, str]:
    """Return a line of advice for each setting that is on but does not apply here."""
    several = "For several GPUs, run under torchrun with parallel=context."
    instead = {
        "cp_size": (1, several),
        "pp_size": (1, f"{several} If the weights do not fit, use quant=int4 or offload=true."),
        "enable_cuda_graph": (False, "Use compile=true."),
        "kv_offload": (
            False,
            "Only the K/V that will be read again are kept. If they do not fit, use kv.offload=true.",
        ),
    }
    return {
        key: f"{key}={json.dumps(config[key])} is not used. {advice}"
        for key, (off, advice) in instead.items()
        if config.get(key, off) != off
    }


def _override(key: str, value: Any) -> str:
    return f"{key}={quoted(value) if isinstance(value, str) else json.dumps(value)}"


def _find_folder(location: str, config: Path) -> str:
    """Look for a relative path in the working folder, as upstream does, and then in the folders above the config."""
    candidates = (base / location for base in (Path.cwd(), *config.resolve().parents))
    return str(next((path for path in candidates if path.exists()), location))


def _model_values(config: Mapping[str, Any], path: Path) -> dict[str, Any]:
    fixed = {"t_patch_size": 1, "xattn_cond_hidden_ratio": 1, "cond_gating_ratio": 1}
    for key, value in (fixed | {"temporal_downsample_factor": TIME_FACTOR}).items():
        require(config.get(key, value) == value, f"{path} has {key}={config.get(key)!r}. Only {value} is supported.")
    for key in ("load", "t5_pretrained", "vae_pretrained"):
        require(config[key] and isinstance(config[key], str), f"{path} has {key}={config[key]!r}. Give a folder.")
    require_whole(f"In {path}, window_size", config["window_size"], 1, MAX_STEPS)
    dtype = str(config["params_dtype"]).removeprefix("torch.")
    return {
        **{f"model.shape.{field.name}": config[field.name] for field in fields(DitShape)},
        **{f"model.sampler.{field.name}": config[field.name] for field in fields(SamplerSettings)},
        "model.name": path.stem,
        "model.dtype": dtype,
        "model.distill": config["distill"],
        "model.fp8": config["fp8_quant"],
        "model.weights": _find_folder(config["load"], path),
        "model.text_encoder.path": _find_folder(config["t5_pretrained"], path),
        "model.text_encoder.device": config["t5_device"],
        "model.vae.path": _find_folder(config["vae_pretrained"], path),
        "model.vae.dtype": dtype,
        "model.vae.scale_factor": config["scale_factor"],
        "height": config["video_size_h"],
        "width": config["video_size_w"],
        "num_frames": config["num_frames"],
        "num_inference_steps": config["num_steps"],
        "seed": config["seed"],
        "fps": config["fps"],
    }


def _check_flowcache(flowcache: Mapping[str, Any]) -> None:
    """Refuse a value of the wrong kind, or a key that seems misspelt. Warn of other keys, which have no effect here."""
    kinds = {int: NUMBER, float: NUMBER, bool: SWITCH, str: NAME}
    for key, value in flowcache.items():
        if key in FLOWCACHE_KEYS:
            wanted = FLOWCACHE_KEYS[key][0]
            kind = next((kinds[base] for base in type(value).__mro__ if base in kinds), None)
            require(kind == wanted, f"FlowCache's {key} is {value!r}. Make it {wanted}.")
        elif close := difflib.get_close_matches(key.lower(), FLOWCACHE_KEYS, n=1, cutoff=0.8):
            raise InputError(f"{key!r} is no FlowCache setting. Did you mean {close[0]}?")
    if others := [key for key in flowcache if key not in FLOWCACHE_KEYS]:
        warn(f"These FlowCache settings are not used: {', '.join(others)}.")


def _flowcache_overrides(flowcache: Mapping[str, Any], window: int) -> list[str]:
    _check_flowcache(flowcache)

    def carried(group: str) -> list[str]:
        keys = {theirs: ours for theirs, (_, ours) in FLOWCACHE_KEYS.items() if ours.startswith(group)}
        return [_override(ours, flowcache[theirs]) for theirs, ours in keys.items() if theirs in flowcache]

    alone_runs = not flowcache.get("discard_nearly_clean_chunk")
    overrides = ["reuse=flowcache", _override("reuse.alone_runs", alone_runs), *carried("reuse.")]
    if flowcache.get("compress_kv_cache"):
        total = flowcache.get("total_cache_chunk_nums", window + 1)
        require(
            total > window,
            f"total_cache_chunk_nums={total} leaves no history beside the window of {window}. Use {window + 1}.",
        )
        overrides += ["kv=importance", f"kv.budget={total - window}", "kv.cut=on_entry", *carried("kv.")]
    return overrides


def magi_overrides(
    path: str | os.PathLike[str],
    special_tokens: str | os.PathLike[str] | None = None,
    flags: Sequence[str] = (),
    flowcache: Mapping[str, Any] | None = None,
) -> list[str]:
    """Return the overrides that stand for a MAGI-1 config, its caption flags and FlowCache's settings."""
    config = read_magi_config(path)
    with refusing(f"{path} has no field {REASON}. Add it, as in MAGI-1's own configs.", KeyError):
        values = _model_values(config, Path(path))
    values |= {"model.flags": list(flags), "model.upstream_cleaning": True, "truncate_prompt": True}
    if special_tokens is not None or not flags:
        values["model.special_tokens"] = special_tokens and os.fspath(special_tokens)
    overrides = ["model=magi_4.5b_base", *(_override(key, value) for key, value in values.items())]
    if flowcache is not None:
        overrides += _flowcache_overrides(flowcache, config["window_size"])
    return overrides
