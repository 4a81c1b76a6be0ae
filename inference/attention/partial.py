"""Attention over a part of the keys, with the log-sum-exp by which such parts are put together."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.attention.blocked import BLOCK_LOGITS, attend_head
from inference.attention.dense import has_flash_kernel
from inference.kernels.products import AMPERE, equal_parts, multiplies_bf16

BIAS_ALIGNMENT = 16
BLOCKED_FROM_PAIRS = 1 << 14
"""The least pairs of a query and a key in a head for which attending head by head, by plain products, is quicker."""


class Part(NamedTuple):
    result: Tensor
    """[batch, heads, queries, head size], in the dtype that it was computed in."""
    log_mass: Tensor
    """[batch, heads, queries], fp32."""


def cuda_part(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, generation: int) -> Part:
    """Compute one part of an attention with a fused kernel, on a GPU of this major compute capability."""
    dtype, aten = queries.dtype, torch.ops.aten
    if has_flash_kernel(dtype, generation) and bias is None:
        return Part(*aten._scaled_dot_product_flash_attention(queries, keys, values)[:2])
    if dtype == torch.bfloat16 and generation < AMPERE:  # which has no kernel for bf16
        queries, keys, values = queries.half(), keys.half(), values.half()
    if bias is not None:
        length = keys.shape[2]
        aligned = F.pad(bias.to(queries.dtype), (0, -length % BIAS_ALIGNMENT))[..., :length]
        bias = aligned.expand(-1, -1, queries.shape[2], -1)
    result, log_mass = aten._scaled_dot_product_efficient_attention(queries, keys, values, bias, True)[:2]
    return Part(result.to(dtype), log_mass[..., : queries.shape[2]])


def blocked_part(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Part:
    """Compute one part of an attention with plain matrix products, for a CPU with bf16 units."""
    part = Part(queries.new_empty(queries.shape), queries.new_empty(queries.shape[:3], dtype=torch.float32))
    count, together = queries.shape[1], BLOCK_LOGITS // (queries.shape[2] * keys.shape[2])
    groups: Sequence[slice | int] = equal_parts(count, together) if min(count, together) > 1 else range(count)
    for heads in product(range(len(queries)), groups):
        seen = (keys[heads], values[heads], None if bias is None else bias[heads])
        part.log_mass[heads] = attend_head(queries[heads], [seen], part.result[heads])
    return part


def attend_part(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Part:
    """Attend to some of the keys.

    The tensors are [batch, heads, tokens, head size], and `bias` is [batch, heads, 1, keys].
    """
    if not keys.shape[2]:  # the CPU's kernel would end the process
        raise ValueError("There are no keys to attend to.")
    if queries.is_cuda:
        return cuda_part(queries, keys, values, bias, torch.cuda.get_device_capability(queries.device)[0])
    if not multiplies_bf16(queries.device):
        queries, keys, values = queries.float(), keys.float(), values.float()
    if queries.is_cpu and queries.dtype == torch.bfloat16 and queries.shape[2] * keys.shape[2] >= BLOCKED_FROM_PAIRS:
        return blocked_part(queries, keys, values, bias)
    mask = None if bias is None else bias.to(queries.dtype)
    return Part(*torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(queries, keys, values, attn_mask=mask))


def combined(first: Part, second: Part) -> Part:
    """Return the attention over the keys of both parts."""
    share = (second.log_mass - first.log_mass).sigmoid()[..., None].to(first.result.dtype)
    return Part(first.result.lerp(second.result, share), first.log_mass.logaddexp(second.log_mass))
