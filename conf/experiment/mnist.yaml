# @package _global_
# Do ensembles beat dropout, and what does adversarial training add?
defaults:
  - override /data: mnist

study: mnist

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: ensemble,adversarial,mc_dropout
      ensemble.size: 1,2,3,5,10
