"""Train nano's DiT by flow matching. It is the product's own class, with masks in place of the cache."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from inference.families.magi.block import INTERLEAVED_BLOCKS, Block
from inference.families.magi.dit import FREQUENCIES, MagiDiT, sinusoid
from inference.families.magi.rotary import rotary_table
from inference.families.magi.shape import NULL_CAPTION_ROWS, DitShape
from scripts.nano_training.examples import CHUNK_LATENTS, Example, Examples
from scripts.nano_training.optimiser import Optimiser
from scripts.nano_training.text import WIDTH

SHAPE = DitShape(
    num_layers=5,
    hidden_size=192,
    ffn_hidden_size=512,
    num_attention_heads=6,
    num_query_groups=2,
    kv_channels=32,
    caption_channels=WIDTH,
    cond_hidden_ratio=0.5,
)
CHUNK_TOKENS = 32
FAST_WAVES = 32
"""The sinusoid's fastest waves are left unused, so that the velocity is smooth in time."""


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """With heads grouped into rows. On a CPU, this trains several times faster than fused attention."""
    return ((q @ k.mT).float() * q.shape[-1] ** -0.5 + bias).softmax(-1).to(v.dtype) @ v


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
        out = _attend(queries, keys, values, bias)
        seen.append(rearrange(out, "b h (c g n) d -> (b c) n (h g d)", n=CHUNK_TOKENS, g=q.shape[1] // heads))
    keys, values, _ = block.attention.project_caption(rows)
    qx = rearrange(qx, "b (h g) n d -> b h (g n) d", h=SHAPE.num_query_groups)
    cross = rearrange(_attend(qx, keys, values, row_bias), "b h (g n) d -> b n (h g d)", n=CHUNK_TOKENS)
    both = rearrange([torch.cat(seen), cross], "two b n (i w) -> b n (i two w)", i=INTERLEAVED_BLOCKS)
    return block.update(x, both, condition)


def _bias(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -1e4)


def _loss(dit: MagiDiT, groups: list[list[Example]], layer: Callable[..., Tensor]) -> Tensor:
    fields = zip(*(example[:-1] for group in groups for example in group), strict=True)
    latents, index, time, given, weight, flag, caption, caption_mask = (torch.cat(field) for field in fields)
    rows_per_chunk = CHUNK_TOKENS * SHAPE.num_attention_heads // SHAPE.num_query_groups
    biases = [
        _bias(torch.stack([example.visible for example in group]))
        .repeat_interleave(rows_per_chunk, dim=1)
        .repeat_interleave(CHUNK_TOKENS, dim=2)[:, None]
        for group in groups
    ]
    # A frame that the prefix gives is clean whatever its time, and has no velocity.
    velocity = (latents - torch.randn_like(latents)) * ~given[..., None, None]
    noisy = latents - (1 - time)[:, None, None, None] * velocity

    ends = dit.ends
    deltas = ends.embed_time(sinusoid(torch.arange(2.0, 34.0, 2)))  # driven to 0: one set of weights for any δ
    told = torch.rand(len(time), 1) < 0.6
    condition = ends.embed_time(sinusoid(time)) + ends.flag(ends.null_rows[-1 - flag.long()])
    condition = condition + told * deltas[torch.randint(len(deltas), (len(time),))]
    tables = rotary_table(ends.bands, 0, (CHUNK_LATENTS * (int(index.max()) + 1), 4, 4))
    rotary = tables.unflatten(0, (-1, CHUNK_TOKENS))[index]
    x = ends.embed_patches(noisy.flatten(1, 2))
    with torch.autocast("cpu", torch.bfloat16):
        rows = ends.embed_caption(caption)
        for block in dit.layers:
            x = layer(block, x, rotary, condition, rows, _bias(caption_mask)[:, None, None], biases)
    error = F.mse_loss(ends.output(x), velocity.flatten(1, 2), reduction="none").mean((1, 2))
    return (error * weight).sum() / weight.sum() + deltas.square().mean()


def new_dit() -> MagiDiT:
    dit = MagiDiT(SHAPE)
    for name, parameter in dit.named_parameters():
        if name.endswith("post_norm.weight"):
            nn.init.constant_(parameter, -0.8)
        elif name.endswith(("q_norm.weight", "k_norm.weight", "x_norm.weight", "final_norm.weight")):
            nn.init.zeros_(parameter)
        elif name.endswith("gates.bias"):
            nn.init.constant_(parameter, 0.6)
    ends = dit.ends
    ends.bands.requires_grad_(False).copy_(torch.tensor([0.6, 0.23, 0.08, 0.012]))
    ends.null_rows.requires_grad_(False)
    ends.null_rows[:NULL_CAPTION_ROWS] = torch.randn(WIDTH)  # equal rows, so training needs only one
    ends.null_rows[-2:] = torch.randn(2, WIDTH) / 2
    waves = ends.get_parameter("time.0.weight")
    used = (torch.arange(2 * FREQUENCIES) % FREQUENCIES >= FAST_WAVES).float()
    waves.data *= used
    waves.register_hook(lambda gradient: gradient * used)
    return dit


def train_dit(dit: MagiDiT, examples: Examples, minutes: float, rate: float, checkpoint: Callable[[], None]) -> None:
    layer = torch.compile(_layer, dynamic=False)
    _loss(dit, examples.step(), layer).backward()  # compile before the clock starts
    dit.zero_grad()
    optimiser = Optimiser(dit, lambda name: name.startswith("layers.") and ".gates." not in name, minutes, rate)
    while not optimiser.done:
        optimiser.step(_loss(dit, examples.step(), layer))
        if optimiser.steps % 500 == 0:
            checkpoint()
    checkpoint()
