# @package _global_
defaults:
  - override /model: prior_network

variant: prior_network
