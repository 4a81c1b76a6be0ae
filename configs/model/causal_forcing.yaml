# @package _global_
defaults: [_wan, _self_]
model:
  name: causal_forcing
  weights: hf://zhuhz22/Causal-Forcing
  weights_file: chunkwise/causal_forcing.pt
  weights_key: generator
