"""Selective prediction: fit the decision rule on held-out rows, and evaluate it on the test rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from end2_lightning.artifacts.deployment_record import DecisionOption, DecisionSummary, RuleRecord
from end2_lightning.config import DecisionConfig
from end2_lightning.data.dataset import Labelled
from end2_lightning.deployment.decision_checks import (
    compute_acceptance_metrics,
    describe_error_limit,
)
from end2_lightning.deployment.row_scores import compute_output_errors
from end2_lightning.deployment.selective_prediction import (
    CalibrationSample,
    DecisionRule,
    compute_min_sample_size,
    estimate_required_rows,
    fit_decision_rule,
)
from end2_lightning.deployment.task_outputs import OutputColumns, decode_prediction
from end2_lightning.tasks.base import Task
from end2_lightning.utils import console
from end2_lightning.utils.diagnostics import Finding, create_care_finding
from end2_lightning.utils.sample_weights import get_weights_or_ones
from end2_lightning.utils.stored_names import deserialize_record, serialize_record

#: The report shows the acceptance rate for each of these values of `decision.max_error`.
REPORTED_MAX_ERRORS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
#: The saved model's acceptance rate on the held-out rows may be this much below that of the folds' models.
MAX_ACCEPTED_FRACTION_DROP = 0.1
VALIDATION_HINT = "Set data.validation_size=0.3 to test the saved model itself."


class PredictedRows(NamedTuple):
    """N labeled rows with a model's outputs.

    Attributes:
        dataset: The rows.
        output_columns: The model's outputs, each [N, ...].
        risk_scores: Each risk score [N] by name, on the scale of the saved model.
    """

    dataset: Labelled
    output_columns: OutputColumns
    risk_scores: Mapping[str, Tensor]


class SavedModelCheck(NamedTuple):
    """The comparison of the saved model with the cross-validation folds' models.

    Attributes:
        in_sample: The saved model's outputs for the rows that the folds held out, and that it was trained on.
        matches_folds: Whether it predicts each class about as often as the folds' models do.
    """

    in_sample: PredictedRows
    matches_folds: bool


def fit_decision_rules(
    task: Task,
    held_out: PredictedRows,
    test: PredictedRows,
    config: DecisionConfig,
    saved_model_check: SavedModelCheck | None,
) -> tuple[DecisionSummary, list[Finding]]:
    """Fit a decision rule for `config.max_error` and for each of `REPORTED_MAX_ERRORS`.

    Args:
        task: Defines when a prediction is wrong.
        held_out: The rows on which the thresholds are fitted.
        test: The rows on which the rules are evaluated.
        config: The `decision` section.
        saved_model_check: None if the saved model itself predicted `held_out`. Otherwise the folds' models did, and a
            threshold must also be valid for the saved model's outputs.

    Returns:
        The `decision` entry of run.json, and a finding if the rule for `config.max_error` accepts no row.
    """
    sample = _build_calibration_sample(task, held_out, config.tolerance)
    if sample is None:
        return DecisionSummary(), []
    if saved_model_check is not None:
        in_sample = _build_calibration_sample(task, saved_model_check.in_sample, config.tolerance)
        sample = replace(sample, in_sample=in_sample)

    max_errors: set[float] = set(REPORTED_MAX_ERRORS)
    if config.max_error:
        max_errors.add(config.max_error)
    options = {}
    for max_error in sorted(max_errors):
        unfitted_rule = DecisionRule(max_error, config.confidence, config.tolerance)
        rule = _fit_verified_rule(sample, unfitted_rule, saved_model_check)
        options[max_error] = _evaluate_rule(task, rule, test)

    summary = DecisionSummary(
        row_count=len(held_out.dataset),
        has_periods=bool(sample.period_ids.any()),
        options=list(options.values()),
    )
    if not config.max_error:
        return summary, []

    saved_option = options[config.max_error]
    summary.rule = saved_option.rule
    summary.test_metrics = saved_option.test_metrics
    if saved_option.rule.threshold is not None:
        return summary, []
    saved_rule = deserialize_record(DecisionRule, saved_option.rule.to_json())
    return summary, [_build_nothing_accepted_finding(sample, saved_rule)]


def _build_calibration_sample(
    task: Task, predicted: PredictedRows, tolerance: float | None
) -> CalibrationSample | None:
    """Return the errors and risk scores of `predicted`, or None for regression without a `tolerance`."""
    dataset = predicted.dataset
    prediction = decode_prediction(task, predicted.output_columns)
    errors = compute_output_errors(task, prediction, dataset.labels, tolerance)
    if errors is None:
        return None

    row_count = len(dataset)
    group_ids = np.arange(row_count)
    period_ids = np.zeros(row_count, int)
    if dataset.constraints is not None:
        group_ids = dataset.constraints.group_ids.numpy()
        if dataset.constraints.timestamps is not None:
            period_ids = dataset.splitter.assign_periods().numpy()
    return CalibrationSample(
        risk_scores={name: scores.numpy() for name, scores in predicted.risk_scores.items()},
        errors=errors.numpy(),
        weights=get_weights_or_ones(dataset.weights, row_count).numpy(),
        group_ids=group_ids,
        period_ids=period_ids,
    )


def _fit_verified_rule(
    sample: CalibrationSample,
    unfitted_rule: DecisionRule,
    saved_model_check: SavedModelCheck | None,
) -> DecisionRule:
    """Return the fitted rule, or `unfitted_rule`, which accepts no row, if the saved model differs from the folds."""
    rule = fit_decision_rule(sample, unfitted_rule)
    if saved_model_check is None:
        return rule
    if saved_model_check.matches_folds and _matches_fold_acceptance_rate(sample, rule):
        return rule
    return unfitted_rule


def _matches_fold_acceptance_rate(sample: CalibrationSample, rule: DecisionRule) -> bool:
    """Return whether the saved model reaches the folds' acceptance rate, which is the one that is reported."""
    if rule.threshold is None or sample.in_sample is None:
        return True
    fold_rate = sample.compute_accepted_fraction(rule.score_name, rule.threshold)
    saved_rate = sample.in_sample.compute_accepted_fraction(rule.score_name, rule.threshold)
    return saved_rate >= fold_rate - MAX_ACCEPTED_FRACTION_DROP


def _evaluate_rule(task: Task, rule: DecisionRule, test: PredictedRows) -> DecisionOption:
    """Return `rule` with its acceptance rate and its error rate on `test`."""
    dataset = test.dataset
    block_ids = None
    if dataset.constraints is not None:
        block_ids = dataset.splitter.block_ids.numpy()
    is_accepted = rule.apply_threshold(test.risk_scores)
    test_metrics = compute_acceptance_metrics(
        rule, task, test.output_columns, is_accepted, dataset.labels, block_ids, dataset.weights
    )
    rule_record = RuleRecord.from_json(serialize_record(rule))
    return DecisionOption(rule=rule_record, test_metrics=test_metrics)


def _build_nothing_accepted_finding(sample: CalibrationSample, rule: DecisionRule) -> Finding:
    """Return the finding that explains why `rule` has no threshold."""
    folds_only_rule = fit_decision_rule(replace(sample, in_sample=None), rule)
    if folds_only_rule.threshold is not None:
        message = (
            f"Nothing is accepted. The folds' models are {describe_error_limit(rule)} on the rows that they accept, "
            "but the saved model's predictions differ from theirs."
        )
        hint = VALIDATION_HINT
    else:
        message = _describe_insufficient_sample(sample, rule)
        hint = _describe_required_rows(sample, rule)
    finding = create_care_finding("nothing_accepted", message, hint)
    return replace(finding, reason="it accepts nothing")


def _describe_insufficient_sample(sample: CalibrationSample, rule: DecisionRule) -> str:
    row_count = len(sample.group_ids)
    group_count = len(np.unique(sample.group_ids))
    subject = console.format_count(row_count, "held-out row")
    if group_count < row_count:
        subject += f", which are {console.format_count(group_count, 'independent group')},"
    message = (
        f"Nothing is accepted, as {subject} cannot show that any fraction of the predictions is "
        f"{describe_error_limit(rule)}."
    )

    has_label = ~np.isnan(sample.errors)
    labeled_count = int(has_label.sum(0).min())
    if labeled_count < row_count:
        message += f" The limit covers every label or target, and one is known in only {labeled_count:,} of them."
    return message


def _describe_required_rows(sample: CalibrationSample, rule: DecisionRule) -> str:
    required_row_count = estimate_required_rows(sample, rule)
    if required_row_count:
        return (
            f"About {required_row_count:,} such rows would. "
            "Add rows, as data.validation or in data.path, or raise decision.max_error."
        )
    min_row_count = compute_min_sample_size(rule.max_error, 1 - rule.confidence)
    return (
        f"That takes at least {min_row_count:,} independent rows, and more accurate predictions. "
        "Raise decision.max_error."
    )
