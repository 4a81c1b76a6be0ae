"""The `kv=` choices: what is kept of finished chunks, and how it is stored."""

from dataclasses import dataclass

from inference.config.settings import Settings, require
from inference.kv.history import History


@dataclass(frozen=True, kw_only=True)
class KVCompressor:
    """Holds settings only; a call's state is in the `History` objects that it makes."""

    budget: float | None = None

    @property
    def sees_all(self) -> bool:
        """Whether chunks see all that is kept, rather than as far as the model's own reach."""
        return True

    @property
    def adds_bias(self) -> bool:
        """Whether history comes with a bias on the logits, which some attention back ends cannot take."""
        return False

    @property
    def reads_hidden(self) -> bool:
        """Whether it needs each layer's input and all its heads, which only `denoiser=torch` on one device has."""
        return False

    def history_bytes(self, settings: Settings, chunks: int) -> int:
        """What all layers store when the sampler could read this many finished chunks."""
        model = settings.model
        values = 2 * model.shape.num_layers * model.shape.kv_width * settings.chunk_tokens * chunks
        return values * (2 if model.dtype == "bfloat16" else 4)

    def check(self, settings: Settings) -> None:
        """Raise `InputError` for what cannot work, before any weights load."""
        require(self.budget is None, f"kv.budget={self.budget} needs a method that evicts, such as kv=window.")

    def history(self, layer: int, settings: Settings) -> History:
        return History()


@dataclass(frozen=True, kw_only=True)
class Full(KVCompressor):
    """All history."""


@dataclass(frozen=True, kw_only=True)
class Native(KVCompressor):
    """The model's own reach."""

    @property
    def sees_all(self) -> bool:
        return False
