"""`attention=sage`: SageAttention 2 (Zhang et al., arXiv 2411.10958), through diffusers' dispatcher."""

from collections.abc import Sequence

import torch
from torch import Tensor

from inference.attention.dense import join
from inference.core.components import AttentionBackend
from inference.core.run import KV
from inference.errors import require
from inference.kernels.products import AMPERE

LEAST_VERSION = "2.1.1"
"""The oldest version of SageAttention that diffusers' dispatcher accepts."""


class SageAttention(AttentionBackend):
    """Lossy: queries and keys are rounded to INT8, and on Ada and later cards the values to FP8."""

    takes_bias = False
    ignores_order = True
    tolerance = 0.06
    """The relative error that `magiflow check` allows it."""
    least_generation = AMPERE
    capabilities = ((8, 0), (8, 6), (8, 9), (9, 0), (12, 0), (12, 1))
    """The compute capabilities that the package has kernels for. A B200's 10.0 is not among them."""

    def __init__(self) -> None:
        from diffusers.models import attention_dispatch

        require(
            attention_dispatch.sageattn is not None,
            f"attention=sage needs the package sageattention {LEAST_VERSION} or later, which cannot be imported. "
            "Build it from the thu-ml/SageAttention repository, or use attention=auto.",
        )
        self._dispatch = attention_dispatch.dispatch_attention_fn
        self._backend = attention_dispatch.AttentionBackendName.SAGE

    def __call__(self, queries: Tensor, blocks: Sequence[KV]) -> Tensor:
        keys, values, bias = join(blocks, len(queries))
        require(bias is None, "attention=sage takes no bias on the logits. Use attention=auto.")
        q, k, v = (part.transpose(0, 1)[None] for part in (queries, keys, values))
        with torch.cuda.device_of(q):
            return self._dispatch(q, k, v, scale=q.shape[-1] ** -0.5, backend=self._backend)[0].transpose(0, 1)
