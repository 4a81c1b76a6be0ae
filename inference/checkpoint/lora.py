"""Read a LoRA as the usual trainers write it, and add it to weights as they are read."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from inference.checkpoint.containers import Header
from inference.checkpoint.entries import DTYPES, Entries, Entry, EntrySource, empty_off_heap
from inference.checkpoint.files import read_json
from inference.checkpoint.naming import unwrapped
from inference.errors import InputError, require

HOLDERS = "state_dict|generator|generator_ema|base_model|model|module|diffusion_model|transformer|unet|pipe|dit"
PREFIXES = rf"^(({HOLDERS})\.|lora_unet_+|lora_transformer_|lycoris_)*"
"""The prefixes that trainers put before a module's name."""
ENDINGS = MappingProxyType(
    {
        "down": r"lora_A(\.[\w-]+)?\.weight|lora_A|lora[._]down\.weight",
        "up": r"lora_B(\.[\w-]+)?\.weight|lora_B|lora[._]up\.weight",
        "up_bias": r"lora_B(\.[\w-]+)?\.bias",
        "alpha": "alpha",
        "weight_change": "diff",
        "bias_change": "diff_b",
        "table_change": "diff_m",
    }
)
"""The suffix of a module's name in each kind of tensor. The last three are differences that are stored whole."""


@dataclass(frozen=True)
class Change:
    """A LoRA's change to one tensor: it adds `scale` times `up`, multiplied by `down` if there is one."""

    scale: float
    up: Entry
    down: Entry | None = None

    def read_down(self) -> Tensor | None:
        if self.down is None:
            return None
        return self.down.rows(0, self.down.shape[0]).flatten(1)


Changes = list[tuple[str, Change]]
"""Each change, with the name of the model's tensor that it is added to."""


def _split(name: str) -> tuple[str, str] | None:
    """Return the module that a tensor belongs to, and its kind among `ENDINGS`."""
    bare = re.sub(PREFIXES, "", unwrapped(name))
    for kind, ending in ENDINGS.items():
        if found := re.fullmatch(rf"(.+?)\.(?:{ending})", bare):
            return found[1], kind
    return None


def _peft_config(header: Header) -> dict[str, Any]:
    """Return the settings that diffusers keeps in a LoRA's header, or that PEFT keeps in a file beside it."""
    beside = header.file.with_name("adapter_config.json")
    if header.file.stem == "adapter_model" and beside.is_file():
        config = read_json(beside)
    else:
        try:
            config = json.loads(header.metadata.get("lora_adapter_metadata", "{}"))
        except ValueError:
            config = None
    require(isinstance(config, dict), f"The settings stored with {header.file} cannot be read. Save the LoRA again.")
    return {key.removeprefix("transformer."): value for key, value in config.items()}


class Lora:
    """A LoRA's tensors, grouped by module. `key` is the setting that names its file."""

    def __init__(self, header: Header, entries: Entries, key: str) -> None:
        self.file, self.paths, self.key = header.file, header.paths, key
        self._config = _peft_config(header)
        self.modules: dict[str, Entries] = defaultdict(dict)
        for name, entry in entries.items():
            split = _split(name)
            if split is None:
                raise self._refusal(f"{name} is no part of a plain LoRA (DoRA, LoHa and LoKr are not read)")
            module, kind = split
            if kind in self.modules[module]:
                raise self._refusal(f"it has several adapters for {module}")
            is_number = entry.dtype in DTYPES and math.prod(entry.shape) == 1
            if not (is_number if kind == "alpha" else entry.is_real):
                raise self._refusal(f"{name} is {entry.dtype} {list(entry.shape)}")
            self.modules[module][kind] = entry

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"{self.file} cannot be applied: {reason}. Correct {self.key}.")

    @property
    def ranks(self) -> set[int]:
        return {parts["down"].shape[0] for parts in self.modules.values() if "down" in parts}

    def _scale(self, module: str, rank: int, default_alpha: float | None) -> float:
        """Return alpha over the rank. The LoRA's own alpha comes first, and without any alpha the scale is 1."""
        alpha = self._config.get("lora_alpha", default_alpha)
        patterns = self._config.get("alpha_pattern") or {}
        try:
            matching = [value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        except (AttributeError, re.error) as error:
            raise self._refusal(f"its alpha_pattern, {patterns}, cannot be read") from error
        if matching:
            alpha = matching[0]
        if "alpha" in self.modules[module]:
            alpha = self.modules[module]["alpha"].read(torch.float32).item()
        if alpha is None:
            return 1.0
        if not (isinstance(alpha, int | float) and math.isfinite(alpha)):
            raise self._refusal(f"the alpha of {module} is {alpha}")
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _module_changes(self, module: str, strength: float, default_alpha: float | None) -> Changes:
        """Return a module's changes, each with the last part of its tensor's name."""
        parts = self.modules[module]
        whole = {"weight_change": "weight", "bias_change": "bias", "table_change": "modulation"}
        changes = [(last, Change(strength, parts[kind])) for kind, last in whole.items() if kind in parts]
        if parts.keys() <= whole.keys():
            return changes
        down, up = parts.get("down"), parts.get("up")
        if not (down and up and down.shape and down.shape[0] == math.prod(up.shape[1:]) > 0):
            raise self._refusal(f"{module} lacks two factors of the same rank")
        scale = strength * self._scale(module, down.shape[0], default_alpha)
        changes.append(("weight", Change(scale, up, down)))
        if "up_bias" in parts:
            changes.append(("bias", Change(scale, parts["up_bias"])))
        return changes

    def changes(
        self, model: Mapping[str, Entry], find: Callable[[str], str | None], strength: float, alpha: float | None = None
    ) -> Changes:
        """Return all that the LoRA adds to `model`. `find` gives the model's name for a tensor as a LoRA spells it."""
        changes = []
        for module in self.modules:
            for last, change in self._module_changes(module, strength, alpha):
                name = find(f"{module}.{last}")
                if name is None:
                    raise self._refusal(f"it was made for another model, since this one has no {module}.{last}")
                shape, wanted = change.up.shape, model[name].shape
                if change.down is not None:
                    shape, wanted = (*shape[:1], math.prod(change.down.shape[1:])), (wanted[0], math.prod(wanted[1:]))
                if shape != wanted:
                    sizes = f"its {name} is {list(shape)}, not {list(wanted)}"
                    raise self._refusal(f"it was made for a model of another size, since {sizes}")
                changes.append((name, change))
        return changes


class MergedSource(EntrySource):
    """A model's tensors with LoRAs added. The sum is made in fp32, and rounded once."""

    def __init__(self, folder: Path, paths: list[Path], entries: Entries, changes: Sequence[tuple[str, Change]]):
        super().__init__(folder, paths, entries)
        self._changes: dict[str, list[Change]] = defaultdict(list)
        for name, change in changes:
            self._changes[name].append(change)

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        entry, changes = self.entries[name], self._changes.get(name)
        if not changes:
            return entry.read(dtype)
        merged = empty_off_heap(entry.shape, dtype)
        downs = [change.read_down() for change in changes]
        for first, end in entry.slabs():
            rows = entry.rows(first, end).reshape(end - first, -1)
            for change, down in zip(changes, downs, strict=True):
                up = change.up.rows(first, end).reshape(end - first, -1)
                if down is None:
                    rows = rows.add(up, alpha=change.scale)
                else:
                    rows = rows.addmm(up, down, alpha=change.scale)
            merged[first:end] = rows.view(-1, *entry.shape[1:])
        return merged
