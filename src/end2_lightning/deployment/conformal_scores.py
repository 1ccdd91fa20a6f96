"""The nonconformity scores and the coverage of each task's prediction sets or intervals."""

from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from end2_lightning.deployment.row_scores import ClassEntries
from end2_lightning.deployment.task_outputs import OutputColumns
from end2_lightning.losses import gaussian
from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.multi_regression import MultiRegressionTask
from end2_lightning.tasks.multilabel import MultilabelTask
from end2_lightning.tasks.multioutput import mask_unknown
from end2_lightning.tasks.regression import RegressionTask


class ConformalScorer(Protocol):
    """Scores N rows for split conformal prediction.

    A class is an entry of `task.classes`. In a multi-output task, that is a label or a regression target.
    """

    #: Whether each class has its own threshold, regardless of `calibration.by_class`.
    is_always_per_class: ClassVar[bool]

    def compute_scores(self, prediction: Prediction, labels: Tensor) -> Tensor:
        """Return the nonconformity scores [N] of `labels` under `prediction`. An unknown score is NaN."""

    def compute_class_scores(
        self, prediction: Prediction, labels: Tensor, entries: ClassEntries
    ) -> Tensor:
        """Return the scores [P] under `prediction` of the `entries` of `labels`, from `list_class_entries`."""

    def compute_coverage(self, columns: OutputColumns, labels: Tensor) -> Tensor | None:
        """Return whether the sets or intervals in `columns` contain `labels`, [N], or None if there are neither.

        It is NaN for a multilabel row with an unknown label.
        """

    def compute_class_coverage(
        self, columns: OutputColumns, labels: Tensor, entries: ClassEntries
    ) -> Tensor | None:
        """Return the coverage [P] by `columns` of the `entries` of `labels`, or None without classes or sets."""


def create_conformal_scorer(task: Task) -> ConformalScorer:
    """Return the conformal scorer of `task`."""
    match task:
        case ClassificationTask():
            return ClassificationScorer()
        case RegressionTask():
            return RegressionScorer()
        case MultilabelTask():
            return MultilabelScorer(task)
        case MultiRegressionTask():
            return MultiRegressionScorer(task)
    raise TypeError(f"{type(task).__name__} has no ConformalScorer.")


def get_calibration_prediction(
    task: Task, out_of_fold: Prediction, in_sample: Prediction
) -> Prediction:
    """Return the prediction [N] that calibrates a model of `task` which was trained on all N rows.

    Only the errors of the `out_of_fold` prediction are unbiased. A regression model predicts its variance separately,
    so that is taken from its `in_sample` prediction.
    """
    if isinstance(task, RegressionTask | MultiRegressionTask):
        return replace(in_sample, mean=out_of_fold.mean)
    return out_of_fold


class ClassificationScorer:
    """The score is 1 − the probability of the true class."""

    is_always_per_class: ClassVar[bool] = False

    def compute_scores(self, prediction: Prediction, labels: Tensor) -> Tensor:
        label_probabilities = prediction.mean.gather(-1, labels.unsqueeze(-1))
        return 1 - label_probabilities.squeeze(-1)

    def compute_class_scores(
        self, prediction: Prediction, labels: Tensor, entries: ClassEntries
    ) -> Tensor:
        return 1 - prediction.mean[entries]

    def compute_coverage(self, columns: OutputColumns, labels: Tensor) -> Tensor | None:
        if "in_set" not in columns:
            return None
        return columns["in_set"].gather(1, labels.unsqueeze(1)).squeeze(1)

    def compute_class_coverage(
        self, columns: OutputColumns, labels: Tensor, entries: ClassEntries
    ) -> Tensor | None:
        if "in_set" not in columns:
            return None
        return columns["in_set"][entries]


class RegressionScorer:
    """The score is the absolute error in predicted standard deviations."""

    is_always_per_class: ClassVar[bool] = False

    def compute_scores(self, prediction: Prediction, labels: Tensor) -> Tensor:
        return gaussian.compute_z_scores(prediction, labels)

    def compute_class_scores(
        self, prediction: Prediction, labels: Tensor, entries: ClassEntries
    ) -> Tensor:
        return prediction.total.new_zeros(0)

    def compute_coverage(self, columns: OutputColumns, labels: Tensor) -> Tensor:
        return _is_in_interval(columns, labels)

    def compute_class_coverage(
        self, columns: OutputColumns, labels: Tensor, entries: ClassEntries
    ) -> Tensor | None:
        return None


@dataclass(frozen=True)
class MultilabelScorer:
    """The score is that of a row's least probable true label, so that a set contains all of them."""

    task: MultilabelTask

    is_always_per_class: ClassVar[bool] = False

    def compute_scores(self, prediction: Prediction, labels: Tensor) -> Tensor:
        return ((1 - prediction.mean) * labels).amax(-1)

    def compute_class_scores(
        self, prediction: Prediction, labels: Tensor, entries: ClassEntries
    ) -> Tensor:
        return 1 - prediction.mean[entries]

    def compute_coverage(self, columns: OutputColumns, labels: Tensor) -> Tensor | None:
        if "in_set" not in columns:
            return None
        is_covered = columns["in_set"] | (labels == 0)
        return mask_unknown(is_covered, labels).amin(1)

    def compute_class_coverage(
        self, columns: OutputColumns, labels: Tensor, entries: ClassEntries
    ) -> Tensor | None:
        if "in_set" not in columns:
            return None
        return columns["in_set"][entries]


@dataclass(frozen=True)
class MultiRegressionScorer:
    """The score is that of a row's worst target, and the coverage is the fraction of its known targets."""

    task: MultiRegressionTask

    is_always_per_class: ClassVar[bool] = True

    def compute_scores(self, prediction: Prediction, labels: Tensor) -> Tensor:
        return self._score_targets(prediction, labels).nan_to_num(0).amax(1)

    def compute_class_scores(
        self, prediction: Prediction, labels: Tensor, entries: ClassEntries
    ) -> Tensor:
        return self._score_targets(prediction, labels)[entries]

    def compute_coverage(self, columns: OutputColumns, labels: Tensor) -> Tensor:
        covered_counts = _is_in_interval(columns, labels).double().sum(1)
        known_counts = (~labels.isnan()).sum(1)
        return covered_counts / known_counts

    def compute_class_coverage(
        self, columns: OutputColumns, labels: Tensor, entries: ClassEntries
    ) -> Tensor:
        return _is_in_interval(columns, labels)[entries]

    def _score_targets(self, prediction: Prediction, labels: Tensor) -> Tensor:
        """Return the score [N, L] of each target."""
        scores = []
        for index, target_labels in enumerate(labels.T):
            target_prediction = self.task.get_output_prediction(prediction, index)
            scores.append(gaussian.compute_z_scores(target_prediction, target_labels))
        return torch.stack(scores, 1)


def _is_in_interval(columns: OutputColumns, labels: Tensor) -> Tensor:
    return (columns["lower"] <= labels) & (labels <= columns["upper"])
