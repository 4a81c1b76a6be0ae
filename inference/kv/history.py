"""One layer's K/V of finished chunks."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inference.core.components import TokenPositions
from inference.core.cost import Tally
from inference.core.rotation import TimeRotation
from inference.core.run import KV, Heads
from inference.core.schedule import Retained, SinkAverage
from inference.kv.candidates import View, moved
from inference.kv.offload import Fetch, to_host
from inference.kv.packing import Parts, Unpacked
from inference.kv.positions import Shift


@dataclass(eq=False)
class Segment:
    """One whole chunk, or what a cut left of several."""

    chunks: range
    parts: Parts
    fetch: Fetch | None = None
    opened: KV | None = None
    """The segment's K/V, unpacked and on the device. They are kept only while the layer runs."""

    def overlaps(self, chunks: range) -> bool:
        return max(self.chunks.start, chunks.start) < min(self.chunks.stop, chunks.stop)


@dataclass(frozen=True, eq=False)
class Arrival:
    """The circumstances in which a chunk is stored."""

    queries: Tensor | None = None
    """The last `query_tokens` of the latest run."""
    entering: bool = True
    """Whether a new chunk enters at this step."""
    step: int = 0
    tally: Tally = field(default_factory=Tally)
    prompt_keys: Tensor | None = None
    new_prompt: bool = False
    """Whether the chunk that enters has a new prompt."""


class Seen(NamedTuple):
    """The blocks of history that a run reads, with each one's token positions and the shift that a policy gave it."""

    blocks: list[KV]
    positions: list[TokenPositions]
    shifts: list[Shift]


Spans = Sequence[range] | None
"""Spans are stretches of token positions, or None for all tokens."""


class History:
    """Holds whole chunks, packed and offloaded as the kv method asks."""

    chooses_reads = False
    """Whether runs read through `chosen`."""
    rotation: TimeRotation | None = None
    query_tokens = 0
    """The number of a run's last queries that `add` needs."""
    has_nan: Tensor | None = None
    """Whether a scorer has given NaN. This stays on the device, so that noting it does not wait for the device."""

    def __init__(self, packing: Unpacked, offload: bool) -> None:
        self.packing, self.offload = packing, offload
        self.segments: list[Segment] = []
        self.device = torch.device("cpu")
        self._stream: torch.cuda.Stream | None = None
        self._averaged_sinks: Parts = []
        """The keys, without their rotation in time, and the values of sinks that are a moving average."""

    def _placed(self, parts: Parts) -> Parts:
        """Return the parts in the memory where the history is kept: the host's if it is offloaded."""
        return [to_host(part, self.device) if self.offload else part.to(self.device) for part in parts]

    def _put(self, segment: Segment, parts: Parts) -> None:
        segment.parts = self._placed(parts)
        segment.fetch = segment.opened = None

    def _opened(self, segment: Segment) -> KV:
        """Return a segment's K/V, unpacked and on the device."""
        return self.packing.unpack(self._on_device(segment))

    def _on_device(self, segment: Segment) -> Parts:
        self.prefetch(segment.chunks)
        return segment.parts if segment.fetch is None else segment.fetch.result()

    def moved(self, keys: Tensor, shift: Shift) -> Tensor:
        """Return keys as they would be so many latent frames later."""
        if isinstance(shift, int) and shift == 0:
            return keys
        return moved(keys, shift, self.rotation)

    def owned(self, kv: KV) -> KV:
        """Return a run's K/V in memory that can be kept. They may be views of a whole batch's."""
        return KV(kv.keys.clone(), kv.values.clone())

    def add(self, chunk: int, kv: KV, arrival: Arrival) -> None:
        self.device = kv.keys.device
        self.segments.append(Segment(range(chunk, chunk + 1), self._placed(self.packing.pack(kv))))

    def rewrite(self, first: int, kv: KV) -> None:
        """Replace the K/V of the held tokens from position `first` on. One that stands for several stays as it is."""
        if first == 0:
            self._averaged_sinks = []
        for segment in self.segments:
            positions = self._positions(segment)
            if isinstance(positions, range):
                if positions.stop <= first:
                    continue
                positions = torch.arange(positions.start, positions.stop, device=self.device)[None]
            index = positions.to(self.device)[..., None].long() - first
            keys, values = (part.take_along_dim(index.clamp_min(0), 1) for part in (kv.keys, kv.values))
            fresh = self.packing.pack(KV(keys, values))
            held = self._on_device(segment)
            replaced = (index >= 0) & ~self.packing.is_merged(held)
            self._put(segment, [torch.where(replaced, new, old) for new, old in zip(fresh, held, strict=True)])

    def reconsider(self, arrival: Arrival) -> None:
        """Let a policy choose again what it keeps, although no chunk has come."""

    def _average_into_sinks(self, leaving: Segment, average: SinkAverage) -> None:
        """Take a chunk into the sinks, token by token. Each product and the sum are rounded, as upstream's are."""
        sinks, size = self.segments[0], leaving.parts[0].shape[1]
        frames = torch.arange(size, device=self.device)[None] * average.chunk_frames // size

        def unrotated(segment: Segment) -> Parts:
            keys, values, _ = self._opened(segment)
            return [self.moved(keys, -frames - segment.chunks.start * average.chunk_frames), values]

        pairs = zip(self._averaged_sinks or unrotated(sinks), unrotated(leaving), strict=True)
        self._averaged_sinks = [average.decay * old + (1 - average.decay) * new for old, new in pairs]
        keys, values = self._averaged_sinks
        self._put(sinks, self.packing.pack(KV(self.moved(keys, frames), values.clone())))

    def forget(self, retained: Retained) -> None:
        """Drop the chunks that are not retained."""
        if retained.average is not None:
            for segment in self.segments:
                if segment.chunks[-1] not in retained:
                    self._average_into_sinks(segment, retained.average)
        self.segments = [segment for segment in self.segments if segment.chunks[-1] in retained]

    def prefetch(self, chunks: range) -> None:
        """Start copying these chunks to the device, if the history is offloaded."""
        if not self.offload:
            return
        if self._stream is None and self.device.type == "cuda":
            self._stream = torch.cuda.Stream(self.device)
        for segment in self.segments:
            if segment.fetch is None and segment.overlaps(chunks):
                segment.fetch = Fetch(segment.parts, self.device, self._stream)

    def _positions(self, segment: Segment) -> TokenPositions:
        size = segment.parts[0].shape[1]
        return range(segment.chunks.start * size, segment.chunks.stop * size)

    def _visible_slices(self, chunks: range, spans: Spans) -> Iterator[tuple[Segment, slice]]:
        """Yield each segment that holds some of these chunks, with each slice of its tokens that lies in a span."""
        for segment in self.segments:
            if not segment.overlaps(chunks):
                continue
            if spans is None:
                yield segment, slice(None)
                continue
            positions = self._positions(segment)
            for span in spans:
                if isinstance(positions, range):
                    start, stop = (bisect_left(positions, edge) for edge in (span.start, span.stop))
                else:  # heads hold different tokens: as many as lie in the span for all of them
                    start = int((positions < span.start).sum(1).max())
                    stop = int((positions < span.stop).sum(1).min())
                if start < stop:
                    yield segment, slice(start, stop)

    def _shift(self, segment: Segment, tokens: slice) -> Shift:
        return 0

    def seen(self, chunks: range, spans: Spans = None) -> Seen:
        """Return what is kept of these chunks, oldest first. A cut's survivors are seen all together."""
        seen = Seen([], [], [])
        for segment, tokens in self._visible_slices(chunks, spans):
            if segment.opened is None:
                segment.opened = self._opened(segment)
            block = segment.opened
            if spans is not None:
                bias = None if block.bias is None else block.bias[..., tokens]
                block = KV(block.keys[:, tokens], block.values[:, tokens], bias)
            seen.blocks.append(block)
            seen.positions.append(self._positions_in(segment, tokens))
            seen.shifts.append(self._shift(segment, tokens))
        return seen

    def chosen(self, chunks: range, spans: Spans, view: View) -> Seen:
        """Return the part of `seen` that a policy chooses for this run."""
        raise NotImplementedError

    def read(self, chunks: range, spans: Spans = None) -> list[KV]:
        return self.seen(chunks, spans).blocks

    def _positions_in(self, segment: Segment, tokens: slice) -> TokenPositions:
        positions = self._positions(segment)
        return positions[tokens] if isinstance(positions, range) else positions[:, tokens]

    def read_positions(self, chunks: range, spans: Spans = None) -> list[TokenPositions]:
        """Return the positions of the blocks that `read` would give, without opening them."""
        return [self._positions_in(segment, tokens) for segment, tokens in self._visible_slices(chunks, spans)]

    def complete(self, attended: Tensor, heads: Heads) -> Tensor:
        """Return a run's attention result, plus what the history holds in another form than tokens."""
        return attended

    def require_sound(self) -> None:
        """Raise `InputError` if `has_nan` is true."""

    def close(self) -> None:
        """Drop the copies that were made for reading."""
        for segment in self.segments:
            segment.fetch = segment.opened = None

    def kept_share(self) -> Tensor | None:
        """Return the share of heads that hold each token stored so far, or None if nothing is ever evicted."""
        return None

    @property
    def _segment_bytes(self) -> int:
        return sum(part.untyped_storage().nbytes() for segment in self.segments for part in segment.parts)

    @property
    def nbytes(self) -> int:
        besides = self.packing.shared + self._averaged_sinks
        return self._segment_bytes + sum(tensor.untyped_storage().nbytes() for tensor in besides)

    def state(self) -> dict[str, Any]:
        segments = [(segment.chunks.start, segment.chunks.stop, segment.parts) for segment in self.segments]
        return {"segments": segments, "shared": self.packing.shared, "averaged_sinks": self._averaged_sinks}

    def restore(self, state: dict[str, Any], device: torch.device) -> None:
        self.device = device
        self.segments = [Segment(range(start, stop), self._placed(parts)) for start, stop, parts in state["segments"]]
        self._averaged_sinks = [tensor.to(device) for tensor in state.get("averaged_sinks", ())]
        self.packing.shared[:] = [tensor.to(device) for tensor in state["shared"]]
