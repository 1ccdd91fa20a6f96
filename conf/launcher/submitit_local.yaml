# @package _global_
# Submitit without Slurm, to try a sweep before it goes to a cluster. It starts every job at once.
# With trainer=gpu, each job waits for a free GPU.
defaults:
  - override /hydra/launcher: submitit_local

threads: 1

hydra:
  launcher:
    _target_: end2_lightning.sweeps.slurm.LocalLauncher
    timeout_min: 720
