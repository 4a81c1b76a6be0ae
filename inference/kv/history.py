"""One layer's K/V of finished chunks."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inference.core.run import KV, Heads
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


class History:
    query_tokens = 0
    """How many of a run's last queries `add` needs."""

    def __init__(self, packing: Unpacked, offload: bool) -> None:
        self.packing, self.offload = packing, offload
        self.segments: list[Segment] = []
        self.device = torch.device("cpu")
        self._stream: torch.cuda.Stream | None = None

    def _placed(self, parts: Parts) -> Parts:
        return [to_host(part, self.device) if self.offload else part.to(self.device) for part in parts]

    def _on_device(self, segment: Segment) -> Parts:
        self.prefetch(segment.chunks)
        return segment.parts if segment.fetch is None else segment.fetch.result()

    def add(self, chunk: int, kv: KV, queries: Tensor | None, entering: bool) -> None:
        """`queries` are of the latest run. `entering`: a new chunk enters at this step."""
        self.device = kv.keys.device
        self.segments.append(Segment(range(chunk, chunk + 1), self._placed(self.packing.pack(kv))))

    def forget(self, before: int) -> None:
        self.segments = [segment for segment in self.segments if segment.chunks.stop > before]

    def prefetch(self, chunks: range) -> None:
        if not self.offload:
            return
        if self._stream is None and self.device.type == "cuda":
            self._stream = torch.cuda.Stream(self.device)
        for segment in self.segments:
            if segment.fetch is None and segment.overlaps(chunks):
                segment.fetch = Fetch(segment.parts, self.device, self._stream)

    def read(self, chunks: range) -> list[KV]:
        """What is kept of these chunks, oldest first. A cut's survivors are seen all together."""
        blocks = []
        for segment in self.segments:
            if segment.overlaps(chunks):
                segment.opened = segment.opened or self.packing.unpack(self._on_device(segment))
                blocks.append(segment.opened)
        return blocks

    def complete(self, attended: Tensor, heads: Heads) -> Tensor:
        """A run's attention result, plus what the history holds in another form than tokens."""
        return attended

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
        self.packing.shared = [tensor.to(device) for tensor in state["shared"]]
