"""The Hydra application: compose a config, validate it into an `ExperimentConfig`, and run one job with it.

`compose.py` and `job.py` are the entry points. This file imports nothing heavy, because `end2 --help` uses it.
"""

from pathlib import Path


def get_config_directory() -> Path:
    """Return the directory of the built-in config files: the copy in the wheel, or else the checkout's `conf/`."""
    package_directory = Path(__file__).resolve().parents[1]
    packaged_directory = package_directory / "conf"
    if packaged_directory.is_dir():
        return packaged_directory
    return package_directory.parents[1] / "conf"


def list_group_choices(group: str) -> list[str]:
    """Return the sorted built-in choices of a config `group`, such as `model` or `+experiment`."""
    group_directory = get_config_directory() / group.lstrip("+")
    return sorted(path.stem for path in group_directory.glob("*.yaml"))
