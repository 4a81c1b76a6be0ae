"""All the K/V of one video: the history of finished chunks, and the K/V of the chunks in flight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from inference.core.cost import Tally
from inference.core.rotation import TimeRotation
from inference.core.run import KV, Route, Run, RunKey
from inference.core.schedule import Retained
from inference.core.settings import Settings
from inference.kv.compressor import KVCompressor
from inference.kv.history import Arrival, History
from inference.kv.in_place import InPlaceHistory


def _owned(kv: KV) -> KV:
    """Return a copy. A run's K/V can be views of a whole batch's, which must not be kept alive."""
    return KV(kv.keys.clone(), kv.values.clone())


class KVStore:
    """Keeps each run's K/V for as long as its route asks. `KVCache` decides which of them a run sees."""

    def __init__(
        self,
        compressor: KVCompressor,
        settings: Settings,
        promotes: bool = False,
        lanes: int = 1,
        rotation: TimeRotation | None = None,
        window_slots: int | None = None,
    ) -> None:
        """If `promotes` is set, chunks get no clean run, and the K/V of their last run become their history.

        `window_slots` is the number of chunks in a sliding window that lies where attention reads it.
        """
        self.settings, self._rotation, self._window_slots = settings, rotation, window_slots
        self.notes_prompts = compressor.needs_layers
        self.prompt_keys: dict[int, Tensor] = {}
        """The keys of the latest run's prompt in each history, if the method is shown them."""
        self._unaware_of_prompt: set[int] = set()
        """The histories that have not yet been told of this step's new prompt."""
        self.tokens_read_peak = 0
        self.geometry, self.promotes = settings.geometry, promotes
        methods = compressor.by_layer(settings)
        self._methods, self.lanes = methods, lanes
        self.history = self._empty_history()
        """The history of each layer in the first lane, and then those of any further lanes."""
        self.held: list[dict[RunKey, KV]] = [{} for _ in methods]
        """Each layer's K/V that are kept between steps for the chunks in flight."""
        self._this_step: list[dict[RunKey, KV]] = [{} for _ in methods]
        self._latest_queries: dict[int, Tensor] = {}
        """The queries with which each history's scorer will judge a chunk that is promoted."""
        self.step, self._retained, self._entering = 0, Retained(), True
        self.tally = Tally()
        self.history_bytes_peak = 0
        self.held_bytes_peak = 0

    def _new_history(self, layer: int, method: KVCompressor) -> History:
        if self._window_slots is None:
            history = method.history(layer, self.settings)
        else:
            history = InPlaceHistory(method.packing(self.settings), self._window_slots)
        history.rotation = self._rotation
        return history

    def _empty_history(self) -> list[History]:
        histories = []
        for _ in range(self.lanes):
            histories += [self._new_history(layer, method) for layer, method in enumerate(self._methods)]
        return histories

    def restart(self) -> None:
        """Drop all K/V, and all that a method remembers of them. The chunks that follow start a new history."""
        self.history, self.held = self._empty_history(), [{} for _ in self.held]

    def index(self, layer: int, lane: int) -> int:
        """Return the place in `history` of a layer's history in a lane."""
        return lane * len(self._methods) + layer

    def begin_step(self, step: int, retained: Retained, entering: bool, new_prompt: bool = False) -> None:
        """Start a step, after whose clean run only the `retained` chunks are read.

        `entering` says that a chunk enters at this step, and `new_prompt` that a new prompt starts with it.
        """
        self.step, self._retained, self._entering = step, retained, entering
        self._unaware_of_prompt = set(range(len(self.history))) if new_prompt else set()

    def note_prompt(self, layer: int, run: Run) -> None:
        """Note the keys that the layer has made of a run's prompt."""
        prompt = run.caption.kv.get(layer)
        if run.caption.is_prompt and prompt is not None:
            self.prompt_keys[self.index(layer, run.route.lane)] = prompt.keys

    def in_flight(self, layer: int, key: RunKey) -> KV:
        """Return a run's K/V from this step, or else from when it last ran."""
        fresh = self._this_step[layer]
        return fresh[key] if key in fresh else self.held[layer][key]

    def is_held(self, key: RunKey) -> bool:
        return key in self.held[0]

    def with_skipped_tokens(self, layer: int, run: Run, fresh: KV) -> KV:
        """Return the K/V of the run's whole chunk. The tokens that it leaves out keep those of their last run."""
        if run.tokens is None:
            return fresh
        held = self.held[layer][run.route.key]
        held.keys.index_copy_(1, run.tokens, fresh.keys)
        held.values.index_copy_(1, run.tokens, fresh.values)
        return held

    def write(self, layer: int, run: Run, kv: KV, queries: Tensor) -> None:
        """Put a run's K/V where its route says."""
        route, index = run.route, self.index(layer, run.route.lane)
        wanted = self.history[index].query_tokens
        last_queries = queries[:, -wanted:] if wanted else None
        if route.span is not None:
            self._rewrite(index, route, kv, last_queries)
            return
        if route.stores:
            self._add_to_history(index, route.chunk, self.history[index].owned(kv), last_queries, run.needs_velocity)
            return
        if self.promotes and last_queries is not None and not route.blind:
            self._latest_queries[index] = last_queries.clone(memory_format=torch.contiguous_format)
        if route.hold:
            is_held_already = run.tokens is not None
            self.held[layer][route.key] = kv if is_held_already else _owned(kv)
        elif not route.blind:
            self._this_step[layer][route.key] = kv

    def _rewrite(self, index: int, route: Route, kv: KV, queries: Tensor | None) -> None:
        """Replace the history of a span. The run may also stand in for the clean run of the span's last chunk."""
        assert route.span is not None
        self.history[index].rewrite(route.span.start * self.geometry.frame_tokens, kv)
        if route.stores and not self.promotes:
            tokens = self.geometry.chunk_tokens
            last_chunk = KV(kv.keys[:, -tokens:], kv.values[:, -tokens:])
            self._add_to_history(index, route.chunk, _owned(last_chunk), queries)
        elif index in self._unaware_of_prompt:  # the chunk is in the history already
            self.history[index].reconsider(self._arrival(index, queries, entering=True))

    def _arrival(self, index: int, queries: Tensor | None, entering: bool) -> Arrival:
        new_prompt = index in self._unaware_of_prompt
        self._unaware_of_prompt.discard(index)
        return Arrival(queries, entering, self.step, self.tally, self.prompt_keys.get(index), new_prompt)

    def _add_to_history(self, index: int, chunk: int, kv: KV, queries: Tensor | None, early: bool = False) -> None:
        """Store a chunk. One that its own last step stores is `early`: the next chunk is about to enter."""
        self.history[index].forget(self._retained)
        if chunk in self._retained:
            self.history[index].add(chunk, kv, self._arrival(index, queries, self._entering or early))

    def end_layer(self, layer: int) -> None:
        """Drop what was kept only for this step's runs."""
        self._this_step[layer].clear()
        for lane in range(self.lanes):
            self.history[self.index(layer, lane)].close()

    def release(self, stand_ins: Sequence[RunKey]) -> None:
        """Drop what is held of a finished chunk. If the store promotes, each lane's stand-in first becomes history."""
        chunk = stand_ins[0][0]
        if self.promotes:
            for lane, stand_in in enumerate(stand_ins):
                for layer, held in enumerate(self.held):
                    index = self.index(layer, lane)
                    self._add_to_history(index, chunk, held[stand_in], self._latest_queries.get(index))
        self.held = [{key: kv for key, kv in held.items() if key[0] != chunk} for held in self.held]

    def end_step(self, retained: Retained) -> None:
        """Measure what is stored, and then drop the chunks that are not `retained`."""
        tensors = list(self._latest_queries.values())
        for held in self.held:
            for kv in held.values():
                tensors += [kv.keys, kv.values]
        held_bytes = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        self.held_bytes_peak = max(self.held_bytes_peak, held_bytes)
        self.history_bytes_peak = max(self.history_bytes_peak, sum(history.nbytes for history in self.history))
        for history in self.history:
            history.forget(retained)

    def require_sound(self) -> None:
        """Raise `InputError` if a scorer gave NaN. This may wait for the device, so it is called once a chunk."""
        for history in self.history:
            history.require_sound()

    def kept_share(self) -> Tensor | None:
        """Return, for each token stored so far, the share of layers and heads that hold it. None if none evicts."""
        shares = [share for history in self.history if (share := history.kept_share()) is not None]
        if not shares:
            return None
        return sum(shares[1:], shares[0]) / len(shares)

    def free(self) -> None:
        """Drop all K/V, and keep only the counts."""
        self.history, self.held, self._latest_queries = [], [], {}

    def state(self) -> dict[str, Any]:
        """Return the store as tensors and plain containers, so that it loads without running code."""
        return {
            "history": [history.state() for history in self.history],
            "held": [{key: [kv.keys, kv.values] for key, kv in held.items()} for held in self.held],
            "queries": self._latest_queries,
            "prompt_keys": self.prompt_keys,
            "tokens_read_peak": self.tokens_read_peak,
            "counts": [self.tally.attended_pairs, self.history_bytes_peak, self.held_bytes_peak],
        }

    def restore(self, state: dict[str, Any], device: torch.device) -> None:
        """Carry on from a `state`. The history's tensors are never changed in place, so a fork shares them."""
        for history, saved in zip(self.history, state["history"], strict=True):
            history.restore(saved, device)
        self.held = [
            {key: KV(keys.to(device, copy=True), values.to(device, copy=True)) for key, (keys, values) in held.items()}
            for held in state["held"]
        ]
        self._latest_queries = {layer: queries.to(device) for layer, queries in state["queries"].items()}
        self.prompt_keys = {index: keys.to(device) for index, keys in state.get("prompt_keys", {}).items()}
        self.tokens_read_peak = state.get("tokens_read_peak", 0)
        self.tally.attended_pairs, self.history_bytes_peak, self.held_bytes_peak = state["counts"]
