"""Compare a checkpoint's headers with the expected tensors, and say what it seems to be if they differ."""

from collections.abc import Callable, Mapping, Sequence

import torch

from inference.core.layout import Stored, TensorSource, TensorSpec
from inference.errors import InputError


def _can_hold(stored: str, working: torch.dtype) -> bool:
    exact = {torch.float8_e4m3fn: "F8_E4M3", torch.int8: "I8", torch.uint8: "U8", torch.int32: "I32"}
    return stored == exact[working] if working in exact else stored in ("F32", "BF16", "F16")


def check_tensors(
    files: TensorSource, expected: Sequence[TensorSpec], describe: Callable[[Mapping[str, Stored]], str], remedy: str
) -> None:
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
        raise InputError(f"{files.folder} seems to be {describe(files.stored)}: {problems[0]}{more}. {remedy}")
