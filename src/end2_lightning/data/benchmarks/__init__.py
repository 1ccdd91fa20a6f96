"""The benchmark datasets of the papers. This module imports no torch, so that a sweep can list the UCI datasets."""

from pathlib import Path

SPLITS_SUFFIX = ".test-rows.txt"


def get_uci_paths(data_directory: Path, name: str) -> tuple[Path, Path]:
    """Return the paths in `data_directory` of the table and of the test splits of the UCI dataset `name`."""
    uci_directory = data_directory / "uci"
    return uci_directory / f"{name}.csv", uci_directory / f"{name}{SPLITS_SUFFIX}"


def find_uci_datasets(data_directory: Path) -> list[str]:
    """Return the sorted names of the UCI datasets in `data_directory`."""
    paths = data_directory.glob(f"uci/*{SPLITS_SUFFIX}")
    return sorted(path.name.removesuffix(SPLITS_SUFFIX) for path in paths)
