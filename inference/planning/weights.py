"""The bytes of each stage's weights, from their dimensions alone."""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import torch

from inference.checkpoint.files import read_json
from inference.checkpoint.locate import is_remote, t5_folder
from inference.core.settings import DTYPES, Settings
from inference.errors import require_choice
from inference.families.magi.layout import LAYERS, expected_tensors
from inference.families.magi.vae import VaeShape
from inference.quant.formats import format_for

T5_TARGET = "inference.families.magi.text.T5Encoder"
T5_XXL_PARAMETERS = 4_762_310_656


class DitBytes(NamedTuple):
    ends: int
    layers: list[int]

    @property
    def total(self) -> int:
        return self.ends + sum(self.layers)


def itemsize(dtype: str) -> int:
    require_choice("dtype", dtype, DTYPES)
    return getattr(torch, dtype).itemsize


def dit_bytes(settings: Settings) -> DitBytes:
    model = settings.model
    shape = replace(model.shape, num_layers=min(3, model.shape.num_layers))  # the inner layers are all alike
    sizes: Counter[str] = Counter()
    for spec in expected_tensors(shape, getattr(torch, model.dtype), format_for(settings)):
        owner = spec.name.split(".")[2] if spec.name.startswith(LAYERS) else "ends"
        sizes[owner] += math.prod(spec.shape) * spec.dtype.itemsize
    ends, layers = sizes.pop("ends"), list(sizes.values())
    return DitBytes(ends, layers[:1] + layers[1:2] * (model.shape.num_layers - shape.num_layers) + layers[1:])


def text_encoder_bytes(settings: Settings) -> int:
    """T5-XXL is assumed for a T5 that is not local. An encoder of the user's own counts as 0."""
    encoder = settings.model.text_encoder
    if encoder["_target_"] != T5_TARGET:
        return 0
    if is_remote(encoder["path"]):
        return T5_XXL_PARAMETERS * itemsize(encoder["dtype"])
    config = read_json(t5_folder(encoder["path"]) / "config.json")
    mlp = config["d_ff"] * (3 if config.get("feed_forward_proj", "").startswith("gated") else 2)
    layer = 4 * config["num_heads"] * config["d_kv"] + mlp + 2
    return config["d_model"] * (config["vocab_size"] + config["num_layers"] * layer) * itemsize(encoder["dtype"])


def vae_half_bytes(shape: VaeShape, dtype: str) -> int:
    """Of the encoder or the decoder, which differ by a few small layers."""
    block = (4 + 2 * shape.mlp_ratio) * shape.embed_dim + 9 + shape.mlp_ratio
    return int(shape.embed_dim * (shape.depth * block + math.prod(shape.grid))) * itemsize(dtype)
