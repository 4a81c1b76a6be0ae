# @package _global_
defaults: [magi_4.5b_base.yaml, _self_]
model:
  name: magi_4.5b_distill
  weights: ${model.root}/magi/4.5B_distill
  distill: true
  sampler:
    cfg_number: 1
