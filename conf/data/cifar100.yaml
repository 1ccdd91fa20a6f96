# @package _global_
defaults:
  - override /net: convnet

data:
  name: cifar100
  _target_: data/named_images
  auxiliary_set: cifar10
  ood_sets: [lsun|tinyimagenet|svhn]
