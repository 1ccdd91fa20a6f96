"""Draw the saved model's errors on held-out rows, for the report on a user's data."""

import math
from functools import partial

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from end2_lightning.artifacts.predictions import ColumnImportance
from end2_lightning.deployment.decision_checks import format_tolerance
from end2_lightning.deployment.evaluation_result import EvaluationResult
from end2_lightning.deployment.row_scores import compute_log_risk, compute_output_errors
from end2_lightning.deployment.selective_prediction import split_first_errors
from end2_lightning.metrics.one_vs_rest import compute_one_vs_rest_areas
from end2_lightning.metrics.ranking import RocCurve, compute_risk_coverage_curve
from end2_lightning.reporting.figures import (
    BLACK,
    COLORS,
    GRAY,
    GRID_COLOR,
    MAX_SCATTER_POINTS,
    Plot,
    truncate_text,
)
from end2_lightning.tasks.classification import get_scored_classes
from end2_lightning.utils.sample_weights import get_weights_or_ones

MAX_CONFUSION_CLASSES = 15
MAX_ROC_CURVES = 6
MAX_COLUMNS = 15
MAX_LABELS = 30
MAX_TARGETS = 3
MAX_NAME_LENGTH = 24
#: The error rate of fewer accepted rows is mostly noise.
MIN_ACCEPTED_ROWS = 20
#: In inches. It is readable on a phone.
FIGURE_WIDTH = 5.2
EPSILON = 1e-12
#: A confusion matrix cell with a larger fraction of its row is dark, and needs white text.
DARK_CELL_THRESHOLD = 0.55

#: The value of `decision.tolerance`: the largest absolute error that counts as correct, for all targets or for each.
type Tolerance = float | list[float] | None


def make_error_analysis_plots(
    result: EvaluationResult, importance: ColumnImportance | None, tolerance: Tolerance
) -> list[Plot]:
    """Return the error analysis figures, with the risk-coverage curve first.

    Args:
        result: The evaluation of the saved model on labeled rows.
        importance: The permutation importance of a table's columns, if it was computed.
        tolerance: The value of `decision.tolerance`.
    """
    caption = (
        "The model accepts its most confident rows, and abstains on the rest. "
        "The curve is measured on the test set, so it is not a guarantee."
    )
    draw = partial(_draw_risk_coverage, result, tolerance)
    plots = [Plot("automation", caption, draw, "Risk-coverage curve")]
    plots += _make_task_plots(result)
    if importance is not None:
        caption = (
            "The increase in held-out NLL when a column is shuffled, relative to the most important column. "
            "Redundant columns divide their importance, and importance does not imply causation."
        )
        draw = partial(_draw_column_importance, importance)
        plots.append(Plot("columns", caption, draw, "Permutation importance"))
    return plots


def _make_task_plots(result: EvaluationResult) -> list[Plot]:
    if result.task.name == "classification":
        confusion_plot = Plot(
            name="confusion",
            caption="The test rows by label and prediction. The color is the fraction of the label's rows.",
            draw=partial(_draw_confusion_matrix, result),
            title="Confusion matrix",
        )
        roc_plot = Plot(
            name="roc_and_precision",
            caption="One-versus-rest curves. With many classes, those of lowest average precision are shown.",
            draw=partial(_draw_roc_and_precision, result),
            title="ROC and precision-recall curves",
        )
        return [confusion_plot, roc_plot]

    if result.task.name == "multilabel":
        label_plot = Plot(
            name="each_label",
            caption="The most frequent labels come first. A label that is never predicted has a precision of 0.",
            draw=partial(_draw_label_metrics, result),
            title="Precision and recall by label",
        )
        return [label_plot]

    regression_plot = Plot(
        name="predicted_against_true",
        caption="Each point is a test row. A perfect prediction lies on the line.",
        draw=partial(_draw_predictions_against_targets, result),
        title="Predictions and targets",
    )
    return [regression_plot]


def _draw_risk_coverage(result: EvaluationResult, tolerance: Tolerance) -> Figure:
    coverages, risks, risk_label = _compute_risk_coverage(result, tolerance)
    start = min(MIN_ACCEPTED_ROWS, result.row_count // 2)
    figure = Figure((FIGURE_WIDTH, 3.3))
    axes = figure.subplots()
    axes.plot(
        100 * coverages[start:], risks[start:], color=COLORS[0], label="Most confident rows first"
    )

    decision = result.deployment.decision
    if decision.rule is not None:
        max_error_percent = 100 * decision.rule.max_error
        axes.axhline(
            max_error_percent, color=BLACK, linestyle=":", linewidth=1, label="decision.max_error"
        )
        test_metrics = decision.test_metrics
        if test_metrics is not None and test_metrics.error_rate is not None:
            accepted_percent = 100 * test_metrics.accepted_fraction
            error_percent = 100 * test_metrics.error_rate
            axes.plot(
                accepted_percent,
                error_percent,
                "o",
                color=COLORS[1],
                clip_on=False,
                label="Saved rule",
            )
        axes.legend()
    axes.set(xlabel="Accepted rows, %", ylabel=risk_label, xlim=(0, 100), ylim=(0, None))
    axes.grid(color="#e6e6e6")
    return figure


def _compute_risk_coverage(
    result: EvaluationResult, tolerance: Tolerance
) -> tuple[Tensor, Tensor, str]:
    """Return the accepted fractions [P], the risk [P] at each in display units, and the risk's axis label."""
    task = result.task
    model = result.model
    labels = torch.tensor(model.labels)
    output_errors = compute_output_errors(task, model.prediction, labels, tolerance)
    confidences = -compute_log_risk(task, model.prediction)

    if output_errors is None:  # a regression without a tolerance has no error rate
        sample_errors = task.compute_sample_errors(model.prediction, labels)
        coverages, losses = compute_risk_coverage_curve(
            confidences, sample_errors, model.row_weights
        )
        risk_label = f"{result.headline_metric.display_name} of the accepted rows"
        return coverages, task.compute_primary_metric(losses), risk_label

    # Each output's errors are scaled up to account for the rows that lack its label.
    error_terms = split_first_errors(output_errors.numpy())[0]
    labeled_fractions = np.isfinite(error_terms).mean(0)
    row_errors = np.nansum(error_terms / np.maximum(labeled_fractions, EPSILON), 1)
    coverages, error_rates = compute_risk_coverage_curve(
        confidences, torch.from_numpy(row_errors), model.row_weights
    )
    risk_label = "Error rate of the accepted rows, %"
    if tolerance:
        risk_label = f"Accepted rows with an error over {format_tolerance(tolerance)}, %"
    return coverages, 100 * error_rates, risk_label


def _draw_confusion_matrix(result: EvaluationResult) -> Figure:
    counts, names = _compute_confusion_matrix(result)
    fractions = counts / counts.sum(1, keepdims=True).clip(min=EPSILON)
    height = min(2.6 + 0.3 * len(names), 7.0)
    figure = Figure((height + 0.4, height))
    axes = figure.subplots()
    axes.imshow(fractions, "Blues", vmin=0, vmax=1)

    font_size = 9 if len(names) < 8 else 7
    for row, column in np.argwhere(counts).tolist():
        is_dark_cell = fractions[row, column] > DARK_CELL_THRESHOLD
        color = "white" if is_dark_cell else BLACK
        text = f"{counts[row, column]:,.0f}"
        axes.text(column, row, text, ha="center", va="center", color=color, size=font_size)

    ticks = range(len(names))
    axes.set_xticks(ticks, names, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(ticks, names)
    axes.set(xlabel="Prediction", ylabel="Label")
    return figure


def _compute_confusion_matrix(result: EvaluationResult) -> tuple[np.ndarray, list[str]]:
    """Return the weighted counts [K, K] by label and prediction, and the K names.

    Beyond `MAX_CONFUSION_CLASSES`, the classes with the fewest errors are merged into the last row and column.
    """
    labels = result.model.labels
    predicted_classes = result.task.get_point_prediction(result.model.prediction).numpy()
    class_names = result.class_names
    class_count = len(class_names)

    # An error counts both for its label and for its predicted class.
    is_error = predicted_classes != labels
    involved_classes = np.append(labels, predicted_classes)
    error_counts = np.bincount(
        involved_classes, weights=np.tile(is_error, 2), minlength=class_count
    )
    shown_count = class_count if class_count <= MAX_CONFUSION_CLASSES else MAX_CONFUSION_CLASSES - 1
    classes_by_errors = np.argsort(-error_counts, kind="stable")
    shown_classes = np.sort(classes_by_errors[:shown_count])
    names = [_truncate_name(class_names[class_index]) for class_index in shown_classes]
    if shown_count < class_count:
        names.append("(all others)")

    matrix_indices = np.full(class_count, shown_count)
    matrix_indices[shown_classes] = np.arange(shown_count)
    size = len(names)
    cell_indices = matrix_indices[labels] * size + matrix_indices[predicted_classes]
    counts = np.bincount(cell_indices, weights=result.model.weights, minlength=size**2)
    return counts.reshape(size, size), names


def _draw_roc_and_precision(result: EvaluationResult) -> Figure:
    curves = _compute_roc_curves(result)
    figure = Figure((7.2, 3.5))
    roc_axes, precision_axes = figure.subplots(1, 2)
    for (name, curve), color in zip(curves.items(), COLORS, strict=False):
        short_name = _truncate_name(name)
        average_precision = curve.compute_average_precision()
        _plot_roc_curve(roc_axes, curve, color, f"{short_name}: {curve.compute_auroc():.3f}")
        _plot_precision_curve(
            precision_axes, curve, color, f"{short_name}: {average_precision:.3f}"
        )

    roc_axes.plot([0, 1], [0, 1], ":", color=GRAY, linewidth=1)
    roc_axes.set(title="ROC", xlabel="False positive rate", ylabel="Recall")
    precision_axes.set(
        title="Precision and recall", xlabel="Recall", ylabel="Precision", ylim=(-0.05, 1.05)
    )
    if curves:
        roc_axes.legend(title="AUROC", loc="lower right")
        precision_axes.legend(title="Average precision", loc="lower left")
    return figure


def _compute_roc_curves(result: EvaluationResult) -> dict[str, RocCurve]:
    """Return the one-versus-rest curves of the `MAX_ROC_CURVES` scored classes of lowest average precision."""
    model = result.model
    probabilities = model.prediction.mean
    labels = torch.tensor(model.labels)
    weights = get_weights_or_ones(model.row_weights, len(labels))
    class_indices = get_scored_classes(result.task, labels)
    areas = compute_one_vs_rest_areas(probabilities, labels, class_indices, weights[None])
    has_curve = ~areas.aurocs[0].isnan()
    order = areas.average_precisions[0, has_curve].argsort(stable=True)

    class_names = result.class_names
    curves = {}
    for class_index in class_indices[has_curve][order[:MAX_ROC_CURVES]].tolist():
        is_positive = labels == class_index
        curves[class_names[class_index]] = RocCurve(
            probabilities[:, class_index], is_positive, weights
        )
    return curves


def _plot_roc_curve(axes: Axes, curve: RocCurve, color: str, label: str) -> None:
    false_positive_rates = _normalize_counts(curve.false_positives)
    recalls = _normalize_counts(curve.true_positives)
    axes.plot(false_positive_rates, recalls, color=color, label=label)


def _plot_precision_curve(axes: Axes, curve: RocCurve, color: str, label: str) -> None:
    recalls = _normalize_counts(curve.true_positives)
    precisions = curve.true_positives / (curve.true_positives + curve.false_positives)
    precisions = np.append(precisions[0], precisions)
    axes.step(recalls, precisions, where="pre", color=color, label=label)


def _normalize_counts(cumulative_counts: np.ndarray) -> np.ndarray:
    """Return `cumulative_counts` [G] as rates [G + 1] from 0 to 1."""
    return np.append(0, cumulative_counts / cumulative_counts[-1])


def _draw_predictions_against_targets(result: EvaluationResult) -> Figure:
    prediction = result.model.prediction
    labels = torch.tensor(result.model.labels)
    outputs = result.task.split_by_output(prediction, labels)[:MAX_TARGETS]
    panel_count = max(1, len(outputs))
    figure = Figure((0.6 + 3.6 * panel_count, 3.9))
    panels = figure.subplots(1, panel_count, squeeze=False)[0]
    stride = math.ceil(result.row_count / MAX_SCATTER_POINTS)

    if not outputs:  # the task has a single target
        _plot_predictions(panels[0], prediction.mean[:, 0], labels, stride)
    for axes, output in zip(panels, outputs, strict=False):
        _plot_predictions(axes, output.prediction.mean[:, 0], output.labels, stride)
        axes.set_title(_truncate_name(output.name))
    return figure


def _plot_predictions(axes: Axes, means: Tensor, targets: Tensor, stride: int) -> None:
    x = targets[::stride]
    y = means[::stride]
    axes.plot(x, y, ".", markersize=5, markeredgewidth=0, alpha=0.5, color=COLORS[0])
    target_mean = float(targets.mean())
    axes.axline((target_mean, target_mean), slope=1, color=GRAY, linewidth=0.8)
    axes.set(xlabel="Target", ylabel="Prediction")


def _draw_label_metrics(result: EvaluationResult) -> Figure:
    positive_counts = np.nansum(result.model.labels, 0)
    label_indices = _select_largest(positive_counts, MAX_LABELS)
    names = [result.class_names[index] for index in label_indices]
    positions = range(len(names))

    figure = Figure((FIGURE_WIDTH, 1.1 + 0.2 * len(names)))
    axes = figure.subplots()
    for metric, color, marker in [("precision", COLORS[0], "o"), ("recall", COLORS[1], "s")]:
        percents = [100 * result.get_metric(f"{metric}/{name}") for name in names]
        axes.plot(
            percents,
            positions,
            marker,
            color=color,
            markersize=4,
            clip_on=False,
            label=metric.title(),
        )
    axes.set_yticks(positions, [_truncate_name(name) for name in names])
    axes.set(xlabel="%", xlim=(0, 100), ylim=(-0.7, len(names) - 0.3))
    axes.grid(axis="y", color=GRID_COLOR)
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def _draw_column_importance(importance: ColumnImportance) -> Figure:
    nll_increases = importance.nll_increases.clip(min=0)
    column_indices = _select_largest(nll_increases, MAX_COLUMNS)
    names = [_truncate_name(name) for name in importance.names[column_indices].tolist()]
    max_increase = nll_increases.max()
    if max_increase == 0:
        max_increase = 1
    percents = 100 * nll_increases[column_indices] / max_increase

    figure = Figure((FIGURE_WIDTH, 0.8 + 0.23 * len(names)))
    axes = figure.subplots()
    axes.barh(range(len(names)), percents, color=COLORS[0], tick_label=names)
    axes.set(xlabel="Importance, % of the largest", xlim=(0, 100))
    return figure


def _select_largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest `values` in ascending order, since a y axis runs upwards."""
    descending_indices = np.argsort(-values, kind="stable")
    return descending_indices[:count][::-1]


def _truncate_name(name: str) -> str:
    return truncate_text(name, MAX_NAME_LENGTH)
