_target_: inference.kv.compressor.Full
budget: null
bits: null # 8, 4 or 2 packs the history
offload: false # keep the history in host memory
