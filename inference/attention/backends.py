"""The `attention=` choices."""

from inference.attention.dense import auto_attention, sdpa_attention
from inference.core.run import Attention


def auto() -> Attention:
    return auto_attention


def sdpa() -> Attention:
    return sdpa_attention
