# @package _global_
# trainer.jobs_per_device workers for each GPU, or one for each core with trainer=cpu. Joblib divides the threads among them.
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher:
    n_jobs: ${end2_workers:${trainer.accelerator},${trainer.devices},${oc.select:trainer.jobs_per_device,auto}}
    batch_size: 1
