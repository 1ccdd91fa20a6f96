# @package _global_
# Table 1 and the maps of Liiv, Lennelöv and Norén (2021), plus the proxy and matched losses.
study: spiral
repeats: 20
evaluation: {map_points: 1000}
model:
  label_weight: 0.0  # as in the papers, the student is trained without labels

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: end,end2,end_aux,end2_aux,end2_aux_annealed,end2_aux_t2.5,end2_aux20,end2_proxy_aux,end2_matched_aux
