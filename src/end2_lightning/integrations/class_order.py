"""Match the order of a user's precomputed outputs with the order of the classes."""

import numpy as np
import torch
from torch import Tensor

from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.label_names import format_label, normalize_label

#: Another class order is reported if it affects n rows and corrects c of them, where c ≥ `MIN_CORRECTED_ROW_COUNT` and
#: c > `MIN_CORRECTED_FRACTION` · n + `MIN_STANDARD_ERRORS` · √n.
MIN_CORRECTED_ROW_COUNT = 10
MIN_CORRECTED_FRACTION = 0.3
MIN_STANDARD_ERRORS = 2


def find_output_order(task: Task, output_names: np.ndarray, source_name: str) -> Tensor | slice:
    """Return the index that sorts the last axis of the outputs like `task.classes`.

    Args:
        task: The task. For any but classification the order is unchanged.
        output_names: The class name [K] of each output. An exact match takes precedence over a case-insensitive one.
        source_name: The name in messages of the file that contains `output_names`.

    Raises:
        UserError: If `output_names` is not a permutation of the classes.
    """
    if not isinstance(task, ClassificationTask):
        return slice(None)

    flat_names = output_names.reshape(-1).tolist()
    for normalize in (format_label, normalize_label):
        # A class that was stored as the float 1.0 matches the class 1.
        actual = [normalize(name).removesuffix(".0") for name in flat_names]
        expected = [normalize(name).removesuffix(".0") for name in task.classes]
        are_unique = len(set(actual)) == len(actual)
        if are_unique and sorted(actual) == sorted(expected):
            return torch.tensor([actual.index(name) for name in expected])

    raise UserError(
        f"classes in {source_name} is {output_names.tolist()!s:.150}, and the data has {task.classes!s:.150}. "
        "Name each of the data's classes once, in the order of the outputs.",
        code="invalid_class_names",
    )


def check_output_order(
    task: Task, outputs: Tensor, labels: Tensor, source_name: str, hint: str
) -> None:
    """Raise `UserError` if classification outputs fit the labels only with the classes in another order.

    Args:
        task: The task. Only classification is checked.
        outputs: The members' log probabilities [N, M, K].
        labels: The class indices [N].
        source_name: The name of `outputs` in the message.
        hint: The sentence that explains how to specify the order.
    """
    if not isinstance(task, ClassificationTask):
        return
    from scipy.optimize import linear_sum_assignment  # slow to import

    class_count = task.output_size
    mean_probabilities = outputs.exp().mean(1)
    predicted_indices = mean_probabilities.argmax(1)
    pair_ids = class_count * predicted_indices + labels
    pair_counts = pair_ids.bincount(minlength=class_count**2)
    confusion = pair_counts.view(class_count, class_count).numpy()  # [predicted output, label]
    output_indices, class_indices = linear_sum_assignment(confusion, maximize=True)

    is_permuted = output_indices != class_indices
    gains = confusion[output_indices, class_indices] - confusion.diagonal()
    corrected_count = gains[is_permuted].sum()
    affected_count = confusion[is_permuted].sum()
    threshold = MIN_CORRECTED_FRACTION * affected_count + MIN_STANDARD_ERRORS * affected_count**0.5
    if corrected_count >= MIN_CORRECTED_ROW_COUNT and corrected_count > threshold:
        best_order = [task.classes[index] for index in class_indices]
        raise UserError(
            f"{source_name} fits the labels only with its classes in another order, such as "
            f"{best_order!s:.200}. {hint}",
            code="class_order_mismatch",
        )
