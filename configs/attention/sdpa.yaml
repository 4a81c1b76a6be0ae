_target_: inference.attention.backends.sdpa
