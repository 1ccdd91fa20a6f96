"""Start a sweep by validating and recording it, and finish it by reporting on its jobs."""

import time
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from end2_lightning.artifacts.job_records import JOB_FILE, SweepRecord
from end2_lightning.artifacts.manifest import replace_sweep
from end2_lightning.config import LoggerConfig
from end2_lightning.hydra_app.errors import translate_hydra_errors
from end2_lightning.hydra_app.overrides import get_cli_overrides
from end2_lightning.metrics.specs import is_higher_better
from end2_lightning.sweeps.validation import validate_sweep
from end2_lightning.utils import console
from end2_lightning.utils.errors import UserError, exit_on_user_error

if TYPE_CHECKING:
    from end2_lightning.sweeps.aggregation import Sweep


class SweepStartCallback(Callback):
    """Starts a sweep. The command line calls `finish_sweep`, because Hydra skips `on_multirun_end` after a failure.

    Attributes:
        output_directory: The directory of the sweep that this process has started, if any.
    """

    output_directory: ClassVar[Path | None] = None

    def on_multirun_start(self, config: DictConfig, **kwargs: object) -> None:
        cli_overrides = get_cli_overrides(config.hydra)
        # Hydra reduces a callback's exceptions to warnings, but does not catch SystemExit.
        with exit_on_user_error(), translate_hydra_errors(cli_overrides, is_sweep=True):
            SweepStartCallback.output_directory = _start_sweep(config, cli_overrides)


def _start_sweep(config: DictConfig, cli_overrides: list[str]) -> Path:
    """Validate the sweep, write its record, and return its output directory."""
    output_directory = Path(config.hydra.sweep.dir).absolute()
    summary = validate_sweep(config, cli_overrides, output_directory)
    record = SweepRecord(
        id=uuid.uuid4().hex[:8],
        study=config.study,
        start_time=time.time(),
        cli_overrides=cli_overrides,
        max_ensemble_size=summary.max_ensemble_size,
        job_count=summary.job_count,
        objective=summary.objective,
        maximizes=summary.objective is not None and is_higher_better(summary.objective),
    )
    replace_sweep(output_directory, record)
    return output_directory


def finish_sweep() -> UserError | None:
    """Report on the jobs that ran, if this process started a sweep.

    Returns:
        The error to exit with if a job or a gate failed, and else None.
    """
    output_directory = SweepStartCallback.output_directory
    if output_directory is None or not any(output_directory.rglob(JOB_FILE)):
        return None

    from end2_lightning.reporting.language_report import find_language_runs, write_language_report
    from end2_lightning.sweeps.aggregation import load_sweep

    sweep = load_sweep(output_directory)
    language_runs = find_language_runs(output_directory)
    if language_runs:
        write_language_report(output_directory, language_runs)
    elif sweep.jobs:
        _report_sweep(sweep)
    return _make_sweep_error(sweep)


def _report_sweep(sweep: Sweep) -> None:
    from end2_lightning.sweeps.aggregation import describe_best_trial
    from end2_lightning.sweeps.report import print_sweep, write_sweep_report

    write_sweep_report(sweep)
    print_sweep(sweep)
    best_trial_message = describe_best_trial(sweep)
    if best_trial_message:
        console.print_message(best_trial_message)
    logger = LoggerConfig(**sweep.jobs[0].record.logger)
    if "wandb" in logger.names:
        # wandb is slow to import.
        from end2_lightning.reporting.wandb_logger import log_sweep
        from end2_lightning.sweeps.wandb_summary import build_sweep_summary

        log_sweep(build_sweep_summary(sweep), logger)


def _make_sweep_error(sweep: Sweep) -> UserError | None:
    failed_count = len(sweep.failed_jobs) + len(sweep.unstarted_job_indices)
    if failed_count > 0:
        job_count = failed_count + len(sweep.jobs)
        reasons = " ".join(sweep.describe_failures())
        return UserError(
            f"{failed_count} of {job_count} jobs failed. {reasons}", code="jobs_failed"
        )
    gate_failures = []
    for job in sweep.jobs:
        if job.record.failed_gates:
            gate_failures.append(f"Job {job.directory_name}: {job.record.failed_gates}")
    if gate_failures:
        return UserError(" ".join(gate_failures), code="gate_failed")
    return None
