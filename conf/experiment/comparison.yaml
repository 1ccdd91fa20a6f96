# @package _global_
# Every method, with and without auxiliary data. Each job also reports the ensemble and its members.
study: comparison
repeats: 5  # with fewer, the intervals of claim 1 are wider than its margin
model:
  label_weight: 0.0  # as in the papers, the student is trained without labels

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: individual,end,end_aux,end2,end2_aux,end2_proxy,end2_proxy_aux,end2_matched,end2_matched_aux,prior_network,multi_head_aux,logit_gaussian_aux,laplace,evidential
