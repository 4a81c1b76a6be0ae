"""Where a method is when it is called."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from inference.core.cost import Tally
from inference.core.geometry import Geometry

TokenPositions = range | Tensor
"""Tokens' indices in the whole video: a range, or a tensor [1 or KV heads, tokens]."""


@dataclass(frozen=True, eq=False)
class Site:
    """One run's self-attention in one layer.

    An attention with a method `self_attention(queries, blocks, site)` is called through that for self-attention,
    and counts its own work in `tally`.
    """

    layer: int
    chunk: int
    step: int
    """The global step."""
    kind: str
    """The run's pass: "text", "null", "alone", "clean", "clean_text" or "refresh"."""
    query_positions: TokenPositions
    key_positions: Sequence[TokenPositions]
    """Of each block, oldest first. The last is the run's own."""
    geometry: Geometry
    tally: Tally
