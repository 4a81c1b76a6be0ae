# @package _global_
defaults: [_magi, _self_]
height: 720
width: 1280
num_inference_steps: 32
seed: 1234
model:
  name: magi_24b_base
  weights: ${model.root}/magi/24B_base
  shape:
    num_layers: 48
    hidden_size: 6144
    ffn_hidden_size: 16384
    num_attention_heads: 48
    gated_linear_unit: true
    half_channel_vae: true
    x_rescale_factor: 0.1
