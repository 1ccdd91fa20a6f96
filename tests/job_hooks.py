"""Hydra callbacks that kill, preempt, pause or synchronize a sweep's jobs in their workers.

`sweep_helpers.install_hooks` copies this file into the workspace, where the workers can import it.
"""

import json
import os
import signal
import time
from functools import partial
from pathlib import Path

from hydra.experimental.callback import Callback

POLL_INTERVAL_SECONDS = 0.05


def wait_until(condition, timeout_seconds=200):
    """Call `condition` until it returns a true value, and fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, (
            f"The condition was still false after {timeout_seconds} seconds."
        )
        time.sleep(POLL_INTERVAL_SECONDS)


def create_marker(file_name):
    """Create the file `file_name`, and return whether it is new. Unlike a variable, it survives a job's restart."""
    try:
        Path(file_name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def add_method_hook(cls, method_name, hook):
    """Make each call of `cls.method_name` first call `hook` with the same positional arguments."""
    original_method = getattr(cls, method_name)

    def call_with_hook(*args, **kwargs):
        hook(*args)
        return original_method(*args, **kwargs)

    setattr(cls, method_name, call_with_hook)


def add_student_epoch_hook(hook):
    """Call `hook` with the number of finished epochs before each student epoch, and checkpoint every epoch."""
    from end2_lightning.training import checkpoints

    def call_for_student(recorder, trainer, _module):
        if recorder.role == "student":
            hook(trainer.current_epoch)

    checkpoints.MIN_CHECKPOINT_INTERVAL_SECONDS = 0
    add_method_hook(checkpoints.EpochRecorder, "on_train_epoch_start", call_for_student)


def is_job_finished(record_path):
    if not record_path.exists():
        return False
    record = json.loads(record_path.read_text())
    return not record["failure"]


class JobHook(Callback):
    """Calls `start_job` at the start of each job in `job_indices`."""

    def __init__(self, job_indices):
        self.job_indices = list(job_indices)

    def on_job_start(self, config, **kwargs):
        if config.hydra.job.num in self.job_indices:
            self.start_job(config.hydra)

    def start_job(self, hydra_config):
        raise NotImplementedError


class Kill(JobHook):
    """Kills the job's process."""

    def start_job(self, hydra_config):
        os.kill(os.getpid(), signal.SIGKILL)


class KillAfterPreviousJobs(Kill):
    """Kills the job's process when all the jobs with lower indices have finished."""

    def start_job(self, hydra_config):
        for job_index in range(hydra_config.job.num):
            record_path = Path(hydra_config.sweep.dir, str(job_index), "job.json")
            wait_until(partial(is_job_finished, record_path))
        super().start_job(hydra_config)


class Preempt(JobHook):
    """Sends Slurm's preemption signals one epoch apart, and writes CUDA_VISIBLE_DEVICES to `visible-gpus`."""

    def start_job(self, hydra_config):
        signals_by_epoch = {1: signal.SIGTERM, 2: signal.SIGUSR2}

        def send_signal(epoch):
            if epoch > 0 and create_marker(f"signalled-{epoch}"):
                os.kill(os.getpid(), signals_by_epoch[epoch])

        Path("visible-gpus").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        add_student_epoch_hook(send_signal)


class Pause(JobHook):
    """Between epochs, writes the scheduler's job ID to `paused-<job>-<epoch>`, and waits until that file is deleted."""

    def start_job(self, hydra_config):
        def pause_job(epoch):
            path = Path(f"paused-{hydra_config.job.num}-{epoch}")
            if epoch > 0 and create_marker(f"was-{path}"):
                path.write_text(hydra_config.job.id)
                wait_until(lambda: not path.exists())

        add_student_epoch_hook(pause_job)


class Barrier(JobHook):
    """Makes two workers wait for each other before they train members, and before they compute teacher outputs."""

    def start_job(self, hydra_config):
        from end2_lightning.teachers.deep_ensemble import DeepEnsembleTeacher
        from end2_lightning.training.checkpoints import EpochRecorder

        def count_workers(stage):
            return len(list(Path().glob(f"{stage}-*")))

        def wait_for_other_worker(stage):
            if create_marker(f"{stage}-{os.getpid()}"):
                wait_until(lambda: count_workers(stage) == 2)

        add_method_hook(
            EpochRecorder, "on_train_start", lambda *_: wait_for_other_worker("training")
        )
        add_method_hook(DeepEnsembleTeacher, "label", lambda *_: wait_for_other_worker("labeling"))
