# @package _global_
defaults:
  - override /model: ensemble

variant: adversarial
ensemble: {adversarial: true}
