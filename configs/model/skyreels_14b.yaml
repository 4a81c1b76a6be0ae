# @package _global_
defaults: [_skyreels, _self_]
model:
  name: skyreels_14b
  root: hf://Skywork/SkyReels-V2-DF-14B-540P-Diffusers # or your copy
  released_config: builtin://skyreels/14b.json
