# @package _global_
defaults:
  - override /model: individual

variant: individual
