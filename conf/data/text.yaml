# @package _global_
defaults:
  - override /net: pretrained

data:
  name: text
  _target_: data/text
  validation_size: 0.1
  scaling: none
