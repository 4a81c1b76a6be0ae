"""The exact `attention=` choices."""

from collections.abc import Sequence

from torch import Tensor

from inference.attention.dense import auto_attention, sdpa_attention
from inference.core.components import AttentionBackend
from inference.core.run import KV, Attention


class Auto(AttentionBackend):
    """The fastest exact kernel for the device and the size."""

    ignores_order = True
    reads_in_place = True
    """On a CPU, large bf16 runs do not join the blocks."""

    def __call__(self, queries: Tensor, blocks: Sequence[KV]) -> Tensor:
        return auto_attention(queries, blocks)


def sdpa() -> Attention:
    return sdpa_attention
