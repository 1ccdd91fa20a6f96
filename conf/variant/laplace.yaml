# @package _global_
defaults:
  - override /model: laplace
variant: laplace
