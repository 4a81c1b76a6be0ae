"""All the K/V of one generation: finished chunks' history, and those of chunks in flight."""

from typing import Any

from torch import Tensor

from inference.config.settings import Settings
from inference.kv.compressor import KVCompressor
from inference.model.run import Heads, Run, RunKey
from inference.ops.attention import KV, Attention


def _owned(kv: KV) -> KV:
    """A run's K/V can be views of a whole batch's, which must not be kept alive."""
    return KV(kv.keys.clone(), kv.values.clone())


class KVCache:
    def __init__(self, compressor: KVCompressor, settings: Settings) -> None:
        layers = range(settings.model.shape.num_layers)
        self.history = [compressor.history(layer, settings) for layer in layers]
        self.held: list[dict[RunKey, KV]] = [{} for _ in layers]
        self._this_step: list[dict[RunKey, KV]] = [{} for _ in layers]
        self._keep_from = 0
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
        self.write(layer, run, own, heads.queries)
        return result

    def write(self, layer: int, run: Run, kv: KV, queries: Tensor) -> None:
        route = run.route
        if route.kind == "clean":
            self._store(layer, route.chunk, _owned(kv))
        elif route.hold:
            self.held[layer][route.key] = kv if run.tokens is not None else _owned(kv)
        elif route.kind != "alone":
            self._this_step[layer][route.key] = kv

    def _store(self, layer: int, chunk: int, kv: KV) -> None:
        self.history[layer].forget(self._keep_from)
        if chunk >= self._keep_from:
            self.history[layer].add(chunk, kv)

    def end_layer(self, layer: int) -> None:
        self._this_step[layer].clear()

    def promote(self, key: RunKey) -> None:
        """Without a clean run, the K/V of a finished chunk's last run become its history."""
        for layer, held in enumerate(self.held):
            self._store(layer, key[0], held[key])

    def release(self, chunk: int) -> None:
        self.held = [{key: kv for key, kv in held.items() if key[0] != chunk} for held in self.held]

    def is_held(self, key: RunKey) -> bool:
        return key in self.held[0]

    def end_step(self, keep_from: int) -> None:
        """Measure what is held, then drop the chunks before `keep_from`."""
        held = sum(t.untyped_storage().nbytes() for layer in self.held for kv in layer.values() for t in kv[:2])
        self.held_bytes_peak = max(self.held_bytes_peak, held)
        self.history_bytes_peak = max(self.history_bytes_peak, sum(layer.nbytes for layer in self.history))
        for history in self.history:
            history.forget(keep_from)

    def kept_share(self) -> Tensor | None:
        """For each token of the chunks stored so far, the share of layers and heads that still hold it.

        None unless the method evicts.
        """
        return None

    def state(self) -> dict[str, Any]:
        """Tensors and plain containers only, so that it loads without running code."""
        return {
            "history": [history.state() for history in self.history],
            "held": [{key: list(kv[:2]) for key, kv in held.items()} for held in self.held],
            "counts": [self.attended_pairs, self.history_bytes_peak, self.held_bytes_peak],
        }

    def restore(self, state: dict[str, Any]) -> None:
        for history, saved in zip(self.history, state["history"], strict=True):
            history.restore(saved)
        self.held = [{key: KV(*kv) for key, kv in held.items()} for held in state["held"]]
        self.attended_pairs, self.history_bytes_peak, self.held_bytes_peak = state["counts"]
