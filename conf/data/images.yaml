# @package _global_
defaults:
  - override /net: convnet

data:
  name: images
  _target_: data/images
  validation_size: 0.1

control: true
