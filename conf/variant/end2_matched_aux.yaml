# @package _global_
defaults:
  - override /model: end2_matched

variant: end2_matched_aux
