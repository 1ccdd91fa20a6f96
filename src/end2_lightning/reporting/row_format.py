"""Format the label and the prediction of one row for a report."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from end2_lightning.losses.prediction import Prediction


def format_label(
    task_name: str, labels: np.ndarray, row_index: int, class_names: Sequence[str]
) -> str:
    """Format the label of one row.

    Args:
        task_name: The value of `data.task`.
        labels: [N] or [N, L].
        row_index: The row to format.
        class_names: The names of the classes, the labels or the targets.

    >>> format_label("multilabel", np.array([[1, 0, 1]]), 0, ["a", "b", "c"])
    'a|c'
    """
    label = labels[row_index]
    match task_name:
        case "classification":
            return class_names[label]
        case "multilabel":
            joined_names = "|".join(itertools.compress(class_names, label == 1))
            return joined_names if joined_names else "no label"
        case "regression":
            return f"{label:.4g}"
        case "multi_regression":
            return _format_targets(label, class_names)
    raise ValueError(f"Unknown task_name {task_name!r}.")


def format_prediction(
    task_name: str, prediction: Prediction, row_index: int, class_names: Sequence[str]
) -> str:
    """Format the prediction for one row, with its probability or its standard deviation.

    Args:
        task_name: The value of `data.task`.
        prediction: The prediction for N rows.
        row_index: The row to format.
        class_names: The names of the classes, the labels or the targets.
    """
    mean = prediction.mean[row_index].numpy()
    match task_name:
        case "classification":
            return f"{class_names[int(mean.argmax())]} ({mean.max():.0%})"
        case "multilabel":
            # If no label reaches a probability of 0.5, the most probable one is shown.
            threshold = min(0.5, mean.max())
            label_indices = [index for index in np.argsort(-mean) if mean[index] >= threshold]
            return ", ".join(f"{class_names[index]} ({mean[index]:.0%})" for index in label_indices)
        case "regression":
            standard_deviation = float(prediction.total[row_index]) ** 0.5
            return f"{mean[0]:.4g} ± {standard_deviation:.2g}"
        case "multi_regression":
            return _format_targets(mean, class_names)
    raise ValueError(f"Unknown task_name {task_name!r}.")


def _format_targets(values: np.ndarray, names: Sequence[str]) -> str:
    texts = []
    for name, value in zip(names, values, strict=True):
        if not math.isnan(value):
            texts.append(f"{name} {value:.4g}")
    return ", ".join(texts)
