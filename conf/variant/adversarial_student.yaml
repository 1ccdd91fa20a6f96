# @package _global_
defaults:
  - override /model: end2_matched

variant: adversarial_student
ensemble: {adversarial: true}
