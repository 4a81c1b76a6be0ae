_target_: inference.kv.compressor.Native
budget: null
