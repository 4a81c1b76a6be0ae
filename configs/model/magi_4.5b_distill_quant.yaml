# @package _global_
defaults: [magi_4.5b_distill.yaml, _self_]
model:
  name: magi_4.5b_distill_quant
  weights: ${model.root}/magi/4.5B_distill_quant
  fp8: true
