_target_: inference.parallel.single.OneProcess
