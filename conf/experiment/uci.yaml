# @package _global_
# The ensemble, MC dropout and the student, on every dataset in <paths.data>/uci.
defaults:
  - override /data: uci

study: uci

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data.name: ${end2_uci_sets:${paths.data}}
      model: end2_matched,mc_dropout
