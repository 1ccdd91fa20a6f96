"""Select the figures of a sweep's report. `figures.py` draws them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd

from end2_lightning.artifacts.predictions import read_model_maps, read_predictions
from end2_lightning.artifacts.run_directory import RETENTION_FILE
from end2_lightning.deployment.headline_metric import HEADLINE_METRICS
from end2_lightning.metrics.specs import METRIC_FORMATS
from end2_lightning.reporting.arms import Arm
from end2_lightning.reporting.figures import Plot, PlottedModel
from end2_lightning.reporting.simplex_figure import make_simplex_plot
from end2_lightning.reporting.tables import format_arm_label
from end2_lightning.reporting.uncertainty_figures import (
    make_dataset_plot,
    make_histogram_plots,
    make_map_plot,
)
from end2_lightning.sweeps.aggregation import Sweep
from end2_lightning.sweeps.figures import (
    MAX_LINE_COUNT,
    PLOTTED_METRICS,
    draw_ablation_curves,
    draw_entropy_and_confidence,
    draw_method_comparison,
    draw_retention_curves,
    format_legend_label,
)

#: With more arms, the figures with panels for each arm are omitted. `end2 report` draws them for a single job.
MAX_ARMS_WITH_PANELS = 16
MAX_FILE_STEM_LENGTH = 80


def list_numeric_axes(sweep: Sweep) -> list[str]:
    """Return the axes of `sweep` that have multiple numeric values."""
    numeric_axes = []
    for axis in sweep.axes:
        values = sweep.annotated_results[axis]
        if pd.api.types.is_numeric_dtype(values) and values.nunique() > 1:
            numeric_axes.append(axis)
    return numeric_axes


def make_sweep_plots(sweep: Sweep, full_sweep: Sweep) -> Iterator[Plot]:
    """Yield the figures of `sweep`, starting with its main one. `full_sweep` may have more teachers."""
    numeric_axes = list_numeric_axes(sweep)
    model_arms = [arm for arm in sweep.arms if arm.is_student or arm.method == "ensemble"]
    if sweep.study == "mnist":
        if numeric_axes == ["ensemble_size"]:
            yield _make_mnist_size_plot(sweep, model_arms)
            yield from _make_entropy_plots(sweep, model_arms)
            return
        yield from _make_entropy_plots(sweep, model_arms)

    for axis in numeric_axes:
        yield make_ablation_plot(sweep, axis, full_sweep)

    is_single_dataset = sweep.annotated_results["data"].nunique() == 1
    headline_metric = HEADLINE_METRICS[sweep.task_name].column
    has_common_scale = is_single_dataset or not METRIC_FORMATS[headline_metric].has_units
    if not numeric_axes and has_common_scale:
        draw = partial(draw_method_comparison, sweep.arms, sweep.task_name)
        yield Plot("methods", "Means with their intervals.", draw)
        if is_single_dataset and len(sweep.arms) <= MAX_ARMS_WITH_PANELS:
            yield from make_per_arm_plots(sweep, model_arms)
    if is_single_dataset:
        yield from _make_retention_plots(sweep)


def _make_mnist_size_plot(sweep: Sweep, arms: Sequence[Arm]) -> Plot:
    draw = partial(
        draw_ablation_curves, arms, "ensemble_size", sweep.task_name, ("error", "nll", "brier")
    )
    return Plot(
        "against_ensemble_size", "Means against the number of members, or of dropout passes.", draw
    )


def _make_entropy_plots(sweep: Sweep, arms: Sequence[Arm]) -> list[Plot]:
    """Return the entropy figure of the `arms` at the largest ensemble size, if any of them has OOD predictions."""
    max_ensemble_size = sweep.annotated_results["ensemble_size"].max()
    largest_arms = [
        arm for arm in arms if arm.get_first_value("ensemble_size") == max_ensemble_size
    ]
    models = {}
    for title, model in read_models(sweep, largest_arms).items():
        if model.get_uncertainties("ood"):
            models[title] = model
    if not models:
        return []
    draw = partial(draw_entropy_and_confidence, models)
    return [Plot("entropy_and_confidence", "At the largest ensemble size.", draw)]


def make_ablation_plot(sweep: Sweep, axis: str, full_sweep: Sweep) -> Plot:
    """Return the metrics of `sweep` against `axis`, with dots for the students of the teachers of `full_sweep`."""
    metrics: Sequence[str] = [
        name for name in sweep.report_config.columns if name in METRIC_FORMATS
    ]
    if not metrics:
        metrics = PLOTTED_METRICS
    caption = "Bands are the 95% intervals of the tables; the ensemble's is omitted."
    replicated_arms = []
    if full_sweep is not sweep:
        caption += " Lines are for one teacher. Circles are the students of independent teachers."
        replicated_arms = [arm for arm in full_sweep.student_arms if len(arm.teacher_ids) > 1]
    draw = partial(
        draw_ablation_curves, sweep.arms, axis, sweep.task_name, metrics, replicated_arms
    )
    return Plot(_make_file_stem(f"against_{axis}"), caption, draw)


def _make_retention_plots(sweep: Sweep) -> list[Plot]:
    curves = {}
    for arm in sweep.arms:
        points = sweep.read_arm_table(arm, RETENTION_FILE)
        if len(points) > 0:
            curves[arm] = points
    if not curves or len(curves) > MAX_LINE_COUNT:
        return []
    caption = "Retention curves. Bands are 95% intervals over each method's models, and do not cover the test rows."
    return [Plot("retention", caption, partial(draw_retention_curves, curves, sweep.task_name))]


def make_per_arm_plots(sweep: Sweep, arms: Sequence[Arm]) -> Iterator[Plot]:
    """Yield the figures that have panels for each of the `arms`, which are students and ensembles."""
    models = read_models(sweep, arms)
    yield from make_histogram_plots(sweep.task_name, models)

    maps_by_title = {}
    for arm in arms:
        title = format_legend_label(arm)
        class_count = len(models[title].predictions.classes)
        maps = read_model_maps(sweep.get_run(arm).path, arm.role, class_count)
        if maps is not None and maps.values:
            maps_by_title[title] = maps
    if maps_by_title:
        if sweep.task_name == "classification":
            yield make_dataset_plot(maps_by_title)
        yield make_map_plot(sweep.task_name, maps_by_title)
        return

    for arm in sweep.student_arms:
        title = format_legend_label(arm)
        model = models[title]
        examples = model.predictions.simplex_examples
        if examples is not None and "knowledge" in model.get_uncertainties("test"):
            plot = make_simplex_plot(model.predictions, examples, title)
            yield replace(plot, name=_make_file_stem(f"simplex_{format_arm_label(arm)}"))


def read_models(sweep: Sweep, arms: Sequence[Arm]) -> dict[str, PlottedModel]:
    """Read the predictions of `arms`, which are students and ensembles, and return them by legend label."""
    models = {}
    for arm in arms:
        predictions = read_predictions(sweep.get_run(arm).path)
        models[format_legend_label(arm)] = PlottedModel(arm.role, predictions)
    return models


def _make_file_stem(text: str) -> str:
    return re.sub(r"\W+", "_", text)[:MAX_FILE_STEM_LENGTH]
