"""Allocate one machine's GPUs to the concurrent jobs of a sweep. Several jobs share a GPU if they fit.

Each GPU has an admission lock, and one slot lock per job. A job holds the admission lock while it counts the occupied
slots and takes a free one. A job that needs the GPU to itself keeps the admission lock until it ends.
"""

import errno
import gc
import platform
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from filelock import Timeout

from end2_lightning.cache.store import Cache, CacheDirectory
from end2_lightning.training.hardware import Hardware
from end2_lightning.training.trainer_options import MAX_JOBS_PER_DEVICE
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError

# A waiting job prints a warning after this many failed attempts, and keeps trying.
WARNING_ATTEMPT_COUNT = 300
RETRY_INTERVAL_SECONDS = 0.1
# The GPU memory of a job's tensors, until a job of the sweep has measured it.
ASSUMED_JOB_BYTES = 4 * 10**9
# The GPU memory of a process's CUDA context and kernels, which torch's allocator does not count.
CONTEXT_BYTES = 10**9
# Without free memory, the CUDA libraries raise errors such as CUDNN_STATUS_INTERNAL_ERROR, which do not mention it.
GPU_ERROR_PATTERN = re.compile(r"out of memory|cuda|cublas|cudnn|cusolver|an engine", re.IGNORECASE)


def run_on_gpus(
    run_job: Callable[[dict[str, Any]], object],
    trainer_config: Mapping[str, Any],
    cache: Cache,
    sweep_id: str,
) -> None:
    """Wait for a GPU with a free slot, and run a job there. If a shared GPU runs out of memory, run it again alone.

    Args:
        run_job: Runs the job with a copy of `trainer_config` whose `devices` lists its GPUs. A second call resumes from
            the cache.
        trainer_config: The `trainer` config. Nothing is locked if it selects the CPU, or if it lists its GPUs and does
            not set `jobs_per_device` to a number.
        cache: Holds the sweep's measured memory, and the lock files on systems other than Linux.
        sweep_id: Identifies the jobs whose memory predicts this one's.
    """
    hardware = Hardware.from_config(trainer_config)
    jobs_per_device = trainer_config.get("jobs_per_device", "auto")
    has_device_list = isinstance(trainer_config.get("devices"), list)
    if not hardware.gpu_indices or (has_device_list and jobs_per_device == "auto"):
        run_job(dict(trainer_config))
        return

    directory = cache.get_directory("devices", platform.node())
    gpu_groups = [GpuGroup(hardware.gpu_indices, directory)]
    if not has_device_list:
        gpu_groups = _partition_gpus(hardware.process_count, directory)
    policy = SharingPolicy(jobs_per_device, directory, f"memory-{sweep_id}")

    def run_and_measure(group: GpuGroup) -> None:
        try:
            run_job({**trainer_config, "devices": group.gpu_indices})
        finally:
            policy.record_peak_bytes(torch.cuda.max_memory_reserved(group.gpu_indices[0]))

    with _hold_locks() as locks:
        claim = _poll(lambda: _try_claim(gpu_groups, policy, locks))
        try:
            run_and_measure(claim.group)
        except (RuntimeError, UserError) as error:
            if claim.is_exclusive or not _is_gpu_error(error):
                raise
        else:
            return

    console.print_message("The job failed on a shared GPU. Resuming when the GPU has no other job")
    with _hold_locks() as locks:
        exclusive_group = _poll(lambda: _try_stop_admission(gpu_groups, locks))
        while exclusive_group.count_jobs() > 0:
            time.sleep(RETRY_INTERVAL_SECONDS)
        run_and_measure(exclusive_group)


def _is_gpu_error(error: Exception) -> bool:
    """Return whether `error`, or the error that it translates, may result from another job's use of GPU memory."""
    cause = error.__cause__ if isinstance(error, UserError) else error
    return isinstance(cause, RuntimeError) and GPU_ERROR_PATTERN.search(str(cause)) is not None


def _partition_gpus(group_size: int, lock_directory: CacheDirectory) -> list[GpuGroup]:
    """Divide the visible GPUs into disjoint groups of `group_size`. Any remainder is unused."""
    gpu_groups = []
    for group_index in range(torch.cuda.device_count() // group_size):
        start = group_index * group_size
        gpu_groups.append(GpuGroup(list(range(start, start + group_size)), lock_directory))
    return gpu_groups


@dataclass(frozen=True)
class SharingPolicy:
    """Decides how many jobs of a sweep share a GPU.

    Attributes:
        jobs_per_device: A count, or "auto" for as many as fit if each needs the largest peak memory of any so far.
        directory: Holds that peak.
        entry_name: The name of the peak's entry.
    """

    jobs_per_device: int | str
    directory: CacheDirectory
    entry_name: str

    def get_max_job_count(self, group: GpuGroup) -> int:
        """Return the number of jobs that may run on `group`."""
        if isinstance(self.jobs_per_device, int):
            return self.jobs_per_device
        if len(group.gpu_indices) > 1:
            return 1  # DDP's processes allocate the memory, so this one cannot measure it.
        job_bytes = self._read_peak_bytes()
        if job_bytes == 0:
            job_bytes = ASSUMED_JOB_BYTES
        return count_fitting_jobs(group.gpu_indices[0], job_bytes)

    def record_peak_bytes(self, peak_bytes: int) -> None:
        """Store a job's `peak_bytes`, if it is the sweep's largest."""
        with self.directory.lock(self.entry_name):
            if peak_bytes > self._read_peak_bytes():
                self.directory.write_entry(self.entry_name, {}, {"peak_bytes": peak_bytes})

    def _read_peak_bytes(self) -> int:
        entry = self.directory.read_entry(self.entry_name)
        return 0 if entry is None else entry.metadata["peak_bytes"]


def count_fitting_jobs(gpu_index: int, job_bytes: int = ASSUMED_JOB_BYTES) -> int:
    """Return how many jobs whose tensors take `job_bytes` fit on the GPU `gpu_index`, and at least 1."""
    total_bytes = torch.cuda.get_device_properties(gpu_index).total_memory
    job_count = total_bytes // (job_bytes + CONTEXT_BYTES)
    return min(max(1, job_count), MAX_JOBS_PER_DEVICE)


@dataclass(frozen=True)
class GpuClaim:
    """A job's `group` of GPUs, and whether other jobs are excluded from it."""

    group: GpuGroup
    is_exclusive: bool


def _try_claim(
    gpu_groups: list[GpuGroup], policy: SharingPolicy, locks: ExitStack
) -> GpuClaim | None:
    """Claim the group with the fewest jobs, and add its lock to `locks`. Return None if every group is full."""
    for group in _list_open_groups(gpu_groups):
        with suppress(Timeout), ExitStack() as admission:
            admission.enter_context(group.lock_admission())
            job_count = group.count_jobs()
            # Read second, because a job records its memory before it releases its slot.
            max_job_count = policy.get_max_job_count(group)
            if job_count >= max_job_count:
                continue
            is_exclusive = max_job_count == 1
            if is_exclusive:
                locks.enter_context(admission.pop_all())
            else:
                free_slots = group.list_free_slots()
                locks.enter_context(group.lock_slot(free_slots[0]))
            return GpuClaim(group, is_exclusive)
    return None


def _try_stop_admission(gpu_groups: list[GpuGroup], locks: ExitStack) -> GpuGroup | None:
    """Add the admission lock of the group with the fewest jobs to `locks`, or return None if all are held."""
    for group in _list_open_groups(gpu_groups):
        with suppress(Timeout):
            locks.enter_context(group.lock_admission())
            return group
    return None


def _list_open_groups(gpu_groups: list[GpuGroup]) -> list[GpuGroup]:
    """Return the groups that admit jobs, starting with the one that has the fewest."""
    job_counts = {}
    for group in gpu_groups:
        with suppress(Timeout), group.lock_admission():
            job_counts[group] = group.count_jobs()
    return sorted(job_counts, key=job_counts.__getitem__)


@contextmanager
def _hold_locks() -> Iterator[ExitStack]:
    """Yield a stack for a job's locks, which are released only after its GPU memory."""
    with ExitStack() as locks:
        try:
            yield locks
        finally:
            gc.collect()  # A Trainer is in a reference cycle.
            torch.cuda.empty_cache()


def _poll[Result](attempt: Callable[[], Result | None]) -> Result:
    """Call `attempt` until it returns a result."""
    attempt_count = 0
    while True:
        result = attempt()
        if result is not None:
            return result
        attempt_count += 1
        if attempt_count == WARNING_ATTEMPT_COUNT:
            hint = "To run beside them regardless, name the GPU: trainer.devices=[0]."
            diagnostics.emit_warning("gpu_busy", "Waiting for a GPU that other jobs hold.", hint)
        time.sleep(RETRY_INTERVAL_SECONDS)


@dataclass(frozen=True, eq=False)
class GpuGroup:
    """The GPUs of one job. Their locks are named by UUID, because CUDA_VISIBLE_DEVICES changes indices.

    Attributes:
        gpu_indices: The indices of the GPUs.
        lock_directory: Holds the lock files on systems other than Linux.
    """

    gpu_indices: list[int]
    lock_directory: CacheDirectory

    def lock_admission(self) -> AbstractContextManager[None]:
        """Hold the admission lock, or raise `Timeout`."""
        return self._lock("")

    def lock_slot(self, slot: int) -> AbstractContextManager[None]:
        """Hold the lock of `slot`, or raise `Timeout`. The caller must hold the admission lock while acquiring it."""
        return self._lock(f"-{slot}")

    def list_free_slots(self) -> list[int]:
        """Return the slots that no job holds. The caller must hold the admission lock."""
        free_slots = []
        for slot in range(MAX_JOBS_PER_DEVICE):
            with suppress(Timeout), self.lock_slot(slot):
                free_slots.append(slot)
        return free_slots

    def count_jobs(self) -> int:
        """Return the number of slots that jobs hold. The caller must hold the admission lock."""
        return MAX_JOBS_PER_DEVICE - len(self.list_free_slots())

    @contextmanager
    def _lock(self, suffix: str) -> Iterator[None]:
        with ExitStack() as exit_stack:
            for gpu_index in self.gpu_indices:
                uuid = torch.cuda.get_device_properties(gpu_index).uuid
                lock_name = f"end2-lightning-gpu-{uuid}{suffix}"
                if sys.platform == "linux":
                    exit_stack.enter_context(_lock_abstract_socket(lock_name))
                else:
                    exit_stack.enter_context(self.lock_directory.lock(lock_name, wait=False))
            yield


@contextmanager
def _lock_abstract_socket(name: str) -> Iterator[None]:
    """Bind `name` in Linux's abstract socket namespace, without listening, or raise `Timeout` if it is in use.

    The lock is visible to all users, needs no file, and is released when its process dies. `filelock` cannot replace
    it, because it rejects a lock file that another user owns in a shared directory such as /tmp.
    """
    with socket.socket(socket.AF_UNIX) as lock_socket:
        try:
            lock_socket.bind(f"\0{name}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise Timeout(name) from error
            raise
        yield
