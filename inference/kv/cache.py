"""All the K/V of one generation: finished chunks' history, and those of chunks in flight."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from inference.core.cost import Tally
from inference.core.run import KV, Attention, Heads, Route, Run, RunKey
from inference.core.schedule import Retained
from inference.core.settings import Settings
from inference.core.site import Site
from inference.kv.compressor import KVCompressor
from inference.kv.history import Arrival, Spans
from inference.kv.joined import JoinBuffer


def _owned(kv: KV) -> KV:
    """A run's K/V can be views of a whole batch's, which must not be kept alive."""
    return KV(kv.keys.clone(), kv.values.clone())


class KVCache:
    """Also counts the work of each layer, since every run passes through here in every layer that it goes through."""

    def __init__(self, compressor: KVCompressor, settings: Settings, promotes: bool = False) -> None:
        """`promotes`: chunks are stored without a clean run, so a scorer's queries must outlive their step."""
        self.geometry, self.cost, self.promotes = settings.geometry, settings.family.cost, promotes
        layers = range(self.geometry.layers)
        self.history = [method.history(layer, settings) for layer, method in enumerate(compressor.by_layer(settings))]
        self.needs_all_heads = compressor.reads_hidden or self.history[0].needs_all_heads
        self.held: list[dict[RunKey, KV]] = [{} for _ in layers]
        self._this_step: list[dict[RunKey, KV]] = [{} for _ in layers]
        self._queries: dict[int, Tensor] = {}
        self.step, self._retained, self._entering = 0, Retained(), True
        self.tally = Tally()
        self.watcher: Callable[[Tensor, Sequence[KV], Site], None] | None = None
        """Is shown the queries and the blocks of each self-attention."""
        self._joined = JoinBuffer()
        self.history_bytes_peak = 0
        self.held_bytes_peak = 0

    def begin_step(self, step: int, retained: Retained, entering: bool) -> None:
        """After this step's clean run, only the `retained` chunks are read. `entering`: a chunk enters now."""
        self.step, self._retained, self._entering = step, retained, entering

    def _tokens(self, frames: range) -> range:
        return range(frames.start * self.geometry.frame_tokens, frames.stop * self.geometry.frame_tokens)

    def _chunk_tokens(self, chunk: int) -> range:
        return range(chunk * self.geometry.chunk_tokens, (chunk + 1) * self.geometry.chunk_tokens)

    def _spans(self, route: Route) -> Spans:
        return None if route.frames is None else [self._tokens(frames) for frames in route.frames]

    def visible(self, layer: int, run: Run) -> list[KV]:
        """What the run sees besides itself, oldest first."""
        fresh, held = self._this_step[layer], self.held[layer]
        neighbours = [fresh[key] if key in fresh else held[key] for key in run.route.neighbours]
        self.history[layer].prefetch(run.route.history)
        self.history[(layer + 1) % len(self.history)].prefetch(run.route.history)
        return self.history[layer].read(run.route.history, self._spans(run.route)) + neighbours

    def site(self, layer: int, run: Run) -> Site:
        route = run.route
        own = self._chunk_tokens(route.chunk) if route.span is None else self._tokens(route.span)
        keys = self.history[layer].read_positions(route.history, self._spans(route))
        keys += [*(self._chunk_tokens(chunk) for chunk, _ in route.neighbours), own]
        queries = own if run.tokens is None else own.start + run.tokens[None]
        return Site(layer, route.chunk, self.step, route.kind, queries, keys, self.geometry, self.tally)

    def _count(self, layer: int, run: Run, tokens: int) -> None:
        whole = run.needs_velocity or layer < self.geometry.layers - 1
        caption_pairs = whole * tokens * len(run.caption.rows)
        self.tally.flops += self.cost.linear_flops(tokens, whole) + self.cost.attention_flops(caption_pairs)

    def _for_kernel(self, blocks: Sequence[KV]) -> Sequence[KV]:
        """A CPU's kernels can read the blocks where they lie."""
        return blocks if blocks[-1].keys.is_cpu else self._joined.join(blocks)

    def attend(self, layer: int, run: Run, heads: Heads, attention: Attention | None) -> Tensor | None:
        self._count(layer, run, heads.queries.shape[1])
        own = KV(heads.keys, heads.values)
        if run.tokens is not None:  # the tokens left out stay visible, with their old K/V
            old = self.held[layer][run.route.key]
            own = KV(
                old.keys.index_copy_(1, run.tokens, own.keys),
                old.values.index_copy_(1, run.tokens, own.values),
            )
        result = None
        if attention is not None:
            blocks = [*self.visible(layer, run), own]
            if self.watcher is not None:
                self.watcher(heads.queries, blocks, self.site(layer, run))
            if hasattr(attention, "self_attention"):
                result = attention.self_attention(heads.queries, blocks, self.site(layer, run))
            else:
                self.tally.attended_pairs += heads.queries.shape[1] * sum(block.keys.shape[1] for block in blocks)
                result = attention(heads.queries, self._for_kernel(blocks))
            if run.route.history:
                result = self.history[layer].complete(result, heads)
        self.write(layer, run, own, heads.queries)
        return result

    def write(self, layer: int, run: Run, kv: KV, queries: Tensor) -> None:
        route, wanted = run.route, self.history[layer].query_tokens
        if wanted and self.promotes and route.kind in ("text", "null"):
            self._queries[layer] = queries[:, -wanted:].clone(memory_format=torch.contiguous_format)
        if route.span is not None:  # it stands in for its last chunk's clean run
            self.history[layer].rewrite(self._tokens(route.span).start, kv)
            if self.promotes:  # that chunk is stored already
                return
            kv = KV(kv.keys[:, -self.geometry.chunk_tokens :], kv.values[:, -self.geometry.chunk_tokens :])
        if route.kind in ("clean", "refresh"):
            self._store(layer, route.chunk, _owned(kv), queries[:, -wanted:] if wanted else None)
        elif route.hold:
            self.held[layer][route.key] = kv if run.tokens is not None else _owned(kv)
        elif route.kind != "alone":
            self._this_step[layer][route.key] = kv

    def _store(self, layer: int, chunk: int, kv: KV, queries: Tensor | None) -> None:
        self.history[layer].forget(self._retained)
        if chunk in self._retained:
            self.history[layer].add(chunk, kv, Arrival(queries, self._entering, self.step, self.tally))

    def end_layer(self, layer: int) -> None:
        self._this_step[layer].clear()
        self._joined.clear()
        self.history[layer].close()

    def release(self, stand_in: RunKey) -> None:
        """Drop what is held of a finished chunk. Without a clean run, that run's K/V become its history."""
        chunk = stand_in[0]
        if self.promotes:
            for layer, held in enumerate(self.held):
                self._store(layer, chunk, held[stand_in], self._queries.get(layer))
        self.held = [{key: kv for key, kv in held.items() if key[0] != chunk} for held in self.held]

    def is_held(self, key: RunKey) -> bool:
        return key in self.held[0]

    def end_step(self, retained: Retained) -> None:
        """Measure what is held, then drop the other chunks."""
        tensors = [t for layer in self.held for kv in layer.values() for t in kv[:2]] + list(self._queries.values())
        held = sum(t.untyped_storage().nbytes() for t in tensors)
        self.held_bytes_peak = max(self.held_bytes_peak, held)
        self.history_bytes_peak = max(self.history_bytes_peak, sum(layer.nbytes for layer in self.history))
        for history in self.history:
            history.forget(retained)

    def require_sound(self) -> None:
        """Waits for the device if a scorer has run, so it is called once a chunk."""
        for history in self.history:
            history.require_sound()

    def kept_share(self) -> Tensor | None:
        """For each token of the chunks stored so far, the share of layers and heads that still hold it.

        None unless the method evicts.
        """
        shares = [share for history in self.history if (share := history.kept_share()) is not None]
        return sum(shares[1:], shares[0]) / len(shares) if shares else None

    def state(self) -> dict[str, Any]:
        """Tensors and plain containers only, so that it loads without running code."""
        return {
            "history": [history.state() for history in self.history],
            "held": [{key: list(kv[:2]) for key, kv in held.items()} for held in self.held],
            "queries": self._queries,
            "counts": [self.tally.attended_pairs, self.history_bytes_peak, self.held_bytes_peak],
        }

    def restore(self, state: dict[str, Any], device: torch.device) -> None:
        """From tensors in host memory, where offloaded history stays."""
        for history, saved in zip(self.history, state["history"], strict=True):
            history.restore(saved, device)
        self.held = [{key: KV(k.to(device), v.to(device)) for key, (k, v) in held.items()} for held in state["held"]]
        self._queries = {layer: queries.to(device) for layer, queries in state["queries"].items()}
        self.tally.attended_pairs, self.history_bytes_peak, self.held_bytes_peak = state["counts"]
