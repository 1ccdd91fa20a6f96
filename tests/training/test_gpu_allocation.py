"""`trainer.jobs_per_device`, on simulated GPUs. Threads replace the launcher's processes."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from fake_gpu import FakeGpu
from helpers import TINY
from job_hooks import wait_until
from omegaconf import ListConfig

from end2_lightning.cache.store import Cache
from end2_lightning.experiment import students
from end2_lightning.sweeps import plugins
from end2_lightning.training import gpu_allocation
from end2_lightning.training.gpu_allocation import run_on_gpus
from end2_lightning.utils.errors import UserError

GIGABYTE = 10**9
TIMEOUT_SECONDS = 30
# A job that is admitted starts well within this time.
BLOCKED_SECONDS = 0.3


class ControlledJob:
    """A job in a thread. Each attempt reports its GPUs, and then runs until `finish` is called."""

    def __init__(self, executor, cache, **trainer_config):
        self.started_devices = queue.Queue()
        self.outcomes = queue.Queue()
        trainer_config = {"accelerator": "cuda", **trainer_config}
        self.future = executor.submit(run_on_gpus, self.run_attempt, trainer_config, cache, "sweep")

    def run_attempt(self, trainer_config):
        self.started_devices.put(trainer_config["devices"])
        error = self.outcomes.get(timeout=TIMEOUT_SECONDS)
        if error is not None:
            raise error

    def wait_for_devices(self):
        return self.started_devices.get(timeout=TIMEOUT_SECONDS)

    def assert_waiting(self):
        with pytest.raises(queue.Empty):
            self.started_devices.get(timeout=BLOCKED_SECONDS)

    def finish(self):
        self.outcomes.put(None)
        self.future.result(timeout=TIMEOUT_SECONDS)


@pytest.fixture
def simulate_machine(tmp_path, monkeypatch):
    """Return a context that yields a `FakeGpu`, and a function that starts a `ControlledJob` on it."""
    monkeypatch.setattr(gpu_allocation, "RETRY_INTERVAL_SECONDS", 0.02)

    @contextmanager
    def simulate(**gpu_options):
        with FakeGpu(**gpu_options) as gpu, ThreadPoolExecutor(8) as executor, ExitStack() as stack:

            def start_job(cache_name="cache", **trainer_config):
                job = ControlledJob(executor, Cache(tmp_path / cache_name), **trainer_config)
                stack.callback(job.outcomes.put, None)
                return job

            yield gpu, start_job

    return simulate


def test_jobs_spread_over_gpus_up_to_the_limit(simulate_machine):
    with simulate_machine(count=2) as (_, start_job):
        jobs = []
        for expected_index in (0, 1, 0, 1):
            jobs.append(start_job(jobs_per_device=2))
            assert jobs[-1].wait_for_devices() == [expected_index]
        fifth_job = start_job(jobs_per_device=2)
        fifth_job.assert_waiting()
        jobs[1].finish()
        assert fifth_job.wait_for_devices() == [1]


def test_auto_limit_follows_the_measured_memory(simulate_machine):
    with simulate_machine(total_bytes=16 * GIGABYTE) as (gpu, start_job):
        jobs = [start_job() for _ in range(3)]
        for job in jobs:
            job.wait_for_devices()
        fourth_job = start_job()
        fourth_job.assert_waiting()

        gpu.peak_bytes = 7 * GIGABYTE  # Two such jobs fit.
        jobs[0].finish()
        fourth_job.assert_waiting()
        gpu.peak_bytes = GIGABYTE  # A smaller job does not raise the limit.
        jobs[1].finish()
        fourth_job.wait_for_devices()
        start_job().assert_waiting()


@pytest.mark.parametrize("message", ["CUDA out of memory.", "CUDNN_STATUS_INTERNAL_ERROR"])
def test_job_that_fails_on_shared_gpu_resumes_alone(simulate_machine, capsys, message):
    with simulate_machine() as (_, start_job):
        failing_job = start_job(jobs_per_device=2)
        other_job = start_job(jobs_per_device=2)
        failing_job.wait_for_devices()
        other_job.wait_for_devices()
        failing_job.outcomes.put(RuntimeError(message))
        wait_until(lambda: "Resuming" in capsys.readouterr().out)
        failing_job.assert_waiting()

        later_job = start_job(jobs_per_device=2)
        later_job.assert_waiting()
        other_job.finish()
        assert failing_job.wait_for_devices() == [0]
        later_job.assert_waiting()
        failing_job.finish()
        later_job.wait_for_devices()


@pytest.mark.parametrize(
    ("jobs_per_device", "error", "expected_attempt_count"),
    [
        (2, torch.OutOfMemoryError("CUDA out of memory."), 2),
        (1, torch.OutOfMemoryError("CUDA out of memory."), 1),
        (2, RuntimeError("shape mismatch"), 1),
        (2, UserError("The network needs 90 GB.", code="out_of_memory"), 1),
    ],
)
def test_persistent_error_is_raised(tmp_path, jobs_per_device, error, expected_attempt_count):
    run_job = mock.Mock(side_effect=error)
    trainer_config = {"accelerator": "cuda", "jobs_per_device": jobs_per_device}
    with FakeGpu(), pytest.raises(type(error)):
        run_on_gpus(run_job, trainer_config, Cache(tmp_path), "sweep")
    assert run_job.call_count == expected_attempt_count


def test_gpus_are_locked_by_uuid_across_caches(simulate_machine, monkeypatch):
    with simulate_machine(count=4) as (_, start_job):

        def start_exclusive_job(visible_devices, cache_name, device_count=1):
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
            job = start_job(cache_name, devices=device_count, jobs_per_device=1)
            return job.wait_for_devices()

        # The indices are positions in CUDA_VISIBLE_DEVICES.
        assert start_exclusive_job("1", "a") == [0]
        assert start_exclusive_job("0,1,2,3", "b", device_count=2) == [2, 3]
        assert start_exclusive_job("1,0", "c") == [1]
        assert start_job(devices=[0]).wait_for_devices() == [0]


@pytest.mark.parametrize(
    ("core_count", "host_gigabytes", "gpu_gigabytes", "devices", "jobs_per_device", "expected"),
    [
        (16, 128, 80, 1, "auto", 8),
        (16, 32, 80, 1, "auto", 4),
        (64, 512, 16, 1, "auto", 6),
        (2, 8, 80, 1, "auto", 2),
        (16, 128, 80, 2, "auto", 1),
        (16, 128, 80, ListConfig([1]), "auto", 1),
        (2, 8, 16, 1, 5, 10),
        (2, 8, 16, ListConfig([1]), 3, 3),
    ],
)
def test_worker_count_on_two_gpus(
    monkeypatch, core_count, host_gigabytes, gpu_gigabytes, devices, jobs_per_device, expected
):
    monkeypatch.setattr(plugins, "_count_cpu_cores", lambda: core_count)
    monkeypatch.setattr(plugins, "get_memory_limit", lambda: host_gigabytes * GIGABYTE)
    with FakeGpu(count=2, total_bytes=gpu_gigabytes * GIGABYTE):
        assert plugins.count_workers("cuda", devices, jobs_per_device) == expected


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["trainer=gpu", "trainer.jobs_per_device=2"], "unsupported_setting"),
        (["-m", "trainer=gpu", "trainer.jobs_per_device=2"], "unsupported_setting"),
        (["-m", "launcher=joblib", "trainer.jobs_per_device=2"], "unsupported_setting"),
        (["-m", "launcher=joblib", "trainer=gpu", "trainer.jobs_per_device=0"], "invalid_value"),
    ],
)
def test_ineffective_jobs_per_device_is_refused(workspace, arguments, code):
    assert "trainer.jobs_per_device" in workspace.run_command(*arguments).assert_user_error(code)


@pytest.mark.usefixtures("tables_only", "short_detector_training")
def test_sweep_job_resumes_from_cache_after_out_of_memory_error(workspace, monkeypatch):
    train_models = students.train_models
    errors = [torch.OutOfMemoryError("CUDA out of memory.")]

    def fail_once(*arguments, **options):
        if errors:
            raise errors.pop()
        return train_models(*arguments, **options)

    monkeypatch.setattr(students, "train_models", fail_once)
    # With one worker, joblib runs the job in this process.
    launcher = ["-m", "launcher=joblib", "hydra.launcher.n_jobs=1", "trainer=gpu"]
    small_run = [*TINY, "net.width=8", "ensemble.epochs=1", "model.epochs=1", "auxiliary.size=60"]
    with FakeGpu():
        run = workspace.run_command(*launcher, *small_run, "control=false")
    assert run.exit_code == 0, run.stderr
    assert errors == []
    assert run.trained_counts == (3, 1)
