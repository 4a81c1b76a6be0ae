"""A folder of safetensors files: what its headers say, and its tensors."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from inference.core.layout import Stored
from inference.errors import InputError, require

ALIGNMENT = 64
COPIED_BYTES = 1 << 20
"""A smaller tensor is not worth a mapping, which holds the file open."""


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. Check the path, or download it again.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}. Mend it, or download it again.") from error


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    require(isinstance(config, dict), f"{path} is JSON, but no config. Download it again.")
    return config


def shard_names(index: Path) -> list[str]:
    content = read_json(index)
    names = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise InputError(f"{index} is JSON, but has no weight_map that lists shards. Give the weights or their index.")
    return sorted(set(names.values()))


class TensorFiles:
    """`name`, or the shards that `name.index.json` lists. Opening reads the headers only."""

    def __init__(self, folder: Path, name: str = "model.safetensors") -> None:
        self.folder = folder
        index = folder / f"{name}.index.json"
        names = shard_names(index) if index.exists() else [name]
        self.paths = [folder / name for name in names]
        self._open = {path: _open(path) for path in self.paths}
        self.metadata: dict[str, str] = {}
        self.stored: dict[str, Stored] = {}
        for file, handle in self._open.items():
            self.metadata |= handle.metadata() or {}
            for key in handle.keys():  # noqa: SIM118 (a handle is no mapping)
                header = handle.get_slice(key)
                self.stored[key] = Stored(file, tuple(header.get_shape()), header.get_dtype())

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        """A view of the mapped file, or a copy if the view cannot serve as it is."""
        mapped: Tensor = self._open[self.stored[name].file].get_tensor(name)
        return mapped if _usable(mapped, dtype) else self.borrow(name, dtype)

    def borrow(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return a tensor as `read` does, through a mapping of its bytes alone, which ends when the view is dropped.

        Reading them into a buffer would do as well, but for the holes that it leaves in the heap: 0.7 GB for the 4.5B.
        """
        path = self.stored[name].file
        like: Tensor = self._open[path].get_tensor(name)
        if not like.nbytes:
            return torch.empty_like(like, dtype=dtype)
        data = np.memmap(path, np.uint8, "c", self._offsets[name], like.nbytes)
        mapped = torch.from_numpy(data).view(like.dtype).reshape(like.shape)
        return mapped.to(dtype, copy=like.nbytes < COPIED_BYTES or not _usable(mapped, dtype))

    @cached_property
    def _offsets(self) -> dict[str, int]:
        """Where each tensor starts. A file is its header's length in 8 bytes, that header, and the data."""
        offsets: dict[str, int] = {}
        for path in self.paths:
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                header.pop("__metadata__", None)
                offsets |= {name: file.tell() + entry["data_offsets"][0] for name, entry in header.items()}
        return offsets


def _usable(mapped: Tensor, dtype: torch.dtype) -> bool:
    """Unaligned fp32 is not: MKL's rounding depends on the address, and so would on the file's layout."""
    return mapped.dtype == dtype and (dtype != torch.float32 or mapped.data_ptr() % ALIGNMENT == 0)


def _open(file: Path) -> Any:
    if not file.is_file():
        raise InputError(f"{file} is missing. Check the folder, or download it again.")
    try:
        return safe_open(file, framework="pt")
    except SafetensorError as error:
        raise InputError(f"{file} is truncated or damaged ({error}). Copy or `magiflow download` it again.") from error
