"""Open Wan's transformer in any of the layouts that docs/wan.md lists, with its LoRAs merged as it is read."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType

import torch

from inference.checkpoint.containers import Header, read_header
from inference.checkpoint.downloaded import downloaded_path
from inference.checkpoint.entries import Entries
from inference.checkpoint.files import parse_config
from inference.checkpoint.locate import local_path
from inference.checkpoint.lora import Lora
from inference.checkpoint.mapped import TensorFiles
from inference.checkpoint.merging import Changes, MergedSource
from inference.checkpoint.naming import models_in, with_scales
from inference.core.layout import TensorSource
from inference.engine.identity import fingerprint
from inference.errors import require, warn
from inference.families.wan import files
from inference.families.wan.layout import WanLayout
from inference.families.wan.recognise import FOR_IMAGES, FOR_VACE, LORA, seems_to_be, wrong_file
from inference.families.wan.settings import WanBasedSettings
from inference.families.wan.shape import WanShape
from inference.quant.stored import STAMP
from inference.support.remote import HubFiles

GENERATORS = ("generator_ema", "generator")
TEACHERS = "critic|fake_score|real_score"
"""The entries of a training checkpoint that have the generator's names, but belong to other models."""
LONGLIVE_ENTRY = "generator_lora."
LONGLIVE_RANK = 256
"""LongLive's own LoRA has this rank, and the same alpha."""
IMAGE_LAYERS = r"[kv]_img|img_emb|add_[kv]_proj|norm_added_k|image_embedder"
"""The layers that only Wan's image-to-video model has, under Wan's names and diffusers'."""
FPS_NAMES = MappingProxyType(
    {
        f"fps_projection.{authors}.{last}": f"fps_projection.{diffusers}.{last}"
        for authors, diffusers in (("0", "net.0.proj"), ("2", "net.2"))
        for last in ("weight", "bias")
    }
)
"""SkyReels-V2's own tensors under its authors' names, and under those of diffusers, which `WanLayout` has."""


def _from_diffusers(names: Iterable[str]) -> dict[str, str]:
    """Return each of Wan's `names` under the name that diffusers gives it."""
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    return convert_wan_transformer_to_diffusers({name: name for name in names})


def _generator(header: Header, key: str) -> Entries:
    """Return the transformer under `key`. With a usual key, the other usual one or a file's only one serves too."""
    models = models_in(header.entries, "patch_embedding.weight")
    if not models:
        raise wrong_file(header, "model.weights", "a Wan text-to-video transformer, in a layout of docs/wan.md")
    accepted_keys = (key, *GENERATORS) if key in GENERATORS else (key,)
    for wanted in accepted_keys:
        for prefix, entries in models.items():
            if prefix.startswith(f"{wanted}."):
                return entries
    students = [prefix for prefix in models if not re.match(TEACHERS, prefix)]
    found = " and ".join(repr(prefix.removesuffix(".")) for prefix in models)
    require(
        key in GENERATORS and len(students) == 1,
        f"{header.file} has no {key!r}, but a transformer under {found}. Set model.weights_key to the one to use.",
    )
    return models[students[0]]


def _transformer(header: Header, model: WanBasedSettings) -> Entries:
    """Return the transformer's tensors under the names and shapes of the releases."""
    entries = with_scales(_generator(header, model.weights_key))
    if seems_to_be(own := replace(header, entries=entries)) in (FOR_IMAGES, FOR_VACE):
        raise wrong_file(own, "model.weights", "a plain one for text-to-video")
    require(
        model.shape.inject_sample_info or "fps_embedding.weight" not in entries,
        f"{header.file} has SkyReels-V2's embedding of the frame rate, which this model lacks. "
        "Use model=skyreels_1.3b, or a model.config that has inject_sample_info.",
    )
    names = dict(FPS_NAMES)
    if any(name.startswith("condition_embedder.") for name in entries):
        layers = len({name.split(".")[1] for name in entries if name.startswith("blocks.")})
        specs = WanLayout(WanShape(num_layers=max(layers, model.shape.num_layers))).tensors(torch.float32)
        names |= _from_diffusers(spec.name for spec in specs)
    entries = {names.get(name, name): entry for name, entry in entries.items()}
    for name, entry in entries.items():
        if name.endswith("modulation") and len(entry.shape) == 2 and entry.strides is None:
            entries[name] = replace(entry, shape=(1, *entry.shape))  # GGUF's tools drop a leading 1
    return entries


class _Spellings:
    """Finds the model's tensors by the names that LoRAs use: Wan's or diffusers', with dots or underscores."""

    def __init__(self, names: Iterable[str]) -> None:
        self._wan = {name.replace(".", "_"): name for name in names}
        self._wan |= {spelt.replace(".", "_"): name for spelt, name in FPS_NAMES.items() if name in self._wan.values()}

    @cached_property
    def _diffusers(self) -> dict[str, str]:
        return {spelt.replace(".", "_"): name for spelt, name in _from_diffusers(self._wan.values()).items()}

    def find(self, spelt: str) -> str | None:
        flat = spelt.replace(".", "_")
        return self._wan.get(flat) or self._diffusers.get(flat)


def _lora(header: Header, key: str) -> Lora:
    """Return the LoRA in a file. LongLive's trainer also stores its critic's, which belongs to another model."""
    entries = {
        name.removeprefix(LONGLIVE_ENTRY): entry
        for name, entry in header.entries.items()
        if name.startswith(LONGLIVE_ENTRY)
    }
    if seems_to_be(header) != LORA:
        raise wrong_file(header, key, "a LoRA for Wan 2.1")
    entries = entries or header.entries
    if any(re.search(IMAGE_LAYERS, name) for name in entries):
        # That model's patch embedding also reads the image, so it has another shape.
        entries = {name: entry for name, entry in entries.items() if not re.search(f"{IMAGE_LAYERS}|patch_emb", name)}
        require(entries, f"{header.file} changes only layers that Wan's image-to-video model has. Correct {key}.")
    return Lora(header, entries, key)


def _refuse_replacing_longlives(model: WanBasedSettings, header: Header, lora: Lora) -> None:
    if model.name != "longlive" or model.lora == files.BESIDE_THE_WEIGHTS or model.lora_alpha != LONGLIVE_RANK:
        return
    has_its_names = any(name.startswith((LONGLIVE_ENTRY, "base_model.model.")) for name in header.entries)
    require(
        lora.ranks == {LONGLIVE_RANK} and has_its_names,
        f"model.lora={model.lora} would take the place of LongLive's own LoRA, which the model needs. To add it on "
        "top, give it as lora= instead. If it is meant to replace LongLive's, add model.lora_alpha=null.",
    )


def _own_lora(model: WanBasedSettings) -> str | None:
    """Return where the model's own LoRA is. It is None if there is none, or if a quantised checkpoint includes it."""
    if not model.lora:
        return None
    is_beside = model.lora == files.BESIDE_THE_WEIGHTS
    if remote := files.remote_weights(model.weights, model.weights_file):
        return f"{remote[0].location}/{model.lora_file}" if is_beside else model.lora
    weights = files.weights_file(model.weights, model.weights_file)
    if weights.name == files.SHARD_INDEX and STAMP in read_header(weights).metadata:
        return None
    beside = weights.parent / model.lora_file
    require(
        not is_beside or beside.exists(),
        f"{beside} does not exist. Set model.lora to the model's own LoRA, or to null if the weights include it.",
    )
    return str(beside) if is_beside else model.lora


def _check_included_lora(model: WanBasedSettings, header: Header) -> None:
    """Refuse a `model.lora` that names a file other than the one that was merged into a quantised checkpoint."""
    if not model.lora or model.lora == files.BESIDE_THE_WEIGHTS:
        return
    folder, remote = header.file.parent, files.OWN_LORA.remote(model.lora)
    sources = parse_config(header.metadata[STAMP], f"The stamp in {folder}").get("sources")
    is_here = downloaded_path(remote[0]) if remote else files.OWN_LORA.within(local_path(model.lora))
    if sources is None or not is_here:
        warn(f"model.lora={model.lora} is not read. {folder} is quantised, and keeps any LoRA that it was made with.")
        return
    require(
        fingerprint([files.OWN_LORA.file(model.lora)]) in sources,
        f"{folder} was quantised without model.lora={model.lora}, which cannot be merged into it now. "
        "Leave out model.lora, or start from the unquantised weights, with model.lora= and quant=.",
    )


def remote_weights(model: WanBasedSettings, added: Sequence[tuple[str, float]]) -> list[HubFiles]:
    """Return what `open_weights` downloads: the transformer, the model's own LoRA, and the `added` ones."""
    remote = files.remote_weights(model.weights, model.weights_file)
    if own := _own_lora(model):
        remote += files.OWN_LORA.remote(own)
    for location, _ in added:
        remote += files.ADDED_LORA.remote(location)
    return remote


def open_weights(model: WanBasedSettings, added: Sequence[tuple[str, float]]) -> TensorSource:
    """Read the headers of the transformer and its LoRAs. The result can be kept, since it holds no file's memory.

    `added` has the file and the strength of each LoRA that `lora=` names.
    """
    header = read_header(files.weights_file(model.weights, model.weights_file))
    if STAMP in header.metadata:
        require(
            not added,
            f"{header.file.parent} is quantised already, so lora= cannot be merged into it. "
            "Start from the unquantised weights, with lora= and quant=.",
        )
        _check_included_lora(model, header)
        return TensorFiles(header.file.parent)
    entries = _transformer(header, model)
    find = _Spellings(entries).find
    loras: list[Lora] = []
    changes: Changes = []
    if own := _own_lora(model):
        own_header = read_header(files.OWN_LORA.file(own))
        loras.append(_lora(own_header, "model.lora"))
        changes += loras[-1].changes(entries, find, 1.0, model.lora_alpha)
        _refuse_replacing_longlives(model, own_header, loras[-1])
    for location, strength in added:
        loras.append(_lora(read_header(files.ADDED_LORA.file(location)), "lora"))
        changes += loras[-1].changes(entries, find, strength)
    paths = [*header.paths, *(path for lora in loras for path in lora.paths)]
    source = MergedSource(header.file, paths, entries, changes)
    source.metadata["alphas"] = json.dumps([(lora.alphas, lora.is_stabilised) for lora in loras])
    return source
