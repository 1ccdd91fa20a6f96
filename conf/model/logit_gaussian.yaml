name: logit_gaussian
_target_: logit_gaussian
options:
  likelihood_weight: 1.0
  soft_temperature: 1.0
