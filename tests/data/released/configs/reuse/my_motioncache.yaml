_target_: inference.reuse.motion.MotionCache
threshold: 0.0065
warmup_steps: 5
tokens_from_step: 25
still_weight: 0.6
clean_runs: false
alone_runs: false
