"""Checks that an experiment can run as configured. They all precede training."""

from end2_lightning.config import ExperimentConfig
from end2_lightning.data.dataset import Dataset
from end2_lightning.deployment.verdict import check_gate_names
from end2_lightning.experiment.cross_validation import Split
from end2_lightning.experiment.held_out_outputs import HeldOutStatus
from end2_lightning.experiment.plan import ExperimentPlan
from end2_lightning.tasks.base import get_task_class
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.diagnostics import Finding
from end2_lightning.utils.errors import UserError

MIN_TRAINING_ROW_COUNT = 2


def check_config(config: ExperimentConfig) -> None:
    """Raise `UserError` if `config` is invalid for any data."""
    check_gate_names(config.gate)
    get_task_class(config.data.task).check_config(config)
    if config.model.name == "control":
        raise UserError(
            "model.name=control is reserved for the control. Choose another.", code="invalid_value"
        )


def check_training_row_count(dataset: Dataset) -> None:
    """Raise `UserError` if `dataset`, or one of its folds, has fewer than `MIN_TRAINING_ROW_COUNT` training rows."""
    row_count = min(len(split.train) for split in (dataset, *dataset.folds))
    if row_count < MIN_TRAINING_ROW_COUNT:
        raise UserError(
            f"Holding out test rows leaves {console.format_count(row_count, 'training row')}; "
            f"expected at least {MIN_TRAINING_ROW_COUNT}. Add more rows.",
            code="too_few_rows",
        )


def check_held_out_rows(config: ExperimentConfig, split: Split) -> None:
    """Raise `UserError` if `split` lacks the held-out rows that `config` needs, such as for calibration."""
    ensemble = split.ensemble
    get_held_out_status(config, split).check_config(config)
    if config.evaluation.shift and split.is_cross_tested:
        raise UserError(
            "evaluation.shift needs test rows that the saved model never saw. Add data.test_size=0.2.",
            code="no_unseen_rows",
        )
    if config.evaluation.shift and not ensemble.accepts_new_inputs:
        raise UserError(
            "evaluation.shift needs members that can predict new images. Leave it or ensemble.outputs out.",
            code="teacher_outputs_unavailable",
        )
    for name in config.gate:
        if name.startswith("ood_") and split.data.dataset.ood is None:
            raise UserError(
                f"gate.{name} needs OOD test rows. Add data.ood=FILE.", code="missing_ood_data"
            )


def get_held_out_status(config: ExperimentConfig, split: Split) -> HeldOutStatus:
    """Return what can be fitted on the held-out rows of `split`."""
    ensemble = split.ensemble
    return HeldOutStatus(
        has_labels=config.evaluation.labels,
        validation_row_count=len(split.labeled_rows["val"]),
        has_seen_validation_rows=ensemble.has_seen_validation_rows,
        is_in_sample=ensemble.is_in_sample,
        in_sample_hint=ensemble.in_sample_hint,
    )


def check_auxiliary_outputs(plan: ExperimentPlan) -> list[Finding]:
    """Return a finding if the student gets no auxiliary rows because `ensemble.outputs` does not cover any."""
    config = plan.config
    if not config.ensemble.outputs or plan.students is None:
        return []
    if plan.data.auxiliary_set or config.auxiliary.source == "none":
        return []
    message = (
        "ensemble.outputs has no `auxiliary` array, so the run has auxiliary=none, and the student may be "
        "confident far from the training rows."
    )
    hint = "Add one with auxiliary=file, or use end2_lightning.distill."
    return [diagnostics.create_care_finding("no_auxiliary_outputs", message, hint)]
