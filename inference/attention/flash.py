"""`attention=flash`: the kernels of the flash-attn packages."""

import importlib
from types import MappingProxyType

from torch import Tensor

from inference.attention.packaged import PackagedKernel
from inference.errors import REASON, refusing, require_choice

VERSIONS = MappingProxyType(
    {
        2: ("flash_attn", "Install it with `pip install --no-build-isolation 'flash-attn>=2.6'`"),
        3: ("flash_attn_interface", "Build it from the hopper/ folder of the flash-attention repository"),
        4: ("flash_attn.cute", "Install it with `pip install flash-attn-4`"),
    }
)
"""Each version's module, and how to get it."""


class FlashAttention(PackagedKernel):
    """Exact attention by FlashAttention (Dao et al.) of the given major version."""

    choice = "flash"

    def __init__(self, version: int = 2) -> None:
        require_choice("attention.version", version, tuple(VERSIONS))
        module, remedy = VERSIONS[version]
        problem = f"attention=flash needs FlashAttention {version}, which cannot be imported: {REASON}"
        with refusing(f"{problem}. {remedy}, or use attention=auto.", ImportError, AttributeError):
            self._function = importlib.import_module(module).flash_attn_func

    def kernel(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        # By keyword, because the versions order their arguments differently. Some also return the log-sum-exp.
        result = self._function(q=q, k=k, v=v, softmax_scale=scale, causal=False)
        return result[0] if isinstance(result, tuple) else result
