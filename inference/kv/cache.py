"""The cache decides which stored K/V a run sees. Its wrappers count and watch attention from outside."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import Tensor

from inference.core.components import AttentionBackend, Site, TokenPositions, adapt
from inference.core.cost import Cost, Tally
from inference.core.run import KV, Attention, Cache, Heads, Notes, Route, Run
from inference.kv.candidates import View
from inference.kv.history import History, Spans
from inference.kv.in_place import InPlaceHistory, Layout, layout_for
from inference.kv.joined import JoinBuffer
from inference.kv.positions import Slots, slot_shifts, whole_frame_shifts
from inference.kv.store import KVStore

Watcher = Callable[[Tensor, Sequence[KV], Site], None]
"""A watcher is shown the queries, the blocks and the site of each self-attention."""


class KVCache:
    """Follows a run's route to the blocks that it sees, and hands those to the attention."""

    def __init__(self, store: KVStore, slot_frames: int | None = None) -> None:
        """Read from this store.

        If `slot_frames` is given, positions are slots, and a run spans at most so many frames.
        """
        self.store, self.geometry, self._slot_frames = store, store.geometry, slot_frames
        self.attention_notes: Notes = {}
        """An attention keeps here, as `site.notes`, what it remembers of this video."""
        self._join_buffer = JoinBuffer()
        self._layouts: WeakKeyDictionary[Run, Layout | None] = WeakKeyDictionary()

    def _frame_tokens(self, frames: range) -> range:
        return range(frames.start * self.geometry.frame_tokens, frames.stop * self.geometry.frame_tokens)

    def _chunk_frames(self, chunk: int) -> range:
        return range(chunk * self.geometry.chunk_frames, (chunk + 1) * self.geometry.chunk_frames)

    def _own_frames(self, route: Route) -> range:
        return self._chunk_frames(route.chunk) if route.span is None else route.span

    def _spans(self, route: Route) -> Spans:
        """Return the token positions to which a route limits its history, or None if it sets no limit."""
        if route.frames is None:
            return None
        return [self._frame_tokens(frames) for frames in route.frames]

    def _history(self, layer: int, route: Route) -> History:
        return self.store.history[self.store.index(layer, route.lane)]

    def _slots(self, route: Route) -> Slots | None:
        """Return the frames into which the route's history is moved, or None under absolute positions."""
        if self._slot_frames is None:
            return None
        own = self._own_frames(route)
        end = min([own.start, *(self._chunk_frames(chunk).start for chunk, _ in route.neighbours)])
        return Slots(own.stop - self._slot_frames, end)

    def _view(self, layer: int, route: Route, queries: Tensor) -> View:
        """Return the run's side of a policy's `View`. The history fills in the rest."""
        store, slots = self.store, self._slots(route)
        return View(
            queries=queries,
            prompt_keys=store.prompt_keys.get(store.index(layer, route.lane)),
            held=0,
            budget=0,
            settings=store.settings,
            layer=layer,
            chunk=route.chunk,
            step=store.step,
            tally=store.tally,
            notes={},
            rotation=self._history(layer, route).rotation,
            oldest_slot=None if slots is None else slots.oldest,
        )

    def _read_history(self, layer: int, route: Route, queries: Tensor | None) -> tuple[list[KV], list[TokenPositions]]:
        """Return the blocks of history that a run reads, with their keys moved, and their tokens' positions."""
        history = self._history(layer, route)
        if history.chooses_reads and queries is not None:
            view = self._view(layer, route, queries)
            blocks, positions, shifts = history.chosen(route.history, self._spans(route), view)
        else:
            history.prefetch(route.history)
            next_layer = (layer + 1) % self.geometry.layers
            self._history(next_layer, route).prefetch(route.history)
            blocks, positions, shifts = history.seen(route.history, self._spans(route))
        self._count_read(sum(block.keys.shape[1] for block in blocks))
        slots = self._slots(route)
        is_placed_by_policy = any(isinstance(shift, Tensor) for shift in shifts)
        if blocks and slots is not None and not is_placed_by_policy:
            shifts = list(slot_shifts(positions, self.geometry.frame_tokens, slots, history.device))
        pairs = zip(blocks, shifts, strict=True)
        return [KV(history.moved(block.keys, shift), block.values, block.bias) for block, shift in pairs], positions

    def _count_read(self, tokens: int) -> None:
        self.store.tokens_read_peak = max(self.store.tokens_read_peak, tokens)

    def visible(self, layer: int, route: Route) -> list[KV]:
        """Return the blocks that a run sees besides its own, oldest first."""
        blocks, _ = self._read_history(layer, route, None)
        return blocks + [self.store.in_flight(layer, key) for key in route.neighbours]

    def _site(self, layer: int, run: Run, finished: list[TokenPositions]) -> Site:
        route, store = run.route, self.store
        own = self._frame_tokens(self._own_frames(route))
        neighbours = [self._frame_tokens(self._chunk_frames(chunk)) for chunk, _ in route.neighbours]
        queries = own if run.tokens is None else own.start + run.tokens[None]
        return Site(
            layer=layer,
            chunk=route.chunk,
            step=store.step,
            kind=route.kind,
            query_positions=queries,
            key_positions=[*finished, *neighbours, own],
            geometry=self.geometry,
            tally=store.tally,
            notes=self.attention_notes,
        )

    def _layout(self, route: Route) -> Layout | None:
        """Return where a run finds its window in place, or None if that window is not made of whole chunks."""
        size = self.geometry.chunk_frames
        if route.frames is None or route.span is not None or route.neighbours:
            return None
        if any(frames.start % size or frames.stop % size for frames in route.frames):
            return None
        chunks = [start // size for frames in route.frames for start in frames[::size]]
        slots, shifts = self._slots(route), [0] * len(chunks)
        if slots is not None:
            if (to_slots := whole_frame_shifts(list(map(self._chunk_frames, chunks)), slots)) is None:
                return None
            shifts = to_slots
        self._count_read(len(chunks) * self.geometry.chunk_tokens)
        return layout_for(chunks, shifts, route.chunk)

    def _for_kernel(self, blocks: Sequence[KV]) -> Sequence[KV]:
        """Join the blocks for a GPU's kernels. A CPU's can read them where they lie."""
        return blocks if blocks[-1].keys.is_cpu else self._join_buffer.join(blocks)

    def _attention_result(self, layer: int, run: Run, heads: Heads, own: KV, attention: Attention) -> Tensor:
        route, declared = run.route, adapt(attention, AttentionBackend)
        history = self._history(layer, route)
        if isinstance(history, InPlaceHistory) and declared.ignores_order:
            if run not in self._layouts:
                self._layouts[run] = self._layout(route)
            if (layout := self._layouts[run]) is not None:
                return attention(heads.queries, [history.window(layout, own)])
        finished, positions = self._read_history(layer, route, heads.queries)
        blocks = [*finished, *(self.store.in_flight(layer, key) for key in route.neighbours), own]
        if declared.self_attention is None:
            result = attention(heads.queries, self._for_kernel(blocks))
        else:
            result = declared.self_attention(heads.queries, blocks, self._site(layer, run, positions))
        return history.complete(result, heads) if route.history else result

    def attend(self, layer: int, run: Run, heads: Heads, attention: Attention | None) -> Tensor | None:
        if self.store.notes_prompts:
            self.store.note_prompt(layer, run)
        own = self.store.with_skipped_tokens(layer, run, KV(heads.keys, heads.values))
        result = None if attention is None else self._attention_result(layer, run, heads, own, attention)
        self.store.write(layer, run, own, heads.queries)
        return result

    def end_layer(self, layer: int) -> None:
        self.store.end_layer(layer)
        self._join_buffer.clear()


class _CountedAttention(AttentionBackend):
    """A dense attention that adds its pairs of a query and a key to the tally."""

    def __init__(self, attention: AttentionBackend, tally: Tally) -> None:
        self.attention, self.tally, self.ignores_order = attention, tally, attention.ignores_order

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
        if attention is not None and (declared := adapt(attention, AttentionBackend)).self_attention is None:
            attention = _CountedAttention(declared, self.tally)  # any other counts its own work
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
