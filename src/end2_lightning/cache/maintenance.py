"""Measure and prune the cache, for `end2 cache`. This module imports no torch."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

NAMESPACE_DESCRIPTIONS = {
    "members": "trained members, and their checkpoints",
    "outputs": "the members' outputs",
    "teachers": "the ensembles' metrics and maps",
    "students": "trained students, and their checkpoints",
    "jobs": "finished runs, which only earlier releases stored",
}
# Cache entries, and the checkpoints of unfinished fits.
ENTRY_PATTERNS = ("*.safetensors", "unfinished-*.ckpt")
# The temporary files of atomic writes. A recent one may belong to a command that is running.
PARTIAL_FILE_PATTERN = ".*.partial"
MIN_PARTIAL_FILE_AGE_SECONDS = 3600
# The glob of a key's directory name, `keys.DIGEST_LENGTH` hex digits. All other directories are ignored.
KEY_PATTERN = "[0-9a-f]" * 24
SECONDS_PER_DAY = 86_400


class _CacheFile(NamedTuple):
    path: Path
    byte_count: int
    age_seconds: float


def get_cache_usage(root: Path) -> dict[str, tuple[int, int]]:
    """Return the number of entries and their total bytes for each namespace of the cache at `root`."""
    usage = {}
    for namespace in NAMESPACE_DESCRIPTIONS:
        files = []
        for pattern in ENTRY_PATTERNS:
            files += _list_files(root, namespace, pattern)
        usage[namespace] = (len(files), sum(file.byte_count for file in files))
    return usage


def prune_cache(root: Path, namespaces: Sequence[str], min_age_days: float) -> int:
    """Delete cache entries, and the temporary files of writers that were killed.

    Args:
        root: The value of `paths.cache`.
        namespaces: The keys of `NAMESPACE_DESCRIPTIONS` to prune.
        min_age_days: Only entries that were written longer ago are deleted. With 0, all are.

    Returns:
        The number of bytes freed.
    """
    # Negative infinity also covers a modification time in the future.
    min_entry_age = min_age_days * SECONDS_PER_DAY if min_age_days else -math.inf
    min_ages = dict.fromkeys(ENTRY_PATTERNS, min_entry_age)
    min_ages[PARTIAL_FILE_PATTERN] = MIN_PARTIAL_FILE_AGE_SECONDS
    freed_bytes = 0
    for namespace in namespaces:
        for pattern, min_age in min_ages.items():
            for file in _list_files(root, namespace, pattern):
                if file.age_seconds > min_age:
                    file.path.unlink(missing_ok=True)
                    freed_bytes += file.byte_count
    return freed_bytes


def _list_files(root: Path, namespace: str, pattern: str) -> list[_CacheFile]:
    """Return the files in `namespace` that match `pattern`, in every format version of the cache at `root`."""
    files = []
    for path in root.glob(f"v[0-9]*/{namespace}/{KEY_PATTERN}/{pattern}"):
        try:
            status = path.stat()
        except FileNotFoundError:  # Another process has deleted the file.
            continue
        files.append(_CacheFile(path, status.st_size, time.time() - status.st_mtime))
    return files
