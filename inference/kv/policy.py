"""The interface for KV methods that do more than score tokens. docs/methods.md shows how to write one."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from inference.core.settings import Settings
from inference.errors import InputError, require
from inference.kv.allocation import layer_budgets
from inference.kv.amount import read_amount
from inference.kv.bounded import BoundedHistory
from inference.kv.candidates import Candidates, View
from inference.kv.compressor import KVCompressor
from inference.kv.history import History
from inference.kv.kept import Cut, Kept

__all__ = ["Candidates", "Kept", "Policy", "View"]


@dataclass(frozen=True, kw_only=True)
class Policy(KVCompressor):
    """A policy chooses what each layer keeps, or what each run reads, within a budget.

    Packing, offloading, forking, resuming and the counts of bytes and work come with it.
    """

    budget: float | str | None = 1
    """The most that a run reads for each head, on average: chunks, or text such as "4096tokens" or "2GB"."""

    def __post_init__(self) -> None:
        super().__post_init__()
        read_amount("kv.budget", self.budget)

    def choose_kept(self, tokens: Candidates) -> Kept | Cut | None:
        """Return what stays of a layer's history, or None for all of it. This is asked as each chunk is stored."""
        return None

    def choose_read(self, view: View) -> Tensor | None:
        """Return the indices [1 or KV heads, n] of the held tokens that a run reads, or None for all of them."""
        return None

    def note_chunk(self, tokens: Candidates) -> None:
        """Note in `tokens.notes` what `choose_read` will need of a chunk that is being stored."""

    @property
    def chooses_reads(self) -> bool:
        return type(self).choose_read is not Policy.choose_read

    @property
    def needs_layers(self) -> bool:
        return True

    def is_cut_due(self, held_tokens: int, entering: bool, settings: Settings) -> bool:
        """Return whether `choose_kept` is asked now. It is shown all the history, which is slow for a long one."""
        return type(self).choose_kept is not Policy.choose_kept or not self.chooses_reads

    def limit_tokens(self, settings: Settings) -> int:
        """Return the most tokens that a head holds. A policy that chooses reads forgets its oldest chunks beyond it."""
        return self.budget_tokens(settings)

    def query_tokens(self, settings: Settings) -> int:
        """Return how many queries `Candidates` has. By default they are a latent frame's, and with 0 it has None."""
        return settings.geometry.frame_tokens

    def memory_bytes(self, settings: Settings) -> int:
        """Return the bytes that all layers store besides tokens, once the history is full."""
        return 0

    def tokens_in(self, key: str, amount: object, settings: Settings, fixed_bytes: int = 0) -> int:
        """Return the tokens for each head in an amount that is written as `kv.budget` is. `key` is for the error."""
        token_bytes = self.bytes_for(settings, 1) - self.bytes_for(settings, 0)
        return read_amount(key, amount).tokens(settings.chunk_tokens, token_bytes, fixed_bytes)

    def budget_tokens(self, settings: Settings) -> int:
        """Return the budget in tokens, for each layer and KV head."""
        fixed = self.bytes_for(settings, 0) + self.memory_bytes(settings)
        return self.tokens_in("kv.budget", self.budget, settings, fixed)

    def kept_tokens(self, settings: Settings) -> int:
        """Return the tokens that a cut may leave to each head."""
        return self.limit_tokens(settings)

    def by_layer(self, settings: Settings) -> list[KVCompressor]:
        if not self.differs_by_layer:
            return super().by_layer(settings)
        budgets = layer_budgets(self.allocation, settings.geometry.layers, self.budget_tokens(settings))
        return [replace(self, budget=f"{tokens}tokens", allocation="even") for tokens in budgets]

    def history_bytes(self, settings: Settings, chunks: int) -> int:
        if self.differs_by_layer:
            layers = self.by_layer(settings)
            return sum(method.history_bytes(settings, chunks) for method in layers) // len(layers)
        return self._even_history_bytes(settings, chunks) if chunks else 0

    def _even_history_bytes(self, settings: Settings, chunks: int) -> int:
        tokens = min(chunks * settings.chunk_tokens, self.limit_tokens(settings))
        return self.bytes_for(settings, tokens) + self.memory_bytes(settings)

    def bytes_read(self, settings: Settings, chunks: int) -> int:
        held = self.history_bytes(settings, chunks)
        return min(held, self.bytes_for(settings, self.budget_tokens(settings))) if self.chooses_reads else held

    def tokens_seen(self, settings: Settings, chunks: NDArray[np.int64], late: NDArray[np.int64]) -> NDArray[np.int64]:
        return (chunks * settings.chunk_tokens).clip(max=self.budget_tokens(settings))

    def _check_budget(self, settings: Settings) -> None:
        least = self.bytes_for(settings, 1) + self.memory_bytes(settings)
        require(
            self.budget_tokens(settings) >= 1,
            f"kv.budget={self.budget} leaves room for no token. A chunk is {settings.chunk_tokens:,} tokens; "
            f"give at least 1token, or {least}B.",
        )
        require(
            self.allocation != "heads" or self.mixes_heads,
            f"kv.allocation=heads shares a budget out by scores, and {type(self).__name__} gives none. Use even.",
        )
        if not self.differs_by_layer:
            return
        for method in self.by_layer(settings):
            try:
                method.check(settings)
            except InputError as error:
                raise InputError(f"In a layer's share under kv.allocation={self.allocation}, {error}") from error

    def history(self, layer: int, settings: Settings) -> History:
        return BoundedHistory(self, layer, settings)
