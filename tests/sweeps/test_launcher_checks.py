"""The launchers' resource requests and checks, with mock schedulers and without worker processes."""

import errno
import math
import os
import re
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from helpers import raises_user_error
from hydra.core.utils import JobReturn, JobStatus
from submitit.core.utils import UncompletedJobError

from end2_lightning.data.benchmarks import images
from end2_lightning.hydra_app.job import run_hydra_job
from end2_lightning.sweeps import launchers, slurm
from end2_lightning.sweeps.launchers import JobCompleted, JobFailed
from end2_lightning.sweeps.slurm import SubmititTask
from end2_lightning.training import gpu_allocation

pytestmark = pytest.mark.usefixtures("without_figures")

LOCAL_SWEEP = ["-m", "launcher=submitit_local"]
SLURM_SWEEP = ["-m", "launcher=slurm"]
RAY_SWEEP = ["-m", "launcher=ray"]
MOCK_SLURM_SCRIPTS = {
    # Appends each submitted script to sbatch.log. The job IDs start at 7.
    "sbatch": 'cat "$1" >> sbatch.log; echo Submitted batch job $((6 + $(grep -c "^#!" sbatch.log)))',
    # Appends a line to squeue.log. The first call fails, the second lists job 7, and later ones list no job.
    "squeue": "echo >> squeue.log; case $(($(wc -l < squeue.log))) in 1) exit 1;; 2) echo 7;; esac",
    "srun": "",
}


@pytest.fixture
def mock_slurm(workspace, monkeypatch):
    """Put `MOCK_SLURM_SCRIPTS` first on PATH."""
    bin_directory = workspace.directory / "bin"
    bin_directory.mkdir()
    for name, script in MOCK_SLURM_SCRIPTS.items():
        path = bin_directory / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{bin_directory}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "MAX_POLL_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(slurm, "RESULT_FILE_TIMEOUT_SECONDS", 0)


@pytest.fixture
def mock_ray(monkeypatch):
    """A mock of the `ray` package, with one node of two CPUs, on which every job fails."""
    ray = mock.MagicMock()
    ray.is_initialized.return_value = False
    ray.nodes.return_value = [{"Alive": True, "Resources": {"CPU": 2.0}}]
    ray.get.return_value = JobFailed("Killed.")
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    return ray


def patch_local_workers(run_job):
    """Make `LocalLauncher` call `run_job` for each job in this process."""

    def run_jobs(_launcher, jobs):
        return [run_job(job) for job in jobs]

    return mock.patch.object(slurm.LocalLauncher, "run_jobs", run_jobs)


def read_sbatch_option(workspace, option):
    """Return the integer value of `--option` in each submitted script, or None where it is absent."""
    scripts = (workspace.directory / "sbatch.log").read_text().split("#!")[1:]
    values = []
    for script in scripts:
        match = re.search(rf"--{option}=(\d+)", script)
        values.append(int(match[1]) if match else None)
    return values


@pytest.mark.usefixtures("mock_slurm")
def test_slurm_requests_resources_per_job_and_polls_queue(workspace):
    run = workspace.run_command(*SLURM_SWEEP, "trainer=gpu,ddp,cpu")
    assert read_sbatch_option(workspace, "gpus-per-node") == [1, 2, None]
    assert read_sbatch_option(workspace, "time") == [720] * 3
    assert read_sbatch_option(workspace, "cpus-per-task") == [4] * 3
    poll_count = len((workspace.directory / "squeue.log").read_text())
    assert poll_count == 3
    assert "3 of 3 jobs failed. It left no log" in run.stderr


@pytest.mark.usefixtures("mock_slurm")
def test_slurm_converts_devices_to_gpu_count(workspace):
    run = workspace.run_command(*SLURM_SWEEP, "trainer.devices=-1,auto,[0,1]")
    assert read_sbatch_option(workspace, "gpus-per-node") == [1, 2]
    assert "Submitted 2 jobs with 1 GPU each as Slurm job 7" in run.stdout


@pytest.mark.usefixtures("mock_slurm")
def test_slurm_raises_on_device_indices(workspace):
    run = workspace.run_command(*SLURM_SWEEP, "trainer.devices=[2,3]")
    assert "trainer.devices=2." in run.assert_user_error("invalid_device")


@pytest.mark.usefixtures("mock_slurm")
def test_slurm_raises_on_sbatch_error(workspace):
    sbatch_path = workspace.directory / "bin" / "sbatch"
    sbatch_path.write_text("#!/bin/sh\necho invalid partition >&2; exit 1\n")
    run = workspace.run_command(*SLURM_SWEEP)
    assert "invalid partition" in run.assert_user_error("scheduler_error")


def test_slurm_raises_on_missing_commands(workspace, monkeypatch):
    monkeypatch.setenv("PATH", str(workspace.directory))
    run = workspace.run_command(*SLURM_SWEEP)
    assert "sbatch" in run.assert_user_error("missing_dependency")


def test_local_submitit_job_claims_gpus(workspace):
    def run_job(job):
        with mock.patch(
            "end2_lightning.hydra_app.job.HydraConfig.get", return_value=job.config.hydra
        ):
            run_hydra_job(mock.MagicMock())
        return JobFailed("Killed.")

    def run_on_gpus(run_with_trainer, trainer_config, *_):
        run_with_trainer({**trainer_config, "devices": [5]})

    gpu_config = workspace.compose_config("trainer=gpu")
    with (
        patch_local_workers(run_job),
        mock.patch("end2_lightning.hydra_app.job._build_job_config", return_value=gpu_config),
        mock.patch.object(gpu_allocation, "run_on_gpus", run_on_gpus),
        mock.patch("end2_lightning.hydra_app.job._run_with_trackers") as run_with_trackers,
    ):
        workspace.run_command(*LOCAL_SWEEP, "trainer=gpu")
    job_config = run_with_trackers.call_args.args[0]
    assert job_config.trainer["devices"] == [5]


@pytest.mark.usefixtures("mock_ray")
def test_local_ray_raises_on_insufficient_resources(workspace):
    run = workspace.run_command(*RAY_SWEEP, "trainer=gpu")
    message = run.assert_user_error("insufficient_resources")
    assert "1 GPU" in message
    assert "more than 0" in message


def test_ray_requests_optional_gpus_only_if_cluster_has_any(workspace, mock_ray):
    # GPUs must be requested in `remote`. With `options`, Ray would reuse the worker after the job.
    workspace.run_command(*RAY_SWEEP, "trainer=ddp")
    assert mock_ray.remote.call_args.kwargs["num_gpus"] == 0

    mock_ray.nodes.return_value.append({"Alive": True, "Resources": {"CPU": 1.0, "GPU": 2.0}})
    workspace.run_command(*RAY_SWEEP, "trainer=ddp")
    assert mock_ray.remote.call_args.kwargs["num_gpus"] == 2


@pytest.mark.usefixtures("mock_ray")
def test_ray_cluster_warns_on_insufficient_resources(workspace, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "mock-cluster")
    run = workspace.run_command(*RAY_SWEEP, "threads=3")
    assert "the job waits" in run.stderr


def test_ray_raises_on_connection_error(workspace, mock_ray):
    mock_ray.init.side_effect = ConnectionError("No response")
    run = workspace.run_command(*RAY_SWEEP)
    assert "(No response). Check RAY_ADDRESS" in run.assert_user_error("scheduler_error")


def test_worker_rejects_job_with_other_version_or_file_system(workspace):
    local_directory = workspace.directory / "local-disk"
    local_directory.mkdir()
    input_path = workspace.directory / "auxiliary.npy"
    np.save(input_path, np.zeros((4, 2)))

    def run_job(job):
        def get_failure_reason(**changes):
            return replace(job, **changes).run("0").reason

        assert "Install 0.0 there" in get_failure_reason(version="0.0")
        assert "the working directory" in get_failure_reason(
            working_directory=local_directory / "absent"
        )
        assert "Put hydra.sweep.dir on" in get_failure_reason(sweep_directory=local_directory)
        assert "Put paths.cache on" in get_failure_reason(cache_directory=local_directory)
        input_path.unlink()
        return job.run("0")

    with patch_local_workers(run_job):
        run = workspace.run_command(*LOCAL_SWEEP, "auxiliary=file", "auxiliary.path=auxiliary.npy")
    assert f"cannot access the input {input_path}" in run.assert_user_error("jobs_failed")
    assert not list(local_directory.iterdir())


def test_submitit_task_restarts_after_sigterm_until_timeout():
    job = mock.Mock()

    def raise_timeout(*_):
        raise UncompletedJobError("timed-out too many times")

    def run_job(_job_id):
        signal.raise_signal(signal.SIGTERM)
        if job.run.call_count == 2:
            with raises_user_error("scheduler_timeout", match="timeout_min"):
                signal.raise_signal(signal.SIGUSR2)
        assert job.run.call_count <= 2
        failed_result = JobReturn(status=JobStatus.COMPLETED, _return_value=math.inf)
        return JobCompleted(failed_result, "node", ignores_locks=False)

    job.run.side_effect = run_job
    submitit_handlers = {signal.SIGTERM: lambda *_: None, signal.SIGUSR2: raise_timeout}
    with ExitStack() as stack:
        for signal_number, handler in submitit_handlers.items():
            previous_handler = signal.signal(signal_number, handler)
            stack.callback(signal.signal, signal_number, previous_handler)
        job_environment_class = stack.enter_context(mock.patch("submitit.JobEnvironment"))
        job_environment_class.return_value.USR_SIG = "USR2"
        SubmititTask(job, {})()
    assert job.run.call_count == 2


def test_launcher_warns_on_worker_that_ignores_locks(workspace):
    def run_job(job):
        seed = job.config.seed
        if seed == 1:
            # A copy of the lock file is unlocked, as on a file system without shared locks.
            cache_copy = shutil.copytree(job.cache_directory, workspace.directory / "copy")
            job = replace(job, cache_directory=cache_copy)
        result = JobReturn(status=JobStatus.COMPLETED)
        return JobCompleted(result, f"node{seed}", ignores_locks=job.can_acquire_lock())

    with patch_local_workers(run_job):
        run = workspace.run_command(*LOCAL_SWEEP, "seed=0,1")
    assert "not visible on node1, so" in run.stderr


def test_launcher_raises_on_file_system_without_locks(workspace):
    lock_error = OSError(errno.ENOLCK, "No locks available")
    with mock.patch.object(launchers, "FileLock", side_effect=lock_error):
        run = workspace.run_command(*LOCAL_SWEEP)
    assert "does not support locks" in run.assert_user_error()


def test_search_continues_after_killed_job(workspace):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1"]
    with patch_local_workers(lambda job: JobFailed("Killed.")):
        run = workspace.run_command(*LOCAL_SWEEP, *search, "model.lr=interval(0.01,0.1)")
    assert "2 of 2 jobs failed. Killed." in run.stderr


def test_concurrent_workers_download_dataset_once(tmp_path):
    barrier = threading.Barrier(2)
    downloaded_names = []

    def download_dataset(name, data_directory):
        downloaded_names.append(name)
        with suppress(threading.BrokenBarrierError):
            # The other worker can start a second download during this wait, unless a lock prevents it.
            barrier.wait(timeout=0.3)
        return {"x_train": np.arange(3)}

    def load_inputs(_worker_index):
        _, arrays = images.load_first_available(["mnist"], tmp_path, "")
        return arrays["x_train"].tolist()

    with (
        mock.patch.object(images, "_download_dataset", download_dataset),
        ThreadPoolExecutor(2) as executor,
    ):
        inputs_by_worker = list(executor.map(load_inputs, range(2)))
    assert downloaded_names == ["mnist"]
    assert inputs_by_worker == [[0, 1, 2]] * 2
