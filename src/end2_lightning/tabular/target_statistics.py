"""Convert labels to the numbers that target encoding averages for each category."""

import numpy as np
import torch
from torch import Tensor

from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.multi_regression import MultiRegressionTask
from end2_lightning.tasks.multilabel import MultilabelTask
from end2_lightning.tasks.regression import RegressionTask

# The maximum number of targets. More classes or labels are reduced to this many by a random sign projection.
MAX_CLASS_FEATURES = 16
MAX_LABEL_FEATURES = 32


def compute_encoding_targets(task: Task, labels: Tensor) -> np.ndarray:
    """Return the targets [N, T] of target encoding for the `labels` [N] or [N, L] of `task`."""
    match task:
        case ClassificationTask():
            return _encode_classes(labels)
        case RegressionTask():
            return labels.numpy()[:, None]
        case MultilabelTask():
            return _encode_indicators(labels)
        case MultiRegressionTask():
            return _standardize_targets(labels)
    raise TypeError(f"{type(task).__name__} has no target encoding.")


def _encode_classes(labels: Tensor) -> np.ndarray:
    """Return the one-hot or sign vector of each class in `labels` [N]. Two classes need only one column."""
    classes, class_indices = np.unique(labels.numpy().astype(str), return_inverse=True)
    class_count = len(classes)
    if class_count > MAX_CLASS_FEATURES:
        return _draw_signs(class_count, MAX_CLASS_FEATURES)[class_indices]
    one_hot = np.eye(class_count)[class_indices]
    if class_count == 2:
        return one_hot[:, 1:]
    return one_hot


def _encode_indicators(labels: Tensor) -> np.ndarray:
    """Return the binary `labels` [N, L] or their projection, with a label's positive rate in place of NaN."""
    positive_rates = labels.double().nanmean(0).nan_to_num(0)
    indicators = torch.where(labels.isnan(), positive_rates, labels).numpy()
    label_count = labels.shape[1]
    if label_count <= MAX_LABEL_FEATURES:
        return indicators
    return indicators @ _draw_signs(label_count, MAX_LABEL_FEATURES)


def _standardize_targets(labels: Tensor) -> np.ndarray:
    """Return the z-scores of `labels` [N, L], with 0 for a missing label or a constant column."""
    centered = labels - labels.nanmean(0)
    standard_deviations = centered.square().nanmean(0).sqrt()
    z_scores = centered / standard_deviations
    return z_scores.nan_to_num(nan=0, posinf=0, neginf=0).numpy()


def _draw_signs(row_count: int, column_count: int) -> np.ndarray:
    return np.random.default_rng(0).choice([-1.0, 1.0], (row_count, column_count))
