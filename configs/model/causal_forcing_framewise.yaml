# @package _global_
defaults: [_wan, _self_]
model:
  name: causal_forcing_framewise
  weights: hf://zhuhz22/Causal-Forcing
  weights_file: framewise/causal_forcing.pt
  sampler:
    block_frames: 1
