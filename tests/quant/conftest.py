import pytest
import torch

from inference.core.layout import LinearSpec
from inference.engine.observing import Observer


class Problem:
    """Two fused linears, and inputs that are correlated and have a few loud channels, as a transformer's do."""

    def __init__(self, inputs=128, follows_norm=False):
        generator = torch.Generator().manual_seed(0)
        mixing = torch.randn(16, inputs, generator=generator) / 4
        loudness = torch.ones(inputs).index_fill(0, torch.tensor([3, 70]), 40)
        draws = torch.randn(1200, 16, generator=generator) @ mixing + torch.randn(1200, inputs, generator=generator) / 3
        self.seen, self.x = (draws * loudness).split([1000, 200])
        self.weight = torch.randn(96, inputs, generator=generator) / 10
        self.fused = [LinearSpec(name, 1, rows, inputs, "m", follows_norm) for name, rows in (("a", 64), ("b", 32))]
        self.statistics = self.observed(self.seen)

    @staticmethod
    def observed(x):
        observer = Observer(x.shape[1], x.device)
        observer(None, (x,))
        return observer.statistics()

    def linear(self, scheme, statistics=None):
        return scheme.build(scheme.quantise(self.fused, self.weight, statistics or self.statistics))

    def error(self, linear):
        exact = self.x @ self.weight.T
        return ((linear(self.x) - exact).norm() / exact.norm()).item()


@pytest.fixture(scope="session")
def problem():
    return Problem
