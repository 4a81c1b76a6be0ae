"""Captions as a DiT meets them in training."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass
class CaptionRows:
    """Gives a caption's rows behind a few special tokens, padded to `length`, and their mask. None is no prompt."""

    embeddings: Mapping[str, Tensor]
    null_row: Tensor
    special_rows: Tensor
    length: int
    rng: np.random.Generator

    def __call__(self, text: str | None) -> tuple[Tensor, Tensor]:
        if text is None:
            rows = self.null_row[None]
        else:
            words = self.embeddings[text]
            special = self.special_rows[self.rng.integers(len(self.special_rows), size=self.rng.integers(4))]
            kept = np.append(self.rng.random(len(words) - 1) > 0.02, True)
            rows = torch.cat([special, words[kept]])
        padded = torch.nn.functional.pad(rows, (0, 0, 0, self.length - len(rows)))
        return padded, torch.arange(self.length) < len(rows)
