# @package _global_
defaults: [nano, _self_]
model:
  name: nano_base
  distill: false
  variant: inference_weight.distill # one set of weights was trained for both kinds of guidance
  sampler:
    cfg_number: 3
