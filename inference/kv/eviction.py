"""History within a budget. A method gives each token a score; selecting and gathering are done here."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inference.core.cost import Tally
from inference.core.geometry import Geometry
from inference.core.run import KV
from inference.core.settings import Settings
from inference.core.site import TokenPositions
from inference.errors import require, require_choice
from inference.kv.amount import read_amount
from inference.kv.compressor import KVCompressor
from inference.kv.history import Arrival, History, Segment
from inference.kv.packing import Parts


@dataclass(frozen=True, eq=False)
class Candidates:
    """One layer's history when it is over the budget. Each head has its own tokens, oldest first."""

    keys: Tensor
    """[KV heads, tokens, head size], rotated."""
    values: Tensor
    positions: Tensor
    """[KV heads, tokens]: each token's index in the whole video, in the order frame, row, column."""
    queries: Tensor | None
    """[query heads, `query_tokens`, head size]: the last rotated queries of the latest run."""
    keep: int
    """How many tokens each head will keep."""
    settings: Settings
    layer: int = 0
    chunk: int = 0
    """The chunk that is being stored, whose tokens are the last ones."""
    step: int = 0
    """The global step."""
    tally: Tally = field(default_factory=Tally)
    """A scorer may add its own work to `tally.flops`."""

    @property
    def geometry(self) -> Geometry:
        return self.settings.geometry

    @property
    def frame_tokens(self) -> int:
        return self.geometry.frame_tokens


def best(scores: Tensor, count: int) -> Tensor:
    """Each row's indices of the `count` highest scores, in order of index. Of equal scores, the newer wins."""
    return scores.argsort(dim=1, stable=True)[:, -count:].sort(dim=1).values


def gather(tensor: Tensor, indices: Tensor) -> Tensor:
    """[heads, tokens, ...] at each head's own indices."""
    return tensor[torch.arange(len(tensor), device=tensor.device)[:, None], indices]


@dataclass(frozen=True, kw_only=True)
class Evicting(KVCompressor):
    """Keeps the tokens with the highest `score`, for each layer and KV head."""

    budget: float | str | None = 1
    """Chunks, or text such as "4096tokens" or "2GB"."""
    cut: str = "always"
    """Whenever a chunk is stored; or `on_entry`, only if a new chunk enters at that step, as FlowCache does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        read_amount("kv.budget", self.budget)
        require_choice("kv.cut", self.cut, ("always", "on_entry"))

    def score(self, tokens: Candidates) -> Tensor:
        """[KV heads, tokens]."""
        raise NotImplementedError

    def query_tokens(self, settings: Settings) -> int:
        """How many queries `score` needs; by default a latent frame's. With 0 it gets None."""
        return settings.geometry.frame_tokens

    def memory_bytes(self, settings: Settings) -> int:
        """What all layers store besides tokens, once something has been evicted."""
        return 0

    def _tokens_in(self, name: str, amount: object, settings: Settings, fixed_bytes: int = 0) -> int:
        token_bytes = self.bytes_for(settings, 1) - self.bytes_for(settings, 0)
        return read_amount(name, amount).tokens(settings.chunk_tokens, token_bytes, fixed_bytes)

    def budget_tokens(self, settings: Settings) -> int:
        """For each layer and KV head."""
        fixed = self.bytes_for(settings, 0) + self.memory_bytes(settings)
        return self._tokens_in("kv.budget", self.budget, settings, fixed)

    def kept_tokens(self, settings: Settings) -> int:
        """What a cut leaves."""
        return self.budget_tokens(settings)

    def history_bytes(self, settings: Settings, chunks: int) -> int:
        size, budget = settings.chunk_tokens, self.budget_tokens(settings)
        if chunks * size <= budget:
            return super().history_bytes(settings, chunks)
        # No chunk enters while the last ones in flight finish, so `on_entry` leaves those whole.
        uncut = min(chunks, settings.geometry.chunks_in_flight - 1) if self.cut == "on_entry" else 0
        if (chunks - uncut) * size <= budget:
            return super().history_bytes(settings, chunks)
        after_cuts = self.bytes_for(settings, self.kept_tokens(settings) + uncut * size) + self.memory_bytes(settings)
        return max(after_cuts, super().history_bytes(settings, budget // size))

    def tokens_seen(self, settings: Settings, chunks: NDArray[np.int64], late: NDArray[np.int64]) -> NDArray[np.int64]:
        uncut, size = late * (self.cut == "on_entry"), settings.chunk_tokens
        tokens = (chunks - uncut) * size
        return np.where(tokens > self.budget_tokens(settings), self.kept_tokens(settings), tokens) + uncut * size

    def _check_budget(self, settings: Settings) -> None:
        least = self.bytes_for(settings, 1) + self.memory_bytes(settings)
        require(
            self.budget_tokens(settings) >= 1,
            f"kv.budget={self.budget} leaves room for no token. A chunk is {settings.chunk_tokens:,} tokens; "
            f"give at least 1token, or {least}B.",
        )

    def history(self, layer: int, settings: Settings) -> History:
        return BoundedHistory(self, layer, settings)


class BoundedHistory(History):
    def __init__(self, method: Evicting, layer: int, settings: Settings) -> None:
        super().__init__(method.packing(settings), method.offload)
        self.method, self.layer, self.settings = method, layer, settings
        self.budget, self.keep = method.budget_tokens(settings), method.kept_tokens(settings)
        self.query_tokens = method.query_tokens(settings)
        self.positions = torch.empty(1, 0, dtype=torch.int32)
        """[KV heads, tokens], in host memory, since attention does not read them."""

    def _positions(self, segment: Segment) -> TokenPositions:
        size = segment.parts[0].shape[1]
        if len(segment.chunks) == 1 and size == self.settings.chunk_tokens:
            return super()._positions(segment)
        return self.positions[:, :size]  # what a cut left is the first segment

    def add(self, chunk: int, kv: KV, arrival: Arrival) -> None:
        heads, size = kv.keys.shape[:2]
        added = torch.arange(chunk * size, (chunk + 1) * size, dtype=torch.int32)
        self.positions = torch.cat([self.positions.expand(heads, -1), added.expand(heads, -1)], dim=1)
        if self.positions.shape[1] <= self.budget or not (arrival.entering or self.method.cut == "always"):
            return super().add(chunk, kv, arrival)
        self.device = kv.keys.device
        pieces = [*map(self._on_device, self.segments), self.packing.pack(kv)]
        parts = self._cut([torch.cat(same, dim=1) for same in zip(*pieces, strict=True)], chunk, arrival)
        first = self.segments[0].chunks.start if self.segments else chunk
        self.segments = [Segment(range(first, chunk + 1), self._placed(parts))]

    def _cut(self, parts: Parts, chunk: int, arrival: Arrival) -> Parts:
        keys, values, _ = self.packing.unpack(parts)
        positions = self.positions.to(self.device, torch.int64)
        tokens = Candidates(
            keys,
            values,
            positions,
            arrival.queries,
            self.keep,
            self.settings,
            self.layer,
            chunk,
            arrival.step,
            arrival.tally,
        )
        scores = self.method.score(tokens)
        got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        require(
            got == list(positions.shape),
            f"{type(self.method).__name__}.score gave {got}. Return [KV heads, tokens], here {list(positions.shape)}.",
        )
        kept = best(scores, self.keep)
        self._evict(tokens)
        self.positions = gather(positions, kept).to("cpu", torch.int32)
        return [gather(part, kept) for part in parts]

    def _evict(self, tokens: Candidates) -> None:
        """The last sight of the tokens that a cut drops."""

    def kept_share(self) -> Tensor:
        stored = self.segments[-1].chunks.stop * self.settings.chunk_tokens if self.segments else 0
        return torch.bincount(self.positions.flatten(), minlength=stored) / len(self.positions)

    def state(self) -> dict[str, Any]:
        return super().state() | {"positions": self.positions}

    def restore(self, state: dict[str, Any], device: torch.device) -> None:
        super().restore(state, device)
        self.positions = state["positions"]
