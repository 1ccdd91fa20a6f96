"""`end2 evaluate` on a sweep: every job runs again with other test rows, and takes its models from the cache."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf

from end2_lightning import registry
from end2_lightning.artifacts import manifest
from end2_lightning.artifacts.job_records import JobRecord, SweepRecord
from end2_lightning.artifacts.run_directory import CONFIG_FILE, RunDirectory
from end2_lightning.cache.store import Cache
from end2_lightning.config import ExperimentConfig
from end2_lightning.data.dataset import Dataset
from end2_lightning.data.preparation import load_datasets
from end2_lightning.experiment.plan import ExperimentPlan
from end2_lightning.experiment.preparation import reserve_validation_rows
from end2_lightning.hydra_app.job import record_success
from end2_lightning.hydra_app.schema import get_schema
from end2_lightning.ingestion.holdout_file import HoldoutFile, replace_test_rows
from end2_lightning.sweeps.aggregation import load_sweep
from end2_lightning.sweeps.report import make_no_finished_run_error, print_sweep, write_sweep_report
from end2_lightning.train import prepare_experiment, run_experiment
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError

#: The keys whose values may be import paths.
IMPORT_PATH_KEYS = (registry.TARGET, "unpack", "module", "transform")


def rescore_sweep(
    sweep_directory: Path, holdout: HoldoutFile, output_directory: Path, trust: bool
) -> None:
    """Write a new sweep directory in which all teachers, members and repeats are tested on `holdout`.

    Args:
        sweep_directory: The output directory of a finished sweep.
        holdout: The new test rows.
        output_directory: The directory to write. It must be outside `sweep_directory`.
        trust: Whether the jobs' configs may import code from outside this package.
    """
    sweep = load_sweep(sweep_directory)
    if not sweep.jobs or not sweep.record:
        raise make_no_finished_run_error(sweep)
    if output_directory.resolve().is_relative_to(sweep_directory.resolve()):
        raise UserError(
            f"output={output_directory} is inside the sweep. Choose another directory.",
            code="invalid_output_path",
        )
    job_configs = [_load_job_config(job.run, trust) for job in sweep.jobs]
    job_directories = [output_directory / str(job.record.job_index) for job in sweep.jobs]
    input_paths = [path for path in (holdout.path, holdout.ood_path) if path]
    manifest.check_sweep_directory(output_directory, input_paths)
    for job_directory in job_directories:
        manifest.check_run_directory(job_directory, input_paths)

    sweep_record = _make_sweep_record(sweep.record, holdout)
    for index, job in enumerate(sweep.jobs):
        config = job_configs[index]
        cache = Cache(Path(config.paths.cache))
        load_splits = partial(_load_splits, config, holdout)
        plan = prepare_experiment(config, cache, load_splits, None, sweep_record.max_ensemble_size)
        if index == 0:  # the first plan has validated the holdout file
            manifest.replace_sweep(output_directory, sweep_record)
        job_record = replace(job.record, sweep_id=sweep_record.id)
        _rerun_job(plan, config, job_record, job_directories[index])

    rescored_sweep = load_sweep(output_directory)
    write_sweep_report(rescored_sweep)
    print_sweep(rescored_sweep)


def _make_sweep_record(original: SweepRecord, holdout: HoldoutFile) -> SweepRecord:
    command = ["evaluate", f"input={holdout.path.name}", "after", *original.cli_overrides]
    return replace(
        original,
        id=f"{original.id}-{time.time_ns()}",
        cli_overrides=command,
        job_count=0,
        objective=None,
    )


def _load_splits(config: ExperimentConfig, holdout: HoldoutFile) -> list[Dataset]:
    with diagnostics.suppress_findings():  # the sweep has already reported on the training data
        splits = load_datasets(config)
    return [replace_test_rows(split, config.data, holdout) for split in splits]


def _rerun_job(
    plan: ExperimentPlan, config: ExperimentConfig, record: JobRecord, job_directory: Path
) -> None:
    outcome = run_experiment(plan, job_directory)
    trained_count = plan.trained_counts.total()
    if trained_count > 0:
        models = console.format_count(trained_count, "model")
        message = f"Job {record.job_index} retrained {models} missing from the cache."
        diagnostics.emit_warning(
            "trained_again", message, "They may differ slightly from the original models."
        )
    record = replace(
        record, trained_counts=dict(plan.trained_counts), failed_gates=outcome.rejection
    )
    record_success(config, RunDirectory(outcome.directory), record)


def _load_job_config(run: RunDirectory, trust: bool) -> ExperimentConfig:
    """Read the config of `run`. Without `trust`, it may name only built-in components."""
    config_path = run.path / CONFIG_FILE
    stored_config = yaml.safe_load(config_path.read_bytes())
    if not trust:
        registry.check_trusted(_find_import_paths(stored_config), config_path)
    typed_config = OmegaConf.merge(get_schema(), _escape_interpolations(stored_config))
    config = cast(ExperimentConfig, OmegaConf.to_object(typed_config))
    if config.ensemble.outputs:
        raise UserError(
            f"The teacher of {run.path} is an array, and cannot label new rows. Evaluate one job at a time.",
            code="teacher_outputs_unavailable",
        )
    config = reserve_validation_rows(config)
    evaluation = replace(config.evaluation, shift=False)
    return replace(config, refresh=None, gate={}, evaluation=evaluation)


def _find_import_paths(section: object) -> Iterator[str]:
    if not isinstance(section, Mapping):
        return
    for key, value in section.items():
        if key in IMPORT_PATH_KEYS and isinstance(value, str) and value:
            yield value
        yield from _find_import_paths(value)


def _escape_interpolations(value: Any) -> Any:
    """Keep OmegaConf from resolving a literal `${x}` in a config that is already resolved."""
    if isinstance(value, Mapping):
        return {key: _escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_interpolations(item) for item in value]
    if isinstance(value, str):
        return value.replace("${", r"\${")
    return value
