"""What the families' transformers share, so that loading, compiling and offloading serve them all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from inference.core.fusable import Fusable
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
    takes_shortcuts = True

    def batches(self, runs: Sequence[Run]) -> list[Batch]:
        """The runs as they enter the first layer, in order."""
        raise NotImplementedError

    def velocities(self, runs: Sequence[Run], batches: Sequence[Batch]) -> list[Tensor | None]:
        """What `forward` returns, from batches that have left the last layer."""
        raise NotImplementedError

    def fusable(self) -> Iterator[Fusable]:
        """The modules of per-token arithmetic."""
        return (module for module in self.modules() if isinstance(module, Fusable))

    def embed(self, latent: Tensor) -> Tensor:
        raise NotImplementedError

    def null_caption(self) -> Tensor:
        raise NotImplementedError

    def _through(self, layers: range, batches: Sequence[Batch], cache: Cache) -> None:
        for layer in layers:
            self.layers[layer](batches, cache, self.attention)

    def _with_shortcuts(self, runs: Sequence[Run], cache: Cache, skippable: range) -> list[Batch]:
        batches = [batch for run in runs for batch in self.batches([run])]
        shortcuts = {batch: run.shortcut for batch, run in zip(batches, runs, strict=True) if run.shortcut is not None}
        inputs = {batch: batch.x[0].clone() for batch in shortcuts}
        self._through(range(skippable.start), batches, cache)
        for batch, shortcut in shortcuts.items():
            stored = shortcut.take(batch.x[0] - inputs.pop(batch))
            if stored is None:
                inputs[batch] = batch.x[0].clone()
            else:
                batch.x = batch.x + stored
        self._through(skippable, [batch for batch in batches if batch in inputs or batch not in shortcuts], cache)
        for batch, before in inputs.items():
            shortcuts[batch].keep(batch.x[0] - before if batch.runs else None)
        self._through(range(skippable.stop, len(self.layers)), batches, cache)
        return batches

    def forward(self, runs: Sequence[Run], cache: Cache) -> list[Tensor | None]:
        skippable = next((run.shortcut.layers for run in runs if run.shortcut is not None), None)
        if skippable is not None:
            return self.velocities(runs, self._with_shortcuts(runs, cache, skippable))
        batches = self.batches(runs)
        self._through(range(len(self.layers)), batches, cache)
        return self.velocities(runs, batches)
