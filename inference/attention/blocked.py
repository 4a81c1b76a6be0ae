"""Attention as plain matrix products over blocks of logits that stay in a CPU's cache.

These reach the bf16 units, which PyTorch's fused kernel for the CPU does not always do.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

BLOCKED_FROM_TOKENS = 256
BLOCK_QUERIES = 2048
BLOCK_LOGITS = 1 << 22
"""The most logits that are made at a time."""
SAFE_EXPONENT = 80
"""While a query's weights sum to within 2 to the power of plus or minus this, none that matters leaves bf16's range."""
LOG2_E = math.log2(math.e)

HeadKV = tuple[Tensor, Tensor, Tensor | None]
"""One head's keys and values [keys, head size], and their bias [1 or queries, keys].

Several small heads can go together, which spares calls. All tensors then have the heads as a further first dimension.
"""


def _parts(length: int, size: int) -> list[slice]:
    """All but the last are of `size`: products are quicker on round sides than on equal ones."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _logits(queries: Tensor, blocks: Sequence[HeadKV], rows: slice) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the logits in base 2 of each stretch of keys, with its values. Each overwrites the one before."""
    some, scale = queries[..., rows, :].contiguous(), LOG2_E * queries.shape[-1] ** -0.5
    count, product = some.shape[:-1].numel(), torch.addmm if some.ndim == 2 else torch.baddbmm
    most_keys = 2 ** int(math.log2(BLOCK_LOGITS // count))
    stretch = min(most_keys, max(keys.shape[-2] for keys, _, _ in blocks))
    scratch = some.new_empty(count * stretch)
    for keys, values, bias in blocks:
        for columns in _parts(keys.shape[-2], stretch):
            logits = scratch[: count * (columns.stop - columns.start)].view(*some.shape[:-1], -1)
            if bias is not None:
                logits.copy_(bias.expand(*queries.shape[:-1], -1)[..., rows, columns])
            product(logits, some, keys[..., columns, :].mT, beta=0 if bias is None else LOG2_E, alpha=scale, out=logits)
            yield logits, values[..., columns, :]


def _sums(queries: Tensor, blocks: Sequence[HeadKV], rows: slice, peak: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the sums of the weighted values and of the weights, in fp32, with `peak` taken from the logits."""
    total = torch.zeros(queries[..., rows, :].shape, dtype=torch.float32, device=queries.device)
    mass = total.new_zeros(*total.shape[:-1], 1)
    for logits, values in _logits(queries, blocks, rows):
        weights = (logits if peak is None else logits.sub_(peak)).exp2_()
        total += weights @ values
        mass += weights.sum(-1, keepdim=True)
    return total, mass


def attend_head(queries: Tensor, blocks: Sequence[HeadKV], out: Tensor) -> Tensor:
    """Write the attention of `queries` [queries, head size] to `out`, and return each query's log-sum-exp.

    Finding and subtracting the largest logit takes as long as the exponential, and bf16 has fp32's range. So that is
    done only for queries whose weights turn out to need it.
    """
    log_mass = queries.new_empty(queries.shape[:-1], dtype=torch.float32)
    for rows in _parts(queries.shape[-2], BLOCK_QUERIES):
        total, mass = _sums(queries, blocks, rows, None)
        exponent = mass.log2()
        if not exponent.abs().max() < SAFE_EXPONENT:
            peak = torch.stack([logits.amax(-1, keepdim=True) for logits, _ in _logits(queries, blocks, rows)]).amax(0)
            total, mass = _sums(queries, blocks, rows, peak)
            exponent = mass.log2() + peak
        out[..., rows, :], log_mass[..., rows] = total.div_(mass), exponent[..., 0] / LOG2_E
    return log_mass
