"""`attention=flash`: the kernels of the flash-attn packages."""

import importlib
from collections.abc import Sequence
from types import MappingProxyType

import torch
from torch import Tensor

from inference.attention.dense import join
from inference.core.components import AttentionBackend
from inference.core.run import KV
from inference.errors import InputError, require, require_choice
from inference.kernels.products import AMPERE

VERSIONS = MappingProxyType(
    {
        2: ("flash_attn", "Install it with `pip install --no-build-isolation 'flash-attn>=2.6'`"),
        3: ("flash_attn_interface", "Build it from the hopper/ folder of the flash-attention repository"),
        4: ("flash_attn.cute", "Install it with `pip install flash-attn-4`"),
    }
)
"""Each version's module, and how to get it."""


class FlashAttention(AttentionBackend):
    """Exact attention by FlashAttention (Dao et al.) of the given major version."""

    takes_bias = False
    ignores_order = True
    least_generation = AMPERE

    def __init__(self, version: int = 2) -> None:
        require_choice("attention.version", version, tuple(VERSIONS))
        module, remedy = VERSIONS[version]
        try:
            self._function = importlib.import_module(module).flash_attn_func
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"attention=flash needs FlashAttention {version}, which cannot be imported: {error}. "
                f"{remedy}, or use attention=auto."
            ) from error

    def __call__(self, queries: Tensor, blocks: Sequence[KV]) -> Tensor:
        keys, values, bias = join(blocks, len(queries))
        require(bias is None, "attention=flash takes no bias on the logits. Use attention=auto.")
        q, k, v = (part.transpose(0, 1)[None] for part in (queries, keys, values))
        # By keyword, because the versions order their arguments differently. Some also return the log-sum-exp.
        with torch.cuda.device_of(q):
            result = self._function(q=q, k=k, v=v, softmax_scale=q.shape[-1] ** -0.5, causal=False)
        return (result[0] if isinstance(result, tuple) else result)[0].transpose(0, 1)
