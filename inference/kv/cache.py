"""What a run sees of the stored K/V, and the wrappers that count and watch attention from outside."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from inference.core.components import AttentionBackend, Site, adapt
from inference.core.cost import Cost, Tally
from inference.core.run import KV, Attention, Cache, Heads, Notes, Route, Run
from inference.kv.history import History, Spans
from inference.kv.joined import JoinBuffer
from inference.kv.store import KVStore

Watcher = Callable[[Tensor, Sequence[KV], Site], None]
"""A watcher is shown the queries, the blocks and the site of each self-attention."""


class KVCache:
    """Follows a run's route to the blocks that it sees, and hands those to the attention."""

    def __init__(self, store: KVStore) -> None:
        self.store, self.geometry = store, store.geometry
        self.attention_notes: Notes = {}
        """An attention keeps here, as `site.notes`, what it remembers of this video."""

    @cached_property
    def _join_buffer(self) -> JoinBuffer:
        return JoinBuffer()

    def _frame_tokens(self, frames: range) -> range:
        return range(frames.start * self.geometry.frame_tokens, frames.stop * self.geometry.frame_tokens)

    def _chunk_tokens(self, chunk: int) -> range:
        return range(chunk * self.geometry.chunk_tokens, (chunk + 1) * self.geometry.chunk_tokens)

    def _spans(self, route: Route) -> Spans:
        if route.frames is None:
            return None
        return [self._frame_tokens(frames) for frames in route.frames]

    def _history(self, layer: int, route: Route) -> History:
        return self.store.history[self.store.index(layer, route.lane)]

    def visible(self, layer: int, route: Route) -> list[KV]:
        """Return the blocks that a run sees besides its own, oldest first."""
        history = self._history(layer, route)
        history.prefetch(route.history)
        self._history((layer + 1) % self.geometry.layers, route).prefetch(route.history)
        finished = history.read(route.history, self._spans(route))
        return finished + [self.store.in_flight(layer, key) for key in route.neighbours]

    def _site(self, layer: int, run: Run) -> Site:
        route, store = run.route, self.store
        own = self._chunk_tokens(route.chunk) if route.span is None else self._frame_tokens(route.span)
        keys = self._history(layer, route).read_positions(route.history, self._spans(route))
        keys += [self._chunk_tokens(chunk) for chunk, _ in route.neighbours]
        keys.append(own)
        queries = own if run.tokens is None else own.start + run.tokens[None]
        where = layer, route.chunk, store.step, route.kind
        return Site(*where, queries, keys, self.geometry, store.tally, self.attention_notes)

    def _for_kernel(self, blocks: Sequence[KV]) -> Sequence[KV]:
        """Join the blocks for a GPU's kernels. A CPU's can read them where they lie."""
        return blocks if blocks[-1].keys.is_cpu else self._join_buffer.join(blocks)

    def _attention_result(self, layer: int, run: Run, heads: Heads, own: KV, attention: Attention) -> Tensor:
        blocks = [*self.visible(layer, run.route), own]
        self_attention = adapt(attention, AttentionBackend).self_attention
        if self_attention is None:
            result = attention(heads.queries, self._for_kernel(blocks))
        else:
            result = self_attention(heads.queries, blocks, self._site(layer, run))
        if run.route.history:
            result = self._history(layer, run.route).complete(result, heads)
        return result

    def attend(self, layer: int, run: Run, heads: Heads, attention: Attention | None) -> Tensor | None:
        own = self.store.with_skipped_tokens(layer, run, KV(heads.keys, heads.values))
        result = None if attention is None else self._attention_result(layer, run, heads, own, attention)
        self.store.write(layer, run, own, heads.queries)
        return result

    def end_layer(self, layer: int) -> None:
        self.store.end_layer(layer)
        if "_join_buffer" in vars(self):
            self._join_buffer.clear()


@dataclass(frozen=True)
class _CountedAttention(AttentionBackend):
    """A dense attention that adds its pairs of a query and a key to the tally."""

    attention: Attention
    tally: Tally

    def __call__(self, queries: Tensor, blocks: Sequence[KV]) -> Tensor:
        self.tally.attended_pairs += queries.shape[1] * sum(block.keys.shape[1] for block in blocks)
        return self.attention(queries, blocks)


@dataclass(frozen=True)
class CountingCache:
    """Counts the work of each layer, since a run passes through its cache in every layer that it does not skip."""

    inner: Cache
    cost: Cost
    tally: Tally

    def attend(self, layer: int, run: Run, heads: Heads, attention: Attention | None) -> Tensor | None:
        tokens = heads.queries.shape[1]
        finishes_layer = run.needs_velocity or layer < self.cost.geometry.layers - 1
        self.tally.flops += self.cost.linear_flops(tokens, finishes_layer)
        if finishes_layer:
            self.tally.flops += self.cost.attention_flops(tokens * len(run.caption.rows))
        if attention is not None and adapt(attention, AttentionBackend).self_attention is None:
            attention = _CountedAttention(attention, self.tally)  # any other counts its own work
        return self.inner.attend(layer, run, heads, attention)

    def end_layer(self, layer: int) -> None:
        self.inner.end_layer(layer)


class _WatchedAttention(AttentionBackend):
    """Shows each self-attention to a watcher before it is computed."""

    def __init__(self, attention: Attention, watcher: Watcher) -> None:
        self.attention, self.watcher = adapt(attention, AttentionBackend), watcher

    def self_attention(self, queries: Tensor, blocks: Sequence[KV], site: Site) -> Tensor:
        self.watcher(queries, blocks, site)
        if self.attention.self_attention is None:
            return self.attention(queries, blocks)
        return self.attention.self_attention(queries, blocks, site)


@dataclass(frozen=True)
class WatchingCache:
    """Shows a watcher every self-attention that goes through the cache."""

    inner: Cache
    watcher: Watcher

    def attend(self, layer: int, run: Run, heads: Heads, attention: Attention | None) -> Tensor | None:
        watched = None if attention is None else _WatchedAttention(attention, self.watcher)
        return self.inner.attend(layer, run, heads, watched)

    def end_layer(self, layer: int) -> None:
        self.inner.end_layer(layer)
