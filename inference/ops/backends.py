"""The `attention=` choices."""

from inference.ops.attention import Attention, auto_attention, sdpa_attention


def auto() -> Attention:
    return auto_attention


def sdpa() -> Attention:
    return sdpa_attention
