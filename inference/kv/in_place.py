"""A sliding window that lies where a GPU's attention reads it, so that a pass writes only its own chunk."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from inference.core.run import KV
from inference.kv.history import History
from inference.kv.packing import Unpacked


class Place(NamedTuple):
    """The slot in which a run finds a finished chunk, and the latent frames by which its keys are moved."""

    chunk: int
    slot: int
    shift: int


class Layout(NamedTuple):
    """The places of all that one run sees. Together with its own slot they fill the buffer's first slots."""

    places: tuple[Place, ...]
    own_slot: int


def layout_for(chunks: Sequence[int], shifts: Sequence[int], own: int) -> Layout:
    """Give the sinks the first slots, and let the recent chunks take turns in the rest.

    The result depends on these chunks alone, so a fork or a resumed run attends in the same order.
    """
    count = len(chunks) + 1
    without_a_gap = range(own - len(chunks), own)
    sinks = sum(chunk != recent for chunk, recent in zip(chunks, without_a_gap, strict=True))
    recent_slots = [sinks + (chunk - sinks) % (count - sinks) for chunk in (*chunks[sinks:], own)]
    *slots, own_slot = (*range(sinks), *recent_slots)
    return Layout(tuple(map(Place, chunks, slots, shifts)), own_slot)


class InPlaceHistory(History):
    """A history of unpacked chunks, whose tensors become views of one buffer as they are first read."""

    def __init__(self, packing: Unpacked, capacity: int) -> None:
        super().__init__(packing, offload=False)
        self.capacity = capacity
        self._slots: list[KV] = []
        self._windows: list[KV] = []
        """The buffer's first slot, its first two, and so on, each as one block."""
        self._contents: dict[int, tuple[Tensor, int]] = {}
        """The stored keys that each slot shows, and their shift."""
        self._newest: tuple[KV, int] | None = None
        """The latest run's own K/V, and the slot to which they were copied."""

    def _allocate(self, like: Tensor) -> None:
        heads, tokens, size = like.shape
        keys, values = like.new_empty(2, self.capacity * tokens, heads, size).transpose(1, 2)
        self._slots = list(map(KV, keys.split(tokens, 1), values.split(tokens, 1)))
        ends = range(tokens, keys.shape[1] + 1, tokens)
        self._windows = [KV(keys[:, :end], values[:, :end]) for end in ends]

    def _write(self, slot: int, keys: Tensor, values: Tensor) -> None:
        """Fill a slot. A chunk that lives there, and is still held, first gets tensors of its own."""
        target = self._slots[slot]
        if self._contents.pop(slot, None) is not None:
            for segment in self.segments:
                if segment.parts[0] is target.keys:
                    segment.parts = [target.keys.clone(), target.values.clone()]
        target.keys.copy_(keys)
        target.values.copy_(values)

    def window(self, layout: Layout, own: KV) -> KV:
        """Return all that a run sees as one block, which is good until the next call."""
        if not self._slots:
            self._allocate(own.keys)
        segments = {segment.chunks.start: segment for segment in self.segments}
        for chunk, slot, shift in layout.places:
            segment, shown = segments[chunk], self._contents.get(slot)
            if shown is not None and shown[0] is segment.parts[0] and shown[1] == shift:
                continue
            keys, values = segment.parts
            self._write(slot, self.moved(keys, shift), values)
            if not shift:
                segment.parts = [self._slots[slot].keys, self._slots[slot].values]
            self._contents[slot] = segment.parts[0], shift
        self._write(layout.own_slot, own.keys, own.values)
        self._newest = own, layout.own_slot
        return self._windows[len(layout.places)]

    def owned(self, kv: KV) -> KV:
        if self._newest is None or self._newest[0] is not kv:
            return super().owned(kv)
        slot = self._newest[1]
        self._contents[slot] = self._slots[slot].keys, 0
        return self._slots[slot]

    def close(self) -> None:
        super().close()
        self._newest = None

    @property
    def _segment_bytes(self) -> int:
        return sum(part.nbytes for segment in self.segments for part in segment.parts)

    def state(self) -> dict[str, Any]:
        """Return the state with copies of the chunks, since the buffer is written in place."""
        state = super().state()
        copies = [(start, stop, [part.clone() for part in parts]) for start, stop, parts in state["segments"]]
        return state | {"segments": copies}
