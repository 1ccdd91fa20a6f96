# @package _global_
defaults:
  - override /model: end

variant: end_aux
