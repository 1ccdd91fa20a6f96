name: end2_proxy
_target_: end2_proxy
options:
  max_precision: 1.0e4
  predict_with_offset: true
