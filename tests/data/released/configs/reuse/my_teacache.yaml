_target_: inference.reuse.drift.TeaCache
threshold: 0.015
warmup_steps: 5
clean_runs: false
alone_runs: false
