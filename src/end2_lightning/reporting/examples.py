"""Show example test texts or photos: suspected label errors, uncertain rows, and disagreements with the teacher."""

import math
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from end2_lightning.artifacts.predictions import ExampleGroup, RunPredictions
from end2_lightning.artifacts.run_directory import ENSEMBLE, STUDENT
from end2_lightning.reporting.figures import Plot, truncate_text
from end2_lightning.reporting.row_format import format_label, format_prediction
from end2_lightning.reporting.table_format import ReportTable

GROUP_TITLES = {
    "suspect": "Suspected label errors",
    "unsure": "The student's least confident rows",
    "differing": "The largest disagreements between student and teacher",
}
MAX_TEXT_LENGTH = 300
MAX_CLASS_NAME_LENGTH = 22
PHOTOS_PER_ROW = 4
#: In inches.
PHOTO_SIZE = 2.7


def build_example_tables(
    predictions: RunPredictions, has_labels: bool, task_name: str
) -> list[ReportTable]:
    """Return a table for each group of example texts.

    Args:
        predictions: The run's predictions, with its example groups.
        has_labels: Whether the test rows have labels to show.
        task_name: The value of `data.task`.
    """
    tables = []
    for group_name, title in GROUP_TITLES.items():
        group = predictions.example_groups.get(group_name)
        if group is None or group.texts is None:
            continue
        descriptions = _describe_rows(predictions, group, has_labels, task_name, MAX_TEXT_LENGTH)
        rows = []
        for text, description in zip(group.texts.tolist(), descriptions, strict=True):
            rows.append([truncate_text(text, MAX_TEXT_LENGTH), *description.values()])
        header = ["Test text", *descriptions[0]]
        tables.append(ReportTable(group_name, title, header, rows, text_column_count=len(header)))
    return tables


def make_example_plots(predictions: RunPredictions, has_labels: bool, task_name: str) -> list[Plot]:
    """Return a figure for each group of example photos.

    Args:
        predictions: The run's predictions, with its example groups.
        has_labels: Whether the test rows have labels to show.
        task_name: The value of `data.task`.
    """
    plots = []
    for group_name, title in GROUP_TITLES.items():
        group = predictions.example_groups.get(group_name)
        if group is None or group.photos is None:
            continue
        descriptions = _describe_rows(
            predictions, group, has_labels, task_name, MAX_CLASS_NAME_LENGTH
        )
        draw = partial(_draw_photos, group.photos, descriptions)
        plots.append(Plot(group_name, "Photos from the test set.", draw, title))
    return plots


def _draw_photos(photos: np.ndarray, descriptions: list[dict[str, str]]) -> Figure:
    grid_row_count = math.ceil(len(photos) / PHOTOS_PER_ROW)
    figure = Figure((PHOTO_SIZE * PHOTOS_PER_ROW, PHOTO_SIZE * grid_row_count))
    for index, description in enumerate(descriptions):
        axes = figure.add_subplot(grid_row_count, PHOTOS_PER_ROW, index + 1)
        axes.imshow(photos[index])
        axes.set_axis_off()
        title_lines = [f"{heading}: {text}" for heading, text in description.items()]
        axes.set_title("\n".join(title_lines), size=8)
    return figure


def _describe_rows(
    predictions: RunPredictions,
    group: ExampleGroup,
    has_labels: bool,
    task_name: str,
    max_name_length: int,
) -> list[dict[str, str]]:
    """Format the label and the student's and teacher's predictions of each row of `group`, by heading."""
    class_names = [truncate_text(name, max_name_length) for name in predictions.classes]
    student_prediction = predictions.by_model[STUDENT]["test"]
    teacher_prediction = predictions.by_model[ENSEMBLE]["test"]
    descriptions = []
    for row_index in group.row_indices.tolist():
        description = {}
        if has_labels:
            description["Label"] = format_label(
                task_name, predictions.test_labels, row_index, class_names
            )
        description["Student"] = format_prediction(
            task_name, student_prediction, row_index, class_names
        )
        description["Teacher"] = format_prediction(
            task_name, teacher_prediction, row_index, class_names
        )
        descriptions.append(description)
    return descriptions
