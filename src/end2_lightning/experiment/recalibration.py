"""`end2 calibrate`: write a run again with other values of the keys `calibration` and `decision`, without training."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from end2_lightning.artifacts import manifest, run_directory
from end2_lightning.artifacts.bundle import Bundle, read_bundle
from end2_lightning.artifacts.drift_reference import DriftReference
from end2_lightning.artifacts.job_records import JOB_FILE, SWEEP_FILE, JobRecord
from end2_lightning.artifacts.run_directory import (
    CONFIG_FILE,
    HELD_OUT_FILE,
    REJECTED_DIRECTORY,
    RUN_RECORD_FILE,
    RunDirectory,
    find_run_directory,
)
from end2_lightning.artifacts.run_record import list_notices, list_warnings
from end2_lightning.config import (
    CalibrationConfig,
    DecisionConfig,
    EvaluationConfig,
    ExperimentConfig,
)
from end2_lightning.deployment.drift import PREDICTION_COLUMN, fit_output_drift_reference
from end2_lightning.deployment.verdict import describe_failed_gates
from end2_lightning.experiment.decision_rule import PredictedRows
from end2_lightning.experiment.held_out_calibration import CalibrationResult, calibrate_model
from end2_lightning.experiment.held_out_outputs import (
    HeldOutRecord,
    compute_weights_digest,
    read_held_out_record,
)
from end2_lightning.experiment.publishing import PublishedRun, publish_run, write_saved_model
from end2_lightning.experiment.recalibrated_metrics import write_recalibrated_metrics
from end2_lightning.serving.inference_model import restore_bundle_task
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.file_io import create_corrupt_run_error, write_atomically, write_json

#: The files of a run that no key of `calibration` or `decision` affects.
UNCHANGED_FILES = (
    run_directory.PREDICTIONS_FILE,
    run_directory.MAPS_FILE,
    run_directory.RETENTION_FILE,
    HELD_OUT_FILE,
)


@dataclass(frozen=True)
class CalibrationSettings:
    """The new sections `calibration` and `decision`, and the command-line `overrides` that produced them."""

    calibration: CalibrationConfig
    decision: DecisionConfig
    overrides: Sequence[str] = ()

    def to_json(self) -> dict[str, Any]:
        """Return the two sections as they are stored in a run's config."""
        return {"calibration": asdict(self.calibration), "decision": asdict(self.decision)}


def open_source_run(path: Path) -> RunDirectory:
    """Return the run at `path`, which may also be its `model/` subdirectory.

    Raises:
        UserError: If `path` is not a finished run with a model and its held-out outputs.
    """
    if not path.exists():
        raise UserError(f"run={path} does not exist. Check the path.", code="run_not_found")
    if (path / SWEEP_FILE).is_file():
        raise UserError(
            f"run={path} is a sweep. Set run to the directory of one of its jobs.",
            code="unsupported_run_format",
        )
    run = find_run_directory(path)
    if run is None:
        raise UserError(
            f"run={path} has no {RUN_RECORD_FILE}. A saved or exported model holds no held-out predictions, "
            "so set run to the output directory of its run.",
            code="run_not_found",
        )
    if not (run.path / run_directory.MODEL_DIRECTORY).is_dir():
        raise UserError(f"run={path} saved no model. Set run to another run.", code="run_not_found")
    if not (run.path / HELD_OUT_FILE).is_file():
        raise UserError(
            f"run={path} has no {HELD_OUT_FILE}, which earlier releases did not write. "
            "Repeat its training command once, and calibrate that run.",
            code="missing_held_out_outputs",
        )
    return run


def check_output_directory(output_directory: Path, source: RunDirectory) -> None:
    """Raise `UserError` if writing `output_directory` would change `source`, its data, or another trained model."""
    replaced_directories = (output_directory, output_directory / REJECTED_DIRECTORY)
    if source.path.resolve() in [directory.resolve() for directory in replaced_directories]:
        raise UserError(
            f"output={output_directory} would replace run={source.path}. {manifest.OTHER_DIRECTORY_HINT}.",
            code="output_overwrites_input",
        )
    source_files = [source.path / name for name in manifest.list_managed_files(source.path)]
    data_paths = manifest.read_input_paths(source.path).values()
    manifest.check_run_directory(output_directory, [*source_files, *data_paths])

    has_run = (output_directory / RUN_RECORD_FILE).is_file()
    if has_run and RunDirectory(output_directory).record.source_run is None:
        raise UserError(
            f"output={output_directory} holds a trained run, and calibrate replaces only its own results. "
            f"{manifest.OTHER_DIRECTORY_HINT}.",
            code="output_exists",
        )


def recalibrate_run(
    source: RunDirectory, settings: CalibrationSettings, output_directory: Path
) -> PublishedRun:
    """Write the run that training with `settings` would have written, except for its report.

    Args:
        source: The result of `open_source_run`. It is only read.
        settings: The new settings.
        output_directory: Receives the run. It must have passed `check_output_directory`.

    Raises:
        UserError: If `settings` do not suit the task or the held-out rows, or the files of `source` are damaged.
    """
    bundle = read_bundle(source.path)
    held_out = read_held_out_record(source.path)
    if held_out.weights_digest != compute_weights_digest(bundle):
        cause = ValueError("it belongs to other weights")
        raise create_corrupt_run_error(source.path / HELD_OUT_FILE, cause)

    stored_config = _read_stored_config(source)
    config = ExperimentConfig(
        calibration=settings.calibration,
        decision=settings.decision,
        evaluation=EvaluationConfig(ece_bins=source.config.evaluation.ece_bin_count),
        gate=stored_config.get("gate", {}),
    )
    task = restore_bundle_task(bundle.metadata)
    task.check_config(config)
    held_out.outputs.status.check_config(config)
    task = task.with_miss_costs(settings.decision.miss_cost, held_out.training_labels)
    bundle = bundle.replace_metadata(miss_costs=task.miss_costs, positive_class=task.positive_class)
    result = calibrate_model(bundle, held_out.outputs, config)

    with TemporaryDirectory() as staging_name:
        staging_directory = Path(staging_name)
        _copy_unchanged_files(source, staging_directory)
        write_recalibrated_metrics(staging_directory, source, task, held_out, result.metrics)
        _write_run_record(staging_directory, source, settings, held_out, result)
        write_saved_model(staging_directory, _refit_output_drift(result.bundle, result.test_rows))
        if stored_config:
            config_yaml = yaml.safe_dump(stored_config | settings.to_json(), sort_keys=False)
            write_atomically(staging_directory / CONFIG_FILE, config_yaml.encode())
        if (source.path / JOB_FILE).is_file():
            _write_job_record(staging_directory, source, settings, config)
        return publish_run(staging_directory, output_directory, config.gate, expects_model=True)


def _read_stored_config(run: RunDirectory) -> dict[str, Any]:
    """Return the content of the config.yaml of `run`. A run of `distill` has none."""
    path = run.path / CONFIG_FILE
    if not path.is_file():
        return {}
    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise create_corrupt_run_error(path, ValueError("it is not a YAML mapping")) from error


def _copy_unchanged_files(source: RunDirectory, directory: Path) -> None:
    source_paths = {name: source.path / name for name in UNCHANGED_FILES}
    source_paths[run_directory.CURVES_FILE] = source.curves_path
    for name, path in source_paths.items():
        if path.is_file():
            shutil.copyfile(path, directory / name)


def _refit_output_drift(bundle: Bundle, test_rows: PredictedRows) -> Bundle:
    """Return `bundle` with histograms of `test_rows`, if it monitors its own outputs and not a table's columns."""
    if bundle.metadata.drift_reference is None:
        return bundle
    reference = DriftReference.from_json(bundle.metadata.drift_reference)
    if PREDICTION_COLUMN not in reference.columns:
        return bundle
    reference.columns = fit_output_drift_reference(
        test_rows.dataset, test_rows.output_columns
    ).columns
    return bundle.replace_metadata(drift_reference=reference.to_json())


def _write_run_record(
    directory: Path,
    source: RunDirectory,
    settings: CalibrationSettings,
    held_out: HeldOutRecord,
    result: CalibrationResult,
) -> None:
    """Write the run.json of `source`, with the settings, the measurements and the findings of the new calibration."""
    record = source.record.model_copy(deep=True)
    record.source_run = str(source.path.absolute())
    record.settings = record.settings | settings.to_json()
    record.task.miss_costs = list(result.bundle.metadata.miss_costs)
    record.task.positive_class = result.bundle.metadata.positive_class
    record.findings = [*record.findings[: held_out.training_finding_count], *result.findings]
    record.notices = list_notices(record.findings)
    record.warnings = list_warnings(record.findings)
    serving_costs = record.deployment.serving_costs
    record.deployment = result.record.model_copy(update={"serving_costs": serving_costs})
    write_json(directory / RUN_RECORD_FILE, record.to_json())


def _write_job_record(
    directory: Path, source: RunDirectory, settings: CalibrationSettings, config: ExperimentConfig
) -> None:
    """Write the job.json of a single run that trained nothing, so that `end2 report` can list it with other runs."""
    source_job = JobRecord.read(source.path)
    new_keys = {override.partition("=")[0] for override in settings.overrides}
    remaining_overrides = [
        override for override in source_job.overrides if override.partition("=")[0] not in new_keys
    ]
    job = JobRecord([*remaining_overrides, *settings.overrides], failure=None, is_reused=True)
    job = replace(job, logger=source_job.logger, report=source_job.report)
    job.failed_gates = describe_failed_gates(config.gate, RunDirectory(directory))
    job.write(directory)
