"""Compare a checkpoint's headers with the expected tensors, and say what it seems to be if they differ."""

from collections.abc import Mapping, Sequence

import torch

from inference.checkpoint.files import Stored, TensorFiles
from inference.core.layout import TensorSpec
from inference.errors import InputError
from inference.families.magi.layout import LAYERS


def _can_hold(stored: str, working: torch.dtype) -> bool:
    exact = {torch.float8_e4m3fn: "F8_E4M3", torch.int8: "I8", torch.uint8: "U8", torch.int32: "I32"}
    return stored == exact[working] if working in exact else stored in ("F32", "BF16", "F16")


def _describe(stored: Mapping[str, Stored]) -> str:
    if any(name.startswith(f"{LAYERS}.self_attention") for name in stored):
        return "the MAGI-1.1 24B checkpoint, whose stacked layers are packed in a way that is not public"
    if "x_embedder.weight" in stored:
        layers = len({name.split(".")[2] for name in stored if name.startswith(LAYERS)})
        width = stored["x_embedder.weight"].shape[0]
        size = {(34, 3072): "the 4.5B", (48, 6144): "the 24B"}.get((layers, width), "a MAGI-1")
        dtypes = {tensor.dtype for tensor in stored.values()}
        precision = "FP8" if "F8_E4M3" in dtypes else "integer" if dtypes & {"I8", "U8"} else "unquantised"
        return f"{size} DiT with {layers} layers of width {width} and {precision} linears"
    if "decoder.proj_in.weight" in stored:
        return f"a VAE of width {stored['decoder.proj_in.weight'].shape[0]}"
    return "a T5 text encoder" if "shared.weight" in stored else "no MAGI-1 checkpoint"


def check_tensors(files: TensorFiles, expected: Sequence[TensorSpec], remedy: str) -> None:
    problems = []
    for spec in expected:
        found = files.stored.get(spec.name)
        if found is None:
            problems.append(f"{spec.name} is missing")
        elif found.shape != spec.shape:
            problems.append(f"{spec.name} is {list(found.shape)}, not {list(spec.shape)}")
        elif not _can_hold(found.dtype, spec.dtype):
            problems.append(f"{spec.name} is {found.dtype}, not {spec.dtype}")
    problems += [f"{name} is not expected" for name in sorted(files.stored.keys() - {s.name for s in expected})]
    if problems:
        more = f", and {len(problems) - 1} more" if len(problems) > 1 else ""
        raise InputError(f"{files.folder} seems to be {_describe(files.stored)}: {problems[0]}{more}. {remedy}")
