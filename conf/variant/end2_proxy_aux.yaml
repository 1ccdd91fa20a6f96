# @package _global_
defaults:
  - override /model: end2_proxy
  - override /auxiliary: full

variant: end2_proxy_aux
