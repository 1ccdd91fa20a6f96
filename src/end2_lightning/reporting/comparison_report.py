"""The verdict and the report of `end2 compare`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

from end2_lightning.artifacts.comparison_record import ComparisonRecord
from end2_lightning.artifacts.manifest import DIFFERENCES_FIGURE_NAME
from end2_lightning.deployment.decision_checks import describe_error_limit
from end2_lightning.deployment.evaluation_result import ScoredPredictions
from end2_lightning.deployment.model_comparison import (
    BETTER,
    MIXED,
    NO_CLEAR_DIFFERENCE,
    WORSE,
    ComparedModel,
    MetricComparison,
    ModelComparison,
    Priority,
)
from end2_lightning.deployment.model_table import ModelTable
from end2_lightning.deployment.verdict import DO_NOT_SHIP, SHIP, UNDECIDED, Verdict
from end2_lightning.metrics.confidence_intervals import RowLosses
from end2_lightning.metrics.specs import METRIC_FORMATS, join_phrases
from end2_lightning.reporting.deployment_tables import build_drift_table
from end2_lightning.reporting.figures import BLACK, COLORS, GRAY, GRID_COLOR, Plot
from end2_lightning.reporting.html import write_page
from end2_lightning.reporting.table_format import ReportTable
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.utils import console
from end2_lightning.utils.diagnostics import Finding

#: The decision and the start of the headline, by outcome.
DECISIONS = {
    BETTER: (SHIP, "The new model is clearly better than the baseline"),
    WORSE: (DO_NOT_SHIP, "Keep the baseline. The new model is clearly worse"),
    MIXED: (UNDECIDED, "The new model is better in one respect and worse in another"),
    NO_CLEAR_DIFFERENCE: (
        UNDECIDED,
        "The new model is not clearly better or worse than the baseline",
    ),
}
#: The name in a sentence of each metric that can be a criterion.
METRIC_NAMES = {
    "accepted_error": "error on the accepted rows",
    "accepted_share": "accepted share",
    "cost": "cost",
    "error": "error",
    "rmse": "RMSE",
    "scaled_rmse": "RMSE in standard deviations",
    "roc_auc": "ROC-AUC for rare classes",
}
OUTCOME_COLORS = {BETTER: COLORS[2], WORSE: COLORS[1], NO_CLEAR_DIFFERENCE: GRAY}
MAX_LISTED_CLASSES = 20


class _ClassLosses(NamedTuple):
    """The losses of both models for the class, label or target `name`, under the result column `metric`."""

    name: str
    metric: str
    new: RowLosses
    baseline: RowLosses


def build_comparison_verdict(
    comparison: ModelComparison, scored: ScoredPredictions, findings: Sequence[Finding]
) -> Verdict:
    """Return the headline and the table of `comparison`, on the rows of `scored`, with `findings` as next steps."""
    decision, _ = DECISIONS[comparison.outcome]
    table = _build_metric_table(comparison, scored)
    return Verdict(decision, _format_headline(comparison), findings, table=table)


def _format_headline(comparison: ModelComparison) -> str:
    """Return the outcome of `comparison` and its reason, as a sentence."""
    violation = comparison.violation
    if violation is not None and not comparison.deciding_metrics:
        return (
            f"Do not promote the new model. It clearly breaks its limit of {describe_error_limit(violation.rule)}: "
            f"its {METRIC_NAMES['accepted_error']} is at least {violation.error_lower_bound:.2%}."
        )

    _, opening = DECISIONS[comparison.outcome]
    metrics = comparison.deciding_metrics or comparison.metrics[:1]
    reasons = []
    for metric in metrics:
        metric_format = METRIC_FORMATS[metric.metric]
        new_text = metric_format.format_with_unit(metric.new_value)
        baseline_text = metric_format.format_with_unit(metric.baseline_value)
        reasons.append(f"its {METRIC_NAMES[metric.metric]} is {new_text} against {baseline_text}")
    return f"{opening}: {join_phrases(reasons)}."


def _build_metric_table(comparison: ModelComparison, scored: ScoredPredictions) -> ModelTable:
    """Return the metrics of `comparison` on the rows of `scored`. Those that decide the outcome come first."""
    deciding_metrics = comparison.deciding_metrics
    other_metrics = [metric for metric in comparison.metrics if metric not in deciding_metrics]
    rows = []
    for metric in deciding_metrics + other_metrics:
        metric_format = METRIC_FORMATS[metric.metric]
        outcome_text = metric.outcome
        if metric.outcome != NO_CLEAR_DIFFERENCE and metric not in deciding_metrics:
            outcome_text += " (not decisive)"
        rows.append(
            [
                metric_format.label,
                metric_format.format_number(metric.new_value),
                metric_format.format_number(metric.baseline_value),
                metric_format.format_estimate(metric.difference, "+"),
                outcome_text,
            ]
        )

    rows_text = console.format_count(len(scored.labels), "row")
    if scored.block_ids is not None:
        rows_text += f" in {len(np.unique(scored.block_ids)):,} groups or periods"
    caption = f"On {rows_text}, with paired {100 * comparison.confidence_level:.3g}% intervals:"
    legend = (
        f"A difference is clear if its whole interval is beyond {100 * comparison.tolerance:g}% of the baseline's "
        "loss. The error limit decides first, then the cost and the accepted share, then the other criteria."
    )
    return ModelTable(
        caption, ["Metric", "New", "Baseline", "New − baseline", "Result"], rows, legend
    )


def write_comparison_report(
    output_directory: Path,
    record: ComparisonRecord,
    comparison: ModelComparison,
    verdict: Verdict,
    new: ComparedModel,
    baseline: ComparedModel,
    notices: Sequence[Finding],
) -> None:
    """Write report.html and its figure.

    Args:
        output_directory: Receives the files.
        record: Supplies the paths and the drifted columns.
        comparison: The compared metrics.
        verdict: The result of `build_comparison_verdict`.
        new: The new model's predictions.
        baseline: The baseline's predictions.
        notices: The findings on how the file was read.
    """
    drift_table = replace(
        build_drift_table(record.drifts), title="Drift since the baseline was trained"
    )
    caption = (
        "The change in each loss, relative to the larger of the two. For the accepted share and the ROC-AUC, the loss "
        "is the remainder to 100%. A clear difference lies outside the gray band."
    )
    plot = Plot(
        DIFFERENCES_FIGURE_NAME,
        caption,
        partial(_draw_differences, comparison),
        "Differences in the criteria",
    )
    write_page(
        output_directory,
        title=f"Comparison on {Path(record.input_path).name}",
        introduction=f"The new model is {record.run_path}, and the baseline is {record.baseline_path}.",
        tables=[_build_class_table(new.decisions, baseline.decisions), drift_table],
        plots=[plot],
        verdict=verdict,
        notices=notices,
    )


def _list_class_losses(new: ScoredPredictions, baseline: ScoredPredictions) -> list[_ClassLosses]:
    """Return the losses on the rows of each class, or of each label or target. One regression target has none."""
    task = new.task
    class_losses = []
    if isinstance(task, ClassificationTask):
        for class_index in np.unique(new.labels):
            row_mask = new.labels == class_index
            name = str(task.classes[class_index])
            class_losses.append(
                _ClassLosses(
                    name, "error", new.get_losses()[row_mask], baseline.get_losses()[row_mask]
                )
            )
        return class_losses

    labels = torch.tensor(new.labels)
    new_outputs = task.split_by_output(new.prediction, labels)
    baseline_outputs = task.split_by_output(baseline.prediction, labels)
    for new_output, baseline_output in zip(new_outputs, baseline_outputs, strict=True):
        row_mask = new_output.row_mask.numpy()
        new_scored = ScoredPredictions(
            new_output.prediction,
            new_output.labels.numpy(),
            new_output.task,
            block_ids=None if new.block_ids is None else new.block_ids[row_mask],
            weights=None if new.weights is None else new.weights[row_mask],
        )
        baseline_scored = replace(new_scored, prediction=baseline_output.prediction)
        metric = new_scored.headline_metric.column
        class_losses.append(
            _ClassLosses(
                new_output.name, metric, new_scored.get_losses(), baseline_scored.get_losses()
            )
        )
    return class_losses


def _build_class_table(new: ScoredPredictions, baseline: ScoredPredictions) -> ReportTable:
    """Return the error or the RMSE of both models for the classes, labels or targets that have worsened the most."""
    class_losses = _list_class_losses(new, baseline)
    class_losses.sort(key=lambda losses: losses.baseline.score - losses.new.score)
    rows = []
    metric_label = ""
    for losses in class_losses[:MAX_LISTED_CLASSES]:
        metric_format = METRIC_FORMATS[losses.metric]
        metric_label = metric_format.label
        rows.append(
            [
                losses.name,
                f"{len(losses.new.values):,}",
                metric_format.format_number(losses.new.score),
                metric_format.format_number(losses.baseline.score),
                metric_format.format_estimate(losses.new.estimate_difference(losses.baseline), "+"),
            ]
        )
    note = "The largest increase comes first, with its paired 95% interval. These rows do not decide the outcome."
    if len(class_losses) > MAX_LISTED_CLASSES:
        note += f" {len(class_losses) - MAX_LISTED_CLASSES:,} more are omitted."
    noun = "class" if isinstance(new.task, ClassificationTask) else "output"
    header = [noun.capitalize(), "Rows", "New", "Baseline", "New − baseline"]
    return ReportTable("classes", f"{metric_label} by {noun}", header, rows, note)


def _draw_differences(comparison: ModelComparison) -> Figure:
    """Draw the relative difference of each criterion of `comparison`, with its interval."""
    metrics = [
        metric for metric in comparison.metrics if metric.priority != Priority.NOT_A_CRITERION
    ]
    figure = Figure(figsize=(6, 0.8 + 0.4 * len(metrics)))
    axes = figure.subplots()
    for position, metric in enumerate(metrics):
        percent_factor = _get_percent_factor(metric)
        difference = metric.loss_difference.scale_by(percent_factor)
        band_width = comparison.tolerance * metric.baseline_loss * percent_factor
        axes.barh(position, 2 * band_width, left=-band_width, height=1, color=GRID_COLOR)
        axes.errorbar(
            difference.mean,
            position,
            xerr=difference.margin,
            fmt="o",
            capsize=3,
            color=OUTCOME_COLORS[metric.outcome],
        )
    axes.axvline(0, color=BLACK, linewidth=0.8)
    labels = [METRIC_FORMATS[metric.metric].label.removesuffix(" %") for metric in metrics]
    axes.set_yticks(range(len(metrics)), labels)
    axes.set_ylim(len(metrics) - 0.5, -0.5)
    max_magnitude = 1.05 * max(np.abs(axes.get_xlim()))
    axes.set_xlim(-max_magnitude, max_magnitude)
    axes.set_xlabel("← new model is better        change in loss, %        new model is worse →")
    return figure


def _get_percent_factor(metric: MetricComparison) -> float:
    """Return the factor that converts a loss of `metric` to a percentage of the larger of the two models' losses."""
    max_loss = max(metric.new_loss, metric.baseline_loss)
    return 100 / max_loss if max_loss > 0 else 100
