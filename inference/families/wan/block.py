"""One layer. `Project`, `Mix` and `Update` are its per-token arithmetic around the two attentions.

A run has one time for all its frames, so a modulated norm is a layer norm with that time's weight and bias.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from inference.core.dit import Batch, Fusable
from inference.core.run import KV, Attention, Cache, Caption, Heads
from inference.families.wan.rotary import rotate
from inference.families.wan.shape import WanShape
from inference.kernels.products import Linear


def modulated(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], (1 + scale).to(x.dtype), shift.to(x.dtype), eps)


def _by_head(x: Tensor, heads: int) -> Tensor:
    return rearrange(x, "tokens (heads size) -> heads tokens size", heads=heads)


def _by_token(x: Tensor) -> Tensor:
    return rearrange(x, "heads tokens size -> tokens (heads size)").contiguous()


def _joined(slabs: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(slabs)) if len(slabs) > 1 else slabs[0]


class Project(Fusable):
    """Tokens [tokens, D] to rotated queries, rotated keys, values, and their input, all of that shape."""

    def __init__(self, shape: WanShape) -> None:
        super().__init__()
        self.heads, self.eps = shape.num_heads, shape.eps
        self.qkv: nn.Module = Linear(shape.dim, 3 * shape.dim)
        self.q_norm, self.k_norm = nn.RMSNorm(shape.dim, shape.eps), nn.RMSNorm(shape.dim, shape.eps)

    def _rotated(self, x: Tensor, rotary: Tensor) -> Tensor:
        return rotate(x.unflatten(-1, (self.heads, -1)), rotary).flatten(-2)

    def compute(self, x: Tensor, modulation: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        hidden = modulated(x, modulation[0], modulation[1], self.eps)
        q, k, v = self.qkv(hidden).chunk(3, dim=-1)
        return self._rotated(self.q_norm(q), rotary), self._rotated(self.k_norm(k), rotary), v.contiguous(), hidden


class Mix(Fusable):
    """Adds self-attention's result to the tokens. Returns them, and their queries for the prompt."""

    def __init__(self, shape: WanShape) -> None:
        super().__init__()
        self.out: nn.Module = Linear(shape.dim, shape.dim)
        self.norm = nn.LayerNorm(shape.dim, shape.eps)
        self.q: nn.Module = Linear(shape.dim, shape.dim)
        self.q_norm = nn.RMSNorm(shape.dim, shape.eps)

    def compute(self, x: Tensor, attended: Tensor, modulation: Tensor) -> tuple[Tensor, Tensor]:
        x = x.addcmul(self.out(attended), modulation[2].to(x.dtype))
        return x, self.q_norm(self.q(self.norm(x)))


class Update(Fusable):
    """Adds cross-attention's result to the tokens, then the feed-forward network's."""

    def __init__(self, shape: WanShape) -> None:
        super().__init__()
        self.eps = shape.eps
        self.out: nn.Module = Linear(shape.dim, shape.dim)
        self.fc1: nn.Module = Linear(shape.dim, shape.ffn_dim)
        self.fc2: nn.Module = Linear(shape.ffn_dim, shape.dim)

    def compute(self, x: Tensor, attended: Tensor, modulation: Tensor) -> Tensor:
        x = x + self.out(attended)
        wide = F.gelu(self.fc1(modulated(x, modulation[3], modulation[4], self.eps)), approximate="tanh")
        return x.addcmul(self.fc2(wide), modulation[5].to(x.dtype))


class Block(nn.Module):
    """Takes all the step's runs, each a batch of its own, so that offloaded weights are fetched once a step."""

    def __init__(self, shape: WanShape, layer: int) -> None:
        super().__init__()
        self.layer, self.last, self.heads = layer, layer == shape.num_layers - 1, shape.num_heads
        self.table = nn.Parameter(torch.zeros(1, 6, shape.dim))
        self.project, self.mix, self.update = Project(shape), Mix(shape), Update(shape)
        self.text_k, self.text_v = Linear(shape.dim, shape.dim), Linear(shape.dim, shape.dim)
        self.text_k_norm = nn.RMSNorm(shape.dim, shape.eps)

    def _text(self, caption: Caption) -> KV:
        if self.layer not in caption.kv:
            keys, values = self.text_k_norm(self.text_k(caption.embedded)), self.text_v(caption.embedded)
            caption.kv[self.layer] = KV(_by_head(keys, self.heads), _by_head(values, self.heads))
        return caption.kv[self.layer]

    def _project(self, batch: Batch, modulation: Tensor, slab: int) -> Heads:
        slabs = zip(batch.x[0].split(slab), batch.rotary[0].split(slab), strict=True)
        q, k, v, hidden = map(_joined, zip(*[self.project(x, modulation, rotary) for x, rotary in slabs], strict=True))
        return Heads(_by_head(q, self.heads), _by_head(k, self.heads), _by_head(v, self.heads), hidden)

    def _finish(self, x: Tensor, attended: Tensor, modulation: Tensor, text: KV, attention: Attention) -> Tensor:
        x, queries = self.mix(x, attended, modulation)
        attended = _by_token(attention(_by_head(queries, self.heads), [text]))
        del queries
        return self.update(x, attended, modulation)

    def _advance(self, batch: Batch, cache: Cache, attention: Attention, slab: int) -> None:
        (run,), modulation = batch.runs, self.table[0] + batch.condition[0, :6]
        goes_on = run.needs_velocity or not self.last
        attended = cache.attend(self.layer, run, self._project(batch, modulation, slab), attention if goes_on else None)
        if attended is None:
            batch.runs = []
            return
        attended, text = _by_token(attended), self._text(run.caption)
        slabs = zip(batch.x[0].split(slab), attended.split(slab), strict=True)
        batch.x = _joined([self._finish(x, part, modulation, text, attention) for x, part in slabs])[None]

    def forward(self, batches: Sequence[Batch], cache: Cache, attention: Attention) -> None:
        # A refresh goes in slabs of one block, which bounds its temporaries and needs no new compiled shape.
        block_tokens = [batch.x.shape[1] for batch in batches if batch.runs[0].route.span is None]
        for batch in batches:
            self._advance(batch, cache, attention, slab=max(block_tokens, default=batch.x.shape[1]))
        cache.end_layer(self.layer)
