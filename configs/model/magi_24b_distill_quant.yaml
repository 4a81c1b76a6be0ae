# @package _global_
defaults: [magi_24b_distill.yaml, _self_]
model:
  name: magi_24b_distill_quant
  weights: ${model.root}/magi/24B_distill_quant
  fp8: true
