"""Build the tables for deploying a model: selective prediction, deferral, class metrics, label errors and drift."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from end2_lightning.artifacts.evaluation_record import DriftRecord
from end2_lightning.artifacts.run_directory import ENSEMBLE
from end2_lightning.deployment.evaluation_result import TEACHER, EvaluationResult, ScoredPredictions
from end2_lightning.deployment.goal import compute_goal_losses, get_goal_metric
from end2_lightning.deployment.label_errors import find_suspect_labels
from end2_lightning.deployment.row_scores import compute_log_risk
from end2_lightning.metrics.schema import MISSING_TEXT
from end2_lightning.metrics.specs import (
    METRIC_FORMATS,
    PER_CLASS_COLUMNS,
    get_per_output_metric_names,
)
from end2_lightning.reporting.row_format import format_label, format_prediction
from end2_lightning.reporting.table_format import ReportTable

DEFERRED_FRACTIONS = (0, 0.05, 0.1, 0.2, 0.5, 1)
MAX_SUSPECT_ROWS = 10


def build_error_limits_table(result: EvaluationResult) -> ReportTable:
    """Return the acceptance and error rates of `result` for each candidate value of `decision.max_error`."""
    decision = result.deployment.decision
    rows = []
    note = ""
    for option in decision.options:
        limit_text = f"{100 * option.rule.max_error:g}%"
        if option.rule == decision.rule:
            limit_text += " (saved)"
        test_metrics = option.test_metrics
        accepted_text = METRIC_FORMATS["accepted_share"].format_number(
            test_metrics.accepted_fraction
        )
        error_text = MISSING_TEXT
        if test_metrics.error_rate is not None:
            error_text = METRIC_FORMATS["accepted_error"].format_number(test_metrics.error_rate)
        rows.append([limit_text, accepted_text, error_text])
        note = (
            f"The test rows that are accepted at each limit. The rules are calibrated on {decision.row_count:,} "
            f"held-out rows with {100 * option.rule.confidence:g}% confidence. Set decision.max_error to save one."
        )
    header = ["Error limit", "Accepted %", "Accepted error %"]
    return ReportTable("limits", "Selective prediction with a guarantee", header, rows, note)


def build_deferral_table(result: EvaluationResult) -> ReportTable:
    """Return the score and the latency if the student of `result` defers its least confident rows to its teacher."""
    teacher = result.comparison_models.get(TEACHER)
    rows = []
    if teacher is not None:
        rows = _format_deferral_rows(result, teacher)

    note = "The teacher predicts the student's least confident rows. The time is relative to the student's."
    holdout = result.holdout
    if holdout.fold_count:
        note += (
            " The scores are those of the cross-validation teachers, "
            f"with {holdout.fold_member_count} members each."
        )
    metric_format = METRIC_FORMATS[get_goal_metric(result.task).column]
    header = ["Deferred", metric_format.label, "Time"]
    return ReportTable("deferral", "Deferral to the teacher", header, rows, note)


def _format_deferral_rows(result: EvaluationResult, teacher: ScoredPredictions) -> list[list[str]]:
    student = result.model
    metric = get_goal_metric(result.task).column
    student_losses = compute_goal_losses(student)
    teacher_losses = compute_goal_losses(teacher)
    confidences = -compute_log_risk(result.task, student.prediction)
    confidence_ranks = confidences.argsort(stable=True).argsort().numpy()

    latencies = {}
    for name, cost in result.deployment.serving_costs.items():
        latencies[name] = max(cost.seconds_by_batch_size.values())
    teacher_seconds = latencies.pop(ENSEMBLE, None)
    student_seconds = max(latencies.values(), default=None)

    rows = []
    for fraction in DEFERRED_FRACTIONS:
        is_deferred = confidence_ranks < fraction * len(confidence_ranks)
        losses = np.where(is_deferred, teacher_losses.values, student_losses.values)
        score = replace(student_losses, values=losses).score
        time_text = MISSING_TEXT
        if teacher_seconds and student_seconds:
            # The student does not run if every row is deferred.
            student_time = 1 if fraction < 1 else 0
            teacher_time = fraction * teacher_seconds / student_seconds
            time_text = f"{student_time + teacher_time:.1f}"
        rows.append([f"{fraction:.0%}", METRIC_FORMATS[metric].format_number(score), time_text])
    return rows


def build_class_metrics_table(result: EvaluationResult) -> ReportTable:
    """Return the class metrics of `result`, such as precision and recall, after any temperature scaling."""
    metrics = {**result.metrics, **result.deployment.tempered_metrics}
    rows = []
    for name in PER_CLASS_COLUMNS:
        if name not in result.metrics:
            continue
        if name == "cost" and not result.task.miss_costs:
            continue
        metric_format = METRIC_FORMATS[name]
        rows.append([metric_format.label, metric_format.format_number(metrics[name])])

    is_multi_output = bool(get_per_output_metric_names(result.task.name))
    note = "These are macro averages over the classes."
    if len(result.class_names) == 2 and not is_multi_output:
        positive_name = result.class_names[result.task.positive_class]
        note = f"These are for {positive_name!r}."
    return ReportTable("scores", "Classification metrics", ["Metric", "Value"], rows, note)


def build_per_output_table(result: EvaluationResult) -> ReportTable:
    """Return the metrics of each label or target in `result`. A single-output task has no rows."""
    metrics = get_per_output_metric_names(result.task.name)
    output_names = result.class_names if metrics else []
    rows = []
    for output_name in output_names:
        row = [output_name]
        for metric in metrics:
            value = result.get_metric(f"{metric}/{output_name}")
            row.append(METRIC_FORMATS[metric].format_number(value))
        rows.append(row)
    metric_labels = [METRIC_FORMATS[metric].label for metric in metrics]
    return ReportTable("parts", "Metrics by output", ["", *metric_labels], rows)


def build_suspect_labels_table(
    result: EvaluationResult, row_numbers: np.ndarray | None
) -> ReportTable:
    """Return the test rows whose labels are least likely under the model.

    Args:
        result: The evaluation of the model on N held-out rows.
        row_numbers: The number [N] of each row in the user's file. If None, the table has no rows.
    """
    model = result.model
    task_name = result.task.name
    suspect_indices = find_suspect_labels(result.task, model.prediction, torch.tensor(model.labels))
    rows = []
    if row_numbers is not None:
        for row_index in suspect_indices[:MAX_SUSPECT_ROWS].tolist():
            label_text = format_label(task_name, model.labels, row_index, result.class_names)
            prediction_text = format_prediction(
                task_name, model.prediction, row_index, result.class_names
            )
            rows.append([str(row_numbers[row_index]), label_text, prediction_text])
    note = (
        f"{len(suspect_indices):,} of {result.row_count:,} held-out labels are very unlikely under the model. "
        "Check them, but expect some to be correct. Rows are numbered as in an editor."
    )
    header = ["Row", "Label", "Prediction"]
    return ReportTable(
        "suspects", "Suspected label errors", header, rows, note, text_column_count=3
    )


def build_drift_table(drifts: Sequence[DriftRecord]) -> ReportTable:
    """Return a row for each of the `drifts` between new rows and the training data."""
    note = "The distance is the fraction of the rows since the onset that must change to match the training data."
    header = ["Column", "Change", "Onset", "Distance %"]
    if any(drift.importance is not None for drift in drifts):
        header.append("Importance %")
        note += " The importance is the column's share of the NLL increase from shuffling each column in turn."

    rows = []
    for drift in drifts:
        row = [drift.column_name, drift.description, drift.onset, drift.distance_percent]
        if drift.importance is not None:
            row.append(f"{100 * drift.importance:.0f}")
        rows.append(row)
    return ReportTable("moves", "Drift", header, rows, note, text_column_count=3)
