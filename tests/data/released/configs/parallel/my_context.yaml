_target_: inference.parallel.context.ContextParallel
timeout_seconds: 1800 # how long a rank waits for one that is alive but silent
