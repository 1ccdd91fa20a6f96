"""A process pool that DDP reuses across fits. Lightning's `ddp_spawn` would start new processes for each fit."""

import multiprocessing
import os
import pickle
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch

from end2_lightning.utils import console
from end2_lightning.utils.errors import UserError

# By shell convention, a process that a signal terminates exits with 128 plus the signal number.
SIGINT_EXIT_CODE = 128 + signal.SIGINT


class _Request(NamedTuple):
    """One function call, as it is sent to every worker.

    Attributes:
        shared_arguments: The leading arguments, or None to reuse those of the previous request. The pipe moves their
            tensors to shared memory.
        pickled_call: The function and its remaining arguments. Plain pickling gives each worker a private copy.
    """

    shared_arguments: tuple[object, ...] | None
    pickled_call: bytes


class ProcessPool:
    """Worker processes that all run the same function, one per DDP rank. A pickled copy of the pool has no workers."""

    def __init__(self) -> None:
        # The workers in rank order, keyed by the parent's end of each worker's pipe.
        self._workers: dict[Any, BaseProcess] = {}
        self._shared_arguments: tuple[object, ...] | None = None
        self._nesting_depth = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @contextmanager
    def keep_alive(self) -> Iterator[None]:
        """Reuse the workers for every call of `run_on_all_ranks`, until the outermost such context exits."""
        self._nesting_depth += 1
        try:
            yield
        finally:
            self._nesting_depth -= 1
            if self._nesting_depth == 0:
                self._stop_workers()

    def run_on_all_ranks[Result](
        self,
        process_count: int,
        function: Callable[..., Result],
        shared_arguments: tuple[object, ...],
        *arguments: object,
    ) -> Result:
        """Call `function(*shared_arguments, *arguments)` in every worker.

        Args:
            process_count: The number of workers to start, if none are running.
            function: A picklable function.
            shared_arguments: Arguments whose tensors are placed in shared memory. They are not sent again if this is
                the same tuple object as in the previous call.
            *arguments: Arguments of which each worker receives a copy.

        Returns:
            The result of rank 0.
        """
        with self.keep_alive():
            if not self._workers:
                self._workers = _start_workers(process_count)
            try:
                is_already_sent = shared_arguments is self._shared_arguments
                request = _Request(
                    shared_arguments=None if is_already_sent else shared_arguments,
                    pickled_call=pickle.dumps((function, arguments)),
                )
                self._broadcast_request(request)
                self._shared_arguments = shared_arguments
                with console.hide_progress():  # Rank 0 draws the progress bar.
                    return self._receive_result()
            except BaseException:
                # The other ranks would block forever in a collective operation with the one that failed.
                for process in self._workers.values():
                    process.kill()
                self._stop_workers()
                raise

    def _broadcast_request(self, request: _Request | None) -> None:
        for pipe in self._workers:
            with suppress(ConnectionError):  # `_receive_result` reports a dead worker.
                pipe.send(request)

    def _receive_result(self) -> Any:
        """Wait for every worker, and return the result of rank 0. Raise the first error that any worker reports."""
        results = {}
        pending_pipes = list(self._workers)
        while pending_pipes:
            pipe: Any = wait(pending_pipes)[0]
            pending_pipes.remove(pipe)
            try:
                result = pickle.loads(pipe.recv_bytes())
            except (EOFError, ConnectionError):
                raise _create_exit_error(self._workers[pipe]) from None
            if isinstance(result, Exception):
                raise result
            results[pipe] = result
        rank_zero_pipe = next(iter(self._workers))
        return results[rank_zero_pipe]

    def _stop_workers(self) -> None:
        self._broadcast_request(None)
        for pipe, process in self._workers.items():
            process.join()
            pipe.close()
        self._workers = {}
        self._shared_arguments = None


def _start_workers(process_count: int) -> dict[Any, BaseProcess]:
    """Start `process_count` workers, and return each under the parent's end of its pipe."""
    from pytorch_lightning.plugins.environments import LightningEnvironment

    pipes = [multiprocessing.Pipe() for _ in range(process_count)]
    parent_pipes, child_pipes = zip(*pipes, strict=True)
    port = LightningEnvironment().main_port
    thread_count = max(1, torch.get_num_threads() // process_count)

    # Child processes inherit the start method, and fail with that of a joblib worker.
    previous_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        arguments = (child_pipes, port, thread_count)
        context = torch.multiprocessing.start_processes(
            _serve_requests, arguments, process_count, join=False
        )
    finally:
        multiprocessing.set_start_method(previous_method, force=True)
    for pipe in child_pipes:
        pipe.close()
    return dict(zip(parent_pipes, context.processes, strict=True))


def _create_exit_error(process: BaseProcess) -> BaseException:
    """Return the exception for a worker that exited without a result."""
    process.join()
    was_interrupted = process.exitcode in (0, SIGINT_EXIT_CODE)
    if was_interrupted:
        return KeyboardInterrupt()
    return UserError(
        f"A DDP process died with status {process.exitcode}. Status -9 usually means that the system ran out of "
        "memory, so lower trainer.devices or the batch size. The same command resumes.",
        code="worker_killed",
    )


def _serve_requests(rank: int, pipes: list[Connection], port: int, thread_count: int) -> None:
    """Run each request from `pipes[rank]`, until None arrives or the pipe closes. This is a worker's main function."""
    # With these variables set, Lightning joins the existing processes instead of starting new ones.
    os.environ["LOCAL_RANK"] = str(rank)
    os.environ["MASTER_PORT"] = str(port)
    torch.set_num_threads(thread_count)
    # The parent detects a worker's death only if no other process holds that worker's end of the pipe.
    for other_rank, other_pipe in enumerate(pipes):
        if other_rank != rank:
            other_pipe.close()

    pipe = pipes[rank]
    shared_arguments: tuple[object, ...] = ()
    with suppress(EOFError, ConnectionError):
        while True:
            request = pipe.recv()
            if request is None:
                return
            if request.shared_arguments is not None:
                shared_arguments = request.shared_arguments
            response = pickle.dumps(_run_call(request.pickled_call, shared_arguments, rank))
            pipe.send_bytes(response)


def _run_call(pickled_call: bytes, shared_arguments: tuple[object, ...], rank: int) -> object:
    """Run `pickled_call`, and return its exception or its result. The result is None except on rank 0."""
    try:
        function, arguments = pickle.loads(pickled_call)
        result = function(*shared_arguments, *arguments)
    except (UserError, OSError) as error:
        return error
    except Exception:
        return RuntimeError(f"In process {rank} of DDP:\n{traceback.format_exc()}")
    return result if rank == 0 else None
