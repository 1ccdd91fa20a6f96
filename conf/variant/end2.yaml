# @package _global_
defaults:
  - override /model: end2

variant: end2
auxiliary: {source: none, size: 0}
