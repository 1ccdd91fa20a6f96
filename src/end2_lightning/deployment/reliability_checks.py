"""The verdict's checks of per-class recall, calibration, coverage and OOD detection."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from end2_lightning.deployment.evaluation_result import TEACHER, ClassRecall, EvaluationResult
from end2_lightning.deployment.goal import (
    CHANCE_AUROC,
    MIN_IMBALANCE_RATIO,
    compute_chance_auroc_margin,
)
from end2_lightning.losses.gaussian import compute_min_coverage
from end2_lightning.metrics.confidence_intervals import compute_wilson_interval
from end2_lightning.metrics.specs import METRIC_FORMATS, join_phrases
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.multilabel import MultilabelTask
from end2_lightning.utils import console
from end2_lightning.utils.diagnostics import Finding, Severity
from end2_lightning.utils.sample_weights import compute_weighted_mean

MAX_LISTED_CLASSES = 3
MIN_RECALL = 0.5
#: How far the accuracy may be below the mean confidence, or a coverage below its target.
CALIBRATION_TOLERANCE = 0.05
#: The coverage of the intervals of a model without `calibration.coverage`.
DEFAULT_COVERAGE = 0.95
#: The false alarm rate is too high if it significantly exceeds factor · target + offset.
FALSE_ALARM_FACTOR = 2
FALSE_ALARM_OFFSET = 0.01
MIN_DETECTION_RATE = 0.5

CALIBRATE_COVERAGE_HINT = "Train with calibration.coverage=0.95, on rows like these."
#: The display names of the OOD scores, by the suffix of their AUROC column. `is_ood` uses the first that a model has.
OOD_SCORE_NAMES = {
    "novelty": "novelty",
    "knowledge": "knowledge uncertainty",
    "total": "total uncertainty",
}


def check_reliability(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Yield the findings of the task's checks, if `evaluation` has held-out labels, and those on OOD detection."""
    is_held_out = evaluation.are_new_rows or not evaluation.is_in_sample
    if evaluation.has_labels and is_held_out:
        for check in CHECKS_BY_TASK[evaluation.task.name]:
            yield from check(evaluation)
    yield from _check_false_alarms(evaluation)
    yield from _check_detection_rates(evaluation)
    yield from _check_ood_rankings(evaluation)


def _is_below_target(fraction: float, row_count: int, target: float) -> bool:
    """Return whether a `fraction` of `row_count` rows is significantly below `target` − `CALIBRATION_TOLERANCE`."""
    _, upper_bound = compute_wilson_interval(fraction, row_count)
    return upper_bound < target - CALIBRATION_TOLERANCE


def _check_recall(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Yield the lowest recalls in `evaluation` if its classes are unbalanced, and a warning for very low ones."""
    recalls = evaluation.compute_recalls(evaluation.model)
    row_counts = [entry.row_count for entry in recalls.values()]
    sorted_names = sorted(recalls, key=lambda name: recalls[name].recall)
    if max(row_counts) >= MIN_IMBALANCE_RATIO * min(row_counts):
        yield _report_imbalance(evaluation, recalls, sorted_names[:MAX_LISTED_CLASSES])
    if evaluation.task.miss_costs:
        return  # The costs state how much each miss matters.

    missed_names = []
    for name in sorted_names:
        _, upper_bound = compute_wilson_interval(recalls[name].recall, recalls[name].row_count)
        if upper_bound < MIN_RECALL:
            missed_names.append(f"{name!r:.40}")
    if not missed_names:
        return

    listed_names = missed_names[:MAX_LISTED_CLASSES]
    if len(missed_names) > MAX_LISTED_CLASSES:
        listed_names.append(f"{len(missed_names) - MAX_LISTED_CLASSES} more")
    problem = f"misses most rows of {join_phrases(listed_names)}"
    hint = "If they matter, set their cost in decision.miss_cost, or train on more such rows."
    yield Finding("missed_class", Severity.CARE, f"It {problem}.", hint, f"it {problem}")


def _report_imbalance(
    evaluation: EvaluationResult, recalls: dict[str, ClassRecall], names: list[str]
) -> Finding:
    """Return a note with the `recalls` of the classes `names`, and those of the teacher in `evaluation`."""
    teacher = evaluation.comparison_models.get(TEACHER)
    teacher_recalls = {} if teacher is None else evaluation.compute_recalls(teacher)
    descriptions = []
    for name in names:
        details = console.format_count(recalls[name].row_count, "row")
        if name in teacher_recalls:
            details += f"; its teacher {teacher_recalls[name].recall:.0%}"
        descriptions.append(f"{recalls[name].recall:.0%} of {name!r:.40} ({details})")

    subject = "At its weakest it" if len(recalls) > len(names) else "It"
    message = f"The classes are unbalanced. {subject} finds {join_phrases(descriptions)}."
    return Finding("unbalanced", Severity.NOTE, message)


def _check_target_coverage(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Compare the coverage of the sets or intervals in `evaluation` with `calibration.coverage`."""
    target = evaluation.target_coverage
    coverage = evaluation.get_metric("coverage")
    if not target or math.isnan(coverage):
        return
    has_classes = isinstance(evaluation.task, ClassificationTask | MultilabelTask)
    noun = "prediction sets" if has_classes else "intervals"

    message = f"Its {100 * target:g}% {noun} hold {coverage:.1%} of the labels."
    yield Finding("coverage", Severity.NOTE, message)
    if _is_below_target(coverage, evaluation.row_count, target):
        yield Finding(
            "low_coverage",
            Severity.CARE,
            f"Its {noun} hold too few of the labels.",
            "Train and calibrate on rows like these.",
            reason=f"its {noun} hold too few labels",
        )
    if not evaluation.are_new_rows:
        return  # For a run's test rows, `check_coverage` has already reported the undercovered classes.

    descriptions = []
    for name, class_coverage in evaluation.deployment.coverage_by_class.items():
        if _is_below_target(class_coverage.coverage, class_coverage.row_count, target):
            descriptions.append(f"{class_coverage.coverage:.0%} of {name!r:.40}")
    if descriptions:
        yield Finding(
            "uncovered_class",
            Severity.CARE,
            f"Its {noun} hold only {join_phrases(descriptions[:MAX_LISTED_CLASSES])}.",
            "Train with calibration.by_class=true.",
            reason=f"its {noun} miss a class",
        )


def _check_default_coverage(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Check the 95% intervals in `evaluation`, unless `_check_target_coverage` applies."""
    if evaluation.target_coverage and not math.isnan(evaluation.get_metric("coverage")):
        return
    coverage = evaluation.deployment.coverage
    if coverage is None:
        model = evaluation.model
        min_levels = compute_min_coverage(model.prediction, torch.tensor(model.labels))
        coverage = float(compute_weighted_mean(min_levels <= DEFAULT_COVERAGE, model.row_weights))

    yield Finding(
        "coverage", Severity.NOTE, f"Its 95% intervals hold {coverage:.1%} of the targets."
    )
    if _is_below_target(coverage, evaluation.row_count, DEFAULT_COVERAGE):
        yield _create_low_coverage_finding("Its intervals are too narrow.")


def _create_low_coverage_finding(message: str) -> Finding:
    return Finding(
        "low_coverage",
        Severity.CARE,
        message,
        CALIBRATE_COVERAGE_HINT,
        "its intervals are too narrow",
    )


def _check_confidence(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Yield a warning if the accuracy in `evaluation` is significantly below the mean confidence."""
    model = evaluation.model
    row_confidences = model.prediction.mean.amax(1)
    confidence = float(compute_weighted_mean(row_confidences, model.row_weights))
    accuracy = 1 - model.get_losses().score

    message = (
        f"Its mean confidence is {confidence:.1%}, and it is right on {accuracy:.1%} of the rows."
    )
    if _is_below_target(accuracy, evaluation.row_count, confidence):
        hint = "Train with calibration.temperature=true, on rows like these."
        yield Finding("overconfident", Severity.CARE, message, hint, "it is overconfident")
    elif evaluation.are_new_rows:
        yield Finding("confidence", Severity.NOTE, message)


def _report_label_metrics(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Yield the macro averages of a multilabel `evaluation`, as one wrong label makes a row an error."""
    f1_score = evaluation.get_metric("f1")
    average_precision = evaluation.get_metric("average_precision")
    message = (
        f"A row is an error if any of its labels is wrong. Over the labels, the mean F1 is {f1_score:.1%}, "
        f"and the mean average precision {average_precision:.3f}."
    )
    yield Finding("each_label", Severity.NOTE, message)


def _check_targets(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Check each regression target of `evaluation` separately, as the mean can mask an unpredictable one."""
    model = evaluation.model
    rmse_descriptions = []
    for output in evaluation.task.split_by_output(model.prediction, torch.tensor(model.labels)):
        quoted_name = f"{output.name!r:.40}"
        model_errors = output.task.compute_sample_errors(output.prediction, output.labels)
        baseline_errors = (output.labels - output.task.shift) ** 2
        row_losses = model.get_losses()[output.row_mask.numpy()]
        model_losses = replace(row_losses, values=model_errors.numpy())
        baseline_losses = replace(row_losses, values=baseline_errors.numpy())
        rmse_text = METRIC_FORMATS["rmse"].format_with_unit(model_losses.score)
        rmse_descriptions.append(f"{rmse_text} for {quoted_name}")

        if not model_losses.estimate_difference(baseline_losses).upper_bound < 0:
            problem = f"is not shown to beat the mean for {quoted_name}"
            hint = "Do not rely on that target."
            yield Finding("weak_target", Severity.CARE, f"It {problem}.", hint, f"it {problem}")

        coverage = evaluation.get_metric(f"coverage_95/{output.name}")
        row_count = len(output.labels)
        is_uncalibrated = not evaluation.target_coverage
        if is_uncalibrated and _is_below_target(coverage, row_count, DEFAULT_COVERAGE):
            message = f"Its 95% intervals hold only {coverage:.1%} of the values of {quoted_name}."
            yield _create_low_coverage_finding(message)
    yield Finding("each_target", Severity.NOTE, f"Its RMSE is {join_phrases(rmse_descriptions)}.")


CHECKS_BY_TASK: dict[str, tuple[Callable[[EvaluationResult], Iterator[Finding]], ...]] = {
    "classification": (_check_recall, _check_target_coverage, _check_confidence),
    "multilabel": (_report_label_metrics, _check_recall, _check_target_coverage),
    "regression": (_check_target_coverage, _check_default_coverage),
    "multi_regression": (_check_targets, _check_target_coverage),
}


def _check_false_alarms(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Yield the rates of `is_ood` in `evaluation`, and a warning if the false alarm rate is far above its target."""
    false_alarm_rate = evaluation.get_metric("false_alarms")
    if math.isnan(false_alarm_rate):
        return
    target_rate = evaluation.false_alarm_rate
    rows_description = evaluation.rows_description

    message = f"It flags {false_alarm_rate:.1%} of the {rows_description} as OOD (the target is {100 * target_rate:g}%)"
    detection_rate = evaluation.get_metric("ood_caught")
    if not math.isnan(detection_rate):
        ood_rows_text = console.format_count(evaluation.ood_row_count, "OOD row")
        message += f", and catches {detection_rate:.1%} of the {ood_rows_text}"
    yield Finding("flags", Severity.NOTE, f"{message}.")

    lower_bound, _ = compute_wilson_interval(false_alarm_rate, evaluation.row_count)
    if lower_bound > FALSE_ALARM_FACTOR * target_rate + FALSE_ALARM_OFFSET:
        message = f"The {rows_description} are flagged far more often than calibration.false_alarm_rate specifies."
        hint = "Read their ood_reason in the output of end2 predict"
        if evaluation.are_new_rows:
            hint += ", and retrain on such rows if they are valid"
        yield Finding(
            "many_false_alarms",
            Severity.CARE,
            message,
            f"{hint}.",
            f"it flags many {rows_description}",
        )


def _check_detection_rates(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Yield the stress test results of `evaluation`, and a warning if most OOD or corrupted rows are not flagged."""
    detection_rate = evaluation.get_metric("ood_caught")
    is_too_low = detection_rate < MIN_DETECTION_RATE

    stress_rates = evaluation.deployment.stress_detection_rates
    if stress_rates:
        descriptions = [f"{corruption}, {rate:.0%}" for corruption, rate in stress_rates.items()]
        message = f"With no OOD rows to try, ordinary rows were corrupted. It flags: {'; '.join(descriptions)}."
        yield Finding("stress_test", Severity.NOTE, message)
        if max(stress_rates.values()) < MIN_DETECTION_RATE:
            is_too_low = True

    if is_too_low:
        row_type = "corrupted" if math.isnan(detection_rate) else "OOD"
        problem = f"{row_type} rows pass unflagged"
        hint = "Increase calibration.false_alarm_rate, or check inputs in another way."
        yield Finding("ood_unflagged", Severity.CARE, f"Most {problem}.", hint, f"most {problem}")


def _check_ood_rankings(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Yield a finding if an OOD score in `evaluation` has an AUROC below chance."""
    aurocs = {}
    for column_suffix, score_name in OOD_SCORE_NAMES.items():
        auroc = evaluation.get_metric(f"ood_auroc_{column_suffix}")
        if not math.isnan(auroc):
            aurocs[score_name] = auroc
    inverted_names = [name for name, auroc in aurocs.items() if auroc < CHANCE_AUROC]
    if not inverted_names:
        return

    severity = Severity.CARE
    hint = "Flag rows by is_ood alone."
    detector_score_name = next(iter(aurocs))
    if detector_score_name in inverted_names:
        margin = compute_chance_auroc_margin(evaluation.row_count, max(1, evaluation.ood_row_count))
        is_significant = aurocs[detector_score_name] < CHANCE_AUROC - margin
        severity = Severity.STOP if is_significant else Severity.DOUBT
        hint = (
            "Do not rely on is_ood. Check that the OOD rows are unlike the training rows, "
            "or try other auxiliary data."
        )

    descriptions = [f"{aurocs[name]:.2f} by {name}" for name in inverted_names]
    message = f"OOD rows score lower than in-distribution rows: the AUROC is {join_phrases(descriptions)}."
    reason = f"its {inverted_names[0]} is lower on OOD rows than on others"
    yield Finding("backward_ranking", severity, message, hint, reason)
