"""The base class of the launchers that run a sweep's jobs on workers, and the launcher for Ray.

They accept the configs of Hydra's launcher plugins. Those plugins raise at the first killed job, and so abandon the
jobs that are still running.
"""

import os
import platform
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, read_write

from end2_lightning.artifacts.job_records import JOB_FILE, JobRecord, SweepRecord, read_job_records
from end2_lightning.artifacts.manifest import add_to_manifest, check_run_directory
from end2_lightning.hydra_app.objective import get_sweeper_value
from end2_lightning.hydra_app.overrides import get_cli_overrides
from end2_lightning.hydra_app.validation import list_input_paths, make_absolute_path
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.version import __version__

#: The option of `ray.remote`, the resource's name on a node, and the hint if no node has enough.
RAY_RESOURCES = (
    ("num_cpus", "CPU", "Lower threads"),
    ("num_gpus", "GPU", "Lower trainer.devices, or use trainer=cpu"),
)


@dataclass(frozen=True)
class JobCompleted:
    """A job that ran to its end, and recorded its success or failure itself.

    Attributes:
        result: The value of Hydra's `run_job`.
        hostname: The worker's machine.
        ignores_locks: Whether the worker could acquire a file lock that the launcher held.
    """

    result: JobReturn
    hostname: str
    ignores_locks: bool


@dataclass(frozen=True)
class JobFailed:
    """A job that was killed or could not start, so the launcher must record its `reason`."""

    reason: str


type JobOutcome = JobCompleted | JobFailed


@dataclass(frozen=True, eq=False)
class RemoteJob:
    """A job that is pickled and sent to a worker. All its paths are absolute.

    Attributes:
        config: The job's composed config, with its `hydra` section.
        context: Hydra's config loader and callbacks.
        task_function: The function that runs the job.
        hydra_state: The state of Hydra's singletons.
        working_directory: The directory in which the command was started.
        sweep_directory: The value of `hydra.sweep.dir`.
        cache_directory: The value of `paths.cache`.
        input_paths: The user's files that the job reads.
        marker_name: The name of a file that the launcher creates in the sweep and cache directories. It distinguishes
            them from directories with the same path on a worker's local disk.
        version: The launcher's version of this package.
    """

    config: DictConfig
    context: HydraContext
    task_function: TaskFunction
    hydra_state: object
    working_directory: Path
    sweep_directory: Path
    cache_directory: Path
    input_paths: list[Path]
    marker_name: str
    version: str = __version__

    @property
    def launcher_config(self) -> dict[str, Any]:
        """The job's non-null launcher options. They differ between jobs if `trainer` or `threads` is swept."""
        options: Any = OmegaConf.to_container(self.config.hydra.launcher, resolve=True)
        options.pop("_target_", None)
        return {key: value for key, value in options.items() if value is not None}

    @property
    def lock_path(self) -> Path:
        """The file in the cache that the launcher keeps locked while its jobs run."""
        return self.cache_directory / f"{self.marker_name}.lock"

    def run(self, job_id: str) -> JobOutcome:
        """Run the job as `job_id` in this worker, if it has the launcher's package version and file system."""
        hostname = platform.node()
        if self.version != __version__:
            return JobFailed(
                f"The machine {hostname} has end2-lightning {__version__}. Install {self.version} there."
            )
        for path, description, hint in self._list_required_paths():
            if not path.exists():
                return JobFailed(
                    f"The machine {hostname} cannot access {description}. "
                    f"{hint} on a file system that all machines mount under the same path."
                )

        ignores_locks = self.can_acquire_lock()
        # A Ray worker starts in the directory where its cluster was started.
        os.chdir(self.working_directory)
        Singleton.set_state(self.hydra_state)
        setup_globals()
        with read_write(self.config.hydra):
            self.config.hydra.job.id = job_id
        result = run_job(
            self.task_function, self.config, "hydra.sweep.dir", "hydra.sweep.subdir", self.context
        )
        return JobCompleted(result, hostname, ignores_locks)

    def can_acquire_lock(self) -> bool:
        """Return whether this worker can lock `lock_path`, which means unshared locks or an exited launcher."""
        try:
            with FileLock(self.lock_path, timeout=0):
                return True
        except Timeout:
            return False

    def _list_required_paths(self) -> list[tuple[Path, str, str]]:
        """Return each path that must exist on the worker, with its description and the start of a hint."""
        sweep_marker = self.sweep_directory / self.marker_name
        cache_marker = self.cache_directory / self.marker_name
        required_paths = [
            (
                self.working_directory,
                f"the working directory {self.working_directory}",
                "Start the command",
            ),
            (sweep_marker, f"the sweep directory {self.sweep_directory}", "Put hydra.sweep.dir"),
            (cache_marker, f"the cache {self.cache_directory}", "Put paths.cache"),
        ]
        for path in self.input_paths:
            required_paths.append((path, f"the input {path}", "Put it"))
        return required_paths


class RemoteLauncher(Launcher):
    """A Hydra launcher that waits for every job, and records those that were killed or could not start."""

    def __init__(self, **options: object) -> None:
        """Ignore the sweep's launcher `options`, which Hydra passes. Each job has its `launcher_config`."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.context = hydra_context
        self.task_function = task_function
        self.config = config

    @abstractmethod
    def run_jobs(self, jobs: list[RemoteJob]) -> list[JobOutcome]:
        """Run `jobs`, and return their outcomes when none of them is queued or running."""

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        """Run a job for each list in `job_overrides`, numbered from `initial_job_idx`."""
        marker_name = f".shared-{uuid.uuid4().hex}"
        hydra_state = Singleton.get_state()
        jobs = []
        for job_index, overrides in enumerate(job_overrides, initial_job_idx):
            jobs.append(self._build_job(overrides, job_index, marker_name, hydra_state))

        with _mark_shared_directories(jobs):
            outcomes = self.run_jobs(jobs)
        _warn_about_unshared_locks(outcomes)

        results = []
        for job, outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, JobCompleted):
                results.append(outcome.result)
            else:
                results.append(_record_failure(job, outcome.reason))
        return results

    def _build_job(
        self, overrides: Sequence[str], job_index: int, marker_name: str, hydra_state: object
    ) -> RemoteJob:
        config = self.context.config_loader.load_sweep_config(self.config, list(overrides))
        hydra_config = config.hydra
        working_directory = hydra_config.runtime.cwd
        hydra_config.job.id = str(job_index)
        hydra_config.job.num = job_index
        job_directory = Path(
            working_directory, hydra_config.sweep.dir, str(hydra_config.sweep.subdir)
        )
        hydra_config.runtime.output_dir = str(job_directory)
        HydraConfig.instance().set_config(config)  # so that ${hydra:…} in a path resolves

        input_paths = list_input_paths(config, working_directory)
        return RemoteJob(
            config=config,
            context=self.context,
            task_function=self.task_function,
            hydra_state=hydra_state,
            working_directory=Path(working_directory),
            sweep_directory=Path(working_directory, hydra_config.sweep.dir),
            cache_directory=make_absolute_path(config.paths.cache, working_directory),
            input_paths=[path for path in input_paths if path.exists()],
            marker_name=marker_name,
        )


@contextmanager
def _mark_shared_directories(jobs: list[RemoteJob]) -> Iterator[None]:
    """Create the markers of `jobs`, and hold their locks. After an exception, the markers remain for queued jobs."""
    marker_paths = set()
    for job in jobs:
        marker_paths.add(job.sweep_directory / job.marker_name)
        marker_paths.add(job.cache_directory / job.marker_name)
    lock_paths = {job.lock_path for job in jobs}

    for path in marker_paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    with ExitStack() as locks:
        for path in lock_paths:
            locks.enter_context(FileLock(path))
        yield
    for path in marker_paths | lock_paths:
        path.unlink(missing_ok=True)


def _warn_about_unshared_locks(outcomes: list[JobOutcome]) -> None:
    hostnames = set()
    for outcome in outcomes:
        if isinstance(outcome, JobCompleted) and outcome.ignores_locks:
            hostnames.add(outcome.hostname)
    if hostnames:
        machines = ", ".join(sorted(hostnames))
        diagnostics.emit_warning(
            "unshared_locks",
            f"File locks in paths.cache are not visible on {machines}, so jobs may train the same members twice.",
            "Put paths.cache on a file system that supports locks across machines.",
        )


def _record_failure(job: RemoteJob, reason: str) -> JobReturn:
    """Write `reason` into the record of `job`, unless it was killed after it had written its results."""
    job_directory, record = _find_or_create_record(job)
    if record.failure:
        record.failure = reason
        check_run_directory(job_directory, [])
        add_to_manifest(job_directory, [JOB_FILE])
        record.write(job_directory)
    result = JobReturn(overrides=record.overrides, status=JobStatus.COMPLETED)
    result.return_value = get_sweeper_value(record, job.config.objective)
    return result


def _find_or_create_record(job: RemoteJob) -> tuple[Path, JobRecord]:
    """Return the directory and the record of `job`. If it never started, the record is a new, unfinished one."""
    hydra_config = job.config.hydra
    job_index = hydra_config.job.num
    sweep_record = SweepRecord.read(job.sweep_directory)
    for job_directory, record in read_job_records(job.sweep_directory, sweep_record):
        if record.job_index == job_index:
            return job_directory, record
    record = JobRecord(get_cli_overrides(hydra_config), sweep_record.id, job_index)
    return Path(hydra_config.runtime.output_dir), record


def check_device_indices(jobs: list[RemoteJob], scheduler_name: str) -> None:
    """Raise `UserError` if any of the `jobs` selects GPUs by index. `scheduler_name` assigns and renumbers them."""
    for job in jobs:
        devices = job.config.trainer.get("devices")
        if not OmegaConf.is_list(devices):
            continue
        device_count = len(devices)
        if set(devices) != set(range(device_count)):
            raise UserError(
                f"trainer.devices={devices} selects GPUs by index, but {scheduler_name} assigns them. "
                f"Set a count: trainer.devices={device_count}.",
                code="invalid_device",
            )


class RayLauncher(RemoteLauncher):
    """The launcher of `launcher=ray`, which joins a cluster or starts Ray on this machine."""

    def run_jobs(self, jobs: list[RemoteJob]) -> list[JobOutcome]:
        import ray

        check_device_indices(jobs, "Ray")
        init_options = jobs[0].launcher_config["ray"]["init"]
        is_local = _is_local_ray(init_options)
        _initialize_ray(init_options)

        node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        requests = [_build_ray_request(job, node_resources) for job in jobs]
        # Ray keeps an unschedulable job pending indefinitely, without a message.
        shortage = _describe_resource_shortage(requests, node_resources)
        if shortage is not None:
            if is_local:
                raise UserError(shortage, code="insufficient_resources")
            diagnostics.emit_warning(
                "small_cluster", shortage, "Until the cluster adds such a machine, the job waits."
            )

        # Ray ends a worker after its job only if GPUs are requested in `remote`, and not in `options`. A reused worker
        # has initialized CUDA, so it would stay on its first GPU.
        object_refs = []
        for job, request in zip(jobs, requests, strict=True):
            remote_function = ray.remote(**request)(_run_on_ray_worker)
            object_refs.append(remote_function.remote(job))

        job_count_text = console.format_count(len(jobs), "job")
        machine_count_text = console.format_count(len(node_resources), "machine")
        console.print_message(f"Sent {job_count_text} to Ray on {machine_count_text}")
        return [_wait_for_ray_job(object_ref) for object_ref in object_refs]


def _is_local_ray(init_options: dict[str, Any]) -> bool:
    address = init_options.get("address")
    if not address:
        address = os.environ.get("RAY_ADDRESS")
    return not address or address == "local"


def _initialize_ray(init_options: dict[str, Any]) -> None:
    import ray

    if ray.is_initialized():
        return
    try:
        ray.init(**init_options)
    except (ConnectionError, RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise UserError(
            f"Ray could not start or connect ({reason}). Check RAY_ADDRESS and hydra.launcher.ray.init.",
            code="scheduler_error",
        ) from error


def _build_ray_request(job: RemoteJob, node_resources: list[dict[str, float]]) -> dict[str, Any]:
    """Return the options of `ray.remote` for `job`. `accelerator=auto` requests GPUs only if a node has any."""
    request: dict[str, Any] = job.launcher_config["ray"]["remote"]
    is_gpu_optional = job.config.trainer.get("accelerator") == "auto"
    has_gpus = any(resources.get("GPU") for resources in node_resources)
    if is_gpu_optional and not has_gpus:
        return request | {"num_gpus": 0}
    return request


def _describe_resource_shortage(
    requests: list[dict[str, Any]], node_resources: list[dict[str, float]]
) -> str | None:
    """Return a message for the first of the `requests` that no node can satisfy, or None."""
    for request in requests:
        for option, resource, hint in RAY_RESOURCES:
            requested_count = request.get(option)
            max_count = max(resources.get(resource, 0) for resources in node_resources)
            if requested_count and requested_count > max_count:
                requested_text = console.format_count(requested_count, resource)
                return f"A job needs {requested_text}, and no Ray machine has more than {max_count:g}. {hint}."
    return None


def _run_on_ray_worker(job: RemoteJob) -> JobOutcome:
    return job.run(f"job_id_for_{job.config.hydra.job.num}")


def _wait_for_ray_job(object_ref: Any) -> JobOutcome:
    import ray

    try:
        return ray.get(object_ref)
    except ray.exceptions.RayTaskError as error:
        traceback_lines = str(error).strip().splitlines()
        cause = traceback_lines[-1].rstrip(".")
        return JobFailed(
            f"It stopped with {cause}. Check that every machine has the same packages as this one."
        )
    except ray.exceptions.RayError as error:
        error_name = type(error).__name__
        return JobFailed(
            f"It was cancelled or killed (Ray's {error_name}). Run the command again to finish it."
        )
