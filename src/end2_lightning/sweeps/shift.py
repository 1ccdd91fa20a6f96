"""Compare the methods of a sweep under distribution shift, from the shift.csv of its jobs."""

from collections.abc import Mapping
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from end2_lightning.artifacts.run_directory import SHIFT_FILE
from end2_lightning.metrics.specs import METRIC_FORMATS
from end2_lightning.reporting.arms import Arm
from end2_lightning.reporting.figures import Plot
from end2_lightning.reporting.table_format import ReportTable
from end2_lightning.sweeps.aggregation import Sweep
from end2_lightning.sweeps.figures import (
    FIGURE_WIDTH,
    LINE_WIDTH,
    MAX_LINE_COUNT,
    add_legend,
    assign_line_styles,
    format_legend_label,
)

SHIFT_METRICS = ("error", "ece", "rmse", "nll")
SHIFT_NOTE = (
    "Each value is the mean over the corruptions at one strength. At strength 0 the test images are unchanged. "
    "Of a job's students, only the saved one is evaluated."
)

#: For each arm, a row for each strength and a column for each measured metric.
type ShiftMeans = Mapping[Arm, pd.DataFrame]


def compute_shift_means(sweep: Sweep) -> ShiftMeans:
    """Average the shift.csv of each arm of `sweep` over its models and the corruptions. An arm may have none."""
    means = {}
    for arm in sweep.arms:
        results = sweep.read_arm_table(arm, SHIFT_FILE)
        metrics = [metric for metric in SHIFT_METRICS if metric in results]
        if len(results) > 0 and metrics:
            means[arm] = results.groupby("strength")[metrics].mean()
    return means


def build_shift_tables(means: ShiftMeans) -> list[ReportTable]:
    """Return a table with a row for each metric and arm of `means`, and a column for each strength."""
    if not means:
        return []
    first_means = next(iter(means.values()))
    rows = []
    for metric in first_means:
        metric_format = METRIC_FORMATS[metric]
        for arm, arm_means in means.items():
            values = arm_means.reindex_like(first_means)[metric]
            cells = [metric_format.format_number(value) for value in values]
            rows.append([metric_format.label, format_legend_label(arm), *cells])
    header = ["Metric", "Method", *[f"Strength {strength:g}" for strength in first_means.index]]
    title = "Error and calibration under shift"
    return [ReportTable("shift", title, header, rows, SHIFT_NOTE, text_column_count=2)]


def make_shift_plots(means: ShiftMeans) -> list[Plot]:
    """Return the figure of `means`. With over `MAX_LINE_COUNT` arms, it has only those of the largest ensemble."""
    if not means:
        return []
    caption = f"Error and calibration under shift. {SHIFT_NOTE}"
    if len(means) > MAX_LINE_COUNT:
        sizes = {arm: arm.get_first_value("ensemble_size") for arm in means}
        max_size = max(sizes.values())
        means = {arm: arm_means for arm, arm_means in means.items() if sizes[arm] == max_size}
        caption += " The figure shows only the largest ensemble."
    return [Plot("shift", caption, partial(_draw_shift_means, means))]


def _draw_shift_means(means: ShiftMeans) -> Figure:
    first_means = next(iter(means.values()))
    figure = Figure((FIGURE_WIDTH, 3.4))
    panels = figure.subplots(1, len(first_means.columns), squeeze=False)[0]
    styles = assign_line_styles(list(means))

    lines_by_label = {}
    for axes, metric in zip(panels, first_means, strict=True):
        metric_format = METRIC_FORMATS[metric]
        for arm, arm_means in means.items():
            values = metric_format.factor * arm_means.reindex_like(first_means)[metric]
            (line,) = axes.plot(values, linewidth=LINE_WIDTH, markersize=3, **vars(styles[arm]))
            lines_by_label[format_legend_label(arm)] = line
        axes.set(title=metric_format.label, xlabel="Strength", xticks=first_means.index)
    add_legend(figure, lines_by_label)
    return figure
