# @package _global_
# Every epoch repeats the same three batches, on which the training loss must fall.
defaults:
  - default

debug: overfit
ensemble: {epochs: 50}
model: {epochs: 50}
trainer: {overfit_batches: 3, detect_anomaly: false}
