"""Describe the machine and the installed packages, for run.json."""

import platform
from importlib.metadata import version
from pathlib import Path

import torch

from end2_lightning.artifacts.run_record import HardwareRecord
from end2_lightning.training.hardware import Hardware
from end2_lightning.utils.version import __version__

RECORDED_PACKAGES = ("torch", "pytorch-lightning", "torchmetrics", "hydra-core")


def get_package_versions() -> dict[str, str]:
    """Return the versions of this package, of Python and of `RECORDED_PACKAGES`, by name."""
    versions = {"end2-lightning": __version__, "python": platform.python_version()}
    for package_name in RECORDED_PACKAGES:
        versions[package_name] = version(package_name)
    return versions


def describe_hardware(hardware: Hardware) -> HardwareRecord:
    """Return the names of the devices that `hardware` uses, and its thread and process counts."""
    cpu_name = f"{_read_cpu_model_name()} ({torch.backends.cpu.get_cpu_capability()})"
    record = HardwareRecord(
        cpu_name=cpu_name,
        thread_count=torch.get_num_threads(),
        process_count=hardware.process_count,
    )
    if hardware.device.type == "cuda":
        record.gpu_name = torch.cuda.get_device_name(hardware.device)
    return record


def _read_cpu_model_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        for line in cpuinfo_path.read_text().splitlines():
            key, _, value = line.partition(":")
            if key.strip() == "model name" and value.strip():
                return value.strip()
    processor_name = platform.processor()
    return processor_name if processor_name else platform.machine()
