"""One layer's K/V of finished chunks."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from inference.core.components import TokenPositions
from inference.core.cost import Tally
from inference.core.run import KV, Heads
from inference.core.schedule import Retained
from inference.kv.offload import Fetch, to_host
from inference.kv.packing import Parts, Unpacked


@dataclass(eq=False)
class Segment:
    """One whole chunk, or what a cut left of several."""

    chunks: range
    parts: Parts
    fetch: Fetch | None = None
    opened: KV | None = None
    """Unpacked and on the device, while the layer runs."""

    def overlaps(self, chunks: range) -> bool:
        return max(self.chunks.start, chunks.start) < min(self.chunks.stop, chunks.stop)


@dataclass(frozen=True, eq=False)
class Arrival:
    """What is known when a chunk is stored."""

    queries: Tensor | None = None
    """The last `query_tokens` of the latest run."""
    entering: bool = True
    """Whether a new chunk enters at this step."""
    step: int = 0
    tally: Tally = field(default_factory=Tally)


Spans = Sequence[range] | None
"""Stretches of token positions, or None for all."""


class History:
    query_tokens = 0
    """How many of a run's last queries `add` needs."""
    has_nan: Tensor | None = None
    """Whether a scorer has given NaN. This stays on the device, so that noting it does not wait for the device."""

    def __init__(self, packing: Unpacked, offload: bool) -> None:
        self.packing, self.offload = packing, offload
        self.segments: list[Segment] = []
        self.device = torch.device("cpu")
        self._stream: torch.cuda.Stream | None = None

    def _placed(self, parts: Parts) -> Parts:
        return [to_host(part, self.device) if self.offload else part.to(self.device) for part in parts]

    def _put(self, segment: Segment, parts: Parts) -> None:
        segment.parts, segment.fetch, segment.opened = self._placed(parts), None, None

    def _opened(self, segment: Segment) -> KV:
        return self.packing.unpack(self._on_device(segment))

    def _on_device(self, segment: Segment) -> Parts:
        self.prefetch(segment.chunks)
        return segment.parts if segment.fetch is None else segment.fetch.result()

    def add(self, chunk: int, kv: KV, arrival: Arrival) -> None:
        self.device = kv.keys.device
        self.segments.append(Segment(range(chunk, chunk + 1), self._placed(self.packing.pack(kv))))

    def rewrite(self, first: int, kv: KV) -> None:
        """Replace the K/V of the held tokens from position `first` on. One that stands for several stays as it is."""
        for segment in self.segments:
            positions = self._positions(segment)
            if isinstance(positions, range):
                if positions.stop <= first:
                    continue
                positions = torch.arange(positions.start, positions.stop, device=self.device)[None]
            index = positions.to(self.device)[..., None].long() - first
            fresh = self.packing.pack(KV(*(part.take_along_dim(index.clamp_min(0), 1) for part in kv[:2])))
            held = self._on_device(segment)
            replaced = (index >= 0) & ~self.packing.is_merged(held)
            self._put(segment, [torch.where(replaced, new, old) for new, old in zip(fresh, held, strict=True)])

    def forget(self, retained: Retained) -> None:
        self.segments = [segment for segment in self.segments if segment.chunks[-1] in retained]

    def prefetch(self, chunks: range) -> None:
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

    def _seen(self, chunks: range, spans: Spans) -> Iterator[tuple[Segment, slice]]:
        for segment in filter(lambda segment: segment.overlaps(chunks), self.segments):
            if spans is None:
                yield segment, slice(None)
                continue
            positions = self._positions(segment)
            for span in spans:
                if isinstance(positions, range):
                    start, stop = (bisect_left(positions, edge) for edge in (span.start, span.stop))
                else:  # heads hold different tokens: as many as lie in the span for all of them
                    start, stop = int((positions < span.start).sum(1).max()), int((positions < span.stop).sum(1).min())
                if start < stop:
                    yield segment, slice(start, stop)

    def read(self, chunks: range, spans: Spans = None) -> list[KV]:
        """What is kept of these chunks, oldest first. A cut's survivors are seen all together."""
        blocks = []
        for segment, tokens in self._seen(chunks, spans):
            keys, values, bias = segment.opened = segment.opened or self._opened(segment)
            part = (
                None
                if spans is None
                else KV(keys[:, tokens], values[:, tokens], None if bias is None else bias[..., tokens])
            )
            blocks.append(part or segment.opened)
        return blocks

    def read_positions(self, chunks: range, spans: Spans = None) -> list[TokenPositions]:
        """Of the blocks that `read` gives."""
        found = ((self._positions(segment), tokens) for segment, tokens in self._seen(chunks, spans))
        return [whole[tokens] if isinstance(whole, range) else whole[:, tokens] for whole, tokens in found]

    def complete(self, attended: Tensor, heads: Heads) -> Tensor:
        """A run's attention result, plus what the history holds in another form than tokens."""
        return attended

    def require_sound(self) -> None:
        """Raise `InputError` if `has_nan` is true."""

    def close(self) -> None:
        """Drop the copies that were made for reading."""
        for segment in self.segments:
            segment.fetch = segment.opened = None

    def kept_share(self) -> Tensor | None:
        """For each token stored so far, the share of heads that hold it. None if nothing is ever evicted."""
        return None

    @property
    def nbytes(self) -> int:
        tensors = [part for segment in self.segments for part in segment.parts] + self.packing.shared
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    def state(self) -> dict[str, Any]:
        segments = [(segment.chunks.start, segment.chunks.stop, segment.parts) for segment in self.segments]
        return {"segments": segments, "shared": self.packing.shared}

    def restore(self, state: dict[str, Any], device: torch.device) -> None:
        self.device = device
        self.segments = [Segment(range(start, stop), self._placed(parts)) for start, stop, parts in state["segments"]]
        self.packing.shared[:] = [tensor.to(device) for tensor in state["shared"]]
