# @package _global_
defaults:
  - override /model: end2_direct

variant: end2_direct
auxiliary: {source: none, size: 0}
