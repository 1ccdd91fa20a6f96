# @package _global_
defaults:
  - override /model: ensemble

variant: one_network
ensemble: {size: 1}
