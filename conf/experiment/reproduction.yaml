# @package _global_
# Every CIFAR-10 table and figure of Liiv, Lennelöv and Norén (2021).
# The grids that decide a claim have multiple repeats or teachers. The others only add points to a figure.
defaults:
  - override /data: cifar10

study: reproduction
model:
  label_weight: 0.0  # as in the papers, the student is trained without labels

hydra:
  mode: MULTIRUN
  sweeper:
    _target_: end2_lightning.sweeps.multi_grid.MultiGridSweeper
    params:
      net: ${end2_if:recipe,paper,vgg16,null}
      variant: end2_aux
      ensemble.size: 100
      ensemble.seed: 0
      temperature.schedule: annealed
      temperature.initial: ${temperature.annealed_initial}
      repeats: 1
    grids:
      comparison:  # claims 1, 2 and 5
        repeats: 5
      without_auxiliary:
        variant: end2
        repeats: 5
      baselines:
        variant: end_aux,end,prior_network,end2_matched_aux
        temperature.schedule: null
        temperature.initial: null
        repeats: 5
      three_classes:
        data.name: cifar10_3class
        data.source: cifar10
        data.classes: "[4,7,5]"  # deer, horse, dog
        ensemble.size: 20
      teachers:  # claim 3
        ensemble.size: 4,6,20
        ensemble.seed: 0,1,2,3
        repeats: 2
      low_temperatures:  # claim 4
        temperature.initial: 1,2,3,4,5
        repeats: 3
      high_temperatures:
        temperature.initial: 7.5,10,15,20
      sizes:
        ensemble.size: 1,2,3,4,6,8,10,13,16,20,25,30,45,60,75,100
