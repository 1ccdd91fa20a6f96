"""Limits on the size of a user's data and on memory, which reject oversized inputs before any expensive work."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from end2_lightning.utils.errors import UserError

#: The number of a column's most frequent categories that are one-hot encoded.
MAX_ONE_HOT_CATEGORIES = 200
#: The number of a column's most frequent categories that are target-encoded. Rarer ones count as unseen.
MAX_KNOWN_CATEGORIES = 100_000

BYTES_PER_GB = 1e9
CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")

#: For each quantity, its maximum and the hint of the error message.
LIMITS = {
    "cells": (100_000_000, "Use a sample of its rows, or save it as arrays for data=arrays."),
    "columns": (20_000, "Check its separator, or save it as arrays for data=arrays."),
    "features": (100_000, "List some categorical columns in data.drop."),
    "labels or targets": (1_000, "Check data.target, or keep only the most frequent ones."),
    "classes": (5_000, "Check data.target, or use data.task=regression."),
    "pixels an image": (
        512 * 512,
        "Shrink the images, or put them in directories and set data.image_size.",
    ),
}


def check_limit(quantity_name: str, value: int, source_name: str) -> None:
    """Raise `UserError` if `value` exceeds the limit on a quantity.

    Args:
        quantity_name: A key of `LIMITS`.
        value: The actual size.
        source_name: The file or argument that was measured, for the message.
    """
    limit, hint = LIMITS[quantity_name]
    if value > limit:
        raise UserError(
            f"{source_name} has more than the limit of {limit:,} {quantity_name}. {hint}",
            code="limit_exceeded",
        )


def check_memory(required_bytes: float, description: str, hint: str) -> None:
    """Raise `UserError` if `required_bytes` exceeds `get_memory_limit()`.

    Args:
        required_bytes: The estimated peak memory.
        description: What needs the memory, as the subject of the message.
        hint: How to reduce it.
    """
    allowed_bytes = get_memory_limit()
    if required_bytes > allowed_bytes:
        raise UserError(
            f"{description} needs about {required_bytes / BYTES_PER_GB:.1f} GB of memory, "
            f"and {allowed_bytes / BYTES_PER_GB:.1f} GB is allowed here. {hint}",
            code="out_of_memory",
        )


def get_memory_limit() -> float:
    """Return the minimum of the physical memory, the cgroup limits and the process's rlimits, in bytes."""
    memory_limits = [float("inf")]
    for path in _iterate_cgroup_limit_files():
        # The file may be absent, or hold "max".
        with suppress(OSError, ValueError):
            memory_limits.append(int(path.read_text()))

    if os.name == "posix":
        import resource

        physical_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        memory_limits.append(physical_memory)
        for resource_id in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
            soft_limit, _ = resource.getrlimit(resource_id)
            memory_limits.append(soft_limit)

    # An unlimited rlimit is negative.
    return min(limit for limit in memory_limits if limit > 0)


def _iterate_cgroup_limit_files() -> Iterator[Path]:
    """Yield the memory limit files of this process's cgroup and its ancestors. Slurm sets its limit on an ancestor."""
    if not PROCESS_CGROUP_FILE.exists():
        return

    for line in PROCESS_CGROUP_FILE.read_text().splitlines():
        _, controllers, cgroup_name = line.split(":", 2)
        cgroup_path = Path(cgroup_name.lstrip("/"))
        for ancestor in (cgroup_path, *cgroup_path.parents):
            if not controllers:  # cgroup v2
                yield CGROUP_ROOT / ancestor / "memory.max"
            elif "memory" in controllers.split(","):  # cgroup v1
                yield CGROUP_ROOT / "memory" / ancestor / "memory.limit_in_bytes"
