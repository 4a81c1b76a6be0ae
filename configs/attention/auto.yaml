_target_: inference.attention.backends.auto
