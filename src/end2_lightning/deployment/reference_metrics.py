"""Collect a run's test metrics for the bundle, so that `end2 evaluate` can compare new rows with them."""

import math
from dataclasses import replace
from pathlib import Path

import torch

from end2_lightning.artifacts.bundle import BundleMetadata
from end2_lightning.artifacts.predictions import read_predictions
from end2_lightning.artifacts.run_directory import (
    DEPLOYMENT_COLUMNS,
    METRIC_COLUMNS,
    RUN_RECORD_FILE,
    RunDirectory,
)
from end2_lightning.deployment.evaluation_result import (
    EvaluationResult,
    ReferenceMetrics,
    get_baseline,
    load_evaluation_result,
)
from end2_lightning.deployment.goal import compute_goal_losses
from end2_lightning.deployment.verdict import DO_NOT_SHIP, compute_run_verdict
from end2_lightning.metrics.predictive import score_predictions
from end2_lightning.utils.stored_names import deserialize_record


def load_reference_metrics(
    metadata: BundleMetadata, directory: Path | None
) -> ReferenceMetrics | None:
    """Return the reference metrics in `metadata`. An earlier release stored none, but `directory` may hold its run."""
    if metadata.reference_metrics:
        return deserialize_record(ReferenceMetrics, metadata.reference_metrics)
    if directory is not None and (directory / RUN_RECORD_FILE).exists():
        return build_reference_metrics(RunDirectory(directory))
    return None


def build_reference_metrics(run: RunDirectory) -> ReferenceMetrics | None:
    """Return the reference metrics of the model that `run` saved, or None if every student diverged."""
    evaluation = load_evaluation_result(run)
    if evaluation is None:
        return None
    verdict = compute_run_verdict(run)
    rejection_message = verdict.headline if verdict.decision == DO_NOT_SHIP else None

    bin_count = run.config.evaluation.ece_bin_count
    margin = evaluation.model.get_losses().estimate.margin
    has_margin = evaluation.has_labels and math.isfinite(margin)
    baseline = get_baseline(run, read_predictions(run.path))
    return ReferenceMetrics(
        row_count=evaluation.row_count,
        metrics=_collect_metrics(evaluation, bin_count),
        margin=margin if has_margin else None,
        baseline=baseline.to_json(),
        is_in_sample=evaluation.is_in_sample,
        rejection_message=rejection_message,
        target_columns=run.config.data.target,
        group_column=evaluation.holdout.group_column,
        time_column=evaluation.holdout.time_column,
        ece_bin_count=bin_count,
        weight_column=run.config.data.weight_column,
        other_group_columns=evaluation.holdout.other_group_columns,
    )


def _collect_metrics(evaluation: EvaluationResult, bin_count: int) -> dict[str, float]:
    """Return the finite metrics of `evaluation`, to ten significant digits. `bin_count` is that of the ECE."""
    metrics = {}
    for name in (*METRIC_COLUMNS, *DEPLOYMENT_COLUMNS):
        if name in evaluation.metrics:
            metrics[name] = evaluation.metrics[name]

    if evaluation.has_labels:
        # Score the prediction as it is served: at the saved temperature, and as a Gaussian instead of a Student-t.
        model = evaluation.model
        served_prediction = replace(model.prediction, degrees=None)
        labels = torch.tensor(model.labels)
        metrics |= score_predictions(
            evaluation.task, bin_count, served_prediction, labels, model.row_weights
        )
        if evaluation.task.miss_costs:  # The results of a multilabel run have no column `cost`.
            metrics["cost"] = compute_goal_losses(model).score

    rounded_metrics = {}
    for name, value in metrics.items():
        if math.isfinite(value):
            rounded_metrics[name] = float(f"{value:.10g}")
    return rounded_metrics
