"""The `kv=` choices: what is kept of finished chunks, and how it is stored."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from inference.core.settings import Settings
from inference.errors import require, require_choice
from inference.kv.allocation import Allocation, check_allocation
from inference.kv.history import History
from inference.kv.packing import Packed, Unpacked


@dataclass(frozen=True, kw_only=True)
class KVCompressor:
    """The base of all KV methods. It holds only settings: a video's state is in the `History` objects that it makes."""

    budget: float | str | None = None
    bits: int | None = None
    """The bits to which the history is packed: 8, 4 or 2. None leaves it in the model's dtype."""
    offload: bool = False
    """Whether the history is kept in host memory, and fetched a layer ahead."""
    allocation: Allocation = "even"
    """The spread of the budget: `even`, `pyramid` over the layers, a list of shares by layer, or among `heads`."""
    positions: str | None = None
    """`slot` moves what is kept up to the run that reads it, `absolute` leaves it, and None is the model's own way."""

    def __post_init__(self) -> None:
        known = self.bits is None or (isinstance(self.bits, int) and self.bits in (8, 4, 2))
        require(known, f"kv.bits={self.bits} is not known. Choose from 8, 4, 2, or null for no packing.")
        require(isinstance(self.offload, bool), f"kv.offload={self.offload} must be true or false.")
        check_allocation(self.allocation)
        if self.positions is not None:
            require_choice("kv.positions", self.positions, ("absolute", "slot"))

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

    @property
    def needs_layers(self) -> bool:
        """Whether it is shown the prompt's keys and each run's queries, which stay inside an ONNX graph."""
        return False

    @property
    def chooses_reads(self) -> bool:
        """Whether a run reads only a chosen part of what is held."""
        return False

    @property
    def mixes_heads(self) -> bool:
        """Whether a layer's heads compete for its budget, so that one process must hold them all."""
        return False

    @property
    def differs_by_layer(self) -> bool:
        """Whether layers keep different numbers of tokens."""
        return self.allocation not in ("even", "heads")

    def by_layer(self, settings: Settings) -> list["KVCompressor"]:
        """Return the method that each layer follows."""
        return [self] * settings.geometry.layers

    def packing(self, settings: Settings) -> Unpacked:
        size, dtype = settings.geometry.head_size, getattr(torch, settings.model.dtype)
        return Unpacked(size, dtype) if self.bits is None else Packed(size, dtype, self.bits)

    def bytes_for(self, settings: Settings, tokens: int) -> int:
        """Return the bytes that all layers and heads store for so many tokens."""
        geometry, packing = settings.geometry, self.packing(settings)
        return geometry.layers * geometry.kv_heads * (tokens * packing.token_bytes + packing.shared_bytes)

    def history_bytes(self, settings: Settings, chunks: int) -> int:
        """Return the bytes that all layers store when the sampler could read this many finished chunks."""
        return self.bytes_for(settings, chunks * settings.chunk_tokens) if chunks else 0

    def bytes_read(self, settings: Settings, chunks: int) -> int:
        """Return the part of `history_bytes` that one run reads."""
        return self.history_bytes(settings, chunks)

    def tokens_seen(self, settings: Settings, chunks: NDArray[np.int64], late: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the tokens that a head reads of so many finished `chunks`.

        The last `late` of those chunks were stored at steps at which no new chunk entered.
        """
        return chunks * settings.chunk_tokens

    def check(self, settings: Settings) -> None:
        """Raise `InputError` for what cannot work, before any weights load."""
        size = settings.geometry.head_size
        require(
            self.bits is None or size.bit_count() == 1,
            f"kv.bits={self.bits} needs a head size that is a power of two, not {size}. Set kv.bits=null.",
        )
        self._check_budget(settings)

    def _check_budget(self, settings: Settings) -> None:
        require(self.budget is None, f"kv.budget={self.budget} needs a method that evicts, such as kv=window.")
        require(self.allocation == "even", f"kv.allocation={self.allocation} needs a budget, as kv=window has.")

    def history(self, layer: int, settings: Settings) -> History:
        return History(self.packing(settings), self.offload)


@dataclass(frozen=True, kw_only=True)
class Full(KVCompressor):
    """This method keeps all the history, and lets every chunk see it."""


@dataclass(frozen=True, kw_only=True)
class Native(KVCompressor):
    """This method keeps as much history as the model's own reach needs."""

    @property
    def sees_all(self) -> bool:
        return False
