"""One layer's history within a budget: it asks the method for scores, selects, and gathers."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from inference.core.components import TokenPositions
from inference.core.run import KV, Notes, copied
from inference.core.settings import Settings
from inference.errors import require
from inference.kv.candidates import Candidates, best, gather
from inference.kv.history import Arrival, History, Segment
from inference.kv.packing import Parts

if TYPE_CHECKING:
    from inference.kv.eviction import Evicting

HEAD_SPREAD = 0.5
"""With `allocation=heads`, a head holds at most this much more or less than an even share."""
MASKED = -1e4
"""The bias of padding. It is finite, so that attention over nothing but padding is too."""


def widest(keep: int) -> int:
    return keep + int(HEAD_SPREAD * keep)


class BoundedHistory(History):
    def __init__(self, method: "Evicting", layer: int, settings: Settings) -> None:
        super().__init__(method.packing(settings), method.offload)
        self.method, self.layer, self.settings = method, layer, settings
        self.budget, self.keep = method.budget_tokens(settings), method.kept_tokens(settings)
        self.query_tokens = method.query_tokens(settings)
        self.positions = torch.empty(1, 0, dtype=torch.int64)
        """[KV heads, tokens]."""
        self.notes: Notes = {}
        self.cut_tokens = 0
        """The length of the first segment, if that is what a cut left."""

    def _is_cut(self, segment: Segment) -> bool:
        return self.cut_tokens > 0 and segment is self.segments[0]

    def _positions(self, segment: Segment) -> TokenPositions:
        return self.positions[:, : self.cut_tokens] if self._is_cut(segment) else super()._positions(segment)

    def add(self, chunk: int, kv: KV, arrival: Arrival) -> None:
        (heads, size, _), self.device = kv.keys.shape, kv.keys.device
        added = torch.arange(chunk * size, (chunk + 1) * size, device=self.device).expand(heads, -1)
        self.positions = torch.cat([self.positions, added], dim=1) if self.segments else added
        if self.positions.shape[1] <= self.budget or not (arrival.entering or self.method.cut == "always"):
            return super().add(chunk, kv, arrival)
        pieces = [*map(self._on_device, self.segments), self.packing.pack(kv)]
        parts = self._cut([torch.cat(same, dim=1) for same in zip(*pieces, strict=True)], chunk, arrival)
        first = self.segments[0].chunks.start if self.segments else chunk
        self.segments, self.cut_tokens = [Segment(range(first, chunk + 1), [])], self.positions.shape[1]
        self._put(self.segments[0], parts)

    def _scores(self, tokens: Candidates) -> Tensor:
        scores, wanted = self.method.score(tokens), list(tokens.positions.shape)
        got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        name = type(self.method).__name__
        require(got == wanted, f"{name}.score gave {got}. Return [KV heads, tokens], here {wanted}.")
        if scores.is_floating_point():
            self.has_nan = scores.isnan().any() if self.has_nan is None else self.has_nan | scores.isnan().any()
            if scores.is_cpu:  # elsewhere that would wait for the device
                self.require_sound()
        return scores

    def require_sound(self) -> None:
        require(
            self.has_nan is None or not self.has_nan,
            f"{type(self.method).__name__}.score gave NaN in layer {self.layer}, so no token can be preferred. "
            "Return numbers, or ±inf to force a token in or out. If the keys are NaN too, check the weights.",
        )

    def _cut(self, parts: Parts, chunk: int, arrival: Arrival) -> Parts:
        """Return the parts of the tokens that the method keeps."""
        keys, values, bias = self._masked(self.packing.unpack(parts))
        where = self.layer, chunk, arrival.step, arrival.tally
        tokens = Candidates(
            keys, values, self.positions, arrival.queries, self.keep, self.settings, *where, bias, self.notes
        )
        kept = self._select(self._scores(tokens.copy()))  # so that a scorer cannot change the history in place
        self.positions = gather(self.positions, kept)
        return self._survivors(tokens, kept, [gather(part, kept) for part in parts])

    def _masked(self, kv: KV) -> KV:
        """For tokens that start with what the last cut left."""
        return kv

    def _select(self, scores: Tensor) -> Tensor:
        return best(scores, self.keep)

    def _survivors(self, tokens: Candidates, kept: Tensor, parts: Parts) -> Parts:
        """The last sight of the tokens that a cut drops. `parts` holds those at the indices `kept`."""
        absorbed = self.method.absorb(tokens, kept)
        return parts if absorbed is None else self.packing.updated(parts, absorbed)

    def _held_positions(self) -> Tensor:
        return self.positions.flatten()

    def kept_share(self) -> Tensor:
        stored = self.segments[-1].chunks.stop * self.settings.chunk_tokens if self.segments else 0
        return torch.bincount(self._held_positions(), minlength=stored) / len(self.positions)

    def state(self) -> dict[str, Any]:
        return super().state() | {"positions": self.positions, "cut_tokens": self.cut_tokens, "notes": self.notes}

    def restore(self, state: dict[str, Any], device: torch.device) -> None:
        super().restore(state, device)
        self.positions, self.notes = state["positions"].to(device, torch.int64), copied(state.get("notes", {}), device)
        if "cut_tokens" in state:
            self.cut_tokens = state["cut_tokens"]
            return
        # A state from an earlier release does not say whether its first segment is what a cut left.
        size = self.settings.chunk_tokens
        whole = self.positions.shape[1] == size * sum(len(segment.chunks) for segment in self.segments)
        if self.segments and not (whole and self.segments[0].parts[0].shape[:2] == (len(self.positions), size)):
            self.cut_tokens = self.positions.shape[1] - size * (len(self.segments) - 1)


class UnevenHistory(BoundedHistory):
    """`allocation=heads`, after AdaKV: one selection over all of a layer's heads.

    What a cut left is stored end to end, with no padding. While the layer runs, each head is padded in front to one
    width with masked copies of its oldest token. That width is fixed, so no shape depends on the scores.
    """

    counts: Tensor | None = None
    """[KV heads]: the tokens that the last cut left to each."""

    def _padding(self, length: int) -> Tensor:
        """[KV heads, length]."""
        if self.counts is None:
            return torch.zeros(len(self.positions), length, dtype=torch.bool, device=self.device)
        return torch.arange(length, device=self.device) < self.cut_tokens - self.counts[:, None]

    def _masked(self, kv: KV) -> KV:
        padding = self._padding(kv.keys.shape[1])[:, None]
        bias = kv.keys.new_zeros(padding.shape) if kv.bias is None else kv.bias
        return kv._replace(bias=bias.masked_fill(padding, MASKED))

    def _select(self, scores: Tensor) -> Tensor:
        (heads, length), width = scores.shape, min(widest(self.keep), scores.shape[1])
        # Ranks among all heads, in which the newer of equal scores wins and padding comes last.
        ranks = scores.T.flatten().argsort(stable=True).argsort().view(length, heads).T
        top = ranks.masked_fill(self._padding(length), -1).topk(width)
        floor = 2 * self.keep - widest(self.keep)
        contested = top.values[:, floor:].flatten().topk(heads * (self.keep - floor)).indices
        won = contested // max(1, width - floor) == torch.arange(heads, device=self.device)[:, None]
        self.counts = floor + won.sum(1)
        lost = torch.arange(width, device=self.device) >= self.counts[:, None]
        oldest = top.indices.masked_fill(lost, length).amin(1, keepdim=True)
        return torch.where(lost, oldest, top.indices).sort(dim=1).values

    def _survivors(self, tokens: Candidates, kept: Tensor, parts: Parts) -> Parts:
        assert self.counts is not None
        last_copy = (torch.arange(kept.shape[1], device=self.device) - kept.shape[1]).expand_as(kept)
        absorbed = self.method.absorb(tokens, kept, last_copy < -self.counts[:, None])
        return parts if absorbed is None else self.packing.updated(parts, absorbed)

    def _put(self, segment: Segment, parts: Parts) -> None:
        if self._is_cut(segment):
            held = self._padding(self.cut_tokens).flatten().byte().argsort(stable=True)[: len(parts[0]) * self.keep]
            parts = [part.flatten(0, 1)[held][None] for part in parts]
        super()._put(segment, parts)

    def _on_device(self, segment: Segment) -> Parts:
        parts = super()._on_device(segment)
        if self.counts is None or not self._is_cut(segment):
            return parts
        ends = self.counts.cumsum(0)[:, None]
        index = (ends + torch.arange(-self.cut_tokens, 0, device=self.device)).clamp_min(ends - self.counts[:, None])
        return [part[0][index] for part in parts]

    def _opened(self, segment: Segment) -> KV:
        opened = super()._opened(segment)
        return self._masked(opened) if self._is_cut(segment) else opened

    def _held_positions(self) -> Tensor:
        return self.positions[~self._padding(self.positions.shape[1])]

    def state(self) -> dict[str, Any]:
        return super().state() | {"counts": self.counts}

    def restore(self, state: dict[str, Any], device: torch.device) -> None:
        super().restore(state, device)
        self.counts = None if state["counts"] is None else state["counts"].to(device)
