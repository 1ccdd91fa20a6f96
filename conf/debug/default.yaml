# @package _global_
# A short run through every stage, with a temporary cache. Files of this group override all other config files.
debug: default
repeats: 1
ensemble: {size: 2, epochs: 1}
model: {epochs: 1}
data: {error_limit: null}  # a barely trained student has not diverged
trainer: {detect_anomaly: true}

hydra:
  run:
    dir: outputs/debug/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: multirun/debug/${now:%Y-%m-%d}/${now:%H-%M-%S}
