# @package _global_
defaults:
  - override /model: evidential
variant: evidential
