# @package _global_
# The settings are the recipe=gpu_large sections of tuned/cifar10.yaml.
defaults:
  - override /net: speedrun
  - override /trainer: gpu

recipe: gpu_large
