"""Infer classes and pseudo-labels from the outputs of a user's members."""

from typing import Any

import numpy as np
import pandas as pd

from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.utils.errors import UserError


def infer_member_labels(
    task: Task, outputs: np.ndarray, member_classes: list[Any], user_labels: list[Any]
) -> tuple[list[Any], pd.Series]:
    """Name the members' outputs, and label each row with the ensemble's prediction.

    Args:
        task: Classification or regression.
        outputs: The members' probabilities, or means and variances, [N, M, K].
        member_classes: The members' class names, or an empty list.
        user_labels: The labels that the user passed, in any order.

    Returns:
        The classes, which are empty for regression, and the predicted labels [N].
    """
    if not isinstance(task, ClassificationTask):
        return [], pd.Series(outputs[..., 0].mean(1))
    class_count = outputs.shape[2]
    class_indices = list(range(class_count))
    user_classes = sorted(set(user_labels))
    classes = member_classes
    # Without class names, output i is the i-th of the sorted labels.
    if not classes or classes == class_indices:
        classes = user_classes if len(user_classes) == class_count else class_indices
    if len(classes) != class_count or not set(user_classes) <= set(classes):
        raise UserError(
            f"The labels {user_classes[:10]} are not the members' {class_count} classes. "
            "Pass the labels that they were fitted on.",
            code="class_mismatch",
        )
    predicted_indices = outputs.mean(1).argmax(1)
    return classes, pd.Series([classes[index] for index in predicted_indices])
