# @package _global_
# A Slurm job with one GPU for each job. docs/clusters.md lists the directories that all machines must share.
defaults:
  - override /hydra/launcher: submitit_slurm
  - override /trainer: gpu

threads: 4

hydra:
  launcher:
    _target_: end2_lightning.sweeps.slurm.SlurmLauncher
    timeout_min: 720  # submitit's default stops a job after an hour
    max_num_timeout: 3  # a requeued job resumes from the cache
    cpus_per_task: ${threads}
    gpus_per_node: ${end2_gpus:${trainer.accelerator},${trainer.devices}}
    mem_gb: 16
    array_parallelism: 16
