"""The arguments of the metric functions in `definitions.py`, with their cached intermediate values.

Each holds predictions for N rows and S weightings [S, N] of them, in float64. A weight of 0 excludes a row, so one
call scores all subsets of a jackknife.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from end2_lightning.losses.prediction import Prediction
from end2_lightning.metrics.one_vs_rest import CurveAreas, compute_one_vs_rest_areas
from end2_lightning.metrics.ranking import compute_spearman
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import get_scored_classes


@dataclass(frozen=True, kw_only=True)
class MaskedPredictions:
    """A `prediction` for N rows, and the `weights` [S, N] of the rows in S subsets."""

    prediction: Prediction
    weights: Tensor

    def average_rows(self, values: Tensor) -> Tensor:
        """Return the weighted means [S] of `values` [N]. A row of weight 0 may have any value."""
        weighted_values = torch.where(self.weights > 0, self.weights * values, 0)
        return weighted_values.sum(-1) / self.weights.sum(-1)

    def correlate_ranks(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the Spearman correlations [S] of `first` [N] and `second` [N]."""
        return compute_spearman(first, second, self.weights)


@dataclass(frozen=True, kw_only=True)
class DistilledPredictions(MaskedPredictions):
    """A student's `prediction`, and the `teacher_prediction` for the same rows."""

    task: Task
    teacher_prediction: Prediction

    @cached_property
    def row_fidelity(self) -> dict[str, Tensor]:
        """The task's comparisons [N] of the two predictive distributions, by metric name."""
        return self.task.compute_fidelity(self.prediction, self.teacher_prediction)


@dataclass(frozen=True, kw_only=True)
class LabeledPredictions(MaskedPredictions):
    """A `prediction` with its `labels` [N]. `bin_count` is the number of calibration bins."""

    task: Task
    labels: Tensor
    bin_count: int

    @property
    def class_count(self) -> int:
        return self.prediction.mean.shape[-1]

    @cached_property
    def top_label(self) -> tuple[Tensor, Tensor]:
        """The confidence [N], and whether the most probable class is the label [N]."""
        confidence, top_class = self.prediction.mean.max(-1)
        return confidence, top_class == self.labels

    @cached_property
    def predicted_classes(self) -> Tensor:
        """The class indices [N] that the model outputs, which take misclassification costs into account."""
        return self.task.get_point_prediction(self.prediction).long()

    @cached_property
    def scored_classes(self) -> Tensor:
        """The indices [C] of the classes that a macro average covers."""
        return get_scored_classes(self.task, self.labels)

    @cached_property
    def class_weights(self) -> Tensor:
        """The total weight [S, K] of the rows of each class."""
        return self._sum_by_class(self.labels, self.weights)

    @cached_property
    def predicted_class_weights(self) -> Tensor:
        """The total weight [S, K] of the rows that are predicted as each class."""
        return self._sum_by_class(self.predicted_classes, self.weights)

    @cached_property
    def true_positive_weights(self) -> Tensor:
        """The total weight [S, K] of the correctly predicted rows of each class."""
        is_correct = self.predicted_classes == self.labels
        return self._sum_by_class(self.labels, self.weights * is_correct)

    @cached_property
    def one_vs_rest_areas(self) -> CurveAreas:
        """The AUROC [S, C] and the average precision [S, C] of the probability of each of `scored_classes`."""
        return compute_one_vs_rest_areas(
            self.prediction.mean, self.labels, self.scored_classes, self.weights
        )

    def average_classes(self, values: Tensor) -> Tensor:
        """Macro-average `values` [S, C] of `scored_classes` to [S]. Among several, a class without rows is omitted."""
        if len(self.scored_classes) == 1:
            return values[:, 0]
        has_rows = self.class_weights[:, self.scored_classes] > 0
        return torch.where(has_rows, values, 0).sum(-1) / has_rows.sum(-1)

    def _sum_by_class(self, class_indices: Tensor, weights: Tensor) -> Tensor:
        """Sum `weights` [S, N] by `class_indices` [N], to [S, K]."""
        sums = weights.new_zeros(len(weights), self.class_count)
        return sums.index_add_(1, class_indices, weights)
