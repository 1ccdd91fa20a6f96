"""Concurrent workers share the teacher's outputs, and a DDP run reuses its processes."""

import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier
from unittest import mock

import pytest
import torch
from helpers import TINY, TINY_IMAGES

from end2_lightning.cache.store import read_entry
from end2_lightning.experiment.evaluation import evaluate_ensemble
from end2_lightning.training.distributed import ProcessPool
from end2_lightning.utils.errors import UserError


def compute_transfer_outputs(plan):
    plan.ensemble.get_transfer_outputs(1)


def compute_evaluation_outputs(plan):
    evaluate_ensemble(
        plan.splits[0], plan.config.evaluation, plan.resources.cache, with_folds=False
    )


@pytest.mark.parametrize("run_stage", [compute_transfer_outputs, compute_evaluation_outputs])
def test_two_workers_compute_outputs_concurrently_without_duplicates(shared_workspace, run_stage):
    plans = [
        shared_workspace.prepare_trained_experiment(*TINY, "ensemble.size=2") for _ in range(2)
    ]
    barrier = Barrier(2, timeout=20)  # times out unless both workers compute at the same time
    calls = []

    def run_worker(plan):
        (teacher,) = plan.ensemble.teachers
        compute_source_outputs = teacher.compute_source_outputs

        def compute_after_barrier(member_index, source, augmentation_params):
            barrier.wait()
            calls.append((member_index, str(source.fingerprint())))
            return compute_source_outputs(member_index, source, augmentation_params)

        teacher.compute_source_outputs = compute_after_barrier
        run_stage(plan)

    with ThreadPoolExecutor(2) as executor:
        list(executor.map(run_worker, plans))

    assert len(calls) >= 4
    assert len(set(calls)) == len(calls)
    entry_path = next(shared_workspace.directory.rglob("outputs/*/*.safetensors"))
    assert read_entry(entry_path).metadata["process"].endswith(f":{os.getpid()}")


@pytest.fixture
def start_processes(monkeypatch):
    """A spy on torch's `start_processes` that forks, which avoids the imports. The launcher tests cover spawning.

    Its `get_live_processes` returns the child processes that were started during the test and are still alive.
    """
    if torch.cuda.is_available() or sys.platform != "linux":
        pytest.skip("forking is not safe here")
    spy = mock.Mock(side_effect=partial(torch.multiprocessing.start_processes, start_method="fork"))
    existing_children = set(multiprocessing.active_children())
    spy.get_live_processes = lambda: set(multiprocessing.active_children()) - existing_children
    monkeypatch.setattr(torch.multiprocessing, "start_processes", spy)
    monkeypatch.setattr(multiprocessing, "set_start_method", mock.Mock())
    return spy


@pytest.mark.usefixtures("image_sets", "without_figures")
def test_ddp_starts_processes_once_per_run(workspace, start_processes):
    overrides = [
        "data=cifar10",
        *TINY_IMAGES,
        "data.train_size=60",
        "net.widths=[4]",
        "trainer.precision=32",
    ]

    run = workspace.run_command(*overrides, "trainer=ddp")

    assert run.exit_code == 0, run.stderr
    assert run.trained_counts == (2, 1)
    assert start_processes.call_count == 1
    assert run.get_method_rows("individual")["nll"].nunique() == 2
    assert not start_processes.get_live_processes()


def fail_on_second_rank(failure):
    """Block on rank 0. On rank 1, raise `failure`, or send it as a signal if it is an integer."""
    if os.environ["LOCAL_RANK"] == "0":
        signal.pause()
    if isinstance(failure, int):
        os.kill(os.getpid(), failure)
    raise failure


@pytest.mark.parametrize(
    ("failure", "expected_type", "expected_pattern"),
    [
        (UserError("Too wide."), UserError, "^Too wide.$"),
        (
            torch.OutOfMemoryError("CUDA out of memory"),
            RuntimeError,
            "(?s)process 1.*CUDA out of memory",
        ),
        (9, UserError, "status -9"),
        (KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_failure_on_one_rank_terminates_all_ranks(
    start_processes, failure, expected_type, expected_pattern
):
    with pytest.raises(expected_type, match=expected_pattern):
        ProcessPool().run_on_all_ranks(2, fail_on_second_rank, (failure,))
    assert not start_processes.get_live_processes()
