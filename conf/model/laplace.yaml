name: laplace
_target_: laplace
options:
  prior_precision: null
