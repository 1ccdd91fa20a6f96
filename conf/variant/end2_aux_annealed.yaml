# @package _global_
defaults:
  - override /model: end2

variant: end2_aux_annealed
temperature: {schedule: annealed, initial: 2.5}
