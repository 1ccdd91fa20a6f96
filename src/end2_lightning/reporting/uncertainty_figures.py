"""Draw the models' uncertainties: fidelity to the teacher, histograms, and maps over one or two inputs."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from end2_lightning.artifacts.predictions import ModelMaps, RunPredictions
from end2_lightning.artifacts.run_directory import ENSEMBLE, STUDENT
from end2_lightning.losses.prediction import UNCERTAINTY_NAMES
from end2_lightning.reporting.figures import (
    BLACK,
    COLORS,
    GRAY,
    MAX_SCATTER_POINTS,
    SPLIT_COLORS,
    SPLIT_LABELS,
    Plot,
    PlottedModel,
    set_plain_tick_labels,
)
from end2_lightning.reporting.uncertainty_units import UNCERTAINTY_UNITS, UncertaintyUnit

HISTOGRAM_UNCERTAINTIES = ("data", "knowledge")
HISTOGRAM_BIN_COUNT = 40
#: The half-width of a regression band, in standard deviations.
BAND_HALF_WIDTH = 3


def make_fidelity_plot(
    task_name: str, predictions: RunPredictions, titles: Mapping[str, str]
) -> Plot:
    """Return the scatter plots of the student's uncertainties against the ensemble's.

    Args:
        task_name: The value of `data.task`, which determines the unit.
        predictions: The predictions of a run with a student.
        titles: The axes' names of the ensemble and of the student, by role.
    """
    caption = "The student's uncertainty against its teacher's, for each row. A perfect match lies on the line."
    draw = partial(_draw_fidelity, predictions, titles, UNCERTAINTY_UNITS[task_name])
    return Plot("fidelity", caption, draw)


def make_histogram_plots(task_name: str, models: Mapping[str, PlottedModel]) -> list[Plot]:
    """Return the uncertainty histograms of `models`, by title. The list is empty if `task_name` has none."""
    if task_name != "classification":
        return []
    caption = "Data and knowledge uncertainty on in-distribution and OOD rows, with a square-root vertical axis."
    return [Plot("histograms", caption, partial(_draw_histograms, models))]


def make_map_plot(task_name: str, models: Mapping[str, ModelMaps]) -> Plot:
    """Return the uncertainty of `models`, by title: over a plane or, if `task_name` is regression, along a line."""
    if task_name == "classification":
        caption = "Uncertainty over the input plane, on a common color scale."
        return Plot("maps", caption, partial(_draw_maps, models))
    caption = (
        f"The predicted mean and ±{BAND_HALF_WIDTH} standard deviations, with the training points. "
        "The darker band is the data uncertainty."
    )
    return Plot("bands", caption, partial(_draw_regression_bands, models))


def make_dataset_plot(models: Mapping[str, ModelMaps]) -> Plot:
    """Return the training and auxiliary points of the model in `models` that has the most auxiliary points."""
    return Plot("data_set", "The dataset.", partial(_draw_dataset, models))


def _draw_fidelity(
    predictions: RunPredictions, titles: Mapping[str, str], unit: UncertaintyUnit
) -> Figure:
    uncertainty_names = list(predictions.get_uncertainties(STUDENT))
    panel_count = len(uncertainty_names)
    figure = Figure((0.4 + 3.1 * panel_count, 3.3))
    panels = figure.subplots(1, panel_count, squeeze=False)[0]

    for axes, uncertainty_name in zip(panels, uncertainty_names, strict=True):
        for split_name in ("ood", "test"):
            _plot_fidelity_points(axes, predictions, split_name, uncertainty_name)
        min_value = min(axes.dataLim.xmin, axes.dataLim.ymin)
        max_value = max(axes.dataLim.xmax, axes.dataLim.ymax)
        diagonal = [min_value, max_value]
        axes.plot(diagonal, diagonal, color=BLACK, linewidth=0.7)
        axes.set(
            title=f"{uncertainty_name.title()} uncertainty",
            xlabel=f"{titles[ENSEMBLE]}, {unit.axis_label}",
            ylabel=f"{titles[STUDENT]}, {unit.axis_label}",
        )
        if unit.is_logarithmic and min_value > 0:
            axes.set(xscale="log", yscale="log")
            set_plain_tick_labels(axes.xaxis)
            set_plain_tick_labels(axes.yaxis)

    panels[0].legend(markerscale=3)
    return figure


def _plot_fidelity_points(
    axes: Axes, predictions: RunPredictions, split_name: str, uncertainty_name: str
) -> None:
    student_values = predictions.get_uncertainties(STUDENT, split_name).get(uncertainty_name)
    if student_values is None:
        return
    teacher_values = predictions.get_uncertainties(ENSEMBLE, split_name)[uncertainty_name]
    stride = max(1, len(student_values) // MAX_SCATTER_POINTS)
    axes.plot(
        teacher_values[::stride],
        student_values[::stride],
        ".",
        markersize=3,
        markeredgewidth=0,
        alpha=0.5,
        color=SPLIT_COLORS[split_name],
        label=SPLIT_LABELS[split_name],
    )


def _draw_histograms(models: Mapping[str, PlottedModel]) -> Figure:
    """Draw a row of panels for each of the `models` that decomposes its uncertainty."""
    titles = []
    for title, model in models.items():
        if "knowledge" in model.get_uncertainties("test"):
            titles.append(title)
    figure = Figure((8, 0.5 + 1.6 * len(titles)))
    grid = figure.subplots(len(titles), 2, squeeze=False, sharex=True, sharey=True)

    for panels, title in zip(grid, titles, strict=True):
        for axes, uncertainty_name in zip(panels, HISTOGRAM_UNCERTAINTIES, strict=True):
            _plot_histograms(axes, models[title], uncertainty_name)
            axes.set_title(title)
        panels[0].set(ylabel="Rows, %")

    # A square-root axis shows the tails as well as the peak at zero.
    grid[0, 0].set_yscale("function", functions=(_compute_clipped_sqrt, np.square))
    grid[0, 0].set(yticks=[0, 4, 25, 50, 100], ylim=(0, 100))
    for axes, uncertainty_name in zip(grid[-1], HISTOGRAM_UNCERTAINTIES, strict=True):
        axes.set_xlabel(f"{uncertainty_name.title()} uncertainty, nats")
    grid[0, 1].legend()
    return figure


def _plot_histograms(axes: Axes, model: PlottedModel, uncertainty_name: str) -> None:
    max_entropy = np.log(len(model.predictions.classes))
    edges = np.linspace(0, max_entropy, HISTOGRAM_BIN_COUNT + 1)
    for split_name, color in SPLIT_COLORS.items():
        values = model.get_uncertainties(split_name).get(uncertainty_name)
        if values is None:
            continue
        counts, _ = np.histogram(values.clip(0, edges[-1]), edges)
        percents = 100 * counts / len(values)
        axes.stairs(
            percents, edges, fill=True, alpha=0.55, color=color, label=SPLIT_LABELS[split_name]
        )


def _compute_clipped_sqrt(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(values, 0))


def _draw_maps(models: Mapping[str, ModelMaps]) -> Figure:
    model_count = len(models)
    figure = Figure((8.4, 0.5 + 2.05 * model_count), layout="compressed")
    grid = figure.subplots(
        model_count, len(UNCERTAINTY_NAMES), squeeze=False, sharex=True, sharey=True
    )

    for panels, (title, maps) in zip(grid, models.items(), strict=True):
        for axes, uncertainty_name in zip(panels, UNCERTAINTY_NAMES, strict=True):
            axes.set_box_aspect(1)
            if uncertainty_name in maps.values:
                image = _plot_map(axes, maps, uncertainty_name)
            else:
                _plot_map_placeholder(axes, maps)
        panels[0].set(ylabel=title)
        panels[0].xaxis.set_major_locator(MaxNLocator(4, prune="both"))
        panels[0].yaxis.set_major_locator(MaxNLocator(4, prune="both"))

    for axes, uncertainty_name in zip(grid[0], UNCERTAINTY_NAMES, strict=True):
        axes.set_title(f"{uncertainty_name.title()} uncertainty")
    figure.colorbar(image, ax=grid, label="nats", shrink=min(0.9, 2 / model_count))
    return figure


def _plot_map(axes: Axes, maps: ModelMaps, uncertainty_name: str) -> AxesImage:
    left, right, bottom, top = maps.limits.ravel().tolist()
    return axes.imshow(
        maps.values[uncertainty_name].astype("float32"),
        cmap="magma",
        vmin=0,
        vmax=math.log(maps.class_count),
        origin="lower",
        extent=(left, right, bottom, top),
        aspect="auto",
    )


def _plot_map_placeholder(axes: Axes, maps: ModelMaps) -> None:
    center_x, center_y = maps.limits.mean(1)
    axes.text(
        center_x, center_y, "undefined for\na softmax model", ha="center", va="center", color=GRAY
    )
    axes.set_axis_off()


def _draw_dataset(models: Mapping[str, ModelMaps]) -> Figure:
    maps = max(models.values(), key=lambda candidate: len(candidate.auxiliary_inputs))
    figure = Figure((8, 3.9))
    train_axes, combined_axes = figure.subplots(1, 2)
    train_axes.set(title="Training rows, by class", box_aspect=1)
    combined_axes.set(title="With the auxiliary rows, in gray", box_aspect=1)

    combined_axes.scatter(*maps.auxiliary_inputs.T, s=3, color=GRAY, linewidths=0)
    colors = [COLORS[label % len(COLORS)] for label in maps.train_labels]
    for axes in (train_axes, combined_axes):
        axes.scatter(*maps.train_inputs.T, s=3, c=colors, linewidths=0)
    return figure


def _draw_regression_bands(models: Mapping[str, ModelMaps]) -> Figure:
    width = 0.6 + min(3.2 * len(models), 10.4)
    figure = Figure((width, 3.2))
    panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
    for axes, (title, maps) in zip(panels, models.items(), strict=True):
        _plot_regression_bands(axes, maps)
        axes.set(title=title.replace(" of ", " of\n"), xlabel="x")
    panels[0].set_ylabel("y")
    return figure


def _plot_regression_bands(axes: Axes, maps: ModelMaps) -> None:
    mean = maps.values["mean"]
    for uncertainty_name in ("total", "data"):
        variance = maps.values.get(uncertainty_name)
        if variance is None:
            continue
        half_width = BAND_HALF_WIDTH * variance**0.5
        lower_bound = mean - half_width
        upper_bound = mean + half_width
        axes.fill_between(
            maps.grid_points, lower_bound, upper_bound, color=COLORS[0], alpha=0.25, linewidth=0
        )
    axes.plot(maps.grid_points, mean, color=COLORS[0], linewidth=1)
    axes.plot(maps.train_inputs[:, 0], maps.train_labels, ".", color=BLACK, markersize=4)
