"""The releases' pickled checkpoints, read a tensor at a time, with a LoRA merged on the way."""

import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from inference.core.layout import Stored
from inference.errors import InputError, require

GENERATORS = ("generator_ema", "generator")
REMAP_BYTES = 1 << 27
"""A file is mapped anew after so much has been read, which lets its pages leave the process."""
MERGED_ROWS = 128
"""Rows that are in fp32 at a time. Whole tensors would leave holes in the heap between the weights that stay."""

Tensors = dict[str, Tensor]


def _generator(file: Path, content: dict[str, Any], key: str) -> Tensors:
    present = [name for name in GENERATORS if name in content]
    require(
        key in content or (key in GENERATORS and present),
        f"{file} has no {key!r}, but {', '.join(map(repr, list(content)[:4]))}. "
        "Correct model.weights or model.weights_key.",
    )
    tensors = only_tensors(file, content[key if key in content else present[0]])
    return {name.replace("_fsdp_wrapped_module.", "").removeprefix("model."): t for name, t in tensors.items()}


def _adapter(file: Path, content: dict[str, Any]) -> Tensors:
    tensors = only_tensors(file, content.get("generator_lora", content))
    return {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}


def only_tensors(file: Path, content: Any) -> Tensors:
    require(
        isinstance(content, dict) and content and all(isinstance(value, Tensor) for value in content.values()),
        f"{file} holds no weights where they are expected. Is it the right file?",
    )
    return dict(content)


class PickledTensors:
    """The tensors that `select` finds in a file of `torch.save`. Nothing in the file is run."""

    def __init__(self, file: Path, select: Callable[[Path, dict[str, Any]], Tensors]) -> None:
        self.folder, self.paths, self._select = file, [file], select
        self.metadata: dict[str, str] = {}
        self._map()
        spelling = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
        self.stored = {
            name: Stored(file, tuple(tensor.shape), spelling.get(tensor.dtype, str(tensor.dtype)))
            for name, tensor in self._mapped.items()
        }

    def _map(self) -> None:
        file = self.folder
        try:
            content = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(f"{file} holds more than tensors, so it is not opened. Save its weights alone.") from error
        except (OSError, RuntimeError, ValueError, EOFError) as error:
            raise InputError(f"{file} is truncated, damaged or no PyTorch file. Download it again.") from error
        require(isinstance(content, dict), f"{file} holds no dictionary of weights. Is it the right file?")
        self._mapped, self._bytes_read = self._select(file, content), 0

    def view(self, name: str) -> Tensor:
        """To drop soon, since it keeps the whole file mapped."""
        if self._bytes_read > REMAP_BYTES:
            self._map()
        self._bytes_read += self._mapped[name].nbytes
        return self._mapped[name].detach()

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        return self.view(name).to(dtype, copy=True, memory_format=torch.contiguous_format)

    def borrow(self, name: str, dtype: torch.dtype) -> Tensor:
        return self.read(name, dtype)


class WanCheckpoint(PickledTensors):
    """A generator's weights. `key` names its entry; a file with only one of the two usual entries gives that one.

    A LoRA is added in fp32, times `alpha` over its rank. An `alpha` of None is the rank.
    """

    def __init__(self, file: Path, key: str, lora: Path | None = None, alpha: float | None = None) -> None:
        super().__init__(file, partial(_generator, key=key))
        self._lora, self._alpha = None if lora is None else PickledTensors(lora, _adapter), alpha
        if self._lora is not None:
            self.paths += self._lora.paths
            self._check(self._lora)

    def _check(self, lora: PickledTensors) -> None:
        for name in lora.stored:
            linear = name.removesuffix(".lora_A.weight").removesuffix(".lora_B.weight")
            found = (self.stored.get(f"{linear}.weight"), *(lora.stored.get(f"{linear}.lora_{x}.weight") for x in "AB"))
            weight, down, up = (() if tensor is None else tensor.shape for tensor in found)
            require(
                linear != name and len(down) == len(up) == 2 and (up[0], down[1]) == weight and up[1] == down[0],
                f"{lora.folder} is no LoRA for {self.folder}: its {name} fits no linear there. Correct model.lora.",
            )

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        factors = [f"{name.removesuffix('.weight')}.lora_{x}.weight" for x in "AB"]
        if self._lora is None or factors[0] not in self._lora.stored:
            return super().read(name, dtype)
        down, up = (self._lora.view(factor).float() for factor in factors)
        scale = 1.0 if self._alpha is None else self._alpha / len(down)
        weight = self.view(name)
        merged = torch.empty(weight.shape, dtype=dtype)
        for result, plain, left in zip(*(tensor.split(MERGED_ROWS) for tensor in (merged, weight, up)), strict=True):
            result.copy_(plain.float().addmm(left, down, alpha=scale))
        return merged
