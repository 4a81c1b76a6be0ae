"""nano's flow-matching loss. The DiT is the product's own class, with masks in place of the cache."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from inference.families.magi.block import Block
from inference.families.magi.dit import MagiDiT
from inference.families.magi.rotary import rotary_table
from scripts.training.denoiser import SHAPE, attend, bias_of, conditions
from scripts.training.nano.examples import CHUNK_LATENTS, Example, Examples

CHUNK_TOKENS = 32


def _layer(
    block: Block,
    x: Tensor,
    rotary: Tensor,
    condition: Tensor,
    rows: Tensor,
    row_bias: Tensor,
    biases: list[Tensor],
) -> Tensor:
    q, k, v, qx, _ = block.attention.project(x, rotary)
    seen, sizes = [], [bias.shape[0] * bias.shape[-1] // CHUNK_TOKENS for bias in biases]
    for bias, queries, keys, values in zip(biases, q.split(sizes), k.split(sizes), v.split(sizes), strict=True):
        clips, heads = len(bias), SHAPE.num_query_groups
        queries = rearrange(queries, "(b c) (h g) n d -> b h (c g n) d", b=clips, h=heads)
        keys, values = (rearrange(z, "(b c) h n d -> b h (c n) d", b=clips) for z in (keys, values))
        out = attend(queries, keys, values, bias)
        seen.append(rearrange(out, "b h (c g n) d -> (b c) n (h g d)", n=CHUNK_TOKENS, g=q.shape[1] // heads))
    keys, values, _ = block.attention.project_caption(rows)
    qx = rearrange(qx, "b (h g) n d -> b h (g n) d", h=SHAPE.num_query_groups)
    cross = rearrange(attend(qx, keys, values, row_bias), "b h (g n) d -> b n (h g d)", n=CHUNK_TOKENS)
    return block.update(x, torch.cat(seen), cross, condition)


def _loss(dit: MagiDiT, groups: list[list[Example]], layer: Callable[..., Tensor]) -> Tensor:
    fields = zip(*(example[:-1] for group in groups for example in group), strict=True)
    latents, index, time, given, weight, flag, caption, caption_mask = (torch.cat(field) for field in fields)
    rows_per_chunk = CHUNK_TOKENS * SHAPE.num_attention_heads // SHAPE.num_query_groups
    biases = [
        bias_of(torch.stack([example.visible for example in group]))
        .repeat_interleave(rows_per_chunk, dim=1)
        .repeat_interleave(CHUNK_TOKENS, dim=2)[:, None]
        for group in groups
    ]
    # A frame that the prefix gives is clean whatever its time, and has no velocity.
    velocity = (latents - torch.randn_like(latents)) * ~given[..., None, None]
    noisy = latents - (1 - time)[:, None, None, None] * velocity

    outer = dit.outer
    condition, delta_loss = conditions(outer, time, flag)
    tables = rotary_table(outer.bands, 0, (CHUNK_LATENTS * (int(index.max()) + 1), 4, 4))
    rotary = tables.unflatten(0, (-1, CHUNK_TOKENS))[index]
    x = outer.embed_patches(noisy.flatten(1, 2))
    with torch.autocast("cpu", torch.bfloat16):
        rows = outer.embed_caption(caption)
        for block in dit.layers:
            x = layer(block, x, rotary, condition, rows, bias_of(caption_mask)[:, None, None], biases)
    error = F.mse_loss(outer.output(x), velocity.flatten(1, 2), reduction="none").mean((1, 2))
    return (error * weight).sum() / weight.sum() + delta_loss


def step_loss(dit: MagiDiT, examples: Examples) -> Callable[[], Tensor]:
    layer = torch.compile(_layer, dynamic=False)
    return lambda: _loss(dit, examples.step(), layer)
