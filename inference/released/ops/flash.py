from inference.attention.flash import FlashAttention
