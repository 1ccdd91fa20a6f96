# @package _global_
defaults:
  - override /net: tabular

data:
  name: arrays
  _target_: data/arrays
  validation_size: 0.1

control: true
