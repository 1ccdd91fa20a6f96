# @package _global_
defaults:
  - override /model: ensemble

variant: ensemble
