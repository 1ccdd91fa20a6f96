"""Run a sweep's jobs through submitit, on Slurm or on this machine. Submitit is optional, so it is imported on use.

Slurm sends SIGTERM when it preempts a job, and SIGUSR2 before the time limit or the end of the preemption grace period.
Submitit ignores the first. At the second it requeues the job and exits.
"""

import io
import math
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

from end2_lightning.sweeps.launchers import (
    JobCompleted,
    JobFailed,
    JobOutcome,
    RemoteJob,
    RemoteLauncher,
    check_device_indices,
)
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError

if TYPE_CHECKING:
    from submitit import Job
    from submitit.helpers import DelayedSubmission

#: The options that submitit has for every scheduler. Any other takes the scheduler's name as a prefix.
COMMON_OPTIONS = (
    "name",
    "timeout_min",
    "mem_gb",
    "nodes",
    "cpus_per_task",
    "gpus_per_node",
    "tasks_per_node",
    "stderr_to_stdout",
)
SLURM_COMMANDS = ("sbatch", "srun", "squeue")
DEFAULT_MAX_REQUEUES = 3
MIN_POLL_INTERVAL_SECONDS = 1
MAX_POLL_INTERVAL_SECONDS = 30
#: The poll interval grows by one second each time that this period elapses.
POLL_BACKOFF_SECONDS = 20
#: A network file system may show a job's result file this long after the job has ended.
RESULT_FILE_TIMEOUT_SECONDS = 15
#: Surrounds the job's traceback in submitit's error message.
TRACEBACK_SEPARATOR = "-" * 22

#: Environment variables to set in a job's process. None removes a variable.
type EnvironmentChanges = dict[str, str | None]


class LocalLauncher(RemoteLauncher):
    """The launcher of `launcher=submitit_local`, which starts all the jobs concurrently on this machine."""

    def run_jobs(self, jobs: list[RemoteJob]) -> list[JobOutcome]:
        submissions: dict[RemoteJob, Job] = {}
        for group in _group_by_resources(jobs):
            environment: EnvironmentChanges = {}
            # Submitit hides all GPUs from a job that requests none, but these jobs lock theirs at run time.
            if not group[0].launcher_config.get("gpus_per_node"):
                environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES")
            submissions |= _submit_array(group, "local", environment)
        for submission in submissions.values():
            submission.wait()
        return [_read_outcome(submissions[job]) for job in jobs]


class SlurmLauncher(RemoteLauncher):
    """The launcher of `launcher=slurm`, which submits a job array for each distinct resource request."""

    def run_jobs(self, jobs: list[RemoteJob]) -> list[JobOutcome]:
        check_device_indices(jobs, "Slurm")
        _check_slurm_commands()
        submissions: dict[RemoteJob, Job] = {}
        for group in _group_by_resources(jobs):
            submissions |= _submit_to_slurm(group)
        _wait_for_queue(jobs[0], list(submissions.values()))
        _wait_for_result_files(list(submissions.values()))
        return [_read_outcome(submissions[job]) for job in jobs]


def _check_slurm_commands() -> None:
    for command in SLURM_COMMANDS:
        if not shutil.which(command):
            raise UserError(
                f"launcher=slurm requires Slurm's {command} command, which is not on PATH. "
                "Run this on the cluster's login node, or use launcher=joblib.",
                code="missing_dependency",
            )


def _group_by_resources(jobs: list[RemoteJob]) -> list[list[RemoteJob]]:
    groups: dict[str, list[RemoteJob]] = {}
    for job in jobs:
        groups.setdefault(repr(job.launcher_config), []).append(job)
    return list(groups.values())


def _submit_array(
    jobs: list[RemoteJob], scheduler: str, environment: EnvironmentChanges
) -> dict[RemoteJob, Job]:
    """Submit `jobs`, which must have equal launcher configs, as one job array, and return submitit's handles."""
    from submitit import AutoExecutor

    options = jobs[0].launcher_config
    log_directory = options.pop("submitit_folder")
    max_requeues = options.pop("max_num_timeout", DEFAULT_MAX_REQUEUES)
    if not options.get("gpus_per_node"):  # a cluster without GPUs rejects even a request for 0
        options.pop("gpus_per_node", None)

    parameters = {}
    for key, value in options.items():
        parameter_name = key if key in COMMON_OPTIONS else f"{scheduler}_{key}"
        parameters[parameter_name] = value
    executor = AutoExecutor(
        log_directory, scheduler, **{f"{scheduler}_max_num_timeout": max_requeues}
    )
    executor.update_parameters(**parameters)

    tasks = [SubmititTask(job, environment) for job in jobs]
    submissions = executor.submit_array(tasks)
    return dict(zip(jobs, submissions, strict=True))


def _submit_to_slurm(jobs: list[RemoteJob]) -> dict[RemoteJob, Job]:
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    try:
        # Submitit both prints and raises an error of sbatch.
        with redirect_stderr(io.StringIO()) as captured_stderr:
            submissions = _submit_array(jobs, "slurm", {})
    except (FailedJobError, FailedSubmissionError) as error:
        reason = " ".join(str(error).split())
        raise UserError(
            f"Slurm rejected the jobs ({reason}). Check hydra.launcher.partition and the "
            "other hydra.launcher keys; for a cluster without GPUs, add trainer=cpu.",
            code="scheduler_error",
        ) from error
    sys.stderr.write(captured_stderr.getvalue())

    gpu_count = jobs[0].launcher_config.get("gpus_per_node", 0)
    gpu_count_text = console.format_count(gpu_count, "GPU")
    job_count_text = console.format_count(len(jobs), "job")
    array_id = _get_array_id(submissions[jobs[0]])
    console.print_message(
        f"Submitted {job_count_text} with {gpu_count_text} each as Slurm job {array_id}"
    )
    return submissions


def _wait_for_queue(first_job: RemoteJob, submissions: list[Job]) -> None:
    """Poll squeue until none of the `submissions` is in it.

    Submitit's `wait` treats a suspended job as failed, and detects a killed one only with Slurm's accounting.
    """
    array_ids = {_get_array_id(submission) for submission in submissions}
    start_time = time.monotonic()
    clusters = first_job.launcher_config.get("additional_parameters", {}).get("clusters")
    try:
        while True:
            queued_ids = _list_queued_array_ids(clusters)
            if queued_ids is not None and array_ids.isdisjoint(queued_ids):
                return
            elapsed_seconds = time.monotonic() - start_time
            poll_interval = MIN_POLL_INTERVAL_SECONDS + elapsed_seconds / POLL_BACKOFF_SECONDS
            time.sleep(min(MAX_POLL_INTERVAL_SECONDS, poll_interval))
    except KeyboardInterrupt:
        cancel_command = f"scancel {' '.join(sorted(array_ids))}"
        report_command = f"end2 report run={first_job.sweep_directory}"
        diagnostics.emit_warning(
            "jobs_still_queued",
            "The jobs remain in Slurm's queue.",
            f"`{cancel_command}` cancels them, and `{report_command}` reports on those that have finished.",
        )
        raise


def _wait_for_result_files(submissions: list[Job]) -> None:
    deadline = time.monotonic() + RESULT_FILE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if all(submission.paths.result_pickle.exists() for submission in submissions):
            return
        time.sleep(MIN_POLL_INTERVAL_SECONDS)


def _get_array_id(submission: Job) -> str:
    return submission.job_id.partition("_")[0]


def _list_queued_array_ids(clusters: str | None) -> set[str] | None:
    """Return the IDs of this user's unfinished jobs and job arrays on `clusters`, or None if squeue fails."""
    command = ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%F"]
    if clusters:
        command.append(f"--clusters={clusters}")
    # The SQUEUE_ variables could filter out queued jobs.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")
    }
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode != 0:
        reason = " ".join(process.stderr.split())
        diagnostics.emit_warning("squeue_failed", f"squeue failed, and will be retried: {reason}")
        return None
    return set(process.stdout.split())


def _read_outcome(submission: Job) -> JobOutcome:
    """Return the result of a finished `submission`, or the reason for its failure according to its files."""
    paths = submission.paths
    log_path = paths.stderr if paths.stderr.exists() else paths.stdout
    if paths.result_pickle.exists():
        error = submission.exception()
        if error is None:
            return submission.results()[0]
        traceback = str(error).split(TRACEBACK_SEPARATOR)[1]
        cause = traceback.strip().splitlines()[-1].rstrip(".")
        return JobFailed(f"It stopped with {cause}. See {log_path}.")
    if log_path.exists():
        return JobFailed(
            f"It was cancelled or killed; see {log_path}. Run the command again to finish it."
        )
    return JobFailed(
        "It left no log, so it was cancelled before it started, or its machine cannot access the sweep directory. "
        "Check that hydra.sweep.dir is on a shared file system, and run the command again."
    )


@dataclass(frozen=True)
class SubmititTask:
    """The callable that submitit runs in a job's process.

    Attributes:
        job: The job to run.
        environment: The changes to the process's environment variables.
    """

    job: RemoteJob
    environment: EnvironmentChanges

    def checkpoint(self) -> DelayedSubmission:
        """Return the task for submitit to requeue. It is unchanged, because the cache holds the progress."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def __call__(self) -> JobOutcome:
        """Run the job, and restart it from its checkpoint after each SIGTERM, until it finishes or is requeued.

        Lightning stops a fit at SIGTERM regardless of the previous handler, but the process must survive until
        SIGUSR2 to be requeued.
        """
        from submitit import JobEnvironment

        _update_environment(self.environment)
        job_environment = JobEnvironment()
        requeue_signal = getattr(signal, f"SIG{job_environment.USR_SIG}")
        monitor = _SignalMonitor(requeue_signal)
        while True:
            monitor.was_terminated = False
            try:
                outcome = self.job.run(job_environment.job_id)
            except KeyboardInterrupt:
                # A fit raises this after SIGTERM, and after SystemExit in a signal handler.
                for process in multiprocessing.active_children():
                    process.kill()  # DDP's processes would keep training
                if monitor.system_exit is not None:
                    raise monitor.system_exit from None
                if not monitor.was_terminated:
                    raise
                continue
            # SIGTERM also kills DDP's processes, which makes the job fail.
            if not (monitor.was_terminated and _has_worst_objective(outcome)):
                return outcome


def _update_environment(changes: EnvironmentChanges) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _has_worst_objective(outcome: JobOutcome) -> bool:
    if not isinstance(outcome, JobCompleted):
        return False
    return outcome.result.return_value in (math.inf, -math.inf)


class _SignalMonitor:
    """Installs signal handlers that record each signal, and then call submitit's handlers.

    Attributes:
        was_terminated: Whether SIGTERM was received.
        system_exit: The exception with which submitit exited after it requeued the job, if it has.
    """

    def __init__(self, requeue_signal: signal.Signals) -> None:
        self.was_terminated = False
        self.system_exit: SystemExit | None = None
        self._submitit_terminate_handler: Any = signal.signal(
            signal.SIGTERM, self._handle_terminate
        )
        self._submitit_requeue_handler: Any = signal.signal(requeue_signal, self._handle_requeue)

    def _handle_terminate(self, signal_number: int, frame: FrameType | None) -> None:
        self.was_terminated = True
        self._submitit_terminate_handler(signal_number, frame)

    def _handle_requeue(self, signal_number: int, frame: FrameType | None) -> None:
        from submitit.core.utils import UncompletedJobError

        try:
            self._submitit_requeue_handler(signal_number, frame)
        except SystemExit as system_exit:  # in local mode, the exit code requests the restart
            self.system_exit = system_exit
            raise
        except UncompletedJobError as error:
            self.was_terminated = False
            raise UserError(
                "It reached its time limit too often. Raise hydra.launcher.timeout_min, and run the command again.",
                code="scheduler_timeout",
            ) from error
