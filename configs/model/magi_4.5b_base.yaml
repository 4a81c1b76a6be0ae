# @package _global_
defaults: [_magi, _self_]
height: 720
width: 720
num_inference_steps: 64
seed: 1234
model:
  name: magi_4.5b_base
  weights: ${model.root}/magi/4.5B_base
  shape:
    num_layers: 34
    hidden_size: 3072
    ffn_hidden_size: 12288
    num_attention_heads: 24
