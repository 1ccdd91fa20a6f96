"""Register the sweepers, the launchers and the resolvers that the sweep configs in conf/ name."""

import os
from pathlib import Path

from hydra.core.plugins import Plugins
from omegaconf import ListConfig, OmegaConf

from end2_lightning.data.benchmarks import find_uci_datasets
from end2_lightning.hydra_app.hydra_compat import GridSweeper
from end2_lightning.sweeps.launchers import RayLauncher
from end2_lightning.sweeps.multi_grid import MultiGridSweeper
from end2_lightning.sweeps.optuna_sweeper import OptunaSweeper
from end2_lightning.sweeps.slurm import LocalLauncher, SlurmLauncher
from end2_lightning.utils.limits import get_memory_limit

#: With `trainer.jobs_per_device=auto`, jobs share a GPU only while each has this many cores and bytes of host memory.
CORES_PER_GPU_JOB = 2
HOST_BYTES_PER_GPU_JOB = 8 * 10**9

#: A value of `trainer.devices`: a count, `auto`, or a list of device indices.
type Devices = int | str | ListConfig


def register_sweep_plugins() -> None:
    """Register the plugins and the resolvers. Call it before Hydra starts."""
    sweeper_classes = (GridSweeper, MultiGridSweeper, OptunaSweeper)
    for plugin_class in (*sweeper_classes, LocalLauncher, RayLauncher, SlurmLauncher):
        Plugins.instance().register(plugin_class)
    OmegaConf.register_new_resolver("end2_workers", count_workers, replace=True)
    OmegaConf.register_new_resolver("end2_gpus", count_gpus_per_job, replace=True)
    OmegaConf.register_new_resolver("end2_uci_sets", list_uci_datasets, replace=True)


def count_workers(accelerator: str, devices: Devices, jobs_per_device: int | str = "auto") -> int:
    """Return how many jobs with `devices` each run at once on this machine's GPUs, or else on its cores.

    With `jobs_per_device="auto"`, the cores, the host memory and the GPU memory limit the count. `gpu_allocation`
    admits fewer jobs if they turn out to need more GPU memory.
    """
    import torch

    from end2_lightning.training.gpu_allocation import count_fitting_jobs

    gpu_count = 0 if accelerator == "cpu" else torch.cuda.device_count()
    core_count = _count_cpu_cores()
    if gpu_count == 0:
        return max(1, core_count // devices) if isinstance(devices, int) else 1

    gpus_per_job = devices if isinstance(devices, int) and devices > 0 else gpu_count
    group_count = max(1, gpu_count // gpus_per_job)
    if isinstance(jobs_per_device, int):
        return group_count * jobs_per_device
    if gpus_per_job > 1 or isinstance(devices, ListConfig):
        return group_count

    gpu_capacity = sum(count_fitting_jobs(index) for index in range(gpu_count))
    host_capacity = min(core_count / CORES_PER_GPU_JOB, get_memory_limit() / HOST_BYTES_PER_GPU_JOB)
    return max(group_count, min(gpu_capacity, int(host_capacity)))


def count_gpus_per_job(accelerator: str, devices: Devices) -> int:
    """Return the GPU count to request from a scheduler for the trainer's `accelerator` and `devices`.

    It ignores this machine's GPUs, since a login node has none.
    `devices=auto` and `devices=-1` mean all the GPUs assigned to the job, so they request one.
    """
    if accelerator == "cpu":
        return 0
    if isinstance(devices, ListConfig):
        return len(devices)
    if isinstance(devices, int):
        return max(1, devices)
    return 1


def list_uci_datasets(data_directory: str) -> str:
    """Return the UCI datasets in `data_directory` as a sweep's list of values, for `+experiment=uci`."""
    names = find_uci_datasets(Path(data_directory).expanduser())
    if not names:
        return "concrete"  # its job fails with a message on where to download the files
    values = []
    for name in names:
        values.append(name if name.isidentifier() else f"'{name}'")
    return ",".join(values)


def _count_cpu_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    core_count = os.cpu_count()
    return 1 if core_count is None else core_count
