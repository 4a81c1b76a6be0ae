_target_: inference.reuse.first_block.FirstBlock
threshold: 0.05 # the relative change in the first layers' residual from which all layers run
layers: 1 # how many always run
