"""Draw the calibration of a run's models: reliability and rejection for classes, interval coverage for regression."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from end2_lightning.artifacts.run_directory import ENSEMBLE, STUDENT
from end2_lightning.losses.gaussian import compute_min_coverage
from end2_lightning.losses.prediction import Prediction
from end2_lightning.metrics.ranking import compute_calibration_bins, compute_risk_coverage_curve
from end2_lightning.reporting.figures import (
    GRAY,
    MAX_SCATTER_POINTS,
    ROLE_COLORS,
    Plot,
    format_method_name,
)

FIGURE_SIZE = (8, 3.4)
COVERAGE_LEVEL_COUNT = 51


@dataclass(frozen=True)
class CalibrationData:
    """The predictions for N rows of a single-output task.

    Attributes:
        predictions: The prediction of each role.
        labels: [N].
        weights: The sample weights [N], or None.
    """

    predictions: Mapping[str, Prediction]
    labels: Tensor
    weights: Tensor | None


def make_calibration_plot(
    task_name: str, data: CalibrationData, titles: Mapping[str, str], bin_count: int
) -> Plot:
    """Return the reliability diagram of a classifier, or the interval coverage of a regressor.

    Args:
        task_name: The value of `data.task`.
        data: The predictions and labels.
        titles: The legend's names of the ensemble and of the student, by role.
        bin_count: The number of confidence bins in a reliability diagram.
    """
    if task_name in ("classification", "multilabel"):
        caption = (
            "Left: accuracy against confidence on the test set; larger markers contain more rows. "
            "Right: the remaining errors when an oracle labels the least confident rows."
        )
        draw = partial(_draw_reliability_and_rejection, data, titles, bin_count)
        return Plot("reliability_and_rejection", caption, draw)

    caption = (
        "Left: the coverage of each central prediction interval; a calibrated model lies on the dotted line. "
        "Right: predictions against targets."
    )
    draw = partial(_draw_interval_coverage, data, titles)
    return Plot("calibration", caption, draw)


def _draw_reliability_and_rejection(
    data: CalibrationData, titles: Mapping[str, str], bin_count: int
) -> Figure:
    figure = Figure(FIGURE_SIZE)
    reliability_axes, rejection_axes = figure.subplots(1, 2)
    reliability_axes.plot([0, 1], [0, 1], ":", color=GRAY, linewidth=1)

    for role, color in ROLE_COLORS.items():
        prediction = data.predictions.get(role)
        if prediction is None:
            continue
        confidences, predicted_classes = prediction.mean.max(-1)
        is_correct = predicted_classes == data.labels
        bins = compute_calibration_bins(confidences, is_correct, bin_count, weights=data.weights)
        _plot_reliability(reliability_axes, bins.numpy(), color)

        rejected_percents, error_percents = _compute_rejection_curve(
            confidences, is_correct, data.weights
        )
        label = titles.get(role, format_method_name(role))
        rejection_axes.plot(rejected_percents, error_percents, color=color, label=label)
        if role == ENSEMBLE:
            _plot_rejection_bounds(rejection_axes, error_percents[0], color, label)

    reliability_axes.set(title="Reliability", xlabel="Confidence", ylabel="Accuracy")
    rejection_axes.set(
        title="Rejection",
        xlabel="Least confident rows rejected, %",
        ylabel="Remaining errors, % of all rows",
    )
    rejection_axes.legend()
    return figure


def _plot_reliability(axes: Axes, bins: np.ndarray, color: str) -> None:
    """Plot `bins` [3, B]: each bin's fraction of the rows, mean confidence and accuracy."""
    fractions, mean_confidences, accuracies = bins
    marker_sizes = 6 + 120 * np.sqrt(fractions)
    axes.plot(mean_confidences, accuracies, color=color, linewidth=1)
    axes.scatter(mean_confidences, accuracies, s=marker_sizes, color=color, alpha=0.7, zorder=3)


def _compute_rejection_curve(
    confidences: Tensor, is_correct: Tensor, weights: Tensor | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rejected rows and the remaining errors, in percent of all rows, from 0% to 100% rejected."""
    coverage_curve, risk_curve = compute_risk_coverage_curve(confidences, ~is_correct, weights)
    coverages = np.append(coverage_curve.numpy()[::-1], 0)
    risks = np.append(risk_curve.numpy()[::-1], 0)
    rejected_percents = 100 * (1 - coverages)
    error_percents = 100 * coverages * risks
    return rejected_percents, error_percents


def _plot_rejection_bounds(axes: Axes, error_percent: float, color: str, title: str) -> None:
    """Plot the rejection curves of a random and of a perfect ranking, for an initial `error_percent`."""
    errors = [error_percent, 0]
    axes.plot([0, 100], errors, ":", color=color, linewidth=1, label=f"{title}, random")
    axes.plot([0, error_percent], errors, "--", color=color, linewidth=1, label=f"{title}, oracle")


def _draw_interval_coverage(data: CalibrationData, titles: Mapping[str, str]) -> Figure:
    figure = Figure(FIGURE_SIZE)
    targets = data.labels.numpy()
    weights = None if data.weights is None else data.weights.numpy()
    nominal_coverages = np.linspace(0, 1, COVERAGE_LEVEL_COUNT)
    coverage_axes, scatter_axes = figure.subplots(1, 2)
    coverage_axes.plot([0, 1], [0, 1], ":", color=GRAY, linewidth=1)

    for role, color in ROLE_COLORS.items():
        prediction = data.predictions.get(role)
        if prediction is None:
            continue
        min_coverages = compute_min_coverage(prediction, data.labels).numpy()
        is_covered = min_coverages[:, None] <= nominal_coverages
        coverages = np.average(is_covered, axis=0, weights=weights)
        label = titles.get(role, format_method_name(role))
        coverage_axes.plot(nominal_coverages, coverages, color=color, label=label)
        if role in (ENSEMBLE, STUDENT):
            means = prediction.mean[:MAX_SCATTER_POINTS].numpy()
            scatter_axes.plot(
                targets[:MAX_SCATTER_POINTS],
                means,
                ".",
                markersize=4,
                markeredgewidth=0,
                alpha=0.6,
                color=color,
            )

    target_mean = targets.mean()
    scatter_axes.axline((target_mean, target_mean), slope=1, color=GRAY, linewidth=0.7)
    coverage_axes.set(title="Calibration", xlabel="Nominal coverage", ylabel="Empirical coverage")
    scatter_axes.set(title="Predictions", xlabel="Target", ylabel="Predicted mean")
    coverage_axes.legend()
    return figure
