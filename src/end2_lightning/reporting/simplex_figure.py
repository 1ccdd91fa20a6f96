"""Draw the members' predictions and the student's Dirichlet on the probability simplex of three classes."""

from functools import partial

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from end2_lightning.artifacts.predictions import RunPredictions, SimplexExamples
from end2_lightning.artifacts.run_directory import STUDENT
from end2_lightning.reporting.figures import BLACK, COLORS, Plot

#: The plane coordinates [3, 2] of the classes. `probabilities @ VERTICES` projects a prediction.
VERTICES = np.array([[0, 0], [0.5, 3**0.5 / 2], [1, 0]])
#: The uncertainty by which each example was selected.
EXAMPLE_TITLES = ("Lowest total", "Highest data", "Highest knowledge", "Highest total")
GRID_STEP_COUNT = 60
#: Keeps the grid off the boundary, where the density may be infinite.
GRID_OFFSET = 0.1
#: The color scale extends to at least this ln(1 + density), so that a flat density stays light.
MIN_COLOR_LIMIT = 2


def make_simplex_plot(
    predictions: RunPredictions, examples: SimplexExamples, student_title: str
) -> Plot:
    """Return a column of panels for each example: its image, the members' predictions and the student's density.

    Args:
        predictions: The predictions of a run with three classes.
        examples: The rows to show, which index the test rows followed by the OOD rows.
        student_title: The label of the student's panels.
    """
    caption = (
        "Inputs selected by the ensemble's uncertainty: each member's prediction as a point and, for a Dirichlet "
        "student, ln(1 + density) with a cross at its mean."
    )
    return Plot("simplex", caption, partial(_draw_examples, predictions, examples, student_title))


def _draw_examples(
    predictions: RunPredictions, examples: SimplexExamples, student_title: str
) -> Figure:
    concentrations = _get_student_concentrations(predictions)
    has_images = examples.images is not None
    has_density = concentrations is not None
    panel_row_count = 1 + has_images + has_density
    figure = Figure((9, 0.4 + 2 * panel_row_count))
    grid = figure.subplots(panel_row_count, len(EXAMPLE_TITLES), squeeze=False)

    for example_index, panels in enumerate(grid.T):
        row_index = examples.row_indices[example_index]
        label = _format_label(predictions, row_index)
        panels[0].set_title(f"{EXAMPLE_TITLES[example_index]}: {label}", pad=14)

        members_axes = panels[0]
        if examples.images is not None:
            panels[0].imshow(examples.images[example_index].squeeze(), "gray")
            members_axes = panels[1]
        _plot_outline(members_axes, predictions.classes, "members")
        x, y = (examples.member_probabilities[example_index] @ VERTICES).T
        members_axes.scatter(x, y, s=22, color=COLORS[0], alpha=0.6, linewidth=0)

        if concentrations is not None:
            _plot_outline(panels[-1], predictions.classes, student_title)
            _plot_density(panels[-1], concentrations[row_index])
        for axes in panels:
            axes.set_axis_off()
    return figure


def _get_student_concentrations(predictions: RunPredictions) -> np.ndarray | None:
    """Return the concentrations [N, 3] of the test rows and then the OOD rows, or None without a Dirichlet student."""
    concentrations = []
    for split_name in ("test", "ood"):
        prediction = predictions.get_prediction(STUDENT, split_name)
        if prediction is not None and prediction.concentration is not None:
            concentrations.append(prediction.concentration.numpy())
    if not concentrations:
        return None
    return np.concatenate(concentrations)


def _format_label(predictions: RunPredictions, row_index: int) -> str:
    if row_index >= len(predictions.test_labels):
        return "OOD"
    class_index = predictions.test_labels[row_index]
    return predictions.classes[class_index]


def _plot_outline(axes: Axes, class_names: list[str], caption: str) -> None:
    axes.fill(*VERTICES.T, fill=False, edgecolor=BLACK, linewidth=0.7, zorder=2)
    for (x, y), class_name in zip(VERTICES, class_names, strict=True):
        label_offset = 0.04 if y > 0 else -0.11
        axes.text(x, y + label_offset, str(class_name), ha="center")
    axes.text(0.5, -0.2, caption, ha="center", style="italic")
    axes.set(aspect="equal", xlim=(-0.1, 1.1), ylim=(-0.22, 0.98))


def _plot_density(axes: Axes, concentration: np.ndarray) -> None:
    """Plot ln(1 + density) of a Dirichlet. Its mean is marked too, because a sharp peak may miss every grid point."""
    points = _build_simplex_grid()
    dirichlet = torch.distributions.Dirichlet(torch.from_numpy(concentration))
    log_density = dirichlet.log_prob(torch.from_numpy(points)).numpy()
    intensity = np.logaddexp(0, log_density)
    x, y = (points @ VERTICES).T
    axes.tripcolor(
        x,
        y,
        intensity,
        shading="gouraud",
        cmap="Blues",
        vmin=0,
        vmax=max(intensity.max(), MIN_COLOR_LIMIT),
        rasterized=True,
    )
    mean = concentration / concentration.sum()
    mean_x, mean_y = mean @ VERTICES
    axes.plot(mean_x, mean_y, "+", color=COLORS[1], zorder=3)


def _build_simplex_grid() -> np.ndarray:
    """Return evenly spaced probability vectors [P, 3]."""
    grid_points = []
    for first_count in range(GRID_STEP_COUNT + 1):
        remaining_count = GRID_STEP_COUNT - first_count
        for second_count in range(remaining_count + 1):
            grid_points.append((first_count, second_count, remaining_count - second_count))
    counts = np.array(grid_points) + GRID_OFFSET
    return counts / counts.sum(1, keepdims=True)
