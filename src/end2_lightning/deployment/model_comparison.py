"""Test whether a new model is worse than a baseline, by paired differences on the same labeled rows.

The criteria have priorities: the error limit, then the user's other goals, then the error and the ranking of rare
classes. The first priority with a clear difference decides. If the two models are equally good, the probability that
these criteria give `WORSE` is at most `MAX_FALSE_ALARM_RATE`.

A new model that clearly breaks its own error limit is `WORSE` too, unless the baseline breaks that limit as well and
the criteria give `BETTER`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn import functional

from end2_lightning.deployment.decision_checks import (
    MIN_ACCEPTED_FRACTION,
    compute_acceptance_metrics,
)
from end2_lightning.deployment.evaluation_result import ScoredPredictions
from end2_lightning.deployment.goal import (
    compute_goal_losses,
    compute_ranking_losses,
    find_rare_classes,
    get_goal_metric,
)
from end2_lightning.deployment.row_scores import compute_output_errors, get_class_mask
from end2_lightning.deployment.selective_prediction import DecisionRule
from end2_lightning.deployment.task_outputs import OutputColumns
from end2_lightning.metrics.confidence_intervals import (
    NORMAL_QUANTILE_975,
    UPPER_QUANTILE,
    Estimate,
    RowLosses,
    ZeroOneLosses,
)
from end2_lightning.metrics.specs import is_higher_better
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.multilabel import MultilabelTask

BETTER = "better"
WORSE = "worse"
MIXED = "mixed"
NO_CLEAR_DIFFERENCE = "no clear difference"

MAX_FALSE_ALARM_RATE = 0.05
#: A difference is clear only if its interval lies beyond this fraction of the baseline's loss.
DEFAULT_TOLERANCE = 0.02
#: The ranking is compared for at most this many rare classes, each with at least `MIN_RANKED_ROWS` rows.
MAX_RANKED_CLASSES = 20
MIN_RANKED_ROWS = 20


class Priority(IntEnum):
    """The order in which metrics decide a comparison."""

    LIMIT = 0
    GOAL = 1
    ACCURACY = 2
    NOT_A_CRITERION = 3


@dataclass(frozen=True)
class ComparedModel:
    """One model on N labeled rows.

    Attributes:
        scored: Its predictions. The task, the labels, the blocks and the weights are the same for both models.
        output_columns: Its outputs, whose `prediction` follows its own misclassification costs.
        rule: Its selective prediction rule, if it has one.
    """

    scored: ScoredPredictions
    output_columns: OutputColumns
    rule: DecisionRule | None = None

    @property
    def decisions(self) -> ScoredPredictions:
        """`scored`, with probability 1 on each predicted class, so that it decides the same under any costs."""
        task = self.scored.task
        predicted = self.output_columns["prediction"]
        if isinstance(task, ClassificationTask):
            predicted = functional.one_hot(predicted, len(task.classes))
        elif not isinstance(task, MultilabelTask):
            return self.scored
        return replace(
            self.scored, prediction=replace(self.scored.prediction, mean=predicted.double())
        )


@dataclass(frozen=True)
class MetricComparison:
    """One metric of both models.

    Attributes:
        metric: The metric's result column. If it is higher for a better model, the losses are 1 minus it.
        priority: When the metric decides.
        new_loss: The score of the new model's losses.
        baseline_loss: The score of the baseline's losses.
        loss_difference: `new_loss` minus `baseline_loss`, with its paired interval.
        outcome: `BETTER`, `WORSE` or `NO_CLEAR_DIFFERENCE`.
    """

    metric: str
    priority: Priority
    new_loss: float
    baseline_loss: float
    loss_difference: Estimate
    outcome: str

    @property
    def new_value(self) -> float:
        return 1 - self.new_loss if is_higher_better(self.metric) else self.new_loss

    @property
    def baseline_value(self) -> float:
        return 1 - self.baseline_loss if is_higher_better(self.metric) else self.baseline_loss

    @property
    def difference(self) -> Estimate:
        """`new_value` minus `baseline_value`."""
        return self.loss_difference.scale_by(-1 if is_higher_better(self.metric) else 1)


@dataclass(frozen=True)
class LimitViolation:
    """The rows that the new model accepts are clearly wrong more often than its limit allows.

    Attributes:
        rule: The new model's rule.
        error_lower_bound: The lower bound of the 95% interval of the accepted rows' error rate.
        is_shared: The result of `_is_baseline_violation_decisive`.
    """

    rule: DecisionRule
    error_lower_bound: float
    is_shared: bool


@dataclass(frozen=True)
class ModelComparison:
    """The result of `compare_models`.

    Attributes:
        metrics: The criteria in order of priority, followed by the other metrics.
        confidence_level: The two-sided level of their intervals.
        tolerance: The fraction of the baseline's loss that a clear difference exceeds.
        violation: How the new model breaks its error limit, or None if it does not clearly do so.
    """

    metrics: Sequence[MetricComparison]
    confidence_level: float
    tolerance: float
    violation: LimitViolation | None

    @property
    def outcome(self) -> str:
        """`WORSE` if `violation` rules out the new model, and otherwise the outcome of the criteria."""
        outcome = _combine_outcomes(self._clear_criteria)
        if self.violation is None or (self.violation.is_shared and outcome == BETTER):
            return outcome
        return WORSE

    @property
    def deciding_metrics(self) -> list[MetricComparison]:
        """The criteria that give `outcome`: none without a clear difference, or if `violation` decides."""
        criteria = self._clear_criteria
        return criteria if _combine_outcomes(criteria) == self.outcome else []

    @property
    def _clear_criteria(self) -> list[MetricComparison]:
        """The criteria with a clear difference, of the first priority that has any."""
        clear_metrics = [metric for metric in self.metrics if metric.outcome != NO_CLEAR_DIFFERENCE]
        priorities = [metric.priority for metric in clear_metrics]
        priority = min([*priorities, Priority.ACCURACY])
        return [metric for metric in clear_metrics if metric.priority == priority]


def _combine_outcomes(metrics: Sequence[MetricComparison]) -> str:
    """Return the common outcome of `metrics`, `MIXED` if they differ, or `NO_CLEAR_DIFFERENCE` if there are none."""
    outcomes = {metric.outcome for metric in metrics}
    if not outcomes:
        return NO_CLEAR_DIFFERENCE
    return outcomes.pop() if len(outcomes) == 1 else MIXED


@dataclass(frozen=True)
class _PairedLosses:
    metric: str
    priority: Priority
    new: RowLosses
    baseline: RowLosses


def compare_models(
    new: ComparedModel, baseline: ComparedModel, tolerance: float = DEFAULT_TOLERANCE
) -> ModelComparison:
    """Compare two models by the costs of their common task, and by the error limit of `new` if it has one.

    Args:
        new: The candidate.
        baseline: The deployed model.
        tolerance: The fraction of the baseline's loss by which a clear difference must be worse or better.
    """
    violation = _find_limit_violation(new, baseline)
    paired_losses = _pair_goal_losses(new, baseline)
    if new.rule is not None and baseline.rule is not None:
        paired_losses += _pair_acceptance_losses(new, baseline, violation is not None)
    paired_losses += _pair_ranking_losses(new.scored, baseline.scored)
    new_nlls = new.scored.get_losses("nll")
    baseline_nlls = baseline.scored.get_losses("nll")
    paired_losses.append(_PairedLosses("nll", Priority.NOT_A_CRITERION, new_nlls, baseline_nlls))
    paired_losses.sort(key=lambda losses: losses.priority)

    # The Bonferroni correction, over the one-sided tests that can make the outcome `WORSE`.
    criterion_count = sum(losses.priority != Priority.NOT_A_CRITERION for losses in paired_losses)
    tail_probability = min(1 - UPPER_QUANTILE, MAX_FALSE_ALARM_RATE / criterion_count)
    margin_factor = -special.ndtri(tail_probability) / NORMAL_QUANTILE_975
    metrics = [_compare_losses(losses, margin_factor, tolerance) for losses in paired_losses]
    return ModelComparison(metrics, 1 - 2 * tail_probability, tolerance, violation)


def _compare_losses(
    losses: _PairedLosses, margin_factor: float, tolerance: float
) -> MetricComparison:
    """Test the difference of `losses`, with its 95% margin multiplied by `margin_factor`."""
    difference = losses.new.estimate_difference(losses.baseline)
    difference = replace(difference, margin=float(difference.margin * margin_factor))
    min_difference = tolerance * abs(losses.baseline.score)
    outcome = NO_CLEAR_DIFFERENCE
    if difference.lower_bound > min_difference:
        outcome = WORSE
    elif difference.upper_bound < -min_difference:
        outcome = BETTER
    return MetricComparison(
        losses.metric, losses.priority, losses.new.score, losses.baseline.score, difference, outcome
    )


def _pair_goal_losses(new: ComparedModel, baseline: ComparedModel) -> list[_PairedLosses]:
    """Return the losses of the two models' decisions: their costs if the task has any, and else their errors."""
    task = new.scored.task
    priority = Priority.GOAL if task.miss_costs else Priority.ACCURACY
    new_losses = compute_goal_losses(new.decisions)
    baseline_losses = compute_goal_losses(baseline.decisions)
    return [_PairedLosses(get_goal_metric(task).column, priority, new_losses, baseline_losses)]


def _pair_acceptance_losses(
    new: ComparedModel, baseline: ComparedModel, new_breaks_limit: bool
) -> list[_PairedLosses]:
    """Return the losses of the accepted rows' error and of the accepted fraction, judged by the rule of `new`.

    Within the limit, a lower error is no gain, so the error decides only if one model clearly breaks the limit. The
    accepted fraction decides only if the model that accepts more does so within the limit, and under the same rule.
    """
    rule = new.rule
    assert rule is not None
    assert baseline.rule is not None
    new_errors = _compute_accepted_error_losses(new, rule)
    baseline_errors = _compute_accepted_error_losses(baseline, rule)
    new_deferrals = _build_losses(new, ~new.output_columns["accept"])
    baseline_deferrals = _build_losses(baseline, ~baseline.output_columns["accept"])
    has_same_limit = _get_limit(rule) == _get_limit(baseline.rule)

    error_priority = Priority.NOT_A_CRITERION
    if new_breaks_limit or _is_baseline_violation_decisive(new, baseline):
        error_priority = Priority.LIMIT

    accepts_more = new_deferrals.score < baseline_deferrals.score
    leading_errors = new_errors if accepts_more else baseline_errors
    fraction_priority = Priority.NOT_A_CRITERION
    if has_same_limit and leading_errors.score <= rule.max_error:
        fraction_priority = Priority.GOAL
    return [
        _PairedLosses("accepted_error", error_priority, new_errors, baseline_errors),
        _PairedLosses("accepted_share", fraction_priority, new_deferrals, baseline_deferrals),
    ]


def _get_limit(rule: DecisionRule) -> DecisionRule:
    """Return the settings of `rule`, without its fitted score and threshold."""
    return DecisionRule(rule.max_error, rule.confidence, rule.tolerance)


def _build_losses(model: ComparedModel, is_loss: Tensor) -> RowLosses:
    return ZeroOneLosses(is_loss.double().numpy(), model.scored.block_ids, model.scored.weights)


def _find_limit_violation(new: ComparedModel, baseline: ComparedModel) -> LimitViolation | None:
    """Return how `new` breaks its own error limit, or None if it has no limit or does not clearly break it."""
    if new.rule is None:
        return None
    lower_bound = _compute_error_lower_bound(new, new.rule)
    if lower_bound <= new.rule.max_error:
        return None
    return LimitViolation(new.rule, lower_bound, _is_baseline_violation_decisive(new, baseline))


def _is_baseline_violation_decisive(new: ComparedModel, baseline: ComparedModel) -> bool:
    """Return whether `baseline` clearly breaks the error limit of `new`, in a way that counts in favor of `new`.

    Any model lowers its accepted error by deferring rows. `baseline` must therefore state that limit or a lower one,
    and `new` must accept at least `MIN_ACCEPTED_FRACTION` of the rows.
    """
    if new.rule is None or baseline.rule is None:
        return False
    has_same_tolerance = baseline.rule.tolerance == new.rule.tolerance
    if not has_same_tolerance or baseline.rule.max_error > new.rule.max_error:
        return False
    accepted_fraction = np.average(new.output_columns["accept"].numpy(), weights=new.scored.weights)
    if accepted_fraction < MIN_ACCEPTED_FRACTION:
        return False
    return _compute_error_lower_bound(baseline, new.rule) > new.rule.max_error


def _compute_error_lower_bound(model: ComparedModel, rule: DecisionRule) -> float:
    """Return the lower 95% bound of the error, as `rule` defines it, of the rows that `model` accepts, or 0 if none."""
    decisions = model.decisions
    output_columns = model.output_columns
    if "probabilities" in output_columns:
        output_columns = output_columns | {"probabilities": decisions.prediction.mean}
    metrics = compute_acceptance_metrics(
        rule,
        decisions.task,
        output_columns,
        output_columns["accept"],
        torch.tensor(decisions.labels),
        decisions.block_ids,
        decisions.row_weights,
    )
    lower_bound = metrics.error_rate_lower_bound
    return 0.0 if lower_bound is None else lower_bound


def _compute_accepted_error_losses(model: ComparedModel, rule: DecisionRule) -> RowLosses:
    """Return losses whose mean is the fraction r of the accepted rows with a known error, or 0 if none is accepted.

    loss = r + (error − r) · accept / mean(accept), which linearizes that ratio, so that two models can be paired.
    """
    decisions = model.decisions
    labels = torch.tensor(decisions.labels)
    output_errors = compute_output_errors(
        decisions.task, decisions.prediction, labels, rule.tolerance
    )
    assert output_errors is not None
    errors = output_errors.nan_to_num(0).amax(1).numpy()
    is_accepted = model.output_columns["accept"].numpy()

    losses = np.zeros(len(errors))
    accepted_fraction = np.average(is_accepted, weights=decisions.weights)
    if accepted_fraction > 0:
        error_rate = np.average(errors * is_accepted, weights=decisions.weights) / accepted_fraction
        losses = error_rate + (errors - error_rate) * is_accepted / accepted_fraction
    return RowLosses(losses, decisions.block_ids, decisions.weights)


def _pair_ranking_losses(
    new: ScoredPredictions, baseline: ScoredPredictions
) -> list[_PairedLosses]:
    """Return the losses of the mean AUROC over the rare classes, or nothing if there is no such class.

    A label that is unknown in some rows is skipped, as the mean needs the same rows for each class.
    """
    labels = torch.tensor(new.labels)
    class_indices = []
    for class_index in find_rare_classes(new):
        is_complete = labels.ndim == 1 or not labels[:, class_index].isnan().any()
        row_count = int(get_class_mask(new.task, labels, class_index).sum())
        if is_complete and row_count >= MIN_RANKED_ROWS:
            class_indices.append(class_index)
    if not class_indices:
        return []

    def compute_mean_losses(model: ScoredPredictions) -> RowLosses:
        class_losses = [
            compute_ranking_losses(model, index).values
            for index in class_indices[:MAX_RANKED_CLASSES]
        ]
        return RowLosses(np.mean(class_losses, 0), model.block_ids, model.weights)

    new_losses = compute_mean_losses(new)
    baseline_losses = compute_mean_losses(baseline)
    return [_PairedLosses("roc_auc", Priority.ACCURACY, new_losses, baseline_losses)]
