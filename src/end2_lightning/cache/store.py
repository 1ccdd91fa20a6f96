"""The cache's storage: checksummed safetensors files, written atomically, which processes share through file locks."""

import json
import os
import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from end2_lightning.cache.keys import CacheKey, compute_digest
from end2_lightning.cache.legacy_keys import (
    compute_first_release_name,
    compute_second_release_names,
)
from end2_lightning.utils import diagnostics
from end2_lightning.utils.file_io import write_atomically

CACHE_FORMAT = 1

# The namespaces whose entries each value of `refresh` recomputes.
REFRESHED_NAMESPACES = {
    None: (),
    "student": ("students",),
    "all": ("members", "outputs", "teachers", "students"),
}


class DamagedFileError(Exception):
    """A file cannot be parsed, or does not match its checksum."""


@dataclass(frozen=True)
class CacheEntry:
    """The content of one file: named `tensors`, and `metadata` of JSON values."""

    tensors: dict[str, Tensor]
    metadata: dict[str, Any]


def write_entry(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]
) -> CacheEntry:
    """Write `tensors` and `metadata` to `path` atomically, and return the entry that `read_entry` would return."""
    # safetensors rejects views that share their memory, so the tensors are copied.
    copies = {}
    for name, tensor in tensors.items():
        copies[name] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    metadata_json = json.dumps(metadata)
    header = {"facts": metadata_json, "checksum": compute_digest(copies, metadata_json)}
    write_atomically(path, safetensors.torch.save(copies, header))
    return CacheEntry(copies, json.loads(metadata_json))


def read_entry(path: Path) -> CacheEntry:
    """Return the entry that `write_entry` wrote to `path`, or raise `DamagedFileError` if the file has changed."""
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata()
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header is None:
            raise DamagedFileError(path)
        metadata_json = header["facts"]
        is_intact = header["checksum"] == compute_digest(tensors, metadata_json)
    except (SafetensorError, KeyError, TypeError) as error:
        raise DamagedFileError(path) from error
    if not is_intact:
        raise DamagedFileError(path)
    return CacheEntry(tensors, json.loads(metadata_json))


def read_rows(path: Path, name: str, row_slice: slice) -> Tensor:
    """Return `row_slice` of the tensor `name` in the entry at `path`, through a memory map and without its checksum."""
    with safe_open(path, "pt") as file:
        return file.get_slice(name)[row_slice].clone()


@dataclass(frozen=True)
class Cache:
    """A directory of entries at `<root>/v<format>/<namespace>/<key>/<name>.safetensors`.

    Attributes:
        root: The value of `paths.cache`.
        refresh: A key of `REFRESHED_NAMESPACES`.
        start_time: When the command started. `refresh` invalidates only older entries, so that a sweep recomputes each
            entry once.
    """

    root: Path
    refresh: str | None = None
    start_time: float = field(default_factory=time.time)

    def get_directory(self, namespace: str, key: CacheKey | str) -> CacheDirectory:
        """Return the directory of `key` in `namespace`. One that an earlier release created is used in place."""
        parent = self.root / f"v{CACHE_FORMAT}" / namespace
        name = key if isinstance(key, str) else key.name
        location = parent / name
        if isinstance(key, CacheKey) and not location.is_dir():
            legacy_location = _find_legacy_directory(parent, key)
            if legacy_location is not None:
                location = legacy_location
        is_refreshed = namespace in REFRESHED_NAMESPACES[self.refresh]
        min_write_time = self.start_time if is_refreshed else 0.0
        return CacheDirectory(location, min_write_time)


@dataclass(frozen=True)
class CacheDirectory:
    """The entries of one key.

    Attributes:
        location: The directory's path, which need not exist yet.
        min_write_time: Entries that were written earlier count as missing.
    """

    location: Path
    min_write_time: float

    def get_entry_path(self, name: str | int) -> Path:
        """Return the path of the entry `name`, which need not exist."""
        return self.location / f"{name}.safetensors"

    def read_entry(self, name: str | int) -> CacheEntry | None:
        """Return the entry `name`, or None if it is missing, invalidated or damaged. A damaged file is deleted."""
        path = self.get_entry_path(name)
        try:
            entry = read_entry(path)
        except FileNotFoundError:
            return None
        except DamagedFileError:
            diagnostics.emit_warning(
                "damaged_cache", f"{path} is damaged, and will be computed again."
            )
            path.unlink(missing_ok=True)
            return None
        if entry.metadata["written"] < self.min_write_time:
            return None
        return entry

    def write_entry(
        self, name: str | int, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]
    ) -> CacheEntry:
        """Write `tensors` as the entry `name`, and return it. The format, time and process are added to `metadata`."""
        provenance = {
            "format": CACHE_FORMAT,
            "written": time.time(),
            "process": f"{platform.node()}:{os.getpid()}",
        }
        return write_entry(self.get_entry_path(name), tensors, {**metadata, **provenance})

    @contextmanager
    def lock(self, name: str | int, wait: bool = True) -> Iterator[None]:
        """Hold the lock of the entry `name`. Without `wait`, raise `filelock.Timeout` if another process holds it.

        The operating system releases a lock when its process dies, so no lock goes stale.
        """
        self.location.mkdir(parents=True, exist_ok=True)
        timeout = -1 if wait else 0
        with FileLock(self.location / f"{name}.lock", timeout=timeout):
            yield

    def get_or_compute(self, name: str, compute: Callable[[], CacheEntry]) -> CacheEntry:
        """Return the entry `name`. If it is missing, exactly one of the processes that need it calls `compute`."""
        entry = self.read_entry(name)
        if entry is not None:
            return entry
        with self.lock(name):
            return self._read_or_compute(name, compute)

    def iterate_entries(
        self, names: Sequence[str], compute: Callable[[str], CacheEntry]
    ) -> Iterator[tuple[str, CacheEntry]]:
        """Yield each of `names` with its entry, in any order. Processes divide the calls of `compute` among them."""
        missing_names = []
        for name in names:
            entry = self.read_entry(name)
            if entry is None:
                missing_names.append(name)
            else:
                yield name, entry
        for name in self.iterate_locked(missing_names):
            yield name, self._read_or_compute(name, partial(compute, name))

    def iterate_locked(self, names: Sequence[str]) -> Iterator[str]:
        """Yield each of `names` while holding its lock. Names that another process has locked come last."""
        contended_names = []
        for name in names:
            try:
                with self.lock(name, wait=False):
                    yield name
            except Timeout:
                contended_names.append(name)
        for name in contended_names:
            with self.lock(name):
                yield name

    def _read_or_compute(self, name: str, compute: Callable[[], CacheEntry]) -> CacheEntry:
        """Compute and write the entry `name`, unless another process did so before this one acquired its lock."""
        entry = self.read_entry(name)
        if entry is not None:
            return entry
        entry = compute()
        return self.write_entry(name, entry.tensors, entry.metadata)


def _find_legacy_directory(parent: Path, key: CacheKey) -> Path | None:
    """Return the directory in `parent` in which an earlier release stored the entries of `key`, if there is one."""
    first_release_name = compute_first_release_name(key)
    if first_release_name is not None:
        # This name does not depend on the device, so its members are used unless their `numerics` differ.
        location = parent / first_release_name
        first_member = CacheDirectory(location, min_write_time=0.0).read_entry(0)
        numerics = key.dependencies["numerics"].values
        if first_member is not None and first_member.metadata.get("numerics", numerics) == numerics:
            return location
    for name in compute_second_release_names(key):
        location = parent / name
        if location.is_dir():
            return location
    return None
