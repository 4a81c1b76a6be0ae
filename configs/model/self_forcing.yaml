# @package _global_
defaults: [_wan, _self_]
model:
  name: self_forcing
  weights: hf://gdhe17/Self-Forcing
  weights_file: checkpoints/self_forcing_dmd.pt
