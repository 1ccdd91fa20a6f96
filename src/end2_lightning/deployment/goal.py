"""Measure a model by the user's goal: the cost, the error of the accepted rows, or the ranking of a rare class.

Every `RowLosses` here is lower for a better model, and its `estimate_difference` pairs two models on the same rows.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import special

from end2_lightning.artifacts.deployment_record import AcceptanceMetrics
from end2_lightning.deployment.evaluation_result import ScoredPredictions
from end2_lightning.deployment.headline_metric import COST_METRIC, HEADLINE_METRICS, HeadlineMetric
from end2_lightning.deployment.row_scores import compute_row_costs, get_class_mask
from end2_lightning.metrics.confidence_intervals import (
    NORMAL_QUANTILE_975,
    UPPER_QUANTILE,
    CostLosses,
    Estimate,
    RowLosses,
    compute_wilson_interval,
)
from end2_lightning.metrics.specs import METRIC_FORMATS
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.multilabel import MultilabelTask

#: A class is rare if the largest class, or the absence of that label, has at least this many times its rows.
MIN_IMBALANCE_RATIO = 2
#: With fewer rows of a class, the interval of its AUROC is unreliable.
MIN_RANKED_ROWS = 5
CHANCE_AUROC = 0.5


class RankedClass(NamedTuple):
    """The `name` of a class, and the `auroc` with which a model ranks its rows above the others."""

    name: str
    auroc: Estimate


def get_goal_metric(task: Task) -> HeadlineMetric:
    """Return the cost if `task` has `decision.miss_cost`, and otherwise its error or RMSE."""
    if task.miss_costs:
        return COST_METRIC
    return HEADLINE_METRICS[task.name]


def compute_goal_losses(model: ScoredPredictions) -> RowLosses:
    """Return the loss of each row of `model` under `get_goal_metric`."""
    task = model.task
    if not task.miss_costs:
        return model.get_losses()
    costs = compute_row_costs(task, model.prediction, torch.tensor(model.labels))
    max_cost = (
        max(1, *task.miss_costs) if isinstance(task, MultilabelTask) else max(task.miss_costs)
    )
    return CostLosses(costs.numpy(), model.block_ids, model.weights, max_cost)


def estimate_goal_difference(model: ScoredPredictions, other: ScoredPredictions) -> Estimate:
    """Estimate the goal metric of `model` minus that of `other`, on the same rows. Below 0, `model` is better."""
    return compute_goal_losses(model).estimate_difference(compute_goal_losses(other))


def format_goal_score(model: ScoredPredictions) -> str:
    """Format the goal metric of `model` for a sentence."""
    metric_format = METRIC_FORMATS[get_goal_metric(model.task).column]
    return metric_format.format_with_unit(compute_goal_losses(model).score)


def estimate_accepted_error(metrics: AcceptanceMetrics, row_count: int) -> Estimate | None:
    """Return the error rate of the rows that a rule accepted out of `row_count`, or None if it was not measured."""
    if metrics.error_rate is None or metrics.error_rate_lower_bound is None:
        return None
    accepted_count = max(1, round(metrics.accepted_fraction * row_count))
    _, upper_bound = compute_wilson_interval(metrics.error_rate, accepted_count)
    # The stored lower bound accounts for groups and weights, but it is clipped at 0.
    lower_margin = metrics.error_rate - metrics.error_rate_lower_bound
    return Estimate(metrics.error_rate, max(lower_margin, upper_bound - metrics.error_rate))


def find_rare_classes(model: ScoredPredictions) -> list[int]:
    """Return the indices of the rare classes or labels in the rows of `model`, rarest first. Regression has none."""
    if isinstance(model.task, ClassificationTask):
        row_counts = np.bincount(model.labels, minlength=len(model.task.classes))
        common_counts = row_counts.max()
    elif isinstance(model.task, MultilabelTask):
        row_counts = (model.labels == 1).sum(0)
        common_counts = (model.labels == 0).sum(0)
    else:
        return []
    is_rare = (MIN_IMBALANCE_RATIO * row_counts <= common_counts) & (row_counts >= MIN_RANKED_ROWS)
    order = np.argsort(row_counts, kind="stable")
    return order[is_rare[order]].tolist()


def compute_ranking_losses(model: ScoredPredictions, class_index: int) -> RowLosses:
    """Return losses whose score is 1 − AUROC of `model` for `class_index`, on the rows where that is known."""
    labels = torch.tensor(model.labels)
    has_label = np.ones(len(labels), bool)
    if isinstance(model.task, MultilabelTask):
        has_label = ~labels[:, class_index].isnan().numpy()
    is_positive = get_class_mask(model.task, labels, class_index).numpy()
    probabilities = model.prediction.mean[:, class_index].double().numpy()
    scores = RowLosses(probabilities, model.block_ids, model.weights)
    return compute_misranking_losses(scores[has_label], is_positive[has_label])


def compute_misranking_losses(scores: RowLosses, is_positive: np.ndarray) -> RowLosses:
    """Return losses whose mean is 1 − AUROC, and whose interval is DeLong's (DeLong et al., 1988).

    loss = 1 − A − (V − A) / π, where A is the AUROC, V is the fraction of the other class that the row is correctly
    ranked against, and π is the fraction of the rows in its own class. Tied scores count half.

    Args:
        scores: The scores [N], with the rows' blocks and weights. A higher score predicts a positive row.
        is_positive: The mask [N] of the positive rows. Both classes must occur.
    """
    weights = np.ones(len(is_positive)) if scores.weights is None else scores.weights
    positive_fraction = np.average(is_positive, weights=weights)
    _, levels = np.unique(scores.values, return_inverse=True)
    positive_mass = np.bincount(levels, weights * is_positive) / (weights @ is_positive)
    negative_mass = np.bincount(levels, weights * ~is_positive) / (weights @ ~is_positive)
    negatives_below = negative_mass.cumsum() - negative_mass / 2
    positives_above = 1 - positive_mass.cumsum() + positive_mass / 2
    auroc = positive_mass @ negatives_below

    positive_influences = (negatives_below[levels] - auroc) / positive_fraction
    negative_influences = (positives_above[levels] - auroc) / (1 - positive_fraction)
    influences = np.where(is_positive, positive_influences, negative_influences)
    return RowLosses(1 - auroc - influences, scores.block_ids, scores.weights)


def estimate_auroc(ranking_losses: RowLosses) -> Estimate:
    """Return the AUROC behind `ranking_losses`, with its interval."""
    estimate = ranking_losses.estimate
    return Estimate(1 - estimate.mean, estimate.margin, estimate.variance_source)


def compute_chance_auroc_margin(negative_count: int, positive_count: int) -> float:
    """Return the 95% Mann–Whitney margin of a random score's AUROC on `negative_count` and `positive_count` rows."""
    variance = (negative_count + positive_count + 1) / (12 * negative_count * positive_count)
    return NORMAL_QUANTILE_975 * math.sqrt(variance)


def find_ranked_class(model: ScoredPredictions) -> RankedClass | None:
    """Return the rarest class that `model` ranks significantly better than chance, or None.

    The significance level is divided among the rare classes (the Bonferroni correction).
    """
    class_indices = find_rare_classes(model)
    labels = torch.tensor(model.labels)
    for class_index in class_indices:
        losses = compute_ranking_losses(model, class_index)
        auroc = estimate_auroc(losses)
        positive_count = int(get_class_mask(model.task, labels, class_index).sum())
        negative_count = len(losses.values) - positive_count  # An unknown label has no loss.
        chance_margin = compute_chance_auroc_margin(negative_count, positive_count)
        tail_probability = (1 - UPPER_QUANTILE) / len(class_indices)
        correction = -special.ndtri(tail_probability) / NORMAL_QUANTILE_975
        if auroc.mean - correction * max(auroc.margin, chance_margin) > CHANCE_AUROC:
            return RankedClass(str(model.task.classes[class_index]), auroc)
    return None
