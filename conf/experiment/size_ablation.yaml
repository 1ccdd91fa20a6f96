# @package _global_
# How many members does a student need?
study: size_ablation
model:
  label_weight: 0.0  # as in the papers, the student is trained without labels

hydra:
  mode: MULTIRUN
  sweeper:
    _target_: end2_lightning.sweeps.multi_grid.MultiGridSweeper
    params:
      ensemble.seed: 0
    grids:
      sizes:
        ensemble.size: 1,2,3,4,6,8,10,13,16,20,25,30,45,60,75,100
        model: end2,end2_matched
        repeats: 3
      # Small ensembles vary strongly with their seed, so claim 3 needs independent ones at the sizes that it compares.
      teachers:
        ensemble.size: 4,6,20
        ensemble.seed: 0,1,2,3
        model: choice(end2_matched)
        repeats: 1
