"""`kv.allocation`: how one budget is spread over the layers."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

from inference.errors import require

Allocation = str | Sequence[float]
NAMED = ("even", "pyramid", "heads")
PYRAMID_SLOPE = 0.5
"""The first layer gets this much more than an even share, and the last this much less."""


def check_allocation(allocation: Allocation) -> None:
    listed = isinstance(allocation, Sequence) and not isinstance(allocation, str)
    shares = listed and all(isinstance(share, int | float) and 0 <= share < math.inf for share in allocation)
    require(
        any(allocation) if shares else allocation in NAMED,
        f"kv.allocation={allocation} is not known. Use {', '.join(NAMED)}, or a share for each layer, such as [3,2,1].",
    )


def layer_budgets(allocation: Allocation, layers: int, tokens: int) -> list[int]:
    """Tokens for each head of each layer: at least one, and `tokens` on average."""
    if isinstance(allocation, str):  # after PyramidKV (arXiv 2406.02069)
        slope = PYRAMID_SLOPE * (allocation == "pyramid")
        allocation = [1 + slope * (1 - 2 * layer / max(1, layers - 1)) for layer in range(layers)]
    require(
        len(allocation) == layers,
        f"kv.allocation has {len(allocation)} shares, and the model {layers} layers. Give one for each.",
    )
    totals = [0, *accumulate(share / max(allocation) for share in allocation)]
    edges = [round(layers * (tokens - 1) * total / totals[-1]) for total in totals]
    return [1 + stop - start for start, stop in pairwise(edges)]
