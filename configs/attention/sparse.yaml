_target_: inference.attention.sparse.Sparse
keep: 0.25 # the share of other chunks' tiles that is computed
tile: auto # the keys in a tile: 64 at the released models' sizes; their chunks under 1,024 tokens stay dense
