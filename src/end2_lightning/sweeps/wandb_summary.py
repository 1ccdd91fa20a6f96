"""Summarize a sweep for W&B, and find the runs and sweeps that were logged to a project."""

import os
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from end2_lightning.artifacts.job_records import JOB_FILE, SWEEP_FILE, JobRecord
from end2_lightning.artifacts.run_directory import RunDirectory
from end2_lightning.config import LoggerConfig
from end2_lightning.metrics.specs import HEADLINE_COLUMNS, METRIC_FORMATS
from end2_lightning.reporting.ablation_charts import build_ablation_charts
from end2_lightning.reporting.wandb_dashboard import LoggedStudy
from end2_lightning.reporting.wandb_logger import SweepSummary
from end2_lightning.sweeps.aggregation import Sweep, load_sweep
from end2_lightning.sweeps.studies import list_ablation_sweeps
from end2_lightning.utils.errors import UserError

#: The directory that W&B creates in the output directory of each logged run or sweep.
WANDB_DIRECTORY = "wandb"
#: The number of directory levels that are searched. The default output directories are three levels deep.
MAX_SEARCH_DEPTH = 4


def build_sweep_summary(sweep: Sweep) -> SweepSummary:
    """Return the content of the W&B run that summarizes `sweep`."""
    results = sweep.annotated_results
    report_metrics = [name for name in sweep.report_config.columns if name in METRIC_FORMATS]
    candidates = dict.fromkeys([*report_metrics, *HEADLINE_COLUMNS])
    metrics = [name for name in candidates if name in results]
    charts = []
    for ablation in list_ablation_sweeps(sweep):
        for axis in ablation.axes:
            if pd.api.types.is_any_real_numeric_dtype(ablation.annotated_results[axis]):
                charts += build_ablation_charts(ablation.arms, axis, metrics)
    return SweepSummary(
        directory=sweep.directory,
        record=sweep.record,
        results=sweep.results,
        charts=charts,
        swept_keys=sweep.swept_keys,
        finished_job_count=len(sweep.jobs),
        failed_job_count=len(sweep.failed_jobs),
    )


def find_logged_studies(root: Path, project: str) -> list[LoggedStudy]:
    """Return the sweeps and single runs in or below `root` that were logged to `project`, newest first.

    Raises:
        UserError: If there is none.
    """
    directories = sorted(_iterate_logged_directories(root), key=_get_logging_time, reverse=True)
    studies = []
    other_projects = set()
    for directory in directories:
        study = _load_study(directory)
        if study is None:
            continue
        if study.logger.project == project:
            studies.append(study)
        else:
            other_projects.add(study.logger.project)
    if studies:
        return studies

    hint = "Run with logger=wandb first, or set run to that output directory."
    if other_projects:
        hint = f"Set logger.project to {' or '.join(sorted(other_projects))}."
    raise UserError(
        f"run={root} contains no finished run that was logged to the W&B project {project}. {hint}",
        code="run_not_found",
    )


def _iterate_logged_directories(root: Path) -> Iterator[Path]:
    """Yield the output directories of logged sweeps and single runs. Hidden directories are skipped."""
    for directory_name, subdirectory_names, file_names in os.walk(root):
        directory = Path(directory_name)
        is_output = SWEEP_FILE in file_names or JOB_FILE in file_names
        if is_output and WANDB_DIRECTORY in subdirectory_names:
            yield directory
        if is_output or len(directory.relative_to(root).parts) == MAX_SEARCH_DEPTH:
            subdirectory_names.clear()
        subdirectory_names[:] = [name for name in subdirectory_names if not name.startswith(".")]


def _get_logging_time(directory: Path) -> float:
    return (directory / WANDB_DIRECTORY).stat().st_mtime


def _load_study(directory: Path) -> LoggedStudy | None:
    """Return the sweep or the run in `directory`, or None if it has no finished job that was logged to W&B."""
    if (directory / SWEEP_FILE).is_file():
        sweep = load_sweep(directory)
        if not sweep.jobs:
            return None
        title = sweep.study if sweep.study else f"Sweep over {', '.join(sweep.swept_keys)}"
        runs = [job.run for job in sweep.jobs]
        logger = LoggerConfig(**sweep.jobs[0].record.logger)
        study = LoggedStudy(title, logger, runs, build_sweep_summary(sweep))
    else:
        record = JobRecord.read(directory)
        if record.failure:
            return None
        study = LoggedStudy("Runs", LoggerConfig(**record.logger), [RunDirectory(directory)], None)
    return study if "wandb" in study.logger.names else None
