# @package _global_
defaults:
  - override /model: mc_dropout

variant: mc_dropout
