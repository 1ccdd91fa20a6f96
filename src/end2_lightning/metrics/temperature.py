"""Fit the temperature of a prediction to held-out labels."""

import math

from torch import Tensor

from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.base import Task
from end2_lightning.utils.sample_weights import compute_weighted_mean

LOG_TEMPERATURE_BOUNDS = (-5, 5)


def fit_temperature(
    task: Task, prediction: Prediction, labels: Tensor, weights: Tensor | None = None
) -> float:
    """Return the temperature that minimizes the NLL (Guo et al., 2017), or 1 if the optimizer finds no better one.

    Args:
        task: Defines the NLL and the effect of a temperature.
        prediction: The prediction for N rows.
        labels: Their labels, [N] or [N, L].
        weights: Their weights [N], or None for equal weights.
    """
    # scipy.optimize is slow to import, and serving does not need it.
    from scipy.optimize import minimize_scalar

    def compute_mean_nll(log_temperature: float) -> float:
        scaled_prediction = task.apply_temperature(prediction, math.exp(log_temperature))
        row_nlls = task.compute_nll(scaled_prediction, labels)
        return float(compute_weighted_mean(row_nlls, weights))

    solution = minimize_scalar(compute_mean_nll, bounds=LOG_TEMPERATURE_BOUNDS, method="bounded")
    if compute_mean_nll(solution.x) < compute_mean_nll(0):
        return math.exp(solution.x)
    return 1.0
