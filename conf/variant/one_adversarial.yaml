# @package _global_
defaults:
  - override /model: ensemble

variant: one_adversarial
ensemble: {size: 1, adversarial: true}
