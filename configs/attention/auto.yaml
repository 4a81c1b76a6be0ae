_target_: inference.attention.backends.Auto
