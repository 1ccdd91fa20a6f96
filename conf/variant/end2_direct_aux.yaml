# @package _global_
defaults:
  - override /model: end2_direct

variant: end2_direct_aux
