# @package _global_
defaults: [micro, _self_]
model:
  name: micro_base
  distill: false
  variant: inference_weight.distill # one set of weights was trained for both kinds of guidance
  sampler:
    cfg_number: 3
