"""Find the rows whose labels are probably wrong."""

from torch import Tensor

from end2_lightning.deployment.conformal_scores import create_conformal_scorer
from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.base import Task

#: By task name, the nonconformity score above which a label is probably wrong.
SUSPECT_THRESHOLDS = {
    "classification": 0.9,
    "multilabel": 0.99,
    "regression": 4.0,
    "multi_regression": 4.0,
}


def find_suspect_labels(task: Task, prediction: Prediction, labels: Tensor) -> Tensor:
    """Return the indices [n] of the rows whose labels are very unlikely, the least likely first.

    Args:
        task: The fitted task.
        prediction: The prediction for N rows, by a model that was not trained on them.
        labels: Their labels, [N] or [N, L].
    """
    scores = create_conformal_scorer(task).compute_scores(prediction, labels)
    sorted_scores, row_indices = scores.sort(descending=True)
    return row_indices[sorted_scores > SUSPECT_THRESHOLDS[task.name]]
