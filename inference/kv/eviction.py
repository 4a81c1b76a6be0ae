"""History within a budget. A method gives each token a score; the budget, selecting and gathering come with it."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from inference.core.settings import Settings
from inference.errors import InputError, require, require_choice
from inference.kv.allocation import layer_budgets
from inference.kv.amount import read_amount
from inference.kv.bounded import BoundedHistory, UnevenHistory, widest
from inference.kv.candidates import Absorbed, Candidates, best, gather
from inference.kv.compressor import KVCompressor
from inference.kv.history import History

__all__ = ["Candidates", "Evicting", "best", "gather"]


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

    def absorb(self, tokens: Candidates, kept: Tensor, padding: Tensor | None = None) -> Absorbed | None:
        """For a method that merges what goes into the survivors at the indices `kept`, bar any `padding` among them."""
        return None

    @property
    def adds_bias(self) -> bool:
        return self.allocation == "heads"

    @property
    def mixes_heads(self) -> bool:
        return self.allocation == "heads"

    def by_layer(self, settings: Settings) -> list[KVCompressor]:
        if not self.differs_by_layer:
            return super().by_layer(settings)
        budgets = layer_budgets(self.allocation, settings.geometry.layers, self.budget_tokens(settings))
        return [replace(self, budget=f"{tokens}tokens", allocation="even") for tokens in budgets]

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
        if self.differs_by_layer:
            layers = self.by_layer(settings)
            return sum(method.history_bytes(settings, chunks) for method in layers) // len(layers)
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
        tokens, kept = (chunks - uncut) * size, self.kept_tokens(settings)
        read = tokens.clip(max=widest(kept) if self.mixes_heads else kept)
        return np.where(tokens > self.budget_tokens(settings), read, tokens) + uncut * size

    def _check_budget(self, settings: Settings) -> None:
        least = self.bytes_for(settings, 1) + self.memory_bytes(settings)
        require(
            self.budget_tokens(settings) >= 1,
            f"kv.budget={self.budget} leaves room for no token. A chunk is {settings.chunk_tokens:,} tokens; "
            f"give at least 1token, or {least}B.",
        )
        for method in self.by_layer(settings) if self.differs_by_layer else ():
            try:
                method.check(settings)
            except InputError as error:
                raise InputError(f"In a layer's share under kv.allocation={self.allocation}, {error}") from error

    def history(self, layer: int, settings: Settings) -> History:
        return (UnevenHistory if self.mixes_heads else BoundedHistory)(self, layer, settings)
