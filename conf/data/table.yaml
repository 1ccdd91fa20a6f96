# @package _global_
defaults:
  - override /net: tabular

data:
  name: table
  _target_: data/table
  validation_size: null

control: true
