"""The simplest kind of policy: it gives each token a score, and the highest stay."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from inference.core.settings import Settings
from inference.errors import require, require_choice
from inference.kv.allocation import contest_among_heads, widest
from inference.kv.candidates import Absorbed, Candidates, best, gather
from inference.kv.kept import Cut
from inference.kv.policy import Policy

__all__ = ["Candidates", "Evicting", "best", "gather"]


@dataclass(frozen=True, kw_only=True)
class Evicting(Policy):
    """Keeps the tokens with the highest `score`, for each layer and KV head."""

    cut: str = "always"
    """The moment at which tokens go: `always` as a chunk is stored, or `on_entry` of a new one, as in FlowCache."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("kv.cut", self.cut, ("always", "on_entry"))

    def score(self, tokens: Candidates) -> Tensor:
        """Return a score for each token, [KV heads, tokens]."""
        raise NotImplementedError

    def absorb(self, tokens: Candidates, kept: Tensor, padding: Tensor | None = None) -> Absorbed | None:
        """Merge the tokens that go into the survivors at the indices `kept`, but not into any `padding` among them."""
        return None

    def is_cut_due(self, held_tokens: int, entering: bool, settings: Settings) -> bool:
        return held_tokens > self.budget_tokens(settings) and (entering or self.cut == "always")

    def choose_kept(self, tokens: Candidates) -> Cut:
        scores, wanted = self.score(tokens), list(tokens.positions.shape)
        got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        require(got == wanted, f"{type(self).__name__}.score gave {got}. Return [KV heads, tokens], here {wanted}.")
        has_nan = scores.isnan().any() if scores.is_floating_point() else None
        if not self.mixes_heads:
            kept = best(scores, tokens.keep)
            return Cut(kept, absorbed=self.absorb(tokens, kept), has_nan=has_nan)
        kept, counts, padding = contest_among_heads(scores, tokens.is_padding, tokens.keep)
        return Cut(kept, counts, len(kept) * tokens.keep, self.absorb(tokens, kept, padding), has_nan=has_nan)

    @property
    def needs_layers(self) -> bool:
        return False

    @property
    def adds_bias(self) -> bool:
        return self.allocation == "heads"

    @property
    def mixes_heads(self) -> bool:
        return self.allocation == "heads"

    def _even_history_bytes(self, settings: Settings, chunks: int) -> int:
        size, budget = settings.chunk_tokens, self.budget_tokens(settings)
        # No chunk enters while the last ones in flight finish, so `on_entry` leaves those whole.
        uncut = min(chunks, settings.geometry.chunks_in_flight - 1) if self.cut == "on_entry" else 0
        if (chunks - uncut) * size <= budget:
            return self.bytes_for(settings, chunks * size)
        after_cuts = self.bytes_for(settings, self.kept_tokens(settings) + uncut * size) + self.memory_bytes(settings)
        before_cuts = self.bytes_for(settings, budget // size * size)
        return max(after_cuts, before_cuts)

    def tokens_seen(self, settings: Settings, chunks: NDArray[np.int64], late: NDArray[np.int64]) -> NDArray[np.int64]:
        uncut, size = late * (self.cut == "on_entry"), settings.chunk_tokens
        tokens, kept = (chunks - uncut) * size, self.kept_tokens(settings)
        read = tokens.clip(max=widest(kept) if self.mixes_heads else kept)
        return np.where(tokens > self.budget_tokens(settings), read, tokens) + uncut * size
