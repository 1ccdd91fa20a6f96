name: evidential
_target_: evidential
options:
  kl_weight: 1.0
