"""Build the tables that support a verdict: paired comparisons, recall by class, and the OOD detector's rates."""

import math

from end2_lightning.deployment.evaluation_result import (
    BASELINE,
    EvaluationResult,
)
from end2_lightning.metrics.confidence_intervals import compute_wilson_interval
from end2_lightning.metrics.schema import MISSING_TEXT
from end2_lightning.metrics.specs import METRIC_FORMATS
from end2_lightning.reporting.table_format import ReportTable


def build_verdict_tables(result: EvaluationResult) -> list[ReportTable]:
    """Return the tables that support the verdict on `result`. Without labels, only the OOD detector's is possible."""
    if not result.has_labels:
        return [_build_ood_detector_table(result)]
    return [
        _build_comparison_table(result),
        _build_recall_table(result),
        _build_ood_detector_table(result),
    ]


def _build_comparison_table(result: EvaluationResult) -> ReportTable:
    metrics = (result.headline_metric.column, "nll")
    header = ["Model"]
    for metric in metrics:
        header.append(METRIC_FORMATS[metric].label)
        header.append(f"The {result.model_name}'s minus this")

    models = {result.model_name: result.model, **result.comparison_models}
    rows = []
    for name, model in models.items():
        row = [name]
        for metric in metrics:
            metric_format = METRIC_FORMATS[metric]
            difference_text = MISSING_TEXT
            if model is not result.model:
                difference = result.model.estimate_difference(model, metric)
                difference_text = metric_format.format_estimate(difference, "+")
            row.append(metric_format.format_number(model.get_losses(metric).score))
            row.append(difference_text)
        rows.append(row)

    note = f"Differences are paired, with 95% intervals over the {result.row_count:,} {result.rows_description}."
    return ReportTable("paired", "Paired differences", header, rows, note)


def _build_recall_table(result: EvaluationResult) -> ReportTable:
    comparison_recalls = {}
    for model_name, model in result.comparison_models.items():
        if model_name != BASELINE:
            comparison_recalls[model_name] = result.compute_recalls(model)
    has_prediction_sets = bool(result.deployment.coverage_by_class)

    rows = []
    for class_name, (recall, row_count) in result.compute_recalls(result.model).items():
        row = [class_name, f"{row_count:,}", _format_rate(recall, row_count)]
        for recalls in comparison_recalls.values():
            comparison_recall, _ = recalls[class_name]
            row.append(f"{100 * comparison_recall:.1f}")
        if has_prediction_sets:
            row.append(_format_class_coverage(result, class_name))
        rows.append(row)

    header = ["Class", "Rows"]
    for model_name in (result.model_name, *comparison_recalls):
        header.append(f"Recall %, {model_name}")
    note = "Recall is the fraction of a class's rows that are predicted correctly. 95% intervals are in parentheses."
    if has_prediction_sets:
        header.append("In the prediction set %")
        note += " The last column is the fraction of the class's rows whose prediction set contains their label."
    return ReportTable("classes", "By class", header, rows, note)


def _format_class_coverage(result: EvaluationResult, class_name: str) -> str:
    class_coverage = result.deployment.coverage_by_class.get(class_name)
    if class_coverage is None or not class_coverage.row_count:
        return MISSING_TEXT
    return _format_rate(class_coverage.coverage, class_coverage.row_count)


def _build_ood_detector_table(result: EvaluationResult) -> ReportTable:
    rows = []
    false_positive_rate = result.get_metric("false_alarms")
    if not math.isnan(false_positive_rate):
        label = f"{result.rows_description.capitalize()} (false positives)"
        rows.append([label, _format_rate(false_positive_rate, result.row_count)])
    true_positive_rate = result.get_metric("ood_caught")
    if not math.isnan(true_positive_rate):
        rows.append(
            ["OOD rows (true positives)", _format_rate(true_positive_rate, result.ood_row_count)]
        )
    for corruption, detection_rate in result.deployment.stress_detection_rates.items():
        rows.append([f"Corrupted rows: {corruption}", f"{100 * detection_rate:.1f}"])

    note = f"The fraction of rows with is_ood. The target false positive rate is {100 * result.false_alarm_rate:g}%."
    auroc = result.get_metric("ood_auroc_novelty")
    if not math.isnan(auroc):
        note += f" The AUROC of novelty, the detector's score, is {auroc:.3f}: 1 is perfect, and 0.5 is chance."
    return ReportTable("flags", "Flagged rows", ["Rows", "Flagged %"], rows, note)


def _format_rate(rate: float, row_count: int) -> str:
    """Format `rate` in percent, with its Wilson interval for `row_count` rows."""
    lower_bound, upper_bound = compute_wilson_interval(rate, row_count)
    return f"{100 * rate:.1f} ({100 * lower_bound:.1f} to {100 * upper_bound:.1f})"
