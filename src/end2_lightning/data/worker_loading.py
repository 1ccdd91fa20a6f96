"""Read batches in DataLoader workers, with the same results and the same error messages as in the main process."""

import gc
import multiprocessing
import os
import random
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from end2_lightning.utils.errors import UserError
from end2_lightning.utils.heap import trim_heap_periodically

#: Each pass over a source starts new workers. A forked one starts in milliseconds, and a spawned one in seconds.
CAN_FORK = sys.platform == "linux"
SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
#: The batches that each worker prefetches, plus one that the main process may still hold.
SHARED_BATCHES_PER_WORKER = 3
MAX_DEFAULT_WORKER_COUNT = 8


class ErrorForwardingLoader(DataLoader[Any]):
    """Raises a `UserError` that a worker returns as its batch.

    If the worker raised it, torch would replace its message with a traceback, and drop its code.
    """

    def __iter__(self) -> Any:
        return map(_raise_if_error, super().__iter__())


def _raise_if_error[Batch](batch: Batch | UserError) -> Batch:
    if isinstance(batch, UserError):
        raise batch
    return batch


def read_items_or_error(dataset: Any, indices: Sequence[int]) -> list[Any] | UserError:
    """Return the items of `dataset` at `indices`, or the `UserError` of one of them. It implements `__getitems__`."""
    try:
        return [dataset[index] for index in indices]
    except UserError as error:
        return error


def collate_unless_error(collate: Callable[[Any], Any], items: list[Any] | UserError) -> Any:
    """Return `collate(items)` for the result `items` of `read_items_or_error`, or any `UserError` of either."""
    try:
        return collate(_raise_if_error(items))
    except UserError as error:
        return error


@contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the CPU generators of torch, NumPy and Python with the 32-bit `seed`, and restore them after the block."""
    with ExitStack() as exit_stack:
        exit_stack.callback(torch.set_rng_state, torch.get_rng_state())
        exit_stack.callback(np.random.set_state, np.random.get_state())
        exit_stack.callback(random.setstate, random.getstate())
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        yield


def get_default_worker_count() -> int:
    """Return a worker for each of torch's threads, or 0 if there is one thread or workers are slow to start."""
    thread_count = torch.get_num_threads()
    if thread_count == 1 or not CAN_FORK:
        return 0
    return min(thread_count, MAX_DEFAULT_WORKER_COUNT)


def limit_worker_count(worker_count: int, batch_bytes: int) -> int:
    """Return at most `worker_count`, so that batches of `batch_bytes` fit in shared memory. Docker has only 64 MB."""
    if not SHARED_MEMORY_DIRECTORY.is_dir():
        return worker_count
    free_bytes = shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free
    return min(worker_count, free_bytes // (SHARED_BATCHES_PER_WORKER * batch_bytes))


def map_in_workers[Argument, Result](
    function: Callable[[Argument], Result], arguments: Sequence[Argument], worker_count: int
) -> Iterator[Result]:
    """Return `map(function, arguments)`, prefetched by `worker_count` processes, or by none if that is 0."""
    if worker_count == 0:
        return map(function, arguments)
    loader = ErrorForwardingLoader(
        _FunctionDataset(function, arguments),
        batch_size=None,
        num_workers=worker_count,
        collate_fn=_return_unchanged,
        worker_init_fn=_initialize_worker,
        multiprocessing_context="fork" if CAN_FORK else None,
        generator=torch.Generator(),  # so that the loader does not advance the global generator
    )
    return map(_trim_heap, loader)


def _trim_heap[Result](result: Result) -> Result:
    trim_heap_periodically()
    return result


@dataclass(frozen=True)
class _FunctionDataset(Dataset[Any]):
    """Item i is `function(arguments[i])`, or the `UserError` that this raises."""

    function: Callable[[Any], Any]
    arguments: Sequence[Any]

    def __len__(self) -> int:
        return len(self.arguments)

    def __getitem__(self, index: int) -> Any:
        try:
            return self.function(self.arguments[index])
        except UserError as error:
            return error


def _return_unchanged[Value](value: Value) -> Value:
    return value


def _initialize_worker(worker_index: int) -> None:
    # Otherwise a forked worker's garbage collector would copy its parent's pages, and free its CUDA tensors.
    gc.freeze()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End this worker if its parent is killed. It would block on a full pipe, and keep the cache locks it inherited."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
