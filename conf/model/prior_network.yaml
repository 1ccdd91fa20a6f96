name: prior_network
_target_: prior_network
options:
  target_concentration: 100.0
  auxiliary_weight: 1.0
