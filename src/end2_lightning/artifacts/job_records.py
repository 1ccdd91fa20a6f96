"""The content of `sweep.json` and `job.json`, which record the status of a sweep and of each of its jobs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from end2_lightning.artifacts.run_directory import REJECTED_DIRECTORY, RUN_RECORD_FILE
from end2_lightning.utils.file_io import (
    RESULTS_FORMAT,
    create_corrupt_run_error,
    read_json,
    write_json,
)
from end2_lightning.utils.stored_names import StoredAs, deserialize_record, serialize_record

JOB_FILE = "job.json"
JOB_LOG_FILE = "job.log"
SWEEP_FILE = "sweep.json"
# Hydra's sweepers write these: the sweep's config, and the best values of a search.
HYDRA_SWEEP_FILE = "multirun.yaml"
SEARCH_RESULT_FILE = "optimization_results.yaml"


@dataclass
class JobRecord:
    """The status of one job. It is written at the job's start and again at its end, so a killed job shows as failed.

    Attributes:
        overrides: The job's config overrides.
        sweep_id: The `id` of its sweep, or None for a single run.
        job_index: Its index in the sweep.
        failure: The error message, or None if the job finished.
        failed_gates: The message about the gates that failed, if any did.
        is_reused: Whether all its models came from the cache.
        trained_counts: The number of models that it trained, by role.
        warnings: The messages of its warnings.
        logger: Its `logger` config.
        report: Its `report` config.
        objective: Its value of a search's objective.
    """

    overrides: Annotated[list[str], StoredAs("overrides")]
    sweep_id: Annotated[str | None, StoredAs("sweep")] = None
    job_index: Annotated[int, StoredAs("number")] = 0
    failure: Annotated[str | None, StoredAs("failure")] = (
        "It did not finish. Run the command again."
    )
    failed_gates: Annotated[str | None, StoredAs("failed_gates")] = None
    is_reused: Annotated[bool, StoredAs("is_reused")] = False
    trained_counts: Annotated[dict[str, int], StoredAs("trained")] = field(default_factory=dict)
    warnings: Annotated[list[str], StoredAs("warnings")] = field(default_factory=list)
    logger: Annotated[dict[str, Any], StoredAs("logger")] = field(default_factory=dict)
    report: Annotated[dict[str, Any], StoredAs("report")] = field(default_factory=dict)
    objective: Annotated[float | None, StoredAs("objective")] = None

    def write(self, directory: Path) -> None:
        """Write job.json into `directory`."""
        write_json(directory / JOB_FILE, {"format": RESULTS_FORMAT, **serialize_record(self)})

    @classmethod
    def read(cls, directory: Path) -> JobRecord:
        """Read the job.json in `directory`."""
        return _read_record(cls, directory / JOB_FILE)


@dataclass(frozen=True)
class SweepRecord:
    """The definition of a sweep, which is written before its first job starts.

    Attributes:
        id: Distinguishes its jobs from those of earlier sweeps in the same directory.
        study: The value of the config key `study`.
        start_time: When it started, in seconds since the Unix epoch.
        cli_overrides: The overrides on its command line.
        max_ensemble_size: The largest `ensemble.size` of any job.
        job_count: The number of jobs, or 0 if that is unknown at the start.
        objective: The result column that a search optimizes, or None for a grid.
        maximizes: Whether the search maximizes `objective`.
    """

    id: Annotated[str, StoredAs("id")]
    study: Annotated[str | None, StoredAs("study")]
    start_time: Annotated[float, StoredAs("started")]
    cli_overrides: Annotated[list[str], StoredAs("typed")]
    max_ensemble_size: Annotated[int, StoredAs("largest_ensemble")]
    job_count: Annotated[int, StoredAs("jobs")] = 0
    objective: Annotated[str | None, StoredAs("objective")] = None
    maximizes: Annotated[bool, StoredAs("maximises")] = False

    @property
    def name(self) -> str:
        """The study's name followed by `id`."""
        prefix = self.study if self.study else "sweep"
        return f"{prefix}-{self.id}"

    def write(self, directory: Path) -> None:
        """Write sweep.json into `directory`."""
        write_json(directory / SWEEP_FILE, {"format": RESULTS_FORMAT, **serialize_record(self)})

    @classmethod
    def read(cls, directory: Path) -> SweepRecord:
        """Read the sweep.json in `directory`."""
        return _read_record(cls, directory / SWEEP_FILE)


def read_job_records(directory: Path, sweep: SweepRecord | None) -> list[tuple[Path, JobRecord]]:
    """Return the directory and the record of each started job below `directory`, ordered by `job_index`.

    With a `sweep`, the jobs of other sweeps are skipped. Without one, rejected runs are skipped.
    """
    jobs = []
    for path in sorted(directory.rglob(JOB_FILE)):
        job_directory = path.parent
        record = JobRecord.read(job_directory)
        if sweep is None and _is_rejected_run(job_directory):
            continue
        if sweep is not None and record.sweep_id != sweep.id:
            continue
        jobs.append((job_directory, record))
    return sorted(jobs, key=lambda job: job[1].job_index)


def _is_rejected_run(directory: Path) -> bool:
    """Return whether `directory` holds a run that was not allowed to replace the run in its parent."""
    return directory.name == REJECTED_DIRECTORY and (directory.parent / RUN_RECORD_FILE).is_file()


def _read_record[Record](record_type: type[Record], path: Path) -> Record:
    stored = read_json(path)
    del stored["format"]
    try:
        return deserialize_record(record_type, stored)
    except TypeError as error:
        raise create_corrupt_run_error(path, error) from error
