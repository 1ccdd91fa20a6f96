# @package _global_
defaults:
  - override /model: ensemble

variant: squared_error
ensemble: {loss: mse, holdout: 0.0}  # held-out rows would calibrate a data variance
