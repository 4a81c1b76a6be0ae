"""Each chunk's starting noise."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Noise:
    seed: int
    shape: tuple[int, int, int, int]
    """Of one chunk."""
    device: torch.device
    whole: Tensor | None = None
    """All the chunks' noise, where the caller supplies it."""
    first_chunk: int = 0
    """The one that `whole` starts with."""

    def for_chunk(self, chunk: int) -> Tensor:
        """Drawn on the host from the seed and the chunk's index alone, so any device and length agree."""
        if self.whole is not None:
            noise = self.whole.narrow(1, (chunk - self.first_chunk) * self.shape[1], self.shape[1])
        else:
            noise = torch.from_numpy(np.random.default_rng([self.seed, chunk]).standard_normal(self.shape, np.float32))
        return noise.to(self.device, torch.float32, non_blocking=self.device.type != "cpu")


def draw_whole(seed: int, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """In one call on the device, as upstream draws it."""
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device)
