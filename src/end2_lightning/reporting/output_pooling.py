"""Pool the outputs of a multi-output task, so that one calibration figure shows all of them."""

import torch
from torch import Tensor

from end2_lightning.losses.prediction import Prediction, concatenate_predictions
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.multi_regression import MultiRegressionTask
from end2_lightning.tasks.multilabel import MultilabelTask


def pool_outputs(
    task: Task, prediction: Prediction, labels: Tensor
) -> tuple[Prediction, Tensor, Tensor]:
    """Treat each non-missing label or target as a row of a single-output task.

    Args:
        task: The task. One with a single output is unchanged.
        prediction: The prediction for N rows.
        labels: The labels, [N] or [N, L].

    Returns:
        The prediction [n], the labels [n], and the index [n] of the row that each came from.
    """
    match task:
        case MultilabelTask():
            return _pool_labels(task, prediction, labels)
        case MultiRegressionTask():
            return _pool_targets(task, prediction, labels)
    return prediction, labels, torch.arange(len(labels))


def _pool_labels(
    task: MultilabelTask, prediction: Prediction, labels: Tensor
) -> tuple[Prediction, Tensor, Tensor]:
    row_indices = torch.arange(len(labels)).repeat_interleave(labels.shape[1])
    has_label = ~labels.isnan().flatten()
    label_predictions = task.unpack_prediction(prediction)
    pooled_prediction = label_predictions.map(lambda tensor: tensor.flatten(0, 1)[has_label])
    pooled_labels = labels.flatten()[has_label].long()
    return pooled_prediction, pooled_labels, row_indices[has_label]


def _pool_targets(
    task: MultiRegressionTask, prediction: Prediction, labels: Tensor
) -> tuple[Prediction, Tensor, Tensor]:
    """Standardize each target, and treat its interval as symmetric."""
    predictions = []
    targets = []
    row_indices = []
    for output in task.split_by_output(prediction, labels):
        mean = output.task.standardize_labels(output.prediction.mean)
        variance = output.prediction.total / output.task.scale**2
        predictions.append(Prediction(mean, variance, degrees=output.prediction.degrees))
        targets.append(output.task.standardize_labels(output.labels))
        row_indices.append(output.row_mask.nonzero()[:, 0])
    return concatenate_predictions(predictions), torch.cat(targets), torch.cat(row_indices)
