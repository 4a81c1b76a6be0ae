"""What the families' transformers share, so that loading, compiling and offloading serve them all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from inference.core.run import Attention, Cache, Run


@dataclass(eq=False)
class Batch:
    """Runs of equal length that share the matrix products. Each layer replaces `x` [runs, tokens, width]."""

    runs: list[Run]
    x: Tensor
    condition: Tensor
    rotary: Tensor


class LayeredDiT(nn.Module):
    """Goes layer by layer, and run by run inside a layer, so K/V in flight live for one layer only.

    A layer is called with all the step's batches, the cache and the attention, so that offloaded weights are
    fetched once a step. All weights are in `layers` or in `outer`.
    """

    outer: nn.Module
    layers: nn.ModuleList
    attention: Attention
    batch_values = 0
    """Runs share a batch while their activations have no more values than this."""

    def batches(self, runs: Sequence[Run]) -> list[Batch]:
        """The runs as they enter the first layer, in order."""
        raise NotImplementedError

    def velocities(self, runs: Sequence[Run], batches: Sequence[Batch]) -> list[Tensor | None]:
        """What `forward` returns, from batches that have left the last layer."""
        raise NotImplementedError

    def fusable(self) -> Iterator[nn.Module]:
        """The modules of per-token arithmetic, each of which compiles to one graph."""
        raise NotImplementedError

    def embed(self, latent: Tensor) -> Tensor:
        raise NotImplementedError

    def null_caption(self) -> Tensor:
        raise NotImplementedError

    def forward(self, runs: Sequence[Run], cache: Cache) -> list[Tensor | None]:
        batches = self.batches(runs)
        for layer in self.layers:
            layer(batches, cache, self.attention)
        return self.velocities(runs, batches)
