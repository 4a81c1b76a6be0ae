"""Write random weights of any model's size in the release's layout, to measure speed and memory without a download.

python -m scripts.random_weights FOLDER model=magi_4.5b_base [OVERRIDE ...]
"""

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from inference.config.compose import compose, quoted
from inference.core.layout import TensorSpec
from inference.core.settings import ModelSettings
from inference.errors import InputError, require
from inference.families.magi.layout import MagiLayout
from inference.families.magi.settings import MagiSettings
from inference.families.magi.vae import VaeShape, ViTVAE
from inference.families.magi.vae_files import WEIGHTS
from inference.quant.fp8 import FP8, FP8_MAX, Fp8Format

SHARD_BYTES = 1 << 29
FP8_INPUT_SCALE = 8 / FP8_MAX


def _uniform(shape: tuple[int, ...], bound: float, rng: np.random.Generator) -> Tensor:
    """Draw uniform values from random 16-bit integers, which are several times quicker to draw than floats."""
    return torch.from_numpy(rng.integers(-(2**15), 2**15, shape, np.int16)) * (bound / 2**15)


def _draw(spec: TensorSpec, less_one: bool, rng: np.random.Generator) -> Tensor:
    """Values that keep activations of order one. `less_one`: most norms' weights are stored less one."""
    module, _, part = spec.name.rpartition(".")
    if part in ("input_scale", "smooth_scale"):
        return torch.full(spec.shape, FP8_INPUT_SCALE)
    if part == "weight_scale":
        return torch.full(spec.shape, 0.02 / FP8_MAX)
    if part == "bands":
        return 10000 ** -torch.linspace(0, 1, spec.shape[0])
    if spec.dtype == FP8:
        return _uniform(spec.shape, FP8_MAX, rng).to(FP8)
    if len(spec.shape) > 1:
        return _uniform(spec.shape, math.prod(spec.shape[1:]) ** -0.5, rng).to(spec.dtype)
    centred_on_one = part == "weight" and (not less_one or module.endswith(".layer_norm"))
    return (_uniform(spec.shape, 0.1, rng) + centred_on_one).to(spec.dtype)


def _shards(specs: Sequence[TensorSpec], limit: int) -> Iterator[list[TensorSpec]]:
    shard: list[TensorSpec] = []
    size = 0
    for spec in specs:
        if size >= limit:
            yield shard
            shard, size = [], 0
        shard.append(spec)
        size += math.prod(spec.shape) * spec.dtype.itemsize
    yield shard


def write_random_weights(model: ModelSettings, root: Path, seed: int = 0, shard_bytes: int = SHARD_BYTES) -> list[str]:
    """Write the DiT under `root`, a shard at a time. Returns the overrides that run it on given `prompt_embeds`.

    They name nano's VAE, so that nothing is downloaded.
    """
    assert isinstance(model, MagiSettings)
    folder, rng = root / model.weights_folder, np.random.default_rng(seed)
    require(not folder.exists(), f"{folder} exists already. Delete it, or name another folder.")
    folder.mkdir(parents=True)
    specs = MagiLayout(model.shape).tensors(getattr(torch, model.dtype), Fp8Format() if model.fp8 else None)
    shards = list(_shards(specs, shard_bytes))
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({spec.name: _draw(spec, model.shape.apply_layernorm_1p, rng) for spec in shard}, folder / name)
        files |= {spec.name: name for spec in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}, indent=1))
    return [f"model.weights={quoted(root)}", "model.flags=[]", "model.vae.path=builtin://nano/vae"]


def write_random_vae(shape: VaeShape, root: Path, seed: int = 0) -> list[str]:
    """Write a bf16 VAE under `root`. `VaeShape()` is the release's. Returns the override that uses it."""
    folder, rng = root / "vae", np.random.default_rng(seed)
    require(not folder.exists(), f"{folder} exists already. Delete it, or name another folder.")
    folder.mkdir(parents=True)
    with torch.device("meta"):
        empty = ViTVAE(shape).state_dict()
    specs = (TensorSpec(name, tuple(tensor.shape), torch.bfloat16) for name, tensor in empty.items())
    save_file({spec.name: _draw(spec, False, rng) for spec in specs}, folder / WEIGHTS)
    (folder / "config.json").write_text(json.dumps({"ddconfig": asdict(shape) | {"conv_last_layer": True}}, indent=1))
    return [f"model.vae.path={quoted(folder)}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE")
    parser.add_argument("--vae", action="store_true", help="also write a VAE of the release's size")
    args = parser.parse_intermixed_args()
    try:
        settings = compose(args.overrides)
        overrides = write_random_weights(settings.model, args.folder, settings.seed)
        if args.vae:
            overrides += write_random_vae(VaeShape(), args.folder, settings.seed)
    except InputError as error:
        parser.error(str(error))
    print("Use them with:", *args.overrides, *overrides)


if __name__ == "__main__":
    main()
