_target_: inference.reuse.forecast.Forecast
plan: balanced # a preset's (balanced2, fast2, turbo), or for each stage a count of runs or its steps: [1, 2, 2, [0, 8, 12]]
damping: 0.75 # the share of the last slope that skipped steps follow
guidance_every: 1 # with three passes: one run in so many takes them all
