# @package _global_
defaults:
  - override /reuse: forecast
  - override /attention: sparse
alone_run: false
reuse:
  plan: turbo
