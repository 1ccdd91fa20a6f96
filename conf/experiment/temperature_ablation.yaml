# @package _global_
# Which initial temperature does annealing need?
defaults:
  - override /model: end2
  - override /temperature: annealed

study: temperature_ablation
repeats: 3
model:
  label_weight: 0.0  # as in the papers, the student is trained without labels

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      temperature.initial: 1,2,3,4,5,7.5,10,15,20
