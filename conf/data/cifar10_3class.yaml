# @package _global_
defaults:
  - override /net: convnet

data:
  name: cifar10_3class
  _target_: data/named_images
  source: cifar10
  classes: [4, 7, 5]  # deer, horse, dog: the simplex's left, top and right corners
  validation_size: 1000
  auxiliary_set: cifar100
