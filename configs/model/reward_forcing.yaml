# @package _global_
defaults: [_wan, _self_]
model:
  name: reward_forcing
  weights: hf://JaydenLu666/Reward-Forcing-T2V-1.3B
  weights_file: rewardforcing.pt
  sampler:
    window_frames: 9
    sink_frames: 3
    positions: slot
    sink_decay: 0.999
