# @package _global_
# For causal Wan, after UnStep (arXiv 2609.32518). It is lossy.
model:
  sampler:
    first_steps: [1000, 750, 500, 250]
    steps: [1000, 250]
    window_frames: 9
    sink_frames: 3
    refine: true
