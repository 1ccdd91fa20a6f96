# @package _global_
# A local Ray, or the cluster at RAY_ADDRESS. With trainer=gpu, Ray assigns separate GPUs to each job.
defaults:
  - override /hydra/launcher: ray

threads: 1

hydra:
  launcher:
    ray:
      init: {include_dashboard: false, logging_level: error, log_to_driver: false}
      remote:
        num_cpus: ${threads}
        num_gpus: ${end2_gpus:${trainer.accelerator},${trainer.devices}}
