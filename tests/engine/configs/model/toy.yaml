# @package _global_
height: 32
width: 32
num_frames: 9
num_inference_steps: 4
model:
  family: tests.engine.toy_family.ToySettings
  name: toy
  dtype: float32
  weights: none
  text_encoder:
    _target_: tests.engine.toy_family.Letters
  vae:
    _target_: tests.engine.toy_family.Blocks
