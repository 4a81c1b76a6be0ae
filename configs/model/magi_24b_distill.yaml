# @package _global_
defaults: [magi_24b_base.yaml, _self_]
num_inference_steps: 16
model:
  name: magi_24b_distill
  weights: ${model.root}/magi/24B_distill
  distill: true
  sampler:
    cfg_number: 1
