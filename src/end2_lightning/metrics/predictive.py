"""Score predictions against labels, in float64, for one weighting of the rows or for several at once."""

import torch
from torch import Tensor

from end2_lightning.losses.prediction import Prediction
from end2_lightning.metrics.inputs import LabeledPredictions
from end2_lightning.metrics.schema import PredictiveMetric
from end2_lightning.metrics.specs import (
    get_macro_averaged_metric_names,
    get_metric_specs,
    get_per_output_metric_names,
)
from end2_lightning.tasks.base import Task
from end2_lightning.utils.sample_weights import get_weights_or_ones


def score_weightings(
    task: Task, bin_count: int, prediction: Prediction, labels: Tensor, weights: Tensor
) -> dict[str, Tensor]:
    """Compute the predictive metrics of `task` under S weightings of the rows.

    Args:
        task: The task, which selects the metrics.
        bin_count: The number of calibration bins.
        prediction: The prediction for N rows.
        labels: The labels [N], or [N, L] for a multi-output task.
        weights: The weightings [S, N].

    Returns:
        The values [S] by metric name. A metric of a single label or target is named `<metric>/<output>`.
    """
    rows = LabeledPredictions(
        task=task, prediction=prediction, labels=labels, weights=weights, bin_count=bin_count
    )
    metrics = {}
    for spec in get_metric_specs(PredictiveMetric):
        if task.name in spec.tasks:
            metrics[spec.name] = spec.compute(rows)
    return metrics | _score_outputs(rows)


def _score_outputs(rows: LabeledPredictions) -> dict[str, Tensor]:
    """Return the macro-averaged and the per-output metrics [S] of `rows`. A single-output task has none."""
    averaged_names = get_macro_averaged_metric_names(rows.task.name)
    per_output_names = get_per_output_metric_names(rows.task.name)
    required_names = {*averaged_names, *per_output_names}
    specs = [spec for spec in get_metric_specs(PredictiveMetric) if spec.name in required_names]

    metrics_by_output = {}
    for output in rows.task.split_by_output(rows.prediction, rows.labels):
        output_rows = LabeledPredictions(
            task=output.task,
            prediction=output.prediction,
            labels=output.labels,
            weights=rows.weights[:, output.row_mask],
            bin_count=rows.bin_count,
        )
        metrics_by_output[output.name] = {spec.name: spec.compute(output_rows) for spec in specs}

    metrics = {}
    # This keeps the stack from being empty if no output has labels.
    nan_values = rows.weights.new_full((len(rows.weights),), torch.nan)
    for name in averaged_names:
        output_values = [output_metrics[name] for output_metrics in metrics_by_output.values()]
        metrics[name] = torch.stack([nan_values, *output_values]).nanmean(0)
    for name in per_output_names:
        for output_name, output_metrics in metrics_by_output.items():
            metrics[f"{name}/{output_name}"] = output_metrics[name]
    return metrics


def score_predictions(
    task: Task,
    bin_count: int,
    prediction: Prediction,
    labels: Tensor,
    weights: Tensor | None = None,
) -> dict[str, float]:
    """Compute the predictive metrics of `task`.

    Args:
        task: The task, which selects the metrics.
        bin_count: The number of calibration bins.
        prediction: The prediction for N rows.
        labels: The labels [N], or [N, L] for a multi-output task.
        weights: The rows' weights [N], or None for equal weights.

    Returns:
        The values by metric name.
    """
    row_weights = get_weights_or_ones(weights, len(labels)).to(labels.device, torch.float64)
    metrics = score_weightings(task, bin_count, prediction, labels, row_weights[None])
    return {name: float(values) for name, values in metrics.items()}
