_target_: inference.attention.sparse.Sparse
keep: 0.25 # the share of other chunks' tiles that is computed
tile: null # the keys in a tile; by default 64 at the released models' sizes
