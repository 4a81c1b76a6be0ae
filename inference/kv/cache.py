"""All the K/V of one generation: finished chunks' history, and those of chunks in flight."""

from typing import Any

import torch
from torch import Tensor

from inference.core.run import KV, Attention, Heads, Run, RunKey
from inference.core.settings import Settings
from inference.kv.compressor import KVCompressor


def _owned(kv: KV) -> KV:
    """A run's K/V can be views of a whole batch's, which must not be kept alive."""
    return KV(kv.keys.clone(), kv.values.clone())


class KVCache:
    def __init__(self, compressor: KVCompressor, settings: Settings) -> None:
        layers = range(settings.model.shape.num_layers)
        self.history = [compressor.history(layer, settings) for layer in layers]
        self.held: list[dict[RunKey, KV]] = [{} for _ in layers]
        self._this_step: list[dict[RunKey, KV]] = [{} for _ in layers]
        self._queries: dict[int, Tensor] = {}
        self._keep_from = 0
        self.promotes = False
        """Whether chunks are stored without a clean run, so that a scorer's queries must outlive their step."""
        self.entering = True
        self.attended_pairs = 0
        """Pairs of a query token and a key token, summed over layers and runs."""
        self.history_bytes_peak = 0
        self.held_bytes_peak = 0

    def begin_step(self, keep_from: int, entering: bool) -> None:
        """After this step's clean run nothing reads chunks before `keep_from`. `entering`: a chunk enters now."""
        self._keep_from, self.entering = keep_from, entering

    def visible(self, layer: int, run: Run) -> list[KV]:
        """What the run sees besides itself, oldest first."""
        fresh, held = self._this_step[layer], self.held[layer]
        neighbours = [fresh[key] if key in fresh else held[key] for key in run.route.neighbours]
        self.history[layer].prefetch(run.route.history)
        self.history[(layer + 1) % len(self.history)].prefetch(run.route.history)
        return self.history[layer].read(run.route.history) + neighbours

    def attend(self, layer: int, run: Run, heads: Heads, attention: Attention | None) -> Tensor | None:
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
            self.attended_pairs += heads.queries.shape[1] * sum(block.keys.shape[1] for block in blocks)
            result = attention(heads.queries, blocks)
            if run.route.history:
                result = self.history[layer].complete(result, heads)
        self.write(layer, run, own, heads.queries)
        return result

    def write(self, layer: int, run: Run, kv: KV, queries: Tensor) -> None:
        route, wanted = run.route, self.history[layer].query_tokens
        if wanted and self.promotes and route.kind in ("text", "null"):
            self._queries[layer] = queries[:, -wanted:].clone(memory_format=torch.contiguous_format)
        if route.kind == "clean":
            self._store(layer, route.chunk, _owned(kv), queries[:, -wanted:] if wanted else None)
        elif route.hold:
            self.held[layer][route.key] = kv if run.tokens is not None else _owned(kv)
        elif route.kind != "alone":
            self._this_step[layer][route.key] = kv

    def _store(self, layer: int, chunk: int, kv: KV, queries: Tensor | None) -> None:
        self.history[layer].forget(self._keep_from)
        if chunk >= self._keep_from:
            self.history[layer].add(chunk, kv, queries, self.entering)

    def end_layer(self, layer: int) -> None:
        self._this_step[layer].clear()
        self.history[layer].close()

    def promote(self, key: RunKey) -> None:
        """Without a clean run, the K/V of a finished chunk's last run become its history."""
        for layer, held in enumerate(self.held):
            self._store(layer, key[0], held[key], self._queries.get(layer))

    def release(self, chunk: int) -> None:
        self.held = [{key: kv for key, kv in held.items() if key[0] != chunk} for held in self.held]

    def is_held(self, key: RunKey) -> bool:
        return key in self.held[0]

    def end_step(self, keep_from: int) -> None:
        """Measure what is held, then drop the chunks before `keep_from`."""
        tensors = [t for layer in self.held for kv in layer.values() for t in kv[:2]] + list(self._queries.values())
        held = sum(t.untyped_storage().nbytes() for t in tensors)
        self.held_bytes_peak = max(self.held_bytes_peak, held)
        self.history_bytes_peak = max(self.history_bytes_peak, sum(layer.nbytes for layer in self.history))
        for history in self.history:
            history.forget(keep_from)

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
            "counts": [self.attended_pairs, self.history_bytes_peak, self.held_bytes_peak],
        }

    def restore(self, state: dict[str, Any], device: torch.device) -> None:
        """From tensors in host memory, where offloaded history stays."""
        for history, saved in zip(self.history, state["history"], strict=True):
            history.restore(saved, device)
        self.held = [{key: KV(k.to(device), v.to(device)) for key, (k, v) in held.items()} for held in state["held"]]
        self._queries = {layer: queries.to(device) for layer, queries in state["queries"].items()}
        self.attended_pairs, self.history_bytes_peak, self.held_bytes_peak = state["counts"]
