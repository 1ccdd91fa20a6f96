# @package _global_
# Deer, horse and dog: few enough classes to draw the members and the Dirichlet on the simplex.
defaults:
  - override /data: cifar10_3class

study: three_class
ensemble: {size: 10}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: end2,end2_matched
