"""`attention=sparse`: each tile of queries reads the key tiles that matter to it, and the means of the others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from inference.attention.dense import auto_attention, join
from inference.attention.partial import Part, attend_part, combined
from inference.attention.tiles import joined_positions, tile_order
from inference.core.components import Site
from inference.core.cost import FP32
from inference.core.geometry import Geometry
from inference.core.run import KV
from inference.errors import require, require_whole
from inference.kernels.products import equal_parts

GATHERED_VALUES = 1 << 20
GATHERED_VALUES_ON_GPU = 1 << 26
"""Tiles of queries are computed together, as long as their gathered keys have no more values than this."""
HEAD_VALUES = 1 << 18
"""A CPU takes one KV head at a time once its keys have so many values, so that its sorted copies stay in cache."""
LARGE_TILE = 32
"""Tiles this large let eight times as many queries share a choice, so that gathering is cheap beside the products."""
WIDE_HEAD = 128
"""The head size of the released models. The built-in ones are narrower, and are there to show what tiles lose."""


class Tiles(NamedTuple):
    """Keys and values [KV heads, tiles, tokens, head size], and their bias [KV heads, tiles, tokens]."""

    keys: Tensor
    values: Tensor
    bias: Tensor | None

    def stand_ins(self) -> "Tiles":
        """Return each tile as one token. The caller adds log(tokens) to its logit to give it the tile's weight."""
        if self.bias is None:
            return Tiles(self.keys.mean(2, keepdim=True), self.values.mean(2, keepdim=True), None)
        weights = self.bias.softmax(2, dtype=torch.float32)[:, :, None].to(self.keys.dtype)
        bias = self.bias.float().logsumexp(2, keepdim=True) - math.log(self.bias.shape[2])
        return Tiles(weights @ self.keys, weights @ self.values, bias)

    def attend(self, queries: Tensor, chosen: Tensor) -> Part:
        """Attend each tile of queries [heads, query tiles, tokens, head size] to its `chosen` tiles."""
        kv_heads, tiles = self.keys.shape[:2]
        kv_head = torch.arange(len(chosen), device=chosen.device) // (len(chosen) // kv_heads)
        index = (chosen + tiles * kv_head[:, None, None]).flatten()

        def gathered(tensor: Tensor, last: Sequence[int]) -> Tensor:
            return tensor.flatten(0, 1).index_select(0, index).view(*chosen.shape[:2], *last)

        keys, values = (gathered(part, (-1, part.shape[3])) for part in (self.keys, self.values))
        return attend_part(queries, keys, values, None if self.bias is None else gathered(self.bias, (1, -1)))


def _take(tensor: Tensor, order: Tensor) -> Tensor:
    """Return the tokens of a tensor [heads, tokens, ...] in the given order, which is [1 or heads, tokens]."""
    if len(order) == 1:
        return tensor.index_select(1, order[0])
    return tensor[torch.arange(len(tensor), device=tensor.device)[:, None], order]


def _divided(others: KV, order: Tensor, tile: int) -> tuple[KV, Tiles]:
    """Return the first few tokens, which fill no tile, and the tiles."""
    spare = order.shape[1] % tile
    few, many = order[:, :spare], order[:, spare:]
    keys, values, bias = others
    head = KV(_take(keys, few), _take(values, few), None if bias is None else _take(bias[:, 0], few)[:, None])
    parts = (keys, values, None if bias is None else bias[:, 0])
    return head, Tiles(*(None if part is None else _take(part, many).unflatten(1, (-1, tile)) for part in parts))  # type: ignore[arg-type]


def ranked_tiles(pooled: Tensor, stand_ins: Tiles) -> Tensor:
    """Rank the key tiles for each mean query [KV heads, group, query tiles, size], the most attended first.

    The result is [heads, query tiles, key tiles].
    """
    logits = pooled.float() @ stand_ins.keys[:, None, :, 0].float().mT * pooled.shape[-1] ** -0.5
    if stand_ins.bias is not None:
        logits = logits + stand_ins.bias[:, None].mT
    return logits.flatten(0, 1).argsort(dim=-1, descending=True, stable=True)


@dataclass(frozen=True, kw_only=True)
class Sparse:
    """A run attends to all of its own chunk, and to the share `keep` of the other chunks' tiles.

    Tiles are chosen by mean query and mean key. Each dropped tile stands in as its mean key and value, weighted by its
    size. Cross-attention stays dense.
    """

    keep: float = 0.25
    tile: int | str | None = None
    """The number of keys in a tile. With None or `auto` it is 64, or as many fewer as leave 32 tiles to a chunk.

    With `auto`, a released model attends densely where that would leave fewer than 32 keys in a tile.
    """

    @property
    def tolerance(self) -> float:
        """The relative error that `magiflow check` allows its small cases. It rises steeply as `keep` nears 0."""
        dropped = 1 - self.keep
        return 0.3 * dropped + 0.5 * dropped**4

    def __post_init__(self) -> None:
        valid = isinstance(self.keep, int | float) and not isinstance(self.keep, bool) and 0 <= self.keep <= 1
        require(valid, f"attention.keep={self.keep} must be a share from 0 to 1, such as 0.25.")
        if self.tile not in (None, "auto"):
            require_whole("attention.tile", self.tile, 2, 4096)

    def __call__(self, queries: Tensor, blocks: Sequence[KV]) -> Tensor:
        return auto_attention(queries, blocks)

    def tile_sizes(self, geometry: Geometry, queries: int) -> tuple[int, int]:
        """Return the size of a tile of queries, which splits them as equally as it can, and that of a tile of keys."""
        usual = min(64, max(2, 1 << geometry.chunk_tokens.bit_length() >> 6))
        tile = self.tile if isinstance(self.tile, int) else usual
        most = tile * (8 if tile >= LARGE_TILE else 1)
        return math.ceil(queries / math.ceil(queries / most)), tile

    def stays_dense(self, geometry: Geometry) -> bool:
        """Return whether `tile=auto` drops nothing at this size, since gathering would cost more than it saves."""
        _, tile = self.tile_sizes(geometry, geometry.chunk_tokens)
        return self.tile == "auto" and tile < LARGE_TILE and geometry.head_size >= WIDE_HEAD

    def _kept(self, geometry: Geometry, tiles: ArrayLike) -> NDArray[np.int64]:
        share = 1 if self.stays_dense(geometry) else self.keep
        return np.ceil(np.multiply(tiles, share) - 1e-9).astype(np.int64)

    def pairs(self, geometry: Geometry, queries: int, own: int, others: ArrayLike) -> NDArray[np.int64]:
        """Return the pairs of a query and a key in one call, given the numbers of the run's own keys and of others.

        It counts the stand-ins, the padding of the last tile of queries, and the choosing, which needs no values.
        """
        query_tile, tile = self.tile_sizes(geometry, queries)
        tiles, spare = np.divmod(others, tile)
        kept, query_tiles = self._kept(geometry, tiles), math.ceil(queries / query_tile)
        sparse = query_tiles * query_tile * (own + spare + kept * tile + tiles - kept) + query_tiles * tiles // 2
        return np.where(kept < tiles, sparse, queries * np.add(own, others))

    def scratch_bytes(self, geometry: Geometry, seen_bytes: float, on_gpu: bool) -> float:
        """Return the bytes of the joined K/V and their sorted copy, the sorted queries and results, and a gather."""
        queries = geometry.heads * geometry.chunk_tokens * geometry.head_size * (geometry.itemsize if on_gpu else FP32)
        most = 2 * (GATHERED_VALUES_ON_GPU if on_gpu else GATHERED_VALUES) * geometry.itemsize
        one = self.keep * seen_bytes * geometry.heads / geometry.kv_heads
        query_tile, _ = self.tile_sizes(geometry, geometry.chunk_tokens)
        gathered = min(max(most, one), one * geometry.chunk_tokens / query_tile)
        return max(2 * seen_bytes, seen_bytes + 3 * queries + gathered)

    def self_attention(self, queries: Tensor, blocks: Sequence[KV], site: Site) -> Tensor:
        *others, own = blocks
        kv_heads, tokens, seen = len(own.keys), queries.shape[1], sum(block.keys.shape[1] for block in others)
        site.tally.attended_pairs += int(self.pairs(site.geometry, tokens, own.keys.shape[1], seen))
        query_tile, tile = self.tile_sizes(site.geometry, tokens)
        kept = int(self._kept(site.geometry, seen // tile))
        if kept == seen // tile:
            return auto_attention(queries, blocks)
        require(
            all(block.bias is None or block.bias.shape[:2] == (kv_heads, 1) for block in blocks),
            "attention=sparse takes a bias for each key, and this one differs between queries. Use attention=auto.",
        )
        grid, device = site.geometry.grid, queries.device
        key_order = tile_order(joined_positions(site.key_positions[:-1], device), grid, tile)
        order = tile_order(joined_positions([site.query_positions], device), grid, query_tile)[0]
        padded, in_order = torch.cat([order, order[-1:].expand(-tokens % query_tile)]), order.argsort()

        def attend(some: slice, heads: slice) -> Tensor:
            *others, own = (KV(k[some], v[some], None if bias is None else bias[some]) for k, v, bias in blocks)
            count = len(own.keys)
            spare, tiles = _divided(join(others, count), key_order[some] if len(key_order) > 1 else key_order, tile)
            whole = join([spare, own] if seen % tile else [own], count)
            tiled = _take(queries[heads], padded[None]).unflatten(1, (-1, query_tile))
            result = rearrange(_attend_tiles(tiled, whole, tiles, kept), "h n t d -> (n t) h d")
            return result.to(queries.dtype).index_select(0, in_order)

        if not queries.is_cpu or seen * queries.shape[2] < HEAD_VALUES:
            return attend(slice(None), slice(None)).transpose(0, 1)
        pairs = zip(equal_parts(kv_heads, 1), equal_parts(len(queries), len(queries) // kv_heads), strict=True)
        return torch.cat([attend(*heads) for heads in pairs], dim=1).transpose(0, 1)


def _attend_tiles(queries: Tensor, whole: KV, tiles: Tiles, kept: int) -> Tensor:
    """Attend queries [heads, tiles, tokens, size] to all of `whole`, `kept` tiles, and the stand-ins of the rest."""
    (kv_heads, count, tile, size), stand_ins = tiles.keys.shape, tiles.stand_ins()
    ranked = ranked_tiles(queries.mean(2).unflatten(0, (kv_heads, -1)), stand_ins)
    bias = None if whole.bias is None else whole.bias[None]
    seen = attend_part(queries.view(1, kv_heads, -1, size), whole.keys[None], whole.values[None], bias)
    result, log_mass = seen.result.reshape(queries.shape), seen.log_mass.reshape(queries.shape[:3])

    most = GATHERED_VALUES if queries.is_cpu else GATHERED_VALUES_ON_GPU
    together = max(1, most // (len(queries) * max(kept * tile, count) * size))
    for start in range(0, queries.shape[1], together):
        some = slice(start, start + together)
        means = stand_ins.attend(queries[:, some], ranked[:, some, kept:])
        far = means._replace(log_mass=means.log_mass + math.log(tile))
        if kept:
            far = combined(far, tiles.attend(queries[:, some], ranked[:, some, :kept]))
        result[:, some] = combined(Part(result[:, some], log_mass[:, some]), far).result
    return result
