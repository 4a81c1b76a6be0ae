_target_: inference.kv.digest.Digest
budget: 1 # chunks; or tokens (4096tokens), or bytes (2GB)
allocation: even # or pyramid, heads, or a share for each layer
cut: always # or on_entry, as FlowCache does
recent: 0.5 # the share of the budget that goes to the newest tokens
threshold: 0.95 # the least cosine between two keys that merge
bits: 8 # or 4, 2, or null for no packing
offload: false # keep the history in host memory
