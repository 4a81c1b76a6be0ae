"""Wan's transformer as a function of its weights, for batches of whole clips. A test ties it to `WanDiT`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.families.wan.layout import WanLayout
from inference.families.wan.rotary import frequencies, rotary_table, rotate
from inference.families.wan.settings import NOISIEST
from inference.families.wan.shape import PATCH, WanShape
from inference.worlds.micro_wan.scenes import CLIP_BLOCKS
from scripts.training.text import WIDTH

SHAPE = WanShape(dim=192, ffn_dim=512, num_heads=6, num_layers=5, freq_dim=64, text_dim=WIDTH, text_len=16)
GRID = (3, 8, 8)
"""A block's latent frames, and the rows and columns of tokens in each."""

Weights = dict[str, Tensor]
"""Tensors under the names that the released files give them."""
KeysAndValues = list[tuple[Tensor, Tensor]]
"""One block's keys and values in each layer."""


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def _shapes() -> dict[str, tuple[int, ...]]:
    layout = WanLayout(SHAPE)
    shapes = {tensor.name: tensor.shape for tensor in layout.outer_tensors(torch.float32)}
    for layer in range(SHAPE.num_layers):
        shapes |= {tensor.name: tensor.shape for tensor in layout.small_tensors(layer, torch.float32)}
        for linear in layout.linears(layer):
            shapes[f"{linear.name}.weight"] = (linear.outputs, linear.inputs)
            shapes[f"{linear.name}.bias"] = (linear.outputs,)
    return shapes


def new_weights() -> Weights:
    """Return weights with which each layer starts as the identity, and attends most to nearby tokens."""
    weights = {}
    for name, shape in _shapes().items():
        is_last = name.endswith((".o.weight", "ffn.2.weight", "head.weight", "projection.1.weight"))
        if name.endswith(("bias", "modulation")) or is_last:
            weights[name] = torch.zeros(shape)
        elif "norm" in name:
            weights[name] = torch.ones(shape)
        else:
            weights[name] = torch.randn(shape) / shape[1] ** 0.5
    weights["patch_embedding.weight"] /= PATCH
    for layer in range(SHAPE.num_layers):
        weights[f"blocks.{layer}.modulation"][0, [2, 5]] = 1  # the two gates
        shared = torch.randn(SHAPE.dim)
        for part in "qk":
            weights[f"blocks.{layer}.self_attn.{part}.bias"] += shared
            weights[f"blocks.{layer}.self_attn.norm_{part}.weight"] *= 1.3
    return weights


def _linear(weights: Weights, name: str, x: Tensor) -> Tensor:
    return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, (SHAPE.dim,), eps=SHAPE.eps) * (1 + scale) + shift


def _split(x: Tensor) -> Tensor:
    return x.unflatten(-1, (SHAPE.num_heads, -1))


def _normed(weights: Weights, attention: str, part: str, x: Tensor) -> Tensor:
    """Return an attention's queries or keys, as [rows, tokens, width]."""
    projected = _linear(weights, f"{attention}.{part}", x)
    normed = F.rms_norm(projected.float(), (SHAPE.dim,), weights[f"{attention}.norm_{part}.weight"], SHAPE.eps)
    return normed.to(projected.dtype)


def before_attention(weights: Weights, x: Tensor, condition: Tensor, rotary: Tensor) -> list[Tensor]:
    """Return a layer's queries, keys and values, each [rows, heads, tokens, size]."""
    shift, scale = (weights["modulation"] + condition)[:, :2, None].unbind(1)
    hidden = _modulated(x, shift, scale)
    queries = rotate(_normed(weights, "self_attn", "q", hidden), rotary)
    keys = rotate(_normed(weights, "self_attn", "k", hidden), rotary)
    values = _linear(weights, "self_attn.v", hidden)
    return [_split(part).transpose(1, 2).contiguous() for part in (queries, keys, values)]


def after_attention(weights: Weights, x: Tensor, attended: Tensor, condition: Tensor, text: Tensor) -> Tensor:
    """Return the layer's output, given the result of its self-attention."""
    first_gate, shift, scale, second_gate = (weights["modulation"] + condition)[:, 2:, None].unbind(1)
    x = x + first_gate * _linear(weights, "self_attn.o", attended.transpose(1, 2).flatten(2))
    hidden = F.layer_norm(x, (SHAPE.dim,), weights["norm3.weight"], weights["norm3.bias"], SHAPE.eps)
    queries = _split(_normed(weights, "cross_attn", "q", hidden)).transpose(1, 2)
    keys = _split(_normed(weights, "cross_attn", "k", text)).transpose(1, 2)
    values = _split(_linear(weights, "cross_attn.v", text)).transpose(1, 2)
    read = F.scaled_dot_product_attention(queries, keys, values)
    x = x + _linear(weights, "cross_attn.o", read.transpose(1, 2).flatten(2))
    wide = F.gelu(_linear(weights, "ffn.0", _modulated(x, shift, scale)), approximate="tanh")
    return x + second_gate * _linear(weights, "ffn.2", wide)


class Slots(NamedTuple):
    """The blocks that go through the transformer together. Each tensor is [slots, clips, ...]."""

    tokens: Tensor
    sigmas: Tensor
    captions: Tensor
    blocks: list[int]
    """Each slot's place in the clip."""
    sees: list[list[int]]
    """The slots that each one attends to. The numbers count the blocks of `past` first."""


class Transformer:
    """Runs any weights on `Slots`. `caption_rows` is [captions, text_len, text_dim]."""

    def __init__(self, caption_rows: Tensor, compiled: bool = False) -> None:
        self.caption_rows, self.device = caption_rows, caption_rows.device
        starts = range(0, CLIP_BLOCKS * GRID[0], GRID[0])
        self.rotary = [rotary_table(SHAPE.head_size, start, GRID, self.device) for start in starts]
        self.frequencies = frequencies(SHAPE.freq_dim // 2, self.device)
        self.before = torch.compile(before_attention, dynamic=False, disable=not compiled)
        self.after = torch.compile(after_attention, dynamic=False, disable=not compiled)

    def _time(self, weights: Weights, sigmas: Tensor) -> Tensor:
        angles = NOISIEST * sigmas.flatten()[:, None] * self.frequencies
        waves = torch.cat([angles.cos(), angles.sin()], dim=1).float()
        return _linear(weights, "time_embedding.2", F.silu(_linear(weights, "time_embedding.0", waves)))

    def _text(self, weights: Weights, captions: Tensor) -> Tensor:
        hidden = _linear(weights, "text_embedding.0", self.caption_rows[captions.flatten()])
        return _linear(weights, "text_embedding.2", F.gelu(hidden, approximate="tanh"))

    @staticmethod
    def _attend(heads: list[Tensor], sees: list[list[int]], past: list[tuple[Tensor, Tensor]]) -> Tensor:
        queries, keys, values = (part.chunk(len(sees)) for part in heads)
        blocks, results = [*past, *zip(keys, values, strict=True)], []
        for own, seen in zip(queries, sees, strict=True):
            seen_keys = torch.cat([blocks[slot][0] for slot in seen], dim=2)
            seen_values = torch.cat([blocks[slot][1] for slot in seen], dim=2)
            results.append(F.scaled_dot_product_attention(own, seen_keys, seen_values))
        return torch.cat(results).contiguous()

    def __call__(
        self, weights: Weights, slots: Slots, past: Sequence[KeysAndValues] = ()
    ) -> tuple[Tensor, KeysAndValues]:
        """Return the slots' velocities, and their keys and values."""
        time, text = self._time(weights, slots.sigmas), self._text(weights, slots.captions)
        condition = _linear(weights, "time_projection.1", F.silu(time)).unflatten(1, (6, -1))
        clips, stored = slots.tokens.shape[1], []
        rotary = torch.stack([self.rotary[block] for block in slots.blocks]).repeat_interleave(clips, dim=0)
        embedding = weights["patch_embedding.weight"].movedim(1, -1).flatten(1)
        x = F.linear(slots.tokens.flatten(0, 1), embedding, weights["patch_embedding.bias"])
        with mixed_precision(self.device):
            for layer in range(SHAPE.num_layers):
                prefix = f"blocks.{layer}."
                own = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
                heads = self.before(own, x, condition, rotary)
                stored.append((heads[1], heads[2]))
                attended = self._attend(heads, slots.sees, [block[layer] for block in past])
                x = self.after(own, x, attended, condition, text)
        shift, scale = (weights["head.modulation"] + time[:, None])[:, :, None].unbind(1)
        return _linear(weights, "head.head", _modulated(x, shift, scale)).view_as(slots.tokens), stored
