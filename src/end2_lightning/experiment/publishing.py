"""Move a finished run from its staging directory into the output directory, unless a gate rejects it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from end2_lightning.artifacts.bundle import Bundle, write_bundle
from end2_lightning.artifacts.manifest import BUNDLE_METADATA_FILE, remove_rejected_run, replace_run
from end2_lightning.artifacts.run_directory import MODEL_DIRECTORY, REJECTED_DIRECTORY, RunDirectory
from end2_lightning.deployment.reference_metrics import build_reference_metrics
from end2_lightning.deployment.verdict import check_gates, describe_failed_gates
from end2_lightning.utils.stored_names import serialize_record

if TYPE_CHECKING:  # these import Lightning, which `end2 calibrate` does not need
    from end2_lightning.experiment.evaluation import SplitEvaluation
    from end2_lightning.experiment.plan import ExperimentPlan


class PublishedRun(NamedTuple):
    """The `directory` that a run was moved to, and the message of its `rejection` if it has one."""

    directory: Path
    rejection: str | None


@dataclass(frozen=True)
class ExperimentOutcome:
    """The result of `run_experiment`.

    Attributes:
        directory: Where the run's files are: the output directory, or its `rejected/` subdirectory.
        is_reused: Whether all models, and the ensemble's predictions, came from the cache.
        rejection: The message to exit with if a gate failed or the earlier model was kept, and else None.
    """

    directory: Path
    is_reused: bool
    rejection: str | None


def write_saved_model(staging_directory: Path, bundle: Bundle) -> None:
    """Write `bundle` with its reference metrics, which are read from the run's other files in `staging_directory`."""
    reference_metrics = build_reference_metrics(RunDirectory(staging_directory))
    if reference_metrics is not None:
        bundle = bundle.replace_metadata(reference_metrics=serialize_record(reference_metrics))
    write_bundle(staging_directory / MODEL_DIRECTORY, bundle)


def publish_results(
    staging_directory: Path,
    output_directory: Path,
    plan: ExperimentPlan,
    evaluations: Sequence[SplitEvaluation],
) -> ExperimentOutcome:
    """Call `publish_run` with the gates of `plan`, and report whether `plan` and its `evaluations` were cached."""
    is_ensemble_cached = all(evaluation.ensemble.is_cached for evaluation in evaluations)
    is_reused = is_ensemble_cached and plan.trained_counts.total() == 0
    expects_model = plan.students is not None
    published_run = publish_run(
        staging_directory, output_directory, plan.config.gate, expects_model
    )
    return ExperimentOutcome(published_run.directory, is_reused, published_run.rejection)


def publish_run(
    staging_directory: Path, output_directory: Path, gates: Mapping[str, float], expects_model: bool
) -> PublishedRun:
    """Replace the run in `output_directory` with the one in `staging_directory`.

    A run that fails a gate, or has no model, never replaces another model. It goes into `rejected/` instead.

    Args:
        staging_directory: The files of a finished run.
        output_directory: The run's output directory, which may hold an earlier run.
        gates: The limits `gate.<metric>`.
        expects_model: Whether the run trained students, so that it has failed if it has no model.
    """
    contents = {}
    for path in staging_directory.rglob("*"):
        if path.is_file():
            name = path.relative_to(staging_directory).as_posix()
            contents[name] = path.read_bytes()

    reason = _find_rejection_reason(staging_directory, output_directory, gates, expects_model)
    if reason is not None:
        rejected_directory = output_directory / REJECTED_DIRECTORY
        replace_run(rejected_directory, contents)
        message = f"{reason}. The model in {output_directory} is unchanged, and this run is in {rejected_directory}."
        return PublishedRun(rejected_directory, message)

    replace_run(output_directory, contents)
    remove_rejected_run(output_directory)
    gate_failure = describe_failed_gates(gates, RunDirectory(output_directory))
    return PublishedRun(output_directory, gate_failure)


def _find_rejection_reason(
    staging_directory: Path, output_directory: Path, gates: Mapping[str, float], expects_model: bool
) -> str | None:
    """Return why the staged run must not replace the model in `output_directory`, or None if it may."""
    existing_metadata = output_directory / MODEL_DIRECTORY / BUNDLE_METADATA_FILE
    staged_metadata = staging_directory / MODEL_DIRECTORY / BUNDLE_METADATA_FILE
    if not existing_metadata.is_file():
        return None
    if staged_metadata.is_file():
        # The metadata holds the checksum of the weights, and no timings, so a rerun reproduces it exactly.
        if staged_metadata.read_bytes() == existing_metadata.read_bytes():
            return None
    elif expects_model:
        return "Every student diverged, so this run has no model"

    findings = list(check_gates(gates, RunDirectory(staging_directory)))
    if not findings:
        return None
    return "; ".join(finding.reason for finding in findings)
