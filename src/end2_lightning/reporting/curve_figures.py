"""Draw a run's learning curves from curves.csv, and its metrics under distribution shift from shift.csv."""

import math
from functools import partial

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from end2_lightning.artifacts.run_directory import MEMBER, get_model_roles
from end2_lightning.metrics.schema import MetricFormat
from end2_lightning.metrics.specs import METRIC_FORMATS
from end2_lightning.reporting.figures import (
    BLACK,
    COLORS,
    GRAY,
    ROLE_COLORS,
    Plot,
    format_method_name,
)

#: The columns of curves.csv that are plotted.
CURVE_FORMATS = {
    "loss": MetricFormat("Training loss"),
    "val_nll": MetricFormat("Validation NLL"),
    "val_error": MetricFormat("Validation error %", factor=100),
    "val_rmse": MetricFormat("Validation RMSE"),
    "learning_rate": MetricFormat("Learning rate"),
    "gradient_norm": MetricFormat("Gradient norm before clipping"),
}
MAX_PANELS_PER_ROW = 3
#: A shorter curve has markers, since a line would not show a single epoch.
MIN_EPOCHS_WITHOUT_MARKERS = 20
SHIFT_COLORS = {"Ensemble": BLACK, "Members": GRAY, "Control": COLORS[2]}


def make_curves_plot(curves: pd.DataFrame) -> Plot:
    """Return the learning curves in `curves`, the rows of curves.csv."""
    caption = (
        "Learning curves: the mean of the members, and each student and control. Their loss functions differ, so "
        "compare them by the validation metrics."
    )
    return Plot("curves", caption, partial(_draw_learning_curves, curves))


def make_shift_plot(results: pd.DataFrame) -> Plot:
    """Return the metrics under each corruption in `results`, the rows of shift.csv."""
    caption = "The test images under four corruptions. At strength 0 they are unchanged."
    return Plot("shift", caption, partial(_draw_shift, results))


def list_curve_columns(curves: pd.DataFrame) -> list[str]:
    """Return the columns of `CURVE_FORMATS` that have values in `curves`."""
    columns = []
    for column in CURVE_FORMATS:
        if column in curves and curves[column].notna().any():
            columns.append(column)
    return columns


def _draw_learning_curves(curves: pd.DataFrame) -> Figure:
    columns = list_curve_columns(curves)
    panels_per_row = min(len(columns), MAX_PANELS_PER_ROW)
    row_count = math.ceil(len(columns) / panels_per_row)
    figure = Figure((0.4 + 3.1 * panels_per_row, 0.4 + 2.5 * row_count))
    panels = [
        figure.add_subplot(row_count, panels_per_row, index + 1) for index in range(len(columns))
    ]
    lines_by_label: dict[str, Line2D] = {}
    for axes, column in zip(panels, columns, strict=True):
        lines_by_label |= _plot_learning_curves(axes, curves, column)
        axes.set(title=CURVE_FORMATS[column].label, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    panels[0].legend(list(lines_by_label.values()), list(lines_by_label), loc="upper right")
    return figure


def _plot_learning_curves(axes: Axes, curves: pd.DataFrame, column: str) -> dict[str, Line2D]:
    """Plot `column` of each model in `curves`, and return a line for each legend label."""
    model_keys = [get_model_roles(curves), "method", "repeat"]
    lines_by_label = {}
    for (role, method, _), model_curves in curves.groupby(model_keys, dropna=False, sort=False):
        epoch_means = model_curves.groupby("epoch")[column].mean().dropna()
        if epoch_means.empty:
            continue
        values = CURVE_FORMATS[column].factor * epoch_means
        line_style = ".-" if len(values) < MIN_EPOCHS_WITHOUT_MARKERS else "-"
        (line,) = axes.plot(
            values.index + 1, values, line_style, color=ROLE_COLORS[role], linewidth=1.1
        )
        label = "Members" if role == MEMBER else format_method_name(method)
        lines_by_label[label] = line
    return lines_by_label


def _draw_shift(results: pd.DataFrame) -> Figure:
    """Draw a row of panels for each metric, and a column for each corruption. The members are averaged."""
    is_member = results["member"].notna()
    labels = results["method"].map(format_method_name).mask(is_member, "Members")
    metric_formats = {name: METRIC_FORMATS[name] for name in ("error", "ece") if name in results}
    if "knowledge_uncertainty" in results:
        metric_formats["knowledge_uncertainty"] = MetricFormat("Mean knowledge uncertainty")
    corruptions = results["corruption"].unique()

    figure = Figure((10, 0.5 + 2 * len(metric_formats)))
    grid = figure.subplots(
        len(metric_formats), len(corruptions), sharex=True, sharey="row", squeeze=False
    )
    for panels, (metric, metric_format) in zip(grid, metric_formats.items(), strict=True):
        for axes, corruption in zip(panels, corruptions, strict=True):
            corruption_results = results[results["corruption"] == corruption]
            for label, model_results in corruption_results.groupby(labels, sort=False):
                means = metric_format.factor * model_results.groupby("strength")[metric].mean()
                color = SHIFT_COLORS.get(label, COLORS[0])
                axes.plot(
                    means.index, means, "o-", markersize=3, linewidth=1.2, color=color, label=label
                )
        panels[0].set(ylabel=metric_format.label, ylim=(0, None))

    for column_index, corruption in enumerate(corruptions):
        grid[0, column_index].set_title(corruption.title())
        grid[-1, column_index].set(xlabel="Strength", xticks=results["strength"].unique())
    grid[0, 0].legend()
    return figure
