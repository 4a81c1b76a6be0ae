_target_: inference.kv.compressor.Full
budget: null
