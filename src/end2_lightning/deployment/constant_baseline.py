"""Fit the constant baseline: the class frequencies, or the mean and the variance, of the training labels."""

from torch import Tensor

from end2_lightning.artifacts.run_record import BaselineRecord
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.multi_regression import MultiRegressionTask
from end2_lightning.tasks.multilabel import MultilabelTask
from end2_lightning.tasks.regression import RegressionTask
from end2_lightning.utils.sample_weights import compute_weighted_mean, get_weights_or_ones

#: Added to the count of each outcome, as in the Jeffreys prior.
PSEUDO_COUNT = 0.5


def fit_constant_baseline(
    task: Task, labels: Tensor, weights: Tensor | None = None
) -> BaselineRecord:
    """Fit a constant prediction.

    Args:
        task: The task of `labels`.
        labels: The training labels, [N] or [N, L].
        weights: The rows' weights [N], or None for equal weights.
    """
    match task:
        case ClassificationTask():
            counts = labels.bincount(weights, minlength=task.output_size).double()
            return BaselineRecord(probabilities=(counts / counts.sum()).tolist())
        case MultilabelTask():
            return BaselineRecord(probabilities=_compute_label_rates(task, labels, weights))
        case RegressionTask():
            mean, variance = _compute_moments(labels, weights)
            return BaselineRecord(mean=mean, variance=variance)
        case MultiRegressionTask():
            means, variances = _compute_target_moments(labels, weights)
            return BaselineRecord(mean=means, variance=variances)
    raise TypeError(f"{type(task).__name__} has no constant baseline.")


def _compute_label_rates(
    task: MultilabelTask, labels: Tensor, weights: Tensor | None
) -> list[float]:
    """Return the smoothed rate of each column of `labels` [N, L], among the rows in which it is known."""
    weights = get_weights_or_ones(weights, len(labels))
    positive_weights = weights @ task.fill_unknown(labels).double()
    known_weights = weights @ (~labels.isnan()).double()
    rates = (positive_weights + PSEUDO_COUNT) / (known_weights + 2 * PSEUDO_COUNT)
    return rates.tolist()


def _compute_moments(targets: Tensor, weights: Tensor | None) -> tuple[float, float]:
    """Return the weighted mean and the weighted unbiased variance of `targets` [N]."""
    mean = compute_weighted_mean(targets, weights)
    variance = targets.cov(aweights=weights)
    return float(mean), float(variance)


def _compute_target_moments(
    labels: Tensor, weights: Tensor | None
) -> tuple[list[float], list[float]]:
    """Return the mean and the variance of the known values in each column of `labels` [N, L]."""
    means = []
    variances = []
    for targets in labels.T:
        is_known = ~targets.isnan()
        known_weights = None if weights is None else weights[is_known]
        mean, variance = _compute_moments(targets[is_known], known_weights)
        means.append(mean)
        variances.append(variance)
    return means, variances
