"""micro's flow-matching loss, in fp32. The DiT is the product's own class, with slices in place of the cache.

All groups go through the per-token arithmetic together, in pieces of `PIECE` tokens, so that it compiles once.
Attention goes chunk by chunk, and never computes what a mask would hide.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

from inference.families.magi.block import Block
from inference.families.magi.dit import MagiDiT
from inference.families.magi.rotary import rotary_table, rotate
from scripts.training.denoiser import CHECKPOINT_STEPS, SHAPE, attend, bias_of, conditions
from scripts.training.micro.examples import Clip, Examples, Group

PIECE = 32
GRID = 8
LONGEST_CHUNKS = 16
KV_HEADS = SHAPE.num_query_groups
BANDS = (1.05, 0.54, 0.19, 0.028)
"""The fastest turns by 2.25 radians from a token to the next; the slowest barely turns over a memory test."""


@torch.no_grad()
def adapt(dit: MagiDiT) -> None:
    """Turn nano's weights into micro's first: a new stem and head, and attention that starts out local."""
    outer = dit.outer
    outer.bands.copy_(torch.tensor(BANDS))
    nn.init.normal_(outer.patch.weight, std=0.2)
    nn.init.zeros_(outer.final.weight)
    for name, parameter in dit.layers.named_parameters():
        if parameter.ndim == 2 and ".gates." not in name:
            parameter.mul_(0.05 / parameter.std())  # small weights learn faster
        if name.endswith((".q_norm.bias", ".k_norm.bias")):
            parameter[[4, 5, 6, 8, 9, 10]] = 1.5  # the three faster bands of rows and of columns


class Pieces(NamedTuple):
    """Chunks cut into pieces, with a row for each piece."""

    x: Tensor
    rotary: Tensor
    condition: Tensor
    rows: Tensor
    row_bias: Tensor


def _project(block: Block, x: Tensor, rotary: Tensor) -> tuple[Tensor, ...]:
    """q, k and v [pieces, tokens, heads, size], and the caption's queries."""
    q, k, v, qx, _ = block.attention.project(x, rotary)
    return *(part.transpose(1, 2).contiguous() for part in (q, k, v)), qx


def _update(block: Block, x: Tensor, seen: Tensor, qx: Tensor, condition: Tensor, rows: Tensor, bias: Tensor) -> Tensor:
    keys, values, _ = block.attention.project_caption(rows)
    cross = attend(rearrange(qx, "b (h g) n d -> b h (g n) d", h=KV_HEADS), keys, values, bias)
    cross = rearrange(cross, "b h (g n) d -> b n (h g d)", n=PIECE)
    return block.update(x, seen, cross, condition)


def _keys_and_values(block: Block, x: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    project = block.attention.project
    weight = project.get_parameter("qkv.weight")[-2 * SHAPE.kv_width :]
    k, v = rearrange(F.linear(project.norm(x), weight), "b n (two h d) -> two b n h d", two=2, h=KV_HEADS)
    return rotate(project.k_norm(k), rotary), v


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[clips, tokens, heads, size] each, to [clips, tokens, width]."""
    q = rearrange(q, "b n (h g) d -> b h (n g) d", h=KV_HEADS)
    out = F.scaled_dot_product_attention(q, k.transpose(1, 2), v.transpose(1, 2))
    return rearrange(out, "b h (n g) d -> b n (h g d)", g=SHAPE.num_attention_heads // KV_HEADS)


def _split(pieces: Tensor, parts: Sequence[Clip]) -> list[Tensor]:
    """Split the pieces into a tensor [clips, chunks, tokens, ...] for each part."""
    sizes = [part.given.numel() // PIECE for part in parts]
    return [
        own.reshape(*part.given.shape, *pieces.shape[2:]) for own, part in zip(pieces.split(sizes), parts, strict=True)
    ]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """The inverse of `_split`."""
    return torch.cat([tensor.reshape(-1, PIECE, *tensor.shape[3:]) for tensor in tensors])


def _group_attention(group: Group, q: Tensor, k: Tensor, v: Tensor, held_k: Tensor, held_v: Tensor) -> Tensor:
    keys, values = ([*held.unbind(1), *own.unbind(1)] for held, own in ((held_k, k), (held_v, v)))
    reaches = [1] * (q.shape[1] - len(group.reach)) + list(group.reach)
    seen = []
    for stop, (queries, reach) in enumerate(zip(q.unbind(1), reaches, strict=True), held_k.shape[1] + 1):
        visible = slice(max(0, stop - reach), stop)
        seen.append(_attention(queries, torch.cat(keys[visible], 1), torch.cat(values[visible], 1)))
    return torch.stack(seen, 1)


class Loss:
    """Called once a step. Prints each kind of group's recent loss from time to time."""

    def __init__(self, dit: MagiDiT, examples: Examples, compiled: bool = True) -> None:
        self.dit, self.examples, self.steps = dit, examples, 0
        self.recent: defaultdict[str, list[float]] = defaultdict(list)
        functions: list[Callable[..., Any]] = [_project, _update, _keys_and_values]
        self.project, self.update, self.keys_and_values = map(_for_any_count, functions) if compiled else functions
        table = rotary_table(dit.outer.bands, 0, (2 * LONGEST_CHUNKS, GRID, GRID))
        self.rotary = table.unflatten(0, (LONGEST_CHUNKS, 2, GRID, GRID))

    def _pieces(self, groups: Sequence[Group], parts: Sequence[Clip], noisy: Sequence[Tensor]) -> tuple[Pieces, Tensor]:
        def each(field: str) -> Tensor:
            copies = [(getattr(part, field), part.given.shape[2] // PIECE) for part in parts]
            return torch.cat([repeat(values, "b c ... -> (b c n) ...", n=count) for values, count in copies])

        outer = self.dit.outer
        rotary = [
            self.rotary[:, :, : group.grid[0], : group.grid[1]][part.chunk].flatten(2, 4)
            for group, part in zip(groups, parts, strict=True)
        ]
        condition, delta_loss = conditions(outer, each("time"), each("flag"))
        rows, bias = outer.embed_caption(each("caption")), bias_of(each("caption_mask"))[:, None, None]
        return Pieces(outer.embed_patches(_joined(noisy)), _joined(rotary), condition, rows, bias), delta_loss

    def _history(self, groups: Sequence[Group], parts: Sequence[Clip]) -> Iterator[list[list[Tensor]]]:
        """Layer by layer, the keys and the values of each group's frozen chunks."""
        with torch.no_grad():
            (x, rotary, *context), _ = self._pieces(groups, parts, [part.latents for part in parts])
        for block in self.dit.layers:
            yield [_split(held, parts) for held in self.keys_and_values(block, x, rotary)]
            with torch.no_grad():
                *qkv, qx = self.project(block, x, rotary)
                chunks = zip(*(_split(heads, parts) for heads in qkv), strict=True)
                seen = [_attention(*(z.flatten(0, 1) for z in own))[None] for own in chunks if own[0].numel()]
                x = self.update(block, x, _joined(seen), qx, *context)

    def velocities(self, groups: Sequence[Group], noisy: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Return the velocities of each group's `noisy` chunks, which are not frozen, and the loss of `conditions`."""
        frozen, live = _parts(groups)
        (x, rotary, *context), delta_loss = self._pieces(groups, live, noisy)
        for block, held in zip(self.dit.layers, self._history(groups, frozen), strict=False):
            *qkv, qx = self.project(block, x, rotary)
            seen = list(map(_group_attention, groups, *(_split(heads, live) for heads in qkv), *held))
            x = self.update(block, x, _joined(seen), qx, *context)
        return _split(self.dit.outer.output(x), live), delta_loss

    def __call__(self) -> Tensor:
        groups = self.examples.step()
        _, live = _parts(groups)
        # A token that is given is clean whatever its chunk's time, and has no velocity.
        targets = [(part.latents - torch.randn_like(part.latents)) * ~part.given[..., None] for part in live]
        noisy = [part.latents - (1 - part.time[..., None, None]) * v for part, v in zip(live, targets, strict=True)]
        velocities, delta_loss = self.velocities(groups, noisy)
        errors = []
        for group, part, velocity, target in zip(groups, live, velocities, targets, strict=True):
            errors.append(((velocity - target).square().mean(-1) * part.weight).sum())
            self.recent[group.name].append(errors[-1].item() / part.weight.sum().item())
        self.steps += 1
        if self.steps % (CHECKPOINT_STEPS // 4) == 0:
            print(", ".join(f"{name} {fmean(found):.3f}" for name, found in sorted(self.recent.items())), flush=True)
            self.recent.clear()
        return torch.stack(errors).sum() / sum(part.weight.sum() for part in live) + delta_loss


def _parts(groups: Sequence[Group]) -> tuple[list[Clip], list[Clip]]:
    """Each group's frozen chunks, and its others."""
    cuts = [(group.clips, group.clean * group.frozen) for group in groups]
    return (
        [Clip(*(field[:, :cut] for field in clips)) for clips, cut in cuts],
        [Clip(*(field[:, cut:] for field in clips)) for clips, cut in cuts],
    )


def _for_any_count(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled once for any number of pieces."""
    compiled = torch.compile(function)

    def call(block: Block, *tensors: Tensor) -> Any:
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(block, *tensors)

    return call
