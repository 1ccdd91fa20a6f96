# @package _global_
defaults:
  - override /net: convnet

data:
  name: cifar10
  _target_: data/named_images
  auxiliary_set: cifar100
  ood_sets: [lsun|tinyimagenet|svhn]
