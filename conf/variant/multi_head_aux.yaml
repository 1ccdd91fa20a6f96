# @package _global_
defaults:
  - override /model: multi_head
variant: multi_head_aux
