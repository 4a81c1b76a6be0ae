# @package _global_
defaults: [_skyreels, _self_]
model:
  name: skyreels_1.3b
  root: hf://Skywork/SkyReels-V2-DF-1.3B-540P-Diffusers # or your copy
  released_config: builtin://skyreels/1.3b.json
