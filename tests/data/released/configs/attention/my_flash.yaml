_target_: inference.ops.flash.FlashAttention
version: 2 # or 3 (Hopper), or 4 (Hopper and Blackwell)
