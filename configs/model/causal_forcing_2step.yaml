# @package _global_
defaults: [_wan, _self_]
model:
  name: causal_forcing_2step
  weights: hf://zhuhz22/Causal-Forcing
  weights_file: causal-forcing++/framewise-2step.pt
  sampler:
    block_frames: 1
    first_steps: [1000, 750, 500, 250]
    steps: [1000, 500]
