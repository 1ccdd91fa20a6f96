# @package _global_
defaults:
  - override /model: end2_proxy

variant: end2_proxy
auxiliary: {source: none, size: 0}
