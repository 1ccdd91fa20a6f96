# @package _global_
defaults:
  - override /net: pretrained

data:
  name: photos
  _target_: data/images
  validation_size: 0.1
  image_size: 224
