# @package _global_
# How much auxiliary data does a student need? Decimals are fractions of the auxiliary set.
study: auxiliary_ablation
repeats: 3
model:
  label_weight: 0.0  # as in the papers, the student is trained without labels

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      auxiliary.size: 0,0.02,0.05,0.1,0.2,0.5,1.0
      model: end2,end2_matched
