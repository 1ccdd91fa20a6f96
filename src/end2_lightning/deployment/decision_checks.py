"""The metrics and the verdict's checks for selective prediction and for misclassification costs."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from end2_lightning.artifacts.deployment_record import AcceptanceMetrics, RuleRecord
from end2_lightning.deployment.evaluation_result import (
    BASELINE,
    EvaluationResult,
    ScoredPredictions,
)
from end2_lightning.deployment.goal import (
    estimate_accepted_error,
    estimate_goal_difference,
    format_goal_score,
)
from end2_lightning.deployment.row_scores import compute_output_errors
from end2_lightning.deployment.selective_prediction import DecisionRule, split_first_errors
from end2_lightning.deployment.task_outputs import OutputColumns, decode_prediction
from end2_lightning.metrics.confidence_intervals import Estimate, RowLosses, ZeroOneLosses
from end2_lightning.metrics.specs import METRIC_FORMATS, get_predictive_metric_names
from end2_lightning.tasks.base import Task
from end2_lightning.utils.diagnostics import Finding, Severity

#: A rule that accepts a smaller fraction of the rows earns a warning.
MIN_ACCEPTED_FRACTION = 0.05
NOTHING_ACCEPTED_REASON = "it accepts nothing"


def compute_acceptance_metrics(
    rule: DecisionRule,
    task: Task,
    output_columns: OutputColumns,
    is_accepted: Tensor,
    labels: Tensor,
    block_ids: np.ndarray | None,
    weights: Tensor | None,
) -> AcceptanceMetrics:
    """Measure a decision rule on N labeled rows.

    Args:
        rule: The rule, whose tolerance defines a regression error.
        task: The model's task.
        output_columns: The model's outputs.
        is_accepted: The mask [N] of the rows that `rule` accepts.
        labels: The labels, [N] or [N, L]. Each output's errors are averaged over the rows that have its label.
        block_ids: The blocks [N] of dependent rows, or None if the rows are independent.
        weights: The rows' weights [N], or None for equal weights.

    Returns:
        The accepted fraction, the error rate of the accepted rows, and the lower bound of its 95% interval. The error
        rate is None if an output has no label among the accepted rows.
    """
    prediction = decode_prediction(task, output_columns)
    errors = compute_output_errors(task, prediction, labels, rule.tolerance)
    assert errors is not None
    row_weights = None if weights is None else weights.numpy()
    return _measure_accepted_rows(errors, is_accepted.numpy(), block_ids, row_weights)


def measure_all_rows(model: ScoredPredictions, rule: RuleRecord) -> AcceptanceMetrics:
    """Measure `model` as if it accepted every row. The tolerance of `rule` defines a regression error."""
    labels = torch.tensor(model.labels)
    errors = compute_output_errors(model.task, model.prediction, labels, rule.tolerance)
    assert errors is not None
    accept_mask = np.ones(len(labels), bool)
    return _measure_accepted_rows(errors, accept_mask, model.block_ids, model.weights)


def _measure_accepted_rows(
    errors: Tensor,
    accept_mask: np.ndarray,
    block_ids: np.ndarray | None,
    row_weights: np.ndarray | None,
) -> AcceptanceMetrics:
    """Summarize the `errors` [N, L] of the rows in `accept_mask` [N]. See `compute_acceptance_metrics`."""
    metrics = AcceptanceMetrics(accepted_fraction=RowLosses(accept_mask, weights=row_weights).score)
    if not accept_mask.any():
        return metrics

    def estimate_accepted_mean(values: np.ndarray) -> Estimate:
        is_counted = accept_mask & ~np.isnan(values)
        if not is_counted.any():
            return Estimate(math.nan)
        return ZeroOneLosses(values, block_ids, row_weights)[is_counted].estimate

    first_errors, output_errors = split_first_errors(errors.numpy())
    # The rate of rows with a known error, and the error rate of each output, are lower bounds on the true rate.
    observed_rates = [estimate_accepted_mean(np.nansum(first_errors, 1))]
    observed_rates += [estimate_accepted_mean(values) for values in output_errors.T]

    error_rate = sum(estimate_accepted_mean(values).mean for values in first_errors.T)
    if not math.isnan(error_rate):
        observed_means = [estimate.mean for estimate in observed_rates]
        metrics.error_rate = min(1, max(error_rate, *observed_means))
    lower_bounds = [estimate.lower_bound for estimate in observed_rates]
    metrics.error_rate_lower_bound = max(0, *lower_bounds)
    return metrics


def format_tolerance(tolerance: float | list[float]) -> str:
    """Format a regression `tolerance`, such as "0.5", or "0.5 or 2" for two targets."""
    return " or ".join(f"{value:g}" for value in np.atleast_1d(tolerance))


def describe_error_limit(rule: DecisionRule | RuleRecord) -> str:
    """Describe the limit of `rule` on the accepted rows, such as "at most 2% wrong"."""
    return f"at most {100 * rule.max_error:g}% {_describe_error(rule)}"


def _describe_error(rule: DecisionRule | RuleRecord) -> str:
    if rule.tolerance:
        return f"off by more than {format_tolerance(rule.tolerance)}"
    return "wrong"


def check_decision_rule(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Yield the mean cost of the predictions in `evaluation`, and whether its decision rule kept the error limit."""
    task = evaluation.task
    if (
        task.miss_costs
        and evaluation.has_labels
        and "cost" in get_predictive_metric_names(task.name)
    ):
        yield _report_costs(evaluation)

    decision = evaluation.deployment.decision
    rule = decision.rule
    test_metrics = decision.test_metrics
    if rule is None or test_metrics is None:
        return
    if not test_metrics.accepted_fraction:
        yield _create_nothing_accepted_finding(evaluation, rule)
        return

    message = (
        f"It accepts {test_metrics.accepted_fraction:.1%} of the {evaluation.rows_description}"
    )
    if test_metrics.error_rate is not None:
        message += f", and {test_metrics.error_rate:.2%} of those are wrong"
    message += (
        f". The limit is {describe_error_limit(rule)}, with {100 * rule.confidence:g}% confidence."
    )
    if decision.has_periods:
        message += (
            " It held in each of the latest periods, but it is not guaranteed for rows that drift."
        )
    yield Finding("accepted", Severity.NOTE, message)

    yield from _check_accepted_error(evaluation, rule, test_metrics)

    if test_metrics.accepted_fraction < MIN_ACCEPTED_FRACTION:
        deferred_fraction = 1 - test_metrics.accepted_fraction
        message = f"It defers {deferred_fraction:.1%} of the {evaluation.rows_description}."
        hint = _suggest_higher_limit(evaluation, rule) or "Raise decision.max_error."
        yield Finding("few_accepted", Severity.CARE, message, hint, "that is few rows")


def describe_acceptance(evaluation: EvaluationResult) -> str | None:
    """Return the headline's clause on the rows that the model of `evaluation` accepts, or None if it accepts none."""
    rule = evaluation.deployment.decision.rule
    metrics = evaluation.deployment.decision.test_metrics
    if rule is None or metrics is None or metrics.error_rate is None:
        return None
    return (
        f"it accepts {metrics.accepted_fraction:.1%} of the {evaluation.rows_description}, "
        f"of which {metrics.error_rate:.2%} are {_describe_error(rule)} (the limit is {100 * rule.max_error:g}%)"
    )


def accepts_more_than_baseline(evaluation: EvaluationResult) -> bool:
    """Return whether the model of `evaluation` accepts rows under a limit that the constant baseline cannot keep."""
    rule = evaluation.deployment.decision.rule
    metrics = evaluation.deployment.decision.test_metrics
    baseline = evaluation.comparison_models.get(BASELINE)
    if rule is None or metrics is None or metrics.error_rate is None or baseline is None:
        return False
    baseline_error = measure_all_rows(baseline, rule).error_rate_lower_bound
    return baseline_error is not None and baseline_error > rule.max_error


def is_goal_clearly_met(evaluation: EvaluationResult) -> bool:
    """Return whether `evaluation` has a goal, and each part of it holds over its whole confidence interval."""
    if evaluation.task.miss_costs and not _saves_cost(evaluation):
        return False
    rule = evaluation.deployment.decision.rule
    metrics = evaluation.deployment.decision.test_metrics
    if rule is None or metrics is None or not metrics.accepted_fraction:
        return _saves_cost(evaluation)
    error = estimate_accepted_error(metrics, evaluation.row_count)
    return error is not None and error.upper_bound <= rule.max_error


def _saves_cost(evaluation: EvaluationResult) -> bool:
    """Return whether the task of `evaluation` has costs, and its model costs significantly less than the baseline."""
    baseline = evaluation.comparison_models.get(BASELINE)
    if baseline is None or not evaluation.task.miss_costs:
        return False
    return estimate_goal_difference(evaluation.model, baseline).upper_bound < 0


def _create_nothing_accepted_finding(evaluation: EvaluationResult, rule: RuleRecord) -> Finding:
    """Return the finding that `rule` accepts no row. The model is then useful only if it lowers the user's cost."""
    severity = Severity.CARE if _saves_cost(evaluation) else Severity.STOP
    message = f"It defers all the {evaluation.rows_description}, as the limit is {describe_error_limit(rule)}."
    hint = _suggest_higher_limit(evaluation, rule)
    if evaluation.are_new_rows:
        hint = "Retrain on rows like these, or raise decision.max_error."
    return Finding("all_deferred", severity, message, hint, NOTHING_ACCEPTED_REASON)


def _suggest_higher_limit(evaluation: EvaluationResult, rule: RuleRecord) -> str:
    """Name the lowest fitted limit above that of `rule` which accepts enough rows, or return "" if there is none."""
    for option in evaluation.deployment.decision.options:
        max_error = option.rule.max_error
        fraction = option.test_metrics.accepted_fraction
        if max_error > rule.max_error and fraction >= MIN_ACCEPTED_FRACTION:
            return f"With decision.max_error={max_error:g} it would accept {fraction:.0%}."
    return ""


def _check_accepted_error(
    evaluation: EvaluationResult, rule: RuleRecord, metrics: AcceptanceMetrics
) -> Iterator[Finding]:
    """Yield a finding unless the error in `metrics` is measured, and within the limit of `rule`."""
    rows_text = f"accepted {evaluation.rows_description}"
    limit_text = f"the limit of {100 * rule.max_error:g}%"
    error_text = "" if metrics.error_rate is None else f" ({metrics.error_rate:.2%})"
    lower_bound = metrics.error_rate_lower_bound
    if lower_bound is not None and lower_bound > rule.max_error:
        yield Finding(
            "limit_broken",
            Severity.STOP,
            f"The {rows_text} are clearly wrong more often than the limit allows.",
            "Retrain, with rows like these among the training rows or as data.validation.",
            reason=f"the error of its accepted rows{error_text} breaks {limit_text}",
        )
    elif metrics.error_rate is None:
        yield Finding(
            "limit_not_measured",
            Severity.DOUBT,
            f"A label or target is unknown in all the {rows_text}.",
            "Provide rows that have it.",
            reason="the error of its accepted rows cannot be measured",
        )
    elif metrics.error_rate > rule.max_error:
        yield Finding(
            "limit_exceeded",
            Severity.DOUBT,
            f"The {rows_text} are wrong more often than the limit allows, though perhaps by chance.",
            "Evaluate it on more labelled rows.",
            reason=f"the error of its accepted rows{error_text} is above {limit_text}",
        )


def _report_costs(evaluation: EvaluationResult) -> Finding:
    """Return a note that compares the cost-sensitive predictions in `evaluation` with the most probable classes."""
    model = evaluation.model
    row_costs = np.array(evaluation.task.miss_costs)[model.labels]
    predicted_classes = evaluation.task.get_point_prediction(model.prediction).numpy()
    is_wrong = predicted_classes != model.labels

    error_rate = np.average(is_wrong, weights=model.weights)
    top_class_cost = np.average(model.get_losses().values * row_costs, weights=model.weights)
    top_class_text = METRIC_FORMATS["cost"].format_number(float(top_class_cost))
    message = (
        "Its prediction is the class with the lowest expected cost. "
        f"That costs {format_goal_score(model)} a row and is wrong on {error_rate:.1%}. "
        f"The most probable class, which the metric error refers to, would cost {top_class_text}."
    )
    return Finding("costs", Severity.NOTE, message)
