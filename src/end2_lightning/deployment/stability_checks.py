"""The verdict's checks of change: between the tested periods, and between a model's run and new rows."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from end2_lightning.artifacts.run_record import BaselineRecord
from end2_lightning.deployment.evaluation_result import BASELINE, SINGLE_MODEL, EvaluationResult
from end2_lightning.deployment.goal import (
    compute_goal_losses,
    estimate_goal_difference,
    find_rare_classes,
    format_goal_score,
    get_goal_metric,
)
from end2_lightning.metrics.confidence_intervals import Estimate
from end2_lightning.metrics.specs import METRIC_FORMATS, join_phrases
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.utils.diagnostics import Finding, Severity

#: A loss does not forecast later rows if it varies by a larger factor between periods, or against a random split.
MAX_STABLE_LOSS_RATIO = 1.33
#: Under drift, the error of the accepted rows is assumed to grow by at least this factor.
MIN_ERROR_GROWTH = 1.5
#: Prevents a division by zero for a period without errors.
MIN_LOSS = 1e-12


def check_temporal_stability(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Yield a finding if the loss in `evaluation` varies between periods, or is far above that of a random split.

    The finding leaves the verdict undecided, unless `tolerates_drift` holds.
    """
    if evaluation.period_ids is None or not evaluation.has_labels:
        return
    metric = get_goal_metric(evaluation.task)
    estimates = _estimate_period_losses(evaluation)
    saves_by_period = _compare_period_costs(evaluation)
    if _compute_period_ratio(estimates) > 1:
        metric_format = METRIC_FORMATS[metric.column]
        period_scores = [metric_format.format_with_unit(estimate.mean) for estimate in estimates]
        message = f"Its {metric.display_name} was {join_phrases(period_scores)} in the periods that were tested."
    elif _compute_random_split_ratio(evaluation) > 1:
        message = (
            f"Its {evaluation.headline_metric.display_name} is much higher on later rows than on rows of the same "
            "time, and may go on rising."
        )
    elif any(saves_by_period) and not saves_by_period[-1]:
        message = "It saved nothing over the baseline in the latest period that was tested."
    else:
        return
    hint = "Retrain as new rows arrive, and check each period with end2 evaluate."
    reason = f"the rows drift too much to forecast its {metric.display_name}"
    yield Finding("drift", Severity.DOUBT, message, hint, reason)


def tolerates_drift(evaluation: EvaluationResult) -> bool:
    """Return whether `evaluation` has a goal that drift does not threaten.

    The model must cost less than the baseline in every period, and significantly less even if its cost grows by the
    run's `drift_ratio`. It must keep its error limit even if the accepted error grows by the largest ratio of losses
    that was observed.
    """
    if not evaluation.has_goal or not all(_compare_period_costs(evaluation)):
        return False
    drift_ratio = evaluation.holdout.drift_ratio
    baseline = evaluation.comparison_models.get(BASELINE)
    if drift_ratio is not None and baseline is not None and evaluation.task.miss_costs:
        cost_upper_bound = compute_goal_losses(evaluation.model).estimate.upper_bound
        if drift_ratio * cost_upper_bound >= compute_goal_losses(baseline).score:
            return False

    rule = evaluation.deployment.decision.rule
    metrics = evaluation.deployment.decision.test_metrics
    if rule is None or metrics is None or metrics.error_rate is None:
        return True
    period_ratio = _compute_period_ratio(_estimate_period_losses(evaluation))
    random_split_ratio = _compute_random_split_ratio(evaluation)
    growth = max(MIN_ERROR_GROWTH, period_ratio, random_split_ratio, drift_ratio or 1.0)
    return growth * metrics.error_rate <= rule.max_error


def _list_period_masks(evaluation: EvaluationResult) -> list[np.ndarray]:
    """Return the mask [N] of each period of `evaluation`, in order. Without periods, all rows form one."""
    if evaluation.period_ids is None:
        return [np.ones(evaluation.row_count, bool)]
    return [evaluation.period_ids == period_id for period_id in np.unique(evaluation.period_ids)]


def _estimate_period_losses(evaluation: EvaluationResult) -> list[Estimate]:
    losses = replace(compute_goal_losses(evaluation.model), block_ids=None)
    return [losses[mask].estimate for mask in _list_period_masks(evaluation)]


def _compute_period_ratio(estimates: list[Estimate]) -> float:
    """Return the highest of the periods' loss `estimates` over the lowest, or 1 if that is small or may be chance."""
    best = min(estimates, key=lambda estimate: estimate.mean)
    worst = max(estimates, key=lambda estimate: estimate.mean)
    ratio = worst.mean / max(best.mean, MIN_LOSS)
    if ratio > MAX_STABLE_LOSS_RATIO and worst.subtract_independent(best).lower_bound > 0:
        return ratio
    return 1.0


def _compute_random_split_ratio(evaluation: EvaluationResult) -> float:
    """Return the single-model baseline's loss over its loss on a random split, or 1 if that is not clearly large."""
    random_split_score = evaluation.holdout.random_split_score
    single_model = evaluation.comparison_models.get(SINGLE_MODEL)
    if random_split_score is None or single_model is None:
        return 1.0
    estimate = single_model.get_losses().estimate
    if estimate.lower_bound > MAX_STABLE_LOSS_RATIO * random_split_score:
        return estimate.mean / max(random_split_score, MIN_LOSS)
    return 1.0


def _compare_period_costs(evaluation: EvaluationResult) -> list[bool]:
    """Return for each period whether the model costs less than the baseline. The list is empty without costs."""
    baseline = evaluation.comparison_models.get(BASELINE)
    if baseline is None or not evaluation.task.miss_costs:
        return []
    costs = compute_goal_losses(evaluation.model)
    baseline_costs = compute_goal_losses(baseline)
    masks = _list_period_masks(evaluation)
    return [costs[mask].score < baseline_costs[mask].score for mask in masks]


def estimate_reference_score(evaluation: EvaluationResult) -> Estimate | None:
    """Return the goal metric of the model of `evaluation` in its own run, or None if its bundle lacks that."""
    reference = evaluation.reference_metrics
    if reference is None or reference.margin is None:
        return None
    score = reference.get_metric(get_goal_metric(evaluation.task).column)
    if math.isnan(score):
        return None
    if not evaluation.task.miss_costs:
        return Estimate(score, reference.margin)
    # The stored margin is that of the error. If nothing has changed, a row's cost has the same variance as here.
    margin = compute_goal_losses(evaluation.model).estimate.margin
    return Estimate(score, margin * math.sqrt(evaluation.row_count / reference.row_count))


def check_change_since_run(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Yield the findings on how the goal metric on the new rows of `evaluation` differs from that of its run."""
    reference = evaluation.reference_metrics
    reference_score = estimate_reference_score(evaluation)
    if reference is None or reference_score is None:
        return
    metric = get_goal_metric(evaluation.task)
    metric_format = METRIC_FORMATS[metric.column]
    score = compute_goal_losses(evaluation.model).estimate
    difference = score.subtract_independent(reference_score)
    adjusted_score = _estimate_at_frequencies(
        evaluation, BaselineRecord.from_json(reference.baseline)
    )
    adjusted_difference = adjusted_score.subtract_independent(reference_score)

    if difference.lower_bound > 0:
        change = "It has got worse"
    elif not difference.upper_bound < 0:
        change = "There is no clear change"
    elif adjusted_difference.upper_bound < 0 and not _resembles_baseline(evaluation):
        change = "It has got better"
    else:
        change = f"Its {metric.display_name} is lower, but these rows may only be easier"
    rows_text = "in-sample test rows" if reference.is_in_sample else "test rows"
    reference_text = (
        f"{metric_format.format_with_unit(reference_score.mean)} on its run's {rows_text}"
    )
    difference_text = metric_format.format_difference(difference)
    message = f"{change}: its {metric.display_name} was {reference_text}, so the difference is {difference_text}."
    yield Finding("change_since_run", Severity.NOTE, message)
    if not difference.lower_bound > 0:
        return

    # Whether a goal is still met has its own check.
    is_beyond_tolerance = difference.lower_bound > metric.compute_tolerance(reference_score.mean)
    severity = Severity.STOP if is_beyond_tolerance and not evaluation.has_goal else Severity.CARE
    message = f"Its {metric.display_name} has risen to {format_goal_score(evaluation.model)} from {reference_text}."
    hint = "Look for a change in how the rows are produced, or retrain on recent rows."
    yield Finding("worse_than_run", severity, message, hint, "it is worse than in its run")


def _estimate_at_frequencies(evaluation: EvaluationResult, baseline: BaselineRecord) -> Estimate:
    """Estimate the goal metric of `evaluation` at the class frequencies of `baseline`, if the task has classes."""
    model = evaluation.model
    losses = compute_goal_losses(model)
    if not isinstance(evaluation.task, ClassificationTask) or not baseline.probabilities:
        return losses.estimate
    weights = np.ones(evaluation.row_count) if model.weights is None else model.weights
    class_weights = np.bincount(model.labels, weights)
    frequencies = np.maximum(baseline.probabilities, MIN_LOSS)
    adjusted_weights = weights * frequencies[model.labels] / class_weights[model.labels]
    return replace(losses, weights=adjusted_weights).estimate


def _resembles_baseline(evaluation: EvaluationResult) -> bool:
    """Return whether the model of `evaluation` finds no row of a rare class, or does not clearly beat the baseline."""
    model = evaluation.model
    recalls = evaluation.compute_recalls(model)
    for class_index in find_rare_classes(model):
        if recalls[evaluation.class_names[class_index]].recall == 0:
            return True
    baseline = evaluation.comparison_models.get(BASELINE)
    return baseline is None or not estimate_goal_difference(model, baseline).upper_bound < 0
