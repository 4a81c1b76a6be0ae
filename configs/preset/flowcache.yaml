# @package _global_
# The "fast" setting of FlowCache (arXiv 2602.10825). Its "slow" one is reuse.threshold=0.01.
defaults:
  - override /reuse: flowcache
  - override /kv: importance
alone_run: false
kv:
  cut: on_entry
