"""The prediction of the constant baseline, which a verdict compares each model with."""

import itertools

import numpy as np
import torch

from end2_lightning.artifacts.run_record import BaselineRecord
from end2_lightning.deployment.constant_baseline import PSEUDO_COUNT, fit_constant_baseline
from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.multi_regression import MultiRegressionTask
from end2_lightning.tasks.multilabel import MultilabelTask
from end2_lightning.tasks.regression import RegressionTask


def fit_fallback_baseline(task: Task, labels: np.ndarray) -> BaselineRecord:
    """Fit a baseline for `task` to held-out `labels`, [N] or [N, L], if a model's run recorded none."""
    match task:
        case ClassificationTask():
            # `labels` may lack a class, so the counts are smoothed.
            counts = np.bincount(labels, minlength=len(task.classes)) + PSEUDO_COUNT
            return BaselineRecord(probabilities=(counts / counts.sum()).tolist())
        case RegressionTask():
            return BaselineRecord(mean=float(labels.mean()), variance=float(labels.var()))
    return fit_constant_baseline(task, torch.tensor(labels))


def predict_baseline(task: Task, baseline: BaselineRecord, row_count: int) -> Prediction:
    """Return the float64 prediction of `baseline` for `task`, repeated for `row_count` rows."""
    probabilities = torch.tensor(baseline.probabilities, dtype=torch.float64)
    mean = torch.tensor(baseline.mean, dtype=torch.float64)
    variance = torch.tensor(baseline.variance, dtype=torch.float64)
    match task:
        case ClassificationTask():
            entropy = torch.special.entr(probabilities).sum()
            return Prediction(probabilities.expand(row_count, -1), entropy.expand(row_count))
        case MultilabelTask():
            logits = probabilities.logit()
            outputs = torch.stack([0 * logits, logits], dim=1).flatten()  # two logits per label
            return task.predict_single(outputs.expand(row_count, -1))
        case RegressionTask():
            return Prediction(mean.repeat(row_count, 1), variance.repeat(row_count))
        case MultiRegressionTask():
            outputs = torch.stack([mean, variance], dim=1).flatten()
            return task.predict_single(outputs.expand(row_count, -1))
    raise TypeError(f"{type(task).__name__} has no constant baseline.")


def describe_baseline(task: Task, prediction: Prediction) -> str:
    """Describe the baseline's `prediction` for `task` in a few words, such as "always 'no'"."""
    class_names = [str(name) for name in task.classes]
    match task:
        case ClassificationTask():
            class_index = int(task.get_point_prediction(prediction[:1]))
            return f"always {class_names[class_index]!r:.40}"
        case MultilabelTask():
            is_predicted = task.get_point_prediction(prediction[:1])[0] == 1
            joined_names = "|".join(itertools.compress(class_names, is_predicted))
            if not joined_names:
                return "always no label"
            return f"always {joined_names:.60}"
    return "always the mean"
