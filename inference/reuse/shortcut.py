"""A run keeps its layers' residual in its chunk's notes, so that a later run can skip those layers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from inference.core.run import Flight
from inference.reuse.policy import Probe, ReusePolicy


@dataclass(eq=False)
class LayerShortcut:
    policy: ReusePolicy
    layers: range
    flight: Flight
    kind: str
    needs_velocity: bool
    """If not, only the K/V of the skipped layers count, and the run may have left no residual."""
    taken: bool = False

    def take(self, residual: Tensor) -> Tensor | None:
        notes = self.flight.notes.setdefault("residuals", {})
        before, skipped = notes.get(self.kind, (None, None))
        usable = before is not None and (skipped is not None or not self.needs_velocity)
        self.taken = usable and self.policy.skips_layers(Probe(self.flight, self.kind, residual, before))
        if not self.taken:
            notes[self.kind] = [residual, None]
            return None
        return torch.zeros_like(residual) if skipped is None else skipped

    def keep(self, residual: Tensor | None) -> None:
        self.flight.notes["residuals"][self.kind][1] = residual
