# @package _global_
defaults: [_wan, _self_]
model:
  name: longlive
  weights: hf://Efficient-Large-Model/LongLive-1.3B
  weights_file: models/longlive_base.pt
  weights_key: generator
  lora: auto
  lora_alpha: 256
  trained_frames: 243 # a minute
  sampler:
    window_frames: 12
    sink_frames: 3
