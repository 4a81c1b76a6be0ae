"""One layer's history under a policy: it shows the policy the tokens, and carries out what the policy chooses."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from inference.core.components import TokenPositions
from inference.core.run import KV, Notes, copied
from inference.core.settings import Settings
from inference.errors import require
from inference.kv.candidates import MASKED, Candidates, View, gather
from inference.kv.history import Arrival, History, Seen, Segment, Spans
from inference.kv.kept import Cut, Kept
from inference.kv.packing import Parts
from inference.kv.positions import Shift, as_tensor

if TYPE_CHECKING:
    from inference.kv.policy import Policy


def _bytes_in(notes: Any) -> int:
    if isinstance(notes, dict):
        return _bytes_in(list(notes.values()))
    if isinstance(notes, list | tuple):
        return sum(map(_bytes_in, notes))
    return notes.nbytes if isinstance(notes, Tensor) else 0


def _gathered(segments: list[Parts], indices: Tensor) -> Parts:
    """Return each head's tokens at its `indices` into whole chunks that lie apart, copying only those."""
    heads, size = segments[0][0].shape[:2]
    indices = indices.to(segments[0][0].device)
    chunk, order = (indices // size).flatten().sort(stable=True)
    counts = chunk.bincount(minlength=len(segments)).tolist()
    each_head = (order // indices.shape[1]).split(counts)
    each_token = (indices.flatten()[order] % size).split(counts)
    places = [
        place for place in zip(segments, each_head, each_token, order.split(counts), strict=True) if len(place[1])
    ]
    results = [part.new_empty(indices.numel(), part.shape[2]) for part in segments[0]]
    for parts, head, token, rows in places:
        for result, part in zip(results, parts, strict=True):
            result.index_copy_(0, rows, part[head, token])
    return [result.unflatten(0, (heads, -1)) for result in results]


class BoundedHistory(History):
    """A history that a policy cuts down to its budget.

    The first segment is what the last cut left, and the others are the whole chunks that have come since.

    If a cut leaves the heads different counts, their tokens are stored end to end. While the layer runs, each head is
    padded in front to one width with masked copies of its oldest token.
    """

    def __init__(self, method: "Policy", layer: int, settings: Settings) -> None:
        super().__init__(method.packing(settings), method.offload)
        self.method, self.layer, self.settings = method, layer, settings
        self.keep, self.query_tokens = method.kept_tokens(settings), method.query_tokens(settings)
        self.chooses_reads = method.chooses_reads
        self.notes: Notes = {}
        self.cut_positions: Tensor | None = None
        """The positions [KV heads, width] of the tokens that the last cut left."""
        self.counts: Tensor | None = None
        """The tokens that the last cut left to each head, if they differ."""
        self.shifts: Tensor | None = None
        """The latent frames by which the policy has moved each of those tokens, if it has."""
        self._uneven_total = 0

    @property
    def _heads(self) -> int:
        """The number of KV heads. The segment that a cut left cannot tell, since its heads may lie end to end."""
        if self.cut_positions is None:
            return len(self.segments[0].parts[0])
        return len(self.cut_positions)

    def _is_cut(self, segment: Segment) -> bool:
        """Return whether this segment is the one that the last cut left."""
        return self.cut_positions is not None and segment is self.segments[0]

    def _positions(self, segment: Segment) -> TokenPositions:
        if self.cut_positions is not None and self._is_cut(segment):
            return self.cut_positions
        return super()._positions(segment)

    def _shift(self, segment: Segment, tokens: slice) -> Shift:
        if self.shifts is not None and self._is_cut(segment):
            return self.shifts[:, tokens]
        return 0

    @property
    def positions(self) -> Tensor:
        """The positions of all the tokens, padding included, as [KV heads, tokens]."""
        if not self.segments:
            return torch.empty(1, 0, dtype=torch.int64)
        blocks = [as_tensor(self._positions(segment), self.device) for segment in self.segments]
        return torch.cat([block.expand(self._heads, -1) for block in blocks], dim=1)

    @property
    def _widest_head_tokens(self) -> int:
        """The number of tokens in the head that holds the most."""
        if self.cut_positions is None:
            return len(self.segments) * self.settings.chunk_tokens
        return self.cut_positions.shape[1] + (len(self.segments) - 1) * self.settings.chunk_tokens

    def _padding(self, length: int) -> Tensor:
        """Return the mask [KV heads, length] of the padding, for tokens that start with an uneven cut's."""
        assert self.counts is not None
        assert self.cut_positions is not None
        padding_lengths = self.cut_positions.shape[1] - self.counts[:, None]
        return torch.arange(length, device=self.device) < padding_lengths

    def _masked(self, kv: KV) -> KV:
        """Return tokens that start with what the last cut left, with a bias that hides their padding."""
        if self.counts is None:
            return kv
        padding = self._padding(kv.keys.shape[1])[:, None]
        bias = kv.keys.new_zeros(padding.shape) if kv.bias is None else kv.bias
        return kv._replace(bias=bias.masked_fill(padding, MASKED))

    def _put(self, segment: Segment, parts: Parts) -> None:
        if self.counts is not None and self._is_cut(segment):
            real_first = self._padding(parts[0].shape[1]).flatten().byte().argsort(stable=True)
            parts = [part.flatten(0, 1)[real_first[: self._uneven_total]][None] for part in parts]
        super()._put(segment, parts)

    def _on_device(self, segment: Segment) -> Parts:
        parts = super()._on_device(segment)
        if self.counts is None or self.cut_positions is None or not self._is_cut(segment):
            return parts
        ends = self.counts.cumsum(0)[:, None]
        from_the_end = torch.arange(-self.cut_positions.shape[1], 0, device=self.device)
        index = (ends + from_the_end).clamp_min(ends - self.counts[:, None])
        return [part[0][index] for part in parts]

    def _opened(self, segment: Segment) -> KV:
        opened = super()._opened(segment)
        return self._masked(opened) if self._is_cut(segment) else opened

    def _candidates(self, kv: KV, positions: Tensor, chunk: int, arrival: Arrival) -> Candidates:
        return Candidates(
            kv.keys,
            kv.values,
            positions,
            arrival.queries,
            self.keep,
            self.settings,
            self.layer,
            chunk,
            arrival.step,
            arrival.tally,
            kv.bias,
            self.notes,
            arrival.prompt_keys,
            arrival.new_prompt,
            self.rotation,
        )

    def add(self, chunk: int, kv: KV, arrival: Arrival) -> None:
        heads, size, _ = kv.keys.shape
        self.device = kv.keys.device
        if self.chooses_reads:
            positions = as_tensor(range(chunk * size, (chunk + 1) * size), self.device).expand(heads, -1)
            self.method.note_chunk(self._candidates(kv, positions, chunk, arrival).copy())
        if self.method.is_cut_due(self._widest_head_tokens + size, arrival.entering, self.settings):
            # The new chunk stays on the device for the cut, and is not sent to the host and back.
            self.segments.append(Segment(range(chunk, chunk + 1), self.packing.pack(kv)))
            self._cut(arrival)
            return
        super().add(chunk, kv, arrival)
        if self.chooses_reads and self.cut_positions is None:
            chunks_to_keep = max(1, self.keep // size)
            del self.segments[:-chunks_to_keep]

    def reconsider(self, arrival: Arrival) -> None:
        if self.segments and self.method.is_cut_due(self._widest_head_tokens, arrival.entering, self.settings):
            self._cut(arrival)

    def _cut(self, arrival: Arrival) -> None:
        """Ask the policy what stays, and make that the one segment."""
        pieces = [self._on_device(segment) for segment in self.segments]
        parts = [torch.cat(same, dim=1) for same in zip(*pieces, strict=True)]
        chunks = range(self.segments[0].chunks.start, self.segments[-1].chunks.stop)
        tokens = self._candidates(self._masked(self.packing.unpack(parts)), self.positions, chunks[-1], arrival)
        cut = self._ask_policy(tokens)
        parts = self._survivors(tokens, cut, [gather(part, cut.indices) for part in parts])
        self.cut_positions = gather(tokens.positions, cut.indices)
        if cut.frames is not None:
            self.shifts = cut.frames - self.cut_positions // tokens.frame_tokens
        elif self.shifts is not None:
            newer = tokens.positions.shape[1] - self.shifts.shape[1]
            self.shifts = gather(torch.nn.functional.pad(self.shifts, (0, newer)), cut.indices)
        self.counts, self._uneven_total = cut.counts, cut.total
        self.segments = [Segment(chunks, [])]
        self._put(self.segments[0], parts)

    def _ask_policy(self, tokens: Candidates) -> Cut:
        """Return the policy's decision, checked. It is shown copies, so it cannot change the history in place."""
        name = type(self.method).__name__
        answer = self.method.choose_kept(tokens.copy())
        if answer is None:
            answer = Kept(~tokens.is_padding)
        require(isinstance(answer, Kept | Cut), f"{name}.choose_kept gave {type(answer).__name__}. Return a Kept.")
        cut = answer.as_cut(tokens, name) if isinstance(answer, Kept) else answer
        require(
            cut.total <= len(cut.indices) * self.keep,
            f"{name}.choose_kept kept {cut.total / len(cut.indices):g} tokens a head, and kv.budget="
            f"{self.method.budget} allows {self.keep}. Keep at most `tokens.keep` on average, or raise the budget.",
        )
        if cut.has_nan is not None:
            self.has_nan = cut.has_nan if self.has_nan is None else self.has_nan | cut.has_nan
            if cut.has_nan.is_cpu:  # elsewhere that would wait for the device
                self.require_sound()
        return cut

    def _survivors(self, tokens: Candidates, cut: Cut, parts: Parts) -> Parts:
        """Return the survivors' parts as they are stored. This is the last sight of the tokens that go."""
        return parts if cut.absorbed is None else self.packing.updated(parts, cut.absorbed)

    def require_sound(self) -> None:
        require(
            self.has_nan is None or not self.has_nan,
            f"{type(self.method).__name__}.score gave NaN in layer {self.layer}, so no token can be preferred. "
            "Return numbers, or ±inf to force a token in or out. If the keys are NaN too, check the weights.",
        )

    def chosen(self, chunks: range, spans: Spans, view: View) -> Seen:
        positions = self.read_positions(chunks, spans)
        held = sum(len(block) if isinstance(block, range) else block.shape[1] for block in positions)
        budget = self.method.budget_tokens(self.settings)
        name = type(self.method).__name__
        view = replace(view, held=held, budget=budget, notes=self.notes)
        indices = self.method.choose_read(view) if held else None
        if indices is None:
            return self.seen(chunks, spans)
        heads = self._heads
        is_indices = isinstance(indices, Tensor) and indices.dtype == torch.int64 and indices.ndim == 2
        require(
            is_indices and len(indices) in (1, heads) and 0 < indices.shape[1] <= budget,
            f"{name}.choose_read must return int64 indices [{heads} or 1, n], with n from 1 to the budget's {budget}.",
        )
        indices = indices.expand(heads, -1).sort(dim=1).values
        require(0 <= indices.min() <= indices.max() < held, f"{name}.choose_read must choose from range({held}).")
        if self.cut_positions is None:
            parts = _gathered([segment.parts for segment in self.segments], indices)
            block = self.packing.unpack([part.to(self.device, non_blocking=True) for part in parts])
            return Seen([block], [indices + self.segments[0].chunks.start * self.settings.chunk_tokens], [0])
        pieces = zip(*map(self._on_device, self.segments), strict=True)
        keys, values, bias = self._masked(self.packing.unpack([torch.cat(same, dim=1) for same in pieces]))
        if bias is not None:
            bias = gather(bias.mT, indices).mT
        block = KV(gather(keys, indices), gather(values, indices), bias)
        shift: Shift = 0
        if self.shifts is not None:
            newer = keys.shape[1] - self.shifts.shape[1]
            shift = gather(torch.nn.functional.pad(self.shifts, (0, newer)), indices)
        return Seen([block], [gather(self.positions, indices)], [shift])

    def kept_share(self) -> Tensor:
        stored = self.segments[-1].chunks.stop * self.settings.chunk_tokens if self.segments else 0
        positions = self.positions
        held = positions.flatten() if self.counts is None else positions[~self._padding(positions.shape[1])]
        return torch.bincount(held, minlength=stored) / len(positions)

    @property
    def nbytes(self) -> int:
        return super().nbytes + _bytes_in(self.notes)

    def state(self) -> dict[str, Any]:
        own = {"cut_positions": self.cut_positions, "counts": self.counts, "shifts": self.shifts, "notes": self.notes}
        return super().state() | own

    def restore(self, state: dict[str, Any], device: torch.device) -> None:
        super().restore(state, device)
        if "positions" in state:
            state = state | {"cut_positions": self._released_cut_positions(state["positions"])}
        self.cut_positions = copied(state.get("cut_positions"), device)
        self.counts = copied(state.get("counts"), device)
        self.shifts = copied(state.get("shifts"), device)
        self.notes = copied(state.get("notes", {}), device)
        self._uneven_total = self.segments[0].parts[0].shape[1] if self.segments else 0

    def _released_cut_positions(self, positions: Tensor) -> Tensor | None:
        """Return the cut's part of the positions in an earlier release's state, which lists those of all tokens."""
        size = self.settings.chunk_tokens
        has_all = positions.shape[1] == size * sum(len(segment.chunks) for segment in self.segments)
        if not self.segments or (has_all and self.segments[0].parts[0].shape[:2] == (len(positions), size)):
            return None
        return positions[:, : positions.shape[1] - size * (len(self.segments) - 1)].long()
