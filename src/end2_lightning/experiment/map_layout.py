"""The layout of the report's uncertainty map: a plane for classification, and a line for regression."""

from torch import Tensor

from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.regression import RegressionTask

#: By the task's name, the number of input features for which the uncertainty is mapped. Other tasks have no map.
MAP_AXIS_COUNTS = {ClassificationTask.name: 2, RegressionTask.name: 1}


def has_uncertainty_map(task: Task, feature_count: int | None) -> bool:
    """Return whether the report maps the uncertainty of `task` for inputs with `feature_count` features."""
    return task.name in MAP_AXIS_COUNTS and feature_count == MAP_AXIS_COUNTS[task.name]


def arrange_maps(task: Task, prediction: Prediction, point_count: int) -> dict[str, Tensor]:
    """Return the maps by name, each [P, P] or [P], from the `prediction` for a grid of P = `point_count` per axis."""
    uncertainties = prediction.get_uncertainties()
    if isinstance(task, ClassificationTask):
        return {
            name: values.view(point_count, point_count).half()
            for name, values in uncertainties.items()
        }
    return uncertainties | {"mean": prediction.mean[:, 0]}
