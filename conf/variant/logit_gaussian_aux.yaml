# @package _global_
defaults:
  - override /model: logit_gaussian
variant: logit_gaussian_aux
