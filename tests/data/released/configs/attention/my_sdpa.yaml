_target_: inference.ops.backends.sdpa
