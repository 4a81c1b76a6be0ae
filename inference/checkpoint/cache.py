"""Tensors that are slow to compute, kept under `cache_dir`. No trouble with that folder stops a run."""

import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from inference.errors import warn
from inference.media.files import replacing


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _read(path: Path) -> dict[str, Tensor] | None:
    try:
        with safe_open(path, framework="pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (a handle is no mapping)
            saved = (file.metadata() or {}).get("sha256")
        if saved is None:  # from a release that kept no checksum
            return None
        if saved == _digest(tensors):
            return tensors
    except (OSError, SafetensorError):
        pass
    warn(f"The cached {path} is damaged, so it is computed again.")
    return None


def cached(path: Path, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """The tensors in the safetensors file `path` if it is sound. If not, they are computed and saved there."""
    if os.path.exists(path) and (tensors := _read(path)) is not None:
        return tensors
    tensors = {name: tensor.cpu().contiguous() for name, tensor in compute().items()}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as [scratch]:
            save_file(tensors, scratch, {"sha256": _digest(tensors)})
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or "is the disk full?"
        warn(f"Nothing can be cached in {path.parent} ({reason}). Set another cache_dir.")
    return tensors
