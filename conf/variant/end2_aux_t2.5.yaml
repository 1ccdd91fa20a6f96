# @package _global_
defaults:
  - override /model: end2

variant: end2_aux_t2.5
temperature: {schedule: constant, initial: 2.5}
