"""Convert a `Prediction` to the output columns of `predict`, and back.

Export traces this code. The columns' names and order, and the name of the tensor `ordinary`, are stored in users'
files.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from end2_lightning.deployment.row_scores import compute_confidence
from end2_lightning.losses import gaussian
from end2_lightning.losses.prediction import UNCERTAINTY_NAMES, Prediction
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.multi_regression import MultiRegressionTask
from end2_lightning.tasks.multilabel import MultilabelTask
from end2_lightning.tasks.regression import RegressionTask
from end2_lightning.utils.privacy import microaggregate_values

#: The columns of `predict` by name, each [N] or [N, K], with classes as indices.
OutputColumns = dict[str, Tensor]

#: The stored name of the tensor [3], or [L, 3], with the minimum and the maximum in-distribution prediction, and the
#: maximum half width of an in-distribution interval.
INLIER_RANGE = "ordinary"


@dataclass(frozen=True)
class ConformalThresholds:
    """The maximum nonconformity score in a set or interval, `overall` and `per_class`, or None if uncalibrated."""

    overall: float | None
    per_class: list[float] | None = None


class OutputCodec(Protocol):
    """Encodes one task's predictions as output columns, each [N] or [N, K], with classes as indices."""

    def summarize_inliers(
        self, prediction: Prediction, thresholds: ConformalThresholds
    ) -> dict[str, Tensor]:
        """Return the `inlier_summary` of `encode`, from the `prediction` for inliers and the `thresholds`."""

    def encode(
        self,
        prediction: Prediction,
        is_ood: Tensor,
        thresholds: ConformalThresholds,
        inlier_summary: Mapping[str, Tensor],
    ) -> OutputColumns:
        """Return the columns of `predict`, except those that the OOD detector adds.

        Args:
            prediction: The prediction for N rows, in the targets' units.
            is_ood: Whether each row is out of distribution, [N].
            thresholds: The model's conformal thresholds.
            inlier_summary: Contains the result of `summarize_inliers`, if the model has an OOD detector.
        """

    def decode(self, columns: OutputColumns) -> Prediction:
        """Return the prediction in `columns`. They hold no Dirichlet concentration or Student-t degrees of freedom."""


def create_output_codec(task: Task) -> OutputCodec:
    """Return the output codec of `task`."""
    match task:
        case ClassificationTask():
            return ClassificationCodec(task)
        case RegressionTask():
            return RegressionCodec(task)
        case MultilabelTask():
            return MultilabelCodec(task)
        case MultiRegressionTask():
            return MultiRegressionCodec(task)
    raise TypeError(f"{type(task).__name__} has no OutputCodec.")


def decode_prediction(task: Task, columns: OutputColumns) -> Prediction:
    """Return the prediction in the output `columns` of a model of `task`."""
    return create_output_codec(task).decode(columns)


@dataclass(frozen=True)
class ClassificationCodec:
    """Columns of one class for each row, with its prediction set `in_set` [N, K] if the model is calibrated."""

    task: ClassificationTask

    def summarize_inliers(
        self, prediction: Prediction, thresholds: ConformalThresholds
    ) -> dict[str, Tensor]:
        return {}

    def encode(
        self,
        prediction: Prediction,
        is_ood: Tensor,
        thresholds: ConformalThresholds,
        inlier_summary: Mapping[str, Tensor],
    ) -> OutputColumns:
        columns = _encode_probabilities(self.task, prediction, is_ood)
        probabilities = prediction.mean
        if thresholds.per_class is not None:
            is_above_threshold = 1 - probabilities > probabilities.new_tensor(thresholds.per_class)
            is_below_predicted = probabilities < columns["confidence"].unsqueeze(-1)
            columns["in_set"] = ~(is_above_threshold & is_below_predicted)
        elif thresholds.overall is not None:
            columns["in_set"] = 1 - probabilities <= probabilities.new_tensor(thresholds.overall)
        return columns

    def decode(self, columns: OutputColumns) -> Prediction:
        return Prediction(columns["probabilities"], **_get_uncertainties(columns, "{}_uncertainty"))


@dataclass(frozen=True)
class MultilabelCodec:
    """Columns of L labels for each row, with the uncertainties of each label."""

    task: MultilabelTask

    def summarize_inliers(
        self, prediction: Prediction, thresholds: ConformalThresholds
    ) -> dict[str, Tensor]:
        return {}

    def encode(
        self,
        prediction: Prediction,
        is_ood: Tensor,
        thresholds: ConformalThresholds,
        inlier_summary: Mapping[str, Tensor],
    ) -> OutputColumns:
        columns = _encode_probabilities(self.task, prediction, is_ood)
        for name, values in prediction.get_per_output_uncertainties().items():
            columns[f"label_{name}_uncertainty"] = values
        if thresholds.per_class is not None:
            scores = 1 - prediction.mean
            is_within_threshold = scores <= prediction.mean.new_tensor(thresholds.per_class)
            columns["in_set"] = is_within_threshold | (columns["prediction"] == 1)
        return columns

    def decode(self, columns: OutputColumns) -> Prediction:
        fields = _get_uncertainties(columns, "{}_uncertainty")
        for name, values in _get_uncertainties(columns, "label_{}_uncertainty").items():
            fields[f"each_{name}"] = values
        return Prediction(columns["probabilities"], **fields)


@dataclass(frozen=True)
class RegressionCodec:
    """Columns of a mean, its variances and its interval. An out-of-distribution row's interval is widened."""

    task: RegressionTask

    def summarize_inliers(
        self, prediction: Prediction, thresholds: ConformalThresholds
    ) -> dict[str, Tensor]:
        if len(prediction.total) == 0:
            return {INLIER_RANGE: prediction.total.new_tensor([0, 0, torch.inf])}
        lower, upper = gaussian.compute_interval(prediction, thresholds.overall)
        means = microaggregate_values(prediction.mean[:, 0].numpy())
        half_widths = microaggregate_values((upper - lower).numpy() / 2)
        inlier_range = [means[0], means[-1], half_widths[-1]]
        return {INLIER_RANGE: prediction.total.new_tensor(inlier_range)}

    def encode(
        self,
        prediction: Prediction,
        is_ood: Tensor,
        thresholds: ConformalThresholds,
        inlier_summary: Mapping[str, Tensor],
    ) -> OutputColumns:
        mean = prediction.mean[:, 0]
        lower, upper = gaussian.compute_interval(prediction, thresholds.overall)
        if INLIER_RANGE in inlier_summary:
            wide_lower, wide_upper = _widen_intervals(
                mean, lower, upper, inlier_summary[INLIER_RANGE]
            )
            if self.task.offset:
                wide_lower = wide_lower.clamp(min=0)
            lower = torch.where(is_ood, wide_lower, lower)
            upper = torch.where(is_ood, wide_upper, upper)
        variances = {
            f"{name}_variance": values for name, values in prediction.get_uncertainties().items()
        }
        return {"prediction": mean, **variances, "lower": lower, "upper": upper, "is_ood": is_ood}

    def decode(self, columns: OutputColumns) -> Prediction:
        mean = columns["prediction"].unsqueeze(1)
        variances = _get_uncertainties(columns, "{}_variance")
        return self.task.with_offset(Prediction(mean, **variances))


@dataclass(frozen=True)
class MultiRegressionCodec:
    """The columns of `RegressionCodec`, each [N, L] except for `is_ood`."""

    task: MultiRegressionTask

    def summarize_inliers(
        self, prediction: Prediction, thresholds: ConformalThresholds
    ) -> dict[str, Tensor]:
        ranges = []
        for index in range(len(self.task.classes)):
            codec = RegressionCodec(self.task.get_output_task(index))
            target_prediction = self.task.get_output_prediction(prediction, index)
            target_thresholds = _get_target_thresholds(thresholds, index)
            summary = codec.summarize_inliers(target_prediction, target_thresholds)
            ranges.append(summary[INLIER_RANGE])
        return {INLIER_RANGE: torch.stack(ranges)}

    def encode(
        self,
        prediction: Prediction,
        is_ood: Tensor,
        thresholds: ConformalThresholds,
        inlier_summary: Mapping[str, Tensor],
    ) -> OutputColumns:
        columns_by_target = []
        for index in range(len(self.task.classes)):
            target_summary = {}
            if INLIER_RANGE in inlier_summary:
                target_summary[INLIER_RANGE] = inlier_summary[INLIER_RANGE][index]
            codec = RegressionCodec(self.task.get_output_task(index))
            target_prediction = self.task.get_output_prediction(prediction, index)
            target_thresholds = _get_target_thresholds(thresholds, index)
            columns_by_target.append(
                codec.encode(target_prediction, is_ood, target_thresholds, target_summary)
            )

        columns = {}
        for name in columns_by_target[0]:
            if name == "is_ood":
                columns[name] = is_ood
            else:
                target_values = [target_columns[name] for target_columns in columns_by_target]
                columns[name] = torch.stack(target_values, 1)
        return columns

    def decode(self, columns: OutputColumns) -> Prediction:
        fields = {}
        for name, variances in _get_uncertainties(columns, "{}_variance").items():
            standardized_variances = variances / self.task.get_scales(variances).square()
            fields[name] = standardized_variances.sum(-1)
            fields[f"each_{name}"] = variances
        return Prediction(columns["prediction"], **fields)


def _encode_probabilities(
    task: ClassificationTask | MultilabelTask, prediction: Prediction, is_ood: Tensor
) -> OutputColumns:
    """Return the columns that are common to classification and multilabel tasks."""
    columns = {
        "prediction": task.get_point_prediction(prediction),
        "confidence": compute_confidence(task, prediction),
    }
    for name, values in prediction.get_uncertainties().items():
        columns[f"{name}_uncertainty"] = values
    columns["is_ood"] = is_ood
    columns["probabilities"] = prediction.mean
    return columns


def _get_uncertainties(columns: OutputColumns, name_template: str) -> dict[str, Tensor]:
    """Return the uncertainties among `columns`. `name_template` formats an uncertainty's name as its column's."""
    uncertainties = {}
    for name in UNCERTAINTY_NAMES:
        column_name = name_template.format(name)
        if column_name in columns:
            uncertainties[name] = columns[column_name]
    return uncertainties


def _get_target_thresholds(thresholds: ConformalThresholds, index: int) -> ConformalThresholds:
    if not thresholds.per_class:
        return ConformalThresholds(None)
    return ConformalThresholds(thresholds.per_class[index])


def _widen_intervals(
    mean: Tensor, lower: Tensor, upper: Tensor, inlier_range: Tensor
) -> tuple[Tensor, Tensor]:
    """Widen the intervals [N] so that none is narrower than an in-distribution row's.

    An interval around a `mean` outside `inlier_range` [3] extends back to that range, and one with a NaN bound
    becomes unbounded.
    """
    min_mean, max_mean, max_half_width = inlier_range.unbind()
    distance_from_range = torch.maximum(min_mean - mean, mean - max_mean).clamp(min=0)
    half_width = max_half_width + distance_from_range
    is_undefined = (lower + mean - half_width).isnan()
    wide_lower = torch.minimum(lower, mean - half_width).masked_fill(is_undefined, -torch.inf)
    wide_upper = torch.maximum(upper, mean + half_width).masked_fill(is_undefined, torch.inf)
    return wide_lower, wide_upper
