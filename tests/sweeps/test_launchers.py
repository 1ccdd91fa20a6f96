"""Sweeps with real worker processes: joblib, submitit, Ray and DDP. test_slurm.py tests a real Slurm cluster."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, TINY_IMAGES, Workspace
from job_hooks import wait_until
from sweep_helpers import SWEEP, assert_failures_reported, assert_same_results, install_hooks

from end2_lightning.cache.store import read_entry
from end2_lightning.training.distributed import ProcessPool


@pytest.fixture(scope="module")
def sequential_run(tmp_path_factory, without_figures):
    """`SWEEP` without a launcher."""
    workspace = Workspace(tmp_path_factory.mktemp("sequential"))
    return workspace.run_command(*SWEEP)


@pytest.fixture
def ray_cluster(workspace, loopback_only):
    """Start a Ray cluster with two workers in another directory, and yield the environment that joins it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as head_socket,
        socket.create_server(("127.0.0.1", 0)) as client_socket,
    ):
        head_port = head_socket.getsockname()[1]
        client_port = client_socket.getsockname()[1]
    cluster_directory = workspace.directory / "cluster"
    cluster_directory.mkdir()
    log_path = cluster_directory / "ray.log"
    command = [
        sys.executable,
        "-u",
        "-m",
        "ray.scripts.scripts",
        "start",
        "--head",
        "--block",
        f"--port={head_port}",
        "--node-ip-address=127.0.0.1",
        "--num-cpus=2",
        "--object-store-memory=80000000",
        "--include-dashboard=false",
        f"--ray-client-server-port={client_port}",
        "--dashboard-agent-listen-port=0",
    ]
    head_environment = dict(loopback_only)
    del head_environment["RAY_ADDRESS"]
    with log_path.open("w") as log_file:
        head_process = subprocess.Popen(
            command,
            cwd=cluster_directory,
            env=head_environment,
            stdout=log_file,
            stderr=log_file,
            process_group=0,
        )
    try:
        wait_until(
            lambda: "Ray runtime started" in log_path.read_text() or head_process.poll() is not None
        )
        assert head_process.poll() is None, log_path.read_text()
        yield loopback_only | {"RAY_ADDRESS": f"127.0.0.1:{head_port}"}
    finally:
        with suppress(ProcessLookupError):
            os.killpg(head_process.pid, signal.SIGKILL)
        head_process.wait()


def read_hardware(job_directory):
    return json.loads((job_directory / "run.json").read_text())["hardware"]


def test_joblib_reports_finished_jobs_after_worker_is_killed(workspace, forks, sequential_run):
    hooks = install_hooks(workspace, KillAfterPreviousJobs=[2])
    run = forks.run(
        workspace,
        *SWEEP,
        "ensemble.size=51,53,2",
        "launcher=joblib",
        "hydra.launcher.n_jobs=2",
        *hooks,
    )
    assert_failures_reported(run, "Job 2: It has not started")
    assert "A worker was killed" in run.stderr
    assert "1 of 3 jobs failed" in run.stderr
    assert run.trained_counts == (53, 4)
    assert_same_results(run, sequential_run)


def test_submitit_requeues_preempted_job_and_reports_killed_job(workspace, forks, sequential_run):
    hooks = install_hooks(workspace, Kill=[0], Preempt=[1])
    overrides = ["ensemble.size=2,51,53", "launcher=submitit_local", *hooks]
    environment = workspace.get_environment() | {"CUDA_VISIBLE_DEVICES": "3,5"}
    run = forks.run(workspace, *SWEEP, *overrides, environment=environment)

    assert_failures_reported(run, "Job 0 (ensemble.size=2): It was cancelled or killed")
    assert (workspace.directory / "visible-gpus").read_text() == "3,5"
    job_log = (run.directory / "1" / "job.log").read_text()
    assert "Resuming 2 students after epoch 1 of 3" in job_log
    assert "Resuming 2 students after epoch 2 of 3" in job_log
    submitit_logs = [path.read_text() for path in run.directory.glob(".submitit/*/*.out")]
    assert sum("Requeued job" in log for log in submitit_logs) == 1
    assert run.trained_counts == (53, 4)
    assert_same_results(run, sequential_run)


@pytest.mark.slow
def test_ray_workers_divide_training_and_teacher_outputs(workspace, ray_cluster, sequential_run):
    run = workspace.run_subprocess(
        *SWEEP,
        "ensemble.size=2,51,53",
        "hydra.sweep.dir=relative",
        *install_hooks(workspace, Kill=[0], Barrier=[1, 2]),
        "launcher=ray",
        "+hydra.launcher.ray.remote.max_retries=0",
        environment=ray_cluster,
    )
    run.directory = workspace.directory / "relative"
    assert_failures_reported(run, "Job 0 (ensemble.size=2): It was cancelled or killed")
    assert run.trained_counts == (53, 4)
    assert_same_results(run, sequential_run)
    for namespace in ("members", "outputs"):
        entry_paths = workspace.directory.glob(f"cache/v1/{namespace}/*/*.safetensors")
        process_ids = {read_entry(path).metadata["process"] for path in entry_paths}
        assert len(process_ids) == 2
    assert not list(workspace.directory.rglob(".shared-*"))


def test_ddp_matches_single_process_at_equal_global_batch_size(workspace, forks):
    # An odd batch size is divided unequally. Gradient clipping must follow the sum over the processes.
    overrides = [
        *TINY,
        "data.train_size=243",
        "data.test_size=499",
        "ensemble.batch_size=81",
        "ensemble.clip=0.1",
        "repeats=2",
    ]
    single_run = workspace.run_command(*overrides, "paths.cache=single")

    slurm_variables = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "sweep", "SLURM_PROCID": "0"}
    environment = workspace.get_environment() | slurm_variables
    ddp_overrides = [
        "trainer=ddp",
        "trainer.accelerator=cpu",
        "launcher=joblib",
        "hydra.launcher.n_jobs=2",
    ]
    ddp_run = forks.run(workspace, "-m", *overrides, *ddp_overrides, environment=environment)
    assert ddp_run.exit_code == 0
    assert ddp_run.filtered_stderr == ""
    assert ddp_run.trained_counts == (3, 2)

    job_directory = ddp_run.directory / "0"
    assert read_hardware(job_directory)["processes"] == 2
    assert len(np.load(job_directory / "predictions.npz")["student_test_mean"]) == 499
    columns = ["error", "nll", "total_mae"]
    pd.testing.assert_frame_equal(ddp_run.results[columns], single_run.results[columns], atol=1e-4)
    single_curves = pd.read_csv(single_run.directory / "curves.csv")
    ddp_curves = pd.read_csv(job_directory / "curves.csv")
    pd.testing.assert_frame_equal(single_curves, ddp_curves, atol=1e-4)


@pytest.mark.parametrize("start_method", [None, "forkserver"])
def test_process_pool_restores_start_method(monkeypatch, request, start_method):
    def raise_with_start_method(*args, **kwargs):
        raise OSError(multiprocessing.get_start_method())

    previous_method = multiprocessing.get_start_method(allow_none=True)
    request.addfinalizer(lambda: multiprocessing.set_start_method(previous_method, force=True))
    multiprocessing.set_start_method(start_method, force=True)
    monkeypatch.setattr(torch.multiprocessing, "start_processes", raise_with_start_method)
    with pytest.raises(OSError, match=r"^spawn$"):
        ProcessPool().run_on_all_ranks(2, print, ())
    assert multiprocessing.get_start_method(allow_none=True) == start_method


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_gpu_trainer_raises_without_gpu(workspace):
    assert "trainer=cpu" in workspace.run_command("trainer=gpu").assert_user_error()


@pytest.mark.gpu
def test_gpu_results_match_cpu_results(workspace):
    cpu_run = workspace.run_command(*TINY, "trainer=cpu", "paths.cache=cpu")
    gpu_run = workspace.run_command(*TINY, "trainer=gpu", "paths.cache=gpu")
    pd.testing.assert_series_equal(gpu_run.results["nll"], cpu_run.results["nll"], atol=1e-2)


@pytest.mark.gpu
def test_gpu_workers_train_convnets_in_mixed_precision(workspace, image_sets):
    run = workspace.run_subprocess(
        "-m",
        "data=cifar10",
        *TINY_IMAGES,
        "model=end2,end2_matched",
        "trainer=gpu",
        "launcher=joblib",
    )
    assert run.exit_code == 0
    assert run.trained_counts == (2, 2)
    assert not run.results["diverged"].any()
    assert "gpu" in read_hardware(run.directory / "0")
