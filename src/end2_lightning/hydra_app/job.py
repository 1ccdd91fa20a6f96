"""Hydra's task function: run one job, alone or in a sweep, and return its objective.

Torch is imported only after the config has passed every check that does not need it.
"""

import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from end2_lightning.artifacts.job_records import (
    JOB_FILE,
    JOB_LOG_FILE,
    JobRecord,
    SweepRecord,
    read_job_records,
)
from end2_lightning.artifacts.manifest import add_to_manifest, check_run_directory
from end2_lightning.artifacts.run_directory import CONFIG_FILE, RunDirectory
from end2_lightning.config import ExperimentConfig
from end2_lightning.hydra_app.debugging import (
    isolate_debug_cache,
    list_debug_findings,
    report_profiles,
)
from end2_lightning.hydra_app.errors import translate_hydra_errors
from end2_lightning.hydra_app.objective import check_objective, compute_objective, get_sweeper_value
from end2_lightning.hydra_app.overrides import get_cli_overrides
from end2_lightning.hydra_app.progress import format_progress_line, list_swept_overrides
from end2_lightning.hydra_app.validation import build_experiment_config, list_input_paths
from end2_lightning.training.trainer_options import (
    SINGLE_MACHINE_LAUNCHERS,
    check_jobs_per_device,
    is_progress_enabled,
)
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError, exit_on_user_error, format_error
from end2_lightning.utils.file_io import write_atomically

if TYPE_CHECKING:
    from end2_lightning.experiment.plan import ExperimentPlan
    from end2_lightning.reporting.tracking import Tracker

YAML_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)

#: A sweeper may set this key of a job's `hydra.sweeper` to replace the sweep's `max_ensemble_size` for that job.
MAX_ENSEMBLE_SIZE_KEY = "max_ensemble_size"


@diagnostics.print_findings()  # a launcher's worker does not start in `main`
def run_hydra_job(composed_config: DictConfig) -> float:
    """Run one job.

    Args:
        composed_config: The job's config from Hydra, which is not yet validated.

    Returns:
        The value of `composed_config.objective`, or the worst possible value if the job failed or diverged.
    """
    hydra_config = HydraConfig.get()
    output_directory = Path(hydra_config.runtime.output_dir)
    if OmegaConf.is_missing(hydra_config.job, "num"):
        with exit_on_user_error():  # here, because Hydra would print an additional line
            record = _run_single_job(composed_config, hydra_config, output_directory)
    else:
        record = _run_sweep_job(composed_config, hydra_config, output_directory)
    return get_sweeper_value(record, composed_config.objective)


def _run_single_job(
    composed_config: DictConfig, hydra_config: HydraConf, output_directory: Path
) -> JobRecord:
    if hydra_config.runtime.choices.get("hydra/launcher") != "basic":
        raise UserError(
            "A launcher starts only the jobs of a sweep. Add -m, or omit the launcher to run locally.",
            code="launcher_requires_sweep",
        )
    record = JobRecord(get_cli_overrides(hydra_config))
    try:
        config = _build_job_config(composed_config, hydra_config, output_directory)
        with (
            console.show_progress(is_progress_enabled(config.trainer)),
            isolate_debug_cache(config) as job_config,
        ):
            run_directory = _run_with_trackers(job_config, output_directory, record, None)
    finally:
        with suppress(OSError):
            output_directory.rmdir()  # an invalid run leaves no empty directory

    from end2_lightning.reporting.tables import print_run_summary

    if not config.data.is_language:
        print_run_summary(run_directory)
    if record.failed_gates:
        raise UserError(record.failed_gates, code="gate_failed")
    return record


def _run_sweep_job(
    composed_config: DictConfig, hydra_config: HydraConf, output_directory: Path
) -> JobRecord:
    """Run one job of a sweep. A failure goes into its record, because an exception would stop the other jobs."""
    sweep = SweepRecord.read(Path(hydra_config.runtime.cwd, hydra_config.sweep.dir))
    max_ensemble_size = hydra_config.sweeper.get(MAX_ENSEMBLE_SIZE_KEY, sweep.max_ensemble_size)
    sweep = replace(sweep, max_ensemble_size=max_ensemble_size)
    record = JobRecord(get_cli_overrides(hydra_config), sweep.id, int(hydra_config.job.num))
    start_time = time.perf_counter()
    # This failure is not recorded, because job.json itself might replace a user's file.
    with exit_on_user_error():
        check_run_directory(output_directory, [])
    add_to_manifest(output_directory, [JOB_FILE, JOB_LOG_FILE])

    interrupted_record = _find_interrupted_record(output_directory, sweep, record.job_index)
    previous_record_bytes = None
    log_mode = "w"
    if interrupted_record:  # a requeued job continues its model counts and its log
        record.trained_counts = interrupted_record.trained_counts
        log_mode = "a"
    elif (output_directory / JOB_FILE).is_file():
        previous_record_bytes = (output_directory / JOB_FILE).read_bytes()
    record.write(output_directory)

    log_path = output_directory / JOB_LOG_FILE
    with log_path.open(log_mode, encoding="utf-8") as log_file, redirect_stdout(log_file):
        try:
            config = _build_job_config(composed_config, hydra_config, output_directory)
            run_job = partial(
                _run_with_trackers, output_directory=output_directory, record=record, sweep=sweep
            )
            with (
                console.show_progress(is_progress_enabled(config.trainer)),
                isolate_debug_cache(config) as job_config,
            ):
                _run_on_devices(run_job, job_config, hydra_config, sweep)
        except (KeyboardInterrupt, SystemExit):
            record.write(output_directory)
            raise
        except Exception as error:
            _record_failure(error, record, output_directory)
            if not isinstance(error, UserError | OSError):
                traceback.print_exc(file=log_file)

    if record.failure is None and JobRecord.read(output_directory).failure:
        _restore_record(output_directory, previous_record_bytes)
    duration_seconds = time.perf_counter() - start_time
    console.print_message(format_progress_line(record, sweep, duration_seconds))
    return record


def _build_job_config(
    composed_config: DictConfig, hydra_config: HydraConf, output_directory: Path
) -> ExperimentConfig:
    overrides = get_cli_overrides(hydra_config)
    working_directory = hydra_config.runtime.cwd
    with translate_hydra_errors(overrides, is_sweep=True):
        config = build_experiment_config(composed_config, overrides, working_directory)
    check_run_directory(output_directory, list_input_paths(composed_config, working_directory))
    check_objective(config)
    check_jobs_per_device(config.trainer, hydra_config.launcher._target_)
    return config


def _run_on_devices(
    run_job: Callable[[ExperimentConfig], object],
    config: ExperimentConfig,
    hydra_config: HydraConf,
    sweep: SweepRecord,
) -> None:
    """Call `run_job` with `config`. If the launcher's jobs share this machine, its GPUs are allocated first."""
    from end2_lightning.cache.store import Cache
    from end2_lightning.training.gpu_allocation import run_on_gpus

    def run_with_trainer(trainer_config: dict[str, Any]) -> None:
        run_job(replace(config, trainer=trainer_config))

    if hydra_config.launcher._target_.endswith(SINGLE_MACHINE_LAUNCHERS):
        run_on_gpus(run_with_trainer, config.trainer, Cache(Path(config.paths.cache)), sweep.id)
    else:
        run_job(config)


def _find_interrupted_record(
    job_directory: Path, sweep: SweepRecord, job_index: int
) -> JobRecord | None:
    """Return the record that an earlier attempt at this job of `sweep` wrote, if any."""
    for _, record in read_job_records(job_directory, sweep):
        if record.job_index == job_index:
            return record
    return None


def _record_failure(error: Exception, record: JobRecord, job_directory: Path) -> None:
    if record.failure is None:  # the results are complete, and only the report or the upload failed
        diagnostics.emit_warning("failed_report", f"Job {record.job_index}: {format_error(error)}")
    else:
        record.failure = format_error(error)
        record.write(job_directory)


def _restore_record(job_directory: Path, previous_record_bytes: bytes | None) -> None:
    """Undo the start record of a job that finished in `rejected/`, so that the sweep counts that job once."""
    if previous_record_bytes is None:
        (job_directory / JOB_FILE).unlink()
    else:
        write_atomically(job_directory / JOB_FILE, previous_record_bytes)


def _run_with_trackers(
    config: ExperimentConfig, output_directory: Path, record: JobRecord, sweep: SweepRecord | None
) -> Path:
    """Call `train.run_experiment` with the job's loggers, complete `record`, and return the directory of the run."""
    if config.data.is_language:
        return _run_language_job(config, output_directory, record, sweep)

    from end2_lightning.reporting.csv_logger import open_curve_writer
    from end2_lightning.reporting.tensorboard_logger import (
        check_tensorboard,
        open_tensorboard_tracker,
    )
    from end2_lightning.train import run_experiment

    logger_names = config.logger.names
    if "tensorboard" in logger_names:
        check_tensorboard()
    plan = _prepare_plan(config, record, sweep)

    with ExitStack() as stack:
        trackers: list[Tracker] = []
        if "wandb" in logger_names:
            from end2_lightning.reporting.wandb_logger import open_wandb_tracker

            swept_overrides = list_swept_overrides(record, sweep) if sweep else []
            wandb_context = open_wandb_tracker(
                output_directory, plan.config, sweep, swept_overrides
            )
            trackers.append(stack.enter_context(wandb_context))
        temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with (
            open_curve_writer(
                output_directory, plan.config.model.name, temporary_directory
            ) as curve_writer,
            open_tensorboard_tracker(output_directory) as tensorboard_tracker,
        ):
            if "tensorboard" in logger_names:
                trackers.append(tensorboard_tracker)
            try:
                outcome = run_experiment(plan, output_directory, [curve_writer, *trackers])
            finally:
                for role, model_count in plan.trained_counts.items():
                    record.trained_counts[role] = record.trained_counts.get(role, 0) + model_count

        report_profiles(config, output_directory)
        record.is_reused = outcome.is_reused
        record.failed_gates = outcome.rejection
        run = RunDirectory(outcome.directory)
        if run.path != output_directory and tensorboard_tracker in trackers:
            # A rejected run keeps the event files of the previous one.
            trackers.remove(tensorboard_tracker)
        record_success(plan.config, run, record)
        # A sweep has one report for all its jobs, so a job's report is written only for W&B, or by `end2 report`.
        if sweep is None or "wandb" in logger_names:
            from end2_lightning.reporting.run_report import write_run_report

            write_run_report(run.path)
        for tracker in trackers:
            for epoch_record in curve_writer.iterate_cached_records(run):
                tracker.write_cached(epoch_record)
            tracker.finish(run)
    return run.path


def _run_language_job(
    config: ExperimentConfig, output_directory: Path, record: JobRecord, sweep: SweepRecord | None
) -> Path:
    """Call `run_language_experiment`, complete `record`, and return `output_directory`."""
    from end2_lightning.cache.store import Cache
    from end2_lightning.experiment.language_plan import prepare_language_experiment
    from end2_lightning.experiment.language_run import run_language_experiment
    from end2_lightning.reporting.language_report import write_language_report

    start_time = sweep.start_time if sweep else time.time()
    cache = Cache(Path(config.paths.cache), config.refresh, start_time)
    plan = prepare_language_experiment(config, cache)
    try:
        record.objective = run_language_experiment(plan, output_directory)
    finally:
        record.trained_counts = dict(Counter(record.trained_counts) + plan.trained_counts)
    record.is_reused = plan.trained_counts.total() == 0
    _write_success(config, output_directory, record)
    if sweep is None:
        write_language_report(output_directory, {output_directory: record})
    return output_directory


def _prepare_plan(
    config: ExperimentConfig, record: JobRecord, sweep: SweepRecord | None
) -> ExperimentPlan:
    """Load the data and plan the experiment. The overrides that have no effect on it go into `record.warnings`."""
    from end2_lightning.cache.store import Cache
    from end2_lightning.hydra_app.ineffective_overrides import find_ineffective_overrides
    from end2_lightning.train import prepare_experiment_from_config

    start_time = sweep.start_time if sweep else time.time()
    max_ensemble_size = sweep.max_ensemble_size if sweep else 0
    cache = Cache(Path(config.paths.cache), config.refresh, start_time)
    plan = prepare_experiment_from_config(config, cache, max_ensemble_size)
    plan.findings.extend(list_debug_findings(config))

    findings = list(find_ineffective_overrides(plan, record.overrides))
    record.warnings = [str(finding) for finding in findings]
    if sweep is None:  # a sweep's report shows those that hold for all of its jobs
        for finding in findings:
            diagnostics.emit_finding(finding)
    return plan


def record_success(config: ExperimentConfig, run: RunDirectory, record: JobRecord) -> None:
    """Complete the `record` of a finished job, and write it and `config` into the directory of `run`."""
    record.objective = compute_objective(config, run)
    _write_success(config, run.path, record)


def _write_success(config: ExperimentConfig, directory: Path, record: JobRecord) -> None:
    add_to_manifest(directory, [CONFIG_FILE, JOB_FILE])
    config_yaml = yaml.dump(asdict(config), Dumper=YAML_DUMPER, sort_keys=False)
    write_atomically(directory / CONFIG_FILE, config_yaml.encode())
    record.logger = asdict(config.logger)
    record.report = asdict(config.report)
    record.failure = None
    record.write(directory)
