_target_: inference.attention.sage.SageAttention # lossy
