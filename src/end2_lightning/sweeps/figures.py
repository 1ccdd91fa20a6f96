"""Draw a sweep's figures: ablation curves, method comparisons, retention curves and entropy histograms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, product

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from end2_lightning.artifacts.run_directory import ENSEMBLE, MEMBER
from end2_lightning.deployment.headline_metric import HEADLINE_METRICS
from end2_lightning.metrics.confidence_intervals import TEACHERS, compute_t_margin
from end2_lightning.metrics.specs import METRIC_FORMATS
from end2_lightning.reporting.arms import Arm, estimate_mean
from end2_lightning.reporting.figures import (
    BLACK,
    COLORS,
    GRAY,
    GRID_COLOR,
    SPLIT_LABELS,
    PlottedModel,
    format_method_name,
    set_plain_tick_labels,
)
from end2_lightning.reporting.tables import format_arm_label, format_value, select_measured_metrics

PLOTTED_METRICS = (
    "error",
    "rmse",
    "scaled_rmse",
    "nll",
    "crps",
    "ece",
    "coverage_95",
    "prr",
    "ood_auroc_total",
    "ood_auroc_knowledge",
    "total_mae",
    "knowledge_mae",
)
AXIS_TITLES = {
    "ensemble_size": "Members, M",
    "temperature": "Initial temperature",
    "auxiliary_size": "Auxiliary rows",
}
#: There is one more marker than colors, so that a repeated color has another marker.
MARKERS = "os^Dv<>PX"
#: A figure with a line for each arm is unreadable with more.
MAX_LINE_COUNT = 18
#: The styles of the first, the second and the third line of one color.
LINE_STYLES = ("-", "--", "-.")
#: In inches.
FIGURE_WIDTH = 10.5
LINE_WIDTH = 1.2
BAND_OPACITY = 0.15
Y_PADDING_FRACTION = 0.05
MAX_PANELS_PER_ROW = 4
MAX_LEGEND_COLUMNS = 5
LEGEND_CHARACTERS_PER_INCH = 16
TICK_COUNT = 5
#: An x axis is logarithmic if its positive values span at least this ratio.
LOG_SCALE_MIN_RATIO = 10
ENTROPY_BIN_COUNT = 30


@dataclass(frozen=True)
class LineStyle:
    """The arguments of `Axes.plot` that identify a line."""

    color: str
    linestyle: str = "-"
    marker: str = ""


def assign_line_styles(arms: Sequence[Arm]) -> dict[Arm, LineStyle]:
    """Return a distinct style for each of the `arms`.

    A single ensemble is black, and its members are gray. Multiple ensembles get colors, as students do, and the members
    of each are dotted in its color.
    """
    ensemble_arms = [arm for arm in arms if arm.role == ENSEMBLE]
    colored_arms = [arm for arm in arms if arm.has_repeats]
    has_multiple_ensembles = len(ensemble_arms) > 1
    if has_multiple_ensembles:
        colored_arms = ensemble_arms + colored_arms

    styles = {arm: LineStyle(_get_neutral_color(arm)) for arm in arms}
    for index, arm in enumerate(colored_arms):
        cycle_index, color_index = divmod(index, len(COLORS))
        line_style = LINE_STYLES[cycle_index % len(LINE_STYLES)]
        styles[arm] = LineStyle(COLORS[color_index], line_style, MARKERS[index % len(MARKERS)])
    for arm, ensemble_arm in product(arms, ensemble_arms):
        is_member_arm = arm.role == MEMBER and arm.teacher_ids == ensemble_arm.teacher_ids
        if has_multiple_ensembles and is_member_arm:
            styles[arm] = LineStyle(styles[ensemble_arm].color, ":")
    return styles


def format_method_label(arm: Arm) -> str:
    """Return the display name of the method or the variant of `arm`, without its axis values."""
    name = format_arm_label(arm).partition(", ")[0]
    display_names = []
    for method in name.split(" of "):
        display_name = arm.display_names.get(method)
        if not display_name:
            display_name = format_method_name(method)
        display_names.append(str(display_name))
    return " of ".join(display_names)


def format_legend_label(arm: Arm, ignored_axis: str = "") -> str:
    """Return `format_arm_label(arm, ignored_axis)` with the methods' display names."""
    _, separator, axis_labels = format_arm_label(arm, ignored_axis).partition(", ")
    return format_method_label(arm) + separator + axis_labels


def draw_ablation_curves(
    arms: Sequence[Arm],
    axis: str,
    task_name: str,
    metrics: Sequence[str] = PLOTTED_METRICS,
    replicated_arms: Sequence[Arm] = (),
) -> Figure:
    """Draw the metrics against a swept value, with a line for each method.

    Args:
        arms: The arms to plot. A method that does not depend on `axis` is a horizontal line.
        axis: The numeric result column on the x axis.
        task_name: The value of `data.task`.
        metrics: One per panel. Those that no arm has are omitted.
        replicated_arms: Arms with multiple teachers. The mean of each teacher is a dot in the color of its method.
    """
    series = group_into_series(arms, axis)
    styles = assign_line_styles([series_arms[0] for series_arms in series.values()])
    replicated_series = group_into_series(replicated_arms, axis)
    axis_values = sorted({arm.axis_values[axis] for arm in arms if axis in arm.axis_values})
    figure, panels = _create_metric_panels(arms, metrics, panel_height=2.4, is_y_shared=False)

    lines_by_label = {}
    for metric, axes in panels.items():
        band_widths: list[float] = []
        for label, series_arms in series.items():
            if not select_measured_metrics(series_arms, [metric]):
                continue
            style = styles[series_arms[0]]
            color = style.color
            intervals = [_compute_display_interval(arm, metric, task_name) for arm in series_arms]
            if axis in series_arms[0].axis_values:
                x = [arm.axis_values[axis] for arm in series_arms]
            else:
                x = [axis_values[0], axis_values[-1]]
                intervals = [intervals[0], intervals[0]]
                style = LineStyle(color, style.linestyle)
            lower_bounds, means, upper_bounds = zip(*intervals, strict=True)
            (line,) = axes.plot(x, means, markersize=3, linewidth=LINE_WIDTH, **vars(style))
            lines_by_label[label] = line
            for arm in replicated_series.get(label, []):
                _plot_teacher_means(axes, arm, axis, metric, color)
            # An ensemble's interval is over the test rows, so it is not comparable with the others.
            if series_arms[0].method != "ensemble":
                axes.fill_between(
                    x, lower_bounds, upper_bounds, color=color, alpha=BAND_OPACITY, linewidth=0
                )
                band_widths.extend(np.subtract(upper_bounds, lower_bounds))
        _configure_x_axis(axes, axis_values)
        _limit_y_axis(axes, band_widths)  # last, because reading the limits ends autoscaling
        axes.set(title=METRIC_FORMATS[metric].label, xlabel=AXIS_TITLES.get(axis, axis))
    add_legend(figure, lines_by_label)
    return figure


def _plot_teacher_means(axes: Axes, arm: Arm, axis: str, metric: str, color: str) -> None:
    samples = arm.compute_samples(metric, TEACHERS)
    means = [METRIC_FORMATS[metric].factor * mean for mean in samples.values()]
    x = [arm.axis_values[axis]] * len(means)
    axes.plot(x, means, "o", color=color, markersize=3.5, markerfacecolor="none", alpha=0.7)


def group_into_series(arms: Sequence[Arm], axis: str) -> dict[str, list[Arm]]:
    """Return the `arms` that differ only in `axis`, sorted along it, by legend label. Teachers come first."""
    sorted_arms = sorted(arms, key=lambda arm: (arm.has_repeats, arm.axis_values.get(axis, 0)))
    series: dict[str, list[Arm]] = {}
    for arm in sorted_arms:
        label = format_legend_label(arm, ignored_axis=axis)
        series.setdefault(label, []).append(arm)
    return series


def _limit_y_axis(axes: Axes, band_widths: Sequence[float]) -> None:
    """Show at most the median of `band_widths` beyond the lines. The interval of two models would flatten them."""
    values = pd.concat(pd.Series(np.asarray(line.get_ydata())) for line in axes.get_lines())
    median_width = pd.Series(band_widths, dtype=float).median()
    if not median_width > 0:
        return
    padding = max(median_width, Y_PADDING_FRACTION * (values.max() - values.min()))
    lower_limit, upper_limit = axes.get_ylim()
    axes.set_ylim(
        max(lower_limit, values.min() - padding), min(upper_limit, values.max() + padding)
    )


def _configure_x_axis(axes: Axes, sorted_values: list[float]) -> None:
    """Set the ticks, and use a symmetric log scale, which allows 0, if `sorted_values` span `LOG_SCALE_MIN_RATIO`."""
    positive_values = [value for value in sorted_values if value > 0]
    if positive_values and positive_values[-1] >= LOG_SCALE_MIN_RATIO * positive_values[0]:
        axes.set_xscale("symlog", linthresh=positive_values[0], linscale=0.4)
        axes.xaxis.set_minor_locator(NullLocator())

    last_index = len(sorted_values) - 1
    ticks = []
    for tick_index in range(TICK_COUNT):
        value_index = round(tick_index * last_index / (TICK_COUNT - 1))
        ticks.append(sorted_values[value_index])
    axes.set_xticks(ticks, [format_value(tick) for tick in ticks])


def draw_method_comparison(arms: Sequence[Arm], task_name: str) -> Figure:
    """Draw a panel for each metric of `task_name`, with the mean and the interval of each of the `arms`."""
    panel_height = 0.7 + 0.2 * len(arms)
    figure, panels = _create_metric_panels(arms, PLOTTED_METRICS, panel_height, is_y_shared=True)
    labels = [format_legend_label(arm) for arm in arms]
    for metric, axes in panels.items():
        for position, arm in enumerate(arms):
            lower_bound, mean, upper_bound = _compute_display_interval(arm, metric, task_name)
            color = COLORS[0] if arm.is_student else _get_neutral_color(arm)
            axes.plot(
                [lower_bound, upper_bound], [position, position], color=color, linewidth=LINE_WIDTH
            )
            axes.plot(mean, position, "o", color=color, markersize=4)
        axes.set_yticks(range(len(arms)), labels)
        axes.set(title=METRIC_FORMATS[metric].label, ylim=(len(arms) - 0.5, -0.5))
        axes.grid(axis="y", color=GRID_COLOR)
    return figure


def draw_retention_curves(curves: Mapping[Arm, pd.DataFrame], task_name: str) -> Figure:
    """Draw the headline metric of the least uncertain rows, ranked by total and by knowledge uncertainty.

    Args:
        curves: The rows of retention.csv for each arm. A band is the 95% interval over the arm's models.
        task_name: The value of `data.task`.
    """
    metric_format = METRIC_FORMATS[HEADLINE_METRICS[task_name].column]
    figure = Figure((9, 3.9))
    total_axes, knowledge_axes = figure.subplots(1, 2, sharey=True)
    panels = {"total": total_axes, "knowledge": knowledge_axes}
    styles = assign_line_styles(list(curves))

    lines_by_label = {}
    for arm, points in curves.items():
        for uncertainty_name, curve_points in points.groupby("by"):
            axes = panels[str(uncertainty_name)]
            line = _plot_retention_curve(axes, curve_points, metric_format.factor, styles[arm])
            lines_by_label[format_legend_label(arm)] = line

    for uncertainty_name, axes in panels.items():
        title = f"Lowest {uncertainty_name} uncertainty first"
        axes.set(title=title, xlabel="Retained test rows, %", xlim=(0, 100))
    total_axes.set(ylabel=f"{metric_format.label} of the retained rows", ylim=(0, None))
    add_legend(figure, lines_by_label)
    return figure


def _plot_retention_curve(
    axes: Axes, points: pd.DataFrame, factor: float, style: LineStyle
) -> Line2D:
    values_by_fraction = points.groupby("kept")["value"]
    means = factor * values_by_fraction.mean()
    margins = factor * values_by_fraction.agg(lambda values: compute_t_margin(values.to_numpy()))
    retained_percents = 100 * means.index
    lower_bounds = (means - margins).clip(lower=0)
    upper_bounds = means + margins
    color = style.color
    (line,) = axes.plot(
        retained_percents, means, color=color, linestyle=style.linestyle, linewidth=LINE_WIDTH
    )
    axes.fill_between(
        retained_percents, lower_bounds, upper_bounds, color=color, alpha=BAND_OPACITY, linewidth=0
    )
    return line


def draw_entropy_and_confidence(models: Mapping[str, PlottedModel]) -> Figure:
    """Draw the entropy histograms of `models`, by title, and their accuracy against a confidence threshold.

    These are the MNIST figures of Lakshminarayanan, Pritzel and Blundell (2017).
    """
    figure = Figure((FIGURE_WIDTH, 3.2))
    test_axes, ood_axes, accuracy_axes = figure.subplots(1, 3)
    for (title, model), color in zip(models.items(), cycle(COLORS)):
        _plot_entropy_histogram(test_axes, model, "test", color)
        _plot_entropy_histogram(ood_axes, model, "ood", color)
        thresholds, accuracy_percents = _compute_accuracy_by_confidence(model)
        accuracy_axes.plot(thresholds, accuracy_percents, color=color, label=title)
    accuracy_axes.set(
        title="Both sets; an OOD row counts as an error",
        xlabel="Confidence threshold",
        ylabel="Accuracy, %",
    )
    figure.legend(loc="outside upper center", ncols=min(len(models), 3))
    return figure


def _plot_entropy_histogram(axes: Axes, model: PlottedModel, split_name: str, color: str) -> None:
    max_entropy = np.log(len(model.predictions.classes))
    edges = np.linspace(0, max_entropy, ENTROPY_BIN_COUNT + 1)
    entropies = model.get_uncertainties(split_name)["total"].clip(0, edges[-1])
    counts, _ = np.histogram(entropies, edges)
    axes.stairs(100 * counts / len(entropies), edges, color=color, linewidth=1.3)
    axes.set(
        title=f"Entropy, {SPLIT_LABELS[split_name]}", xlabel="Nats", ylabel="Rows, %", yscale="log"
    )
    set_plain_tick_labels(axes.yaxis)


def _compute_accuracy_by_confidence(model: PlottedModel) -> tuple[np.ndarray, np.ndarray]:
    """Return confidence thresholds, and the accuracy in percent of the test and OOD rows at or above each."""
    predictions = model.predictions.by_model[model.name]
    test_probabilities = predictions["test"].mean.numpy()
    ood_probabilities = predictions["ood"].mean.numpy()
    test_confidences = test_probabilities.max(1)
    is_correct = test_probabilities.argmax(1) == model.predictions.test_labels
    confidences = np.append(test_confidences, ood_probabilities.max(1))
    correct_confidences = test_confidences[is_correct]

    thresholds = np.linspace(0, 0.99, 100)
    accepted_counts = (confidences[:, None] >= thresholds).sum(0)
    correct_counts = (correct_confidences[:, None] >= thresholds).sum(0)
    has_rows = accepted_counts > 0
    accuracy_percents = 100 * correct_counts[has_rows] / accepted_counts[has_rows]
    return thresholds[has_rows], accuracy_percents


def get_metric_range(task_name: str, metric: str) -> tuple[float, float] | None:
    """Return the minimum and the maximum of `metric` for `task_name`, or None if the metric's defaults apply."""
    # A density can exceed 1, so its NLL can be negative.
    if metric == "nll" and task_name in ("regression", "multi_regression"):
        return -math.inf, math.inf
    return None


def _compute_display_interval(arm: Arm, metric: str, task_name: str) -> tuple[float, float, float]:
    """Return the lower bound, the mean and the upper bound of `metric` in `arm`, in display units."""
    estimate = estimate_mean(arm, metric)
    limits = get_metric_range(task_name, metric)
    return METRIC_FORMATS[metric].get_display_interval(estimate, limits)


def _create_metric_panels(
    arms: Sequence[Arm], metrics: Sequence[str], panel_height: float, is_y_shared: bool
) -> tuple[Figure, dict[str, Axes]]:
    """Return a figure, and its panel for each of the `metrics` that any of the `arms` has."""
    measured_metrics = select_measured_metrics(arms, metrics)
    panel_count = len(measured_metrics)
    row_count = math.ceil(panel_count / MAX_PANELS_PER_ROW)
    column_count = min(panel_count, MAX_PANELS_PER_ROW)
    figure = Figure((FIGURE_WIDTH, 0.3 + row_count * panel_height))
    panels = figure.subplots(row_count, column_count, squeeze=False, sharey=is_y_shared).flatten()
    for unused_axes in panels[panel_count:]:
        unused_axes.remove()
    return figure, dict(zip(measured_metrics, panels, strict=False))


def add_legend(figure: Figure, lines_by_label: Mapping[str, Artist]) -> None:
    """Add a legend of `lines_by_label` above the panels of `figure`, in as many columns as fit."""
    labels = list(lines_by_label)
    max_label_length = max(map(len, labels), default=0)
    column_width = 0.7 + max_label_length / LEGEND_CHARACTERS_PER_INCH
    column_count = int(figure.get_figwidth() / column_width)
    column_count = max(1, min(column_count, MAX_LEGEND_COLUMNS))
    figure.legend(
        list(lines_by_label.values()), labels, loc="outside upper center", ncols=column_count
    )


def _get_neutral_color(arm: Arm) -> str:
    return BLACK if arm.method == "ensemble" else GRAY
