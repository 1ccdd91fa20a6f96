# @package _global_
defaults:
  - override /model: end2

variant: end2_aux20
auxiliary: {size: 20}
