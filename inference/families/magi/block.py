"""One layer of the DiT. `Project` and `Update` are its per-token arithmetic, and can be compiled."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from inference.core.dit import Batch
from inference.core.products import Linear
from inference.core.run import KV, Attention, Cache, Caption, Heads
from inference.families.magi.rotary import rotate
from inference.families.magi.shape import DitShape

INTERLEAVED_BLOCKS = 8
SLAB_VALUES = 40_000_000
"""A larger run goes through the per-token arithmetic in slabs of tokens, which bounds its temporaries."""


def slabs(tokens: int, width: int) -> list[slice]:
    """As few as will do, and as equal as can be."""
    size = math.ceil(tokens / math.ceil(tokens * width / SLAB_VALUES))
    return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]


def _by_slabs(compute: Callable[[slice], Sequence[Tensor]], x: Tensor) -> Sequence[Tensor]:
    """`compute` takes some of x's tokens, and returns tensors with the tokens in their last dimension but one."""
    parts = [compute(tokens) for tokens in slabs(*x.shape[1:])]
    return parts[0] if len(parts) == 1 else [torch.cat(alike, dim=-2) for alike in zip(*parts, strict=True)]


class Norm(nn.LayerNorm):
    """A LayerNorm in its weight's dtype, whose weight is stored less one when the model says so."""

    def __init__(self, width: int, shape: DitShape) -> None:
        super().__init__(width, shape.layernorm_epsilon)
        self.less_one = shape.apply_layernorm_1p

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight + 1 if self.less_one else self.weight
        return F.layer_norm(x.to(weight.dtype), self.normalized_shape, weight, self.bias, self.eps)


class Project(nn.Module):
    def __init__(self, shape: DitShape) -> None:
        super().__init__()
        self.heads = [shape.num_attention_heads] * 2 + [shape.num_query_groups] * 2
        self.norm = nn.LayerNorm(shape.hidden_size, shape.layernorm_epsilon)
        self.qkv: nn.Module = Linear(shape.hidden_size, sum(self.heads) * shape.kv_channels, bias=False)
        self.q_norm, self.qx_norm, self.k_norm = (Norm(shape.kv_channels, shape) for _ in range(3))

    def forward(self, x: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """[runs, tokens, D] to q, k, v and the caption's queries, [runs, heads, tokens, size], and their input."""
        hidden = self.norm(x)
        q, qx, k, v = self.qkv(hidden).unflatten(-1, (sum(self.heads), -1)).split(self.heads, dim=2)
        q = rotate(self.q_norm(q), rotary).to(v.dtype).transpose(1, 2)
        k = rotate(self.k_norm(k), rotary).to(v.dtype).transpose(1, 2).contiguous()
        return q, k, v.transpose(1, 2).contiguous(), self.qx_norm(qx).transpose(1, 2), hidden


class MagiAttention(nn.Module):
    """Self-attention over the chunks that a run sees, and cross-attention over its caption."""

    def __init__(self, shape: DitShape, layer: int) -> None:
        super().__init__()
        self.layer, self.kv_heads = layer, shape.num_query_groups
        self.project = Project(shape)
        self.caption_kv = Linear(shape.hidden_size, 2 * shape.kv_width, bias=False)
        self.kx_norm = Norm(shape.kv_channels, shape)

    def project_caption(self, embedded: Tensor) -> KV:
        keys, values = self.caption_kv(embedded).unflatten(-1, (self.kv_heads, 2, -1)).movedim(-4, -3).unbind(-2)
        return KV(self.kx_norm(keys), values.contiguous())

    def _caption(self, caption: Caption) -> KV:
        if self.layer not in caption.kv:
            assert caption.embedded is not None
            caption.kv[self.layer] = self.project_caption(caption.embedded)
        return caption.kv[self.layer]

    def forward(self, batch: Batch, going_on: list[bool], cache: Cache, attention: Attention) -> list[Tensor]:
        """Self- and cross-attention results [heads, tokens, size], in turn, of the runs that go on."""
        results = []
        projected = _by_slabs(lambda tokens: self.project(batch.x[:, tokens], batch.rotary[:, tokens]), batch.x)
        for run, goes_on, q, k, v, qx, hidden in zip(batch.runs, going_on, *projected, strict=True):
            seen = cache.attend(self.layer, run, Heads(q, k, v, hidden), attention if goes_on else None)
            if seen is not None:
                results += [seen, attention(qx, [self._caption(run.caption)])]
        return results


class Update(nn.Module):
    def __init__(self, shape: DitShape) -> None:
        super().__init__()
        width, self.gated = shape.hidden_size, shape.gated_linear_unit
        self.gates = Linear(shape.condition_width, 2 * width)
        self.proj: nn.Module = Linear(2 * shape.query_width, width, bias=False)
        self.attention_post_norm = Norm(width, shape)
        self.mlp_norm = nn.LayerNorm(width, shape.layernorm_epsilon)
        self.fc1: nn.Module = Linear(width, shape.fc1_width, bias=False)
        self.fc2: nn.Module = Linear(shape.ffn_hidden_size, width, bias=False)
        self.mlp_post_norm = Norm(width, shape)

    def _activate(self, x: Tensor) -> Tensor:
        if not self.gated:
            return F.gelu(x)
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate) * value

    def forward(self, x: Tensor, attended: Tensor, condition: Tensor) -> Tensor:
        """x is [runs, tokens, D], attended what `interleave` gives, and condition [runs, width]."""
        first, second = self.gates(F.silu(condition.to(x.dtype))).tanh().float()[:, None].chunk(2, dim=-1)
        x = self.attention_post_norm(self.proj(attended) * first).add_(x).to(x.dtype)
        mlp = self.fc2(self._activate(self.fc1(self.mlp_norm(x))))
        return self.mlp_post_norm(mlp * second).add_(x).to(x.dtype)


def interleave(results: Sequence[Tensor]) -> Tensor:
    """Each run's self- and cross-attention results to the output projection's input [runs, tokens, width]."""
    blocks = [result.transpose(0, 1).flatten(1).unflatten(1, (INTERLEAVED_BLOCKS, -1)) for result in results]
    if len(blocks) == 2:  # one run, as at every real size: a single copy
        return torch.stack(blocks, dim=2).flatten(1)[None]
    return torch.stack(blocks).unflatten(0, (-1, 2)).movedim(1, 3).flatten(2)


class Block(nn.Module):
    def __init__(self, shape: DitShape, layer: int) -> None:
        super().__init__()
        self.layer, self.last = layer, layer == shape.num_layers - 1
        self.attention = MagiAttention(shape, layer)
        self.update = Update(shape)

    def _advance(self, batch: Batch, cache: Cache, attention: Attention) -> None:
        going_on = [run.needs_velocity or not self.last for run in batch.runs]
        results = self.attention(batch, going_on, cache, attention)
        if not all(going_on):
            kept = [index for index, goes_on in enumerate(going_on) if goes_on]
            batch.runs = [batch.runs[index] for index in kept]
            if not kept:
                return
            batch.x = torch.stack([batch.x[index] for index in kept])
            batch.condition = torch.stack([batch.condition[index] for index in kept])
        attended = interleave(results)
        results.clear()
        (batch.x,) = _by_slabs(
            lambda tokens: [self.update(batch.x[:, tokens], attended[:, tokens], batch.condition)], batch.x
        )

    def forward(self, batches: Sequence[Batch], cache: Cache, attention: Attention) -> None:
        """Takes all the step's runs, so that offloaded weights are fetched once a step."""
        for batch in batches:
            self._advance(batch, cache, attention)
        cache.end_layer(self.layer)
