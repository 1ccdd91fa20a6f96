# @package _global_
defaults:
  - override /model: end

variant: end
auxiliary: {source: none, size: 0}
