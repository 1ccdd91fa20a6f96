# @package _global_
defaults:
  - override /net: lora
  - override /model: end2_direct

data:
  name: language
  _target_: data/language
  text: text
  validation_size: 0.1
