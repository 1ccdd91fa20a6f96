# @package _global_
defaults:
  - override /model: end2_matched

variant: end2_matched
auxiliary: {source: none, size: 0}
