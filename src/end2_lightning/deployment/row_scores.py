"""Per-row risks, errors and class masks, for selective prediction and error analysis."""

from typing import NamedTuple

import torch
from torch import Tensor

from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.multi_regression import MultiRegressionTask
from end2_lightning.tasks.multilabel import MultilabelTask
from end2_lightning.tasks.multioutput import mask_unknown
from end2_lightning.tasks.regression import RegressionTask
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.sample_weights import get_weights_or_ones

MIN_ERROR_PROBABILITY = 1e-9


def compute_confidence(task: ClassificationTask | MultilabelTask, prediction: Prediction) -> Tensor:
    """Return the probability [N] that `task.get_point_prediction(prediction)` is correct.

    The labels of a multilabel task are assumed to be independent.
    """
    predicted_labels = task.get_point_prediction(prediction)
    if isinstance(task, ClassificationTask):
        return prediction.mean.gather(-1, predicted_labels.unsqueeze(-1)).squeeze(-1)
    label_confidences = torch.where(predicted_labels == 1, prediction.mean, 1 - prediction.mean)
    return label_confidences.log().sum(-1).exp()


def compute_log_risk(task: Task, prediction: Prediction) -> Tensor:
    """Return log(1 − confidence) [N] of `prediction`, or its log variance for a regression `task`. Lower is safer."""
    if isinstance(task, (ClassificationTask, MultilabelTask)):
        error_probability = 1 - compute_confidence(task, prediction)
        return error_probability.clamp(min=MIN_ERROR_PROBABILITY).log()
    return prediction.total.log()


def compute_output_errors(
    task: Task, prediction: Prediction, labels: Tensor, tolerance: float | list[float] | None
) -> Tensor | None:
    """Mark the wrong outputs of each row.

    Args:
        task: The task, with L outputs. L is 1 for classification and regression.
        prediction: The prediction for N rows.
        labels: The labels, [N] or [N, L].
        tolerance: The largest absolute error of a correct regression output: one value, or one for each target.

    Returns:
        A float64 tensor [N, L] with 1 for a wrong output, 0 for a correct one, and NaN for an unknown label.
        None for regression without a `tolerance`.
    """
    match task:
        case ClassificationTask():
            is_wrong = task.get_point_prediction(prediction) != labels
            return is_wrong.double().unsqueeze(1)
        case MultilabelTask():
            is_wrong = task.get_point_prediction(prediction) != labels
            return mask_unknown(is_wrong, labels)
        case RegressionTask() | MultiRegressionTask() if not tolerance:
            return None
        case RegressionTask():
            # `RegressionTask.check_config` rejects a list.
            assert isinstance(tolerance, int | float)
            is_wrong = (task.get_point_prediction(prediction) - labels).abs() > tolerance
            return is_wrong.double().unsqueeze(1)
        case MultiRegressionTask():
            if isinstance(tolerance, list) and len(tolerance) != len(task.classes):
                raise UserError(
                    f"decision.tolerance has {len(tolerance)} values; expected {len(task.classes)}. "
                    f"Set one for each of {task.classes!s:.200}.",
                    code="length_mismatch",
                )
            is_wrong = (prediction.mean - labels).abs() > labels.new_tensor(tolerance)
            return mask_unknown(is_wrong, labels)
    raise TypeError(f"{type(task).__name__} has no output errors.")


def compute_row_costs(task: Task, prediction: Prediction, labels: Tensor) -> Tensor:
    """Return the cost [N] of `prediction` for `labels`, [N] or [N, L], under `task.miss_costs`.

    A multilabel row costs the sum over its labels: the miss cost for a false negative, and 1 for a false positive.
    An unknown label counts at its mean cost in the other rows.
    """
    miss_costs = torch.tensor(task.miss_costs, dtype=torch.float64)
    is_wrong = task.get_point_prediction(prediction) != labels
    if isinstance(task, ClassificationTask):
        return is_wrong * miss_costs[labels]
    error_costs = torch.where(labels == 1, miss_costs, 1)
    label_costs = mask_unknown(is_wrong, labels) * error_costs
    mean_costs = label_costs.nanmean(0).nan_to_num(0)
    return torch.where(label_costs.isnan(), mean_costs, label_costs).sum(1)


def get_class_mask(task: Task, labels: Tensor, class_index: int) -> Tensor:
    """Return the mask [N] of the `labels` that have the class, label or target `task.classes[class_index]`."""
    match task:
        case MultilabelTask():
            return labels[:, class_index] == 1
        case MultiRegressionTask():
            return ~labels[:, class_index].isnan()
    return labels == class_index


class ClassEntries(NamedTuple):
    """P pairs of a row and one of its classes: `row_indices` [P] and `class_indices` [P]. It indexes [N, K]."""

    row_indices: Tensor
    class_indices: Tensor

    def count_rows(self, class_count: int) -> Tensor:
        """Return the number of rows [K] of each of `class_count` classes."""
        return self.class_indices.bincount(minlength=class_count)

    def average_by_class(self, values: Tensor, weights: Tensor | None, class_count: int) -> Tensor:
        """Return each class's mean [K] of `values` [P] under the rows' `weights` [N]. It is NaN without rows."""
        if weights is not None:
            weights = weights[self.row_indices]
        weights = get_weights_or_ones(weights, len(values))
        sums = self.class_indices.bincount(weights * values, minlength=class_count)
        return sums / self.class_indices.bincount(weights, minlength=class_count)


def list_class_entries(task: Task, labels: Tensor) -> ClassEntries:
    """Return the entries that `get_class_mask` selects from `labels`, for all of `task.classes` at once."""
    match task:
        case MultilabelTask():
            return ClassEntries(*(labels == 1).nonzero(as_tuple=True))
        case MultiRegressionTask():
            return ClassEntries(*(~labels.isnan()).nonzero(as_tuple=True))
        case RegressionTask():
            no_indices = torch.zeros(0, dtype=torch.long)
            return ClassEntries(no_indices, no_indices)
    return ClassEntries(torch.arange(len(labels)), labels.long())
