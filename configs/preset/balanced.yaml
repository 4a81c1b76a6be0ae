# @package _global_
defaults:
  - override /reuse: forecast
alone_run: false
reuse:
  plan: balanced2
