# @package _global_
defaults:
  - override /model: end2
  - override /auxiliary: full

variant: end2_aux
