"""`reuse=first_block`: skip the later layers while the first ones do much what they did before."""

from dataclasses import dataclass

from inference.core.settings import MAX_STEPS
from inference.errors import require, require_whole
from inference.reuse.policy import NoReuse, Probe


@dataclass(frozen=True, kw_only=True)
class FirstBlock(NoReuse):
    """The first-block cache of ParaAttention and diffusers, with a decision for each chunk and guidance pass."""

    threshold: float = 0.05
    """The change in the first layers' residual since the last whole run, as mean |change| over mean |residual|."""
    layers: int = 1
    """How many always run."""

    def __post_init__(self) -> None:
        valid = isinstance(self.threshold, int | float) and self.threshold >= 0
        require(valid, f"reuse.threshold={self.threshold} must be a number of 0 or more, such as 0.05.")
        require_whole("reuse.layers", self.layers, 1, MAX_STEPS)

    def skippable_layers(self, layers: int) -> range:
        require(self.layers < layers, f"reuse.layers={self.layers} leaves none of {layers} to skip. Use fewer.")
        return range(self.layers, layers)

    def skips_layers(self, probe: Probe) -> bool:
        return bool((probe.residual - probe.before).abs().mean() < self.threshold * probe.before.abs().mean())
