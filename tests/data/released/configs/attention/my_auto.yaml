_target_: inference.ops.backends.auto
