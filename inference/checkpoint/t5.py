"""Build one of transformers' T5 encoders from checked tensors.

`from_pretrained` is not used. It fills missing tensors with random values, and while it runs it changes the default
dtype and patches PyTorch for every thread of the process.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from inference.checkpoint.check import check_tensors
from inference.checkpoint.entries import Entries, Entry, EntrySource
from inference.core.layout import TensorSpec
from inference.errors import REASON, refusing
from inference.kernels.products import linear

EMBEDDING = "shared.weight"
TIED_EMBEDDING = "encoder.embed_tokens.weight"
LOOKED_UP = (EMBEDDING, "relative_attention_bias.weight")
"""The endings of the names of the tables, from which a prompt reads only some rows."""
REMEDY = "Download it again, or correct model.text_encoder.path."
SLABS_IN_A_PRODUCT = 16
"""A product takes so many of a weight's slabs at once, since one with few rows is slow."""


def encoder_entries(entries: Mapping[str, Entry]) -> Entries:
    """Return the encoder's tensors, with its embedding once. A whole T5's files also hold a decoder."""
    kept = {name: entry for name, entry in entries.items() if not name.startswith(("decoder.", "lm_head."))}
    if tied := kept.pop(TIED_EMBEDDING, None):
        kept.setdefault(EMBEDDING, tied)
    return kept


def _shapes(config: Mapping[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield each module's name and the shape of its weight. Asking transformers would cost its slow import."""
    width, wide, heads = config["d_model"], config["d_ff"], config["num_heads"]
    inner = heads * config["d_kv"]
    is_gated = config.get("feed_forward_proj", "").startswith("gated")
    yield "shared", (config["vocab_size"], width)
    yield "encoder.final_layer_norm", (width,)
    for index in range(config["num_layers"]):
        attention, mlp = f"encoder.block.{index}.layer.0", f"encoder.block.{index}.layer.1"
        yield f"{attention}.layer_norm", (width,)
        for name in "qkv":
            yield f"{attention}.SelfAttention.{name}", (inner, width)
        yield f"{attention}.SelfAttention.o", (width, inner)
        if index == 0 or config.get("model_type") == "umt5":
            buckets = config.get("relative_attention_num_buckets", 32)
            yield f"{attention}.SelfAttention.relative_attention_bias", (buckets, heads)
        yield f"{mlp}.layer_norm", (width,)
        for name in ("wi_0", "wi_1") if is_gated else ("wi",):
            yield f"{mlp}.DenseReluDense.{name}", (wide, width)
        yield f"{mlp}.DenseReluDense.wo", (width, wide)


def encoder_tensors(config: Mapping[str, Any], folder: Path) -> list[TensorSpec]:
    """Return the tensors of the encoder that the config in this folder describes."""
    with refusing(f"The config.json in {folder} lacks {REASON}. {REMEDY}", KeyError):
        return [TensorSpec(f"{module}.weight", shape, torch.float32) for module, shape in _shapes(config)]


def check_encoder(config: Mapping[str, Any], tensors: EntrySource) -> None:
    """Refuse tensors that are missing, or that differ from what the config describes."""
    check_tensors(tensors, encoder_tensors(config, tensors.folder), lambda _: "no whole text encoder", REMEDY)


class MappedLinear(nn.Module):
    """A linear for the CPU whose weight stays in its file, unless it is given a copy to hold.

    It computes the same products either way, so holding the weight changes no bit of the result.
    """

    weight = None
    """transformers casts a linear's input to the dtype of this, unless it is None."""

    def __init__(self, entry: Entry, dtype: torch.dtype) -> None:
        """`dtype` is the one in which it multiplies."""
        super().__init__()
        self.entry, self.dtype = entry, dtype
        self.held: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        result = x.new_empty(*x.shape[:-1], self.entry.shape[0])
        for first, end in self.entry.slabs(SLABS_IN_A_PRODUCT):
            rows = self.entry.rows(first, end, self.dtype) if self.held is None else self.held[first:end]
            result[..., first:end] = linear(x.to(self.dtype), rows.contiguous())
        return result


def _empty(model_class: str, config: Mapping[str, Any]) -> Any:
    """Return the model on the meta device and without its embedding, whose rows are read as prompts need them."""
    import transformers

    kind = getattr(transformers, model_class)
    with torch.device("meta"):
        model = kind(kind.config_class.from_dict(dict(config)))
    model.set_input_embeddings(nn.Identity())
    return model.requires_grad_(False).eval()


class LoadedT5:
    """An encoder that is ready to run. On a GPU it holds its layers' weights, and on the CPU only if it is told to."""

    def __init__(
        self,
        model_class: str,
        config: Mapping[str, Any],
        tensors: EntrySource,
        device: str,
        dtype: torch.dtype,
        rounds_weights: bool = True,
    ) -> None:
        """Unless it `rounds_weights` to its dtype, a CPU multiplies in fp32."""
        self._model = model = _empty(model_class, config)
        self._device, self._dtype = device, dtype
        product_dtype = dtype if rounds_weights else torch.float32
        self._embedding = tensors.entries[EMBEDDING]
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.Linear) and device == "cpu":
                model.set_submodule(name, MappedLinear(tensors.entries[f"{name}.weight"], product_dtype))
        state = {name: tensors.read(name, dtype).to(device) for name in model.state_dict()}
        model.load_state_dict(state, assign=True)

    def hold(self) -> None:
        """Copy the weights that are still in their files into memory, so that no later prompt converts them again."""
        for module in self._model.modules():
            if isinstance(module, MappedLinear) and module.held is None:
                module.held = module.entry.read(self._dtype)

    @torch.no_grad()
    def __call__(self, tokens: tuple[int, ...]) -> Tensor:
        """Return the tokens' rows in fp32, on the CPU."""
        embedded = torch.empty(1, len(tokens), self._embedding.shape[1], dtype=self._dtype)
        for place, token in enumerate(tokens):
            embedded[0, place] = self._embedding.rows(token, token + 1)[0]
        return self._model(inputs_embeds=embedded.to(self._device)).last_hidden_state[0].float().cpu()
