"""Format a model's output arrays as the columns of `predict`, and compare them before and after quantization.

This module does not import torch, so an ONNX predictor can use it.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

#: A model's outputs by name, each [N] or [N, K], with classes and OOD reasons as indices.
OutputArrays = dict[str, np.ndarray]
#: The columns [N] of a DataFrame by name, as NumPy or pandas arrays.
Columns = dict[str, Any]

UNCERTAINTY_TYPES = ("total", "data", "knowledge")
UNCERTAINTY_COLUMNS = tuple(f"{name}_uncertainty" for name in UNCERTAINTY_TYPES)
VARIANCE_COLUMNS = tuple(f"{name}_variance" for name in UNCERTAINTY_TYPES)

#: The fraction of rows whose predicted class quantization may change.
MAX_CHANGED_FRACTION = 0.02
#: The expected coverage that prediction sets may lose.
MAX_COVERAGE_LOSS = 0.01
#: The mean shift of a regression prediction or of its interval bounds, in predicted standard deviations.
MAX_PREDICTION_SHIFT = 0.1


def create_pandas_array(labels: list[Any]) -> Any:
    """Return `labels` as an array of the dtype that pandas infers for them."""
    return pd.Index(labels).values


class OutputFormatter(ABC):
    """Converts the outputs of one task type to the columns that a user sees.

    Args:
        classes: The names of the classes, labels or targets.
        create_label_array: Converts a list of labels to the array type of the columns that hold labels.
    """

    def __init__(
        self,
        classes: list[Any],
        create_label_array: Callable[[list[Any]], Any] = create_pandas_array,
    ) -> None:
        self.classes = classes
        self._create_label_array = create_label_array
        self._labels = create_label_array(classes)
        self._probability_names = [f"p_{label}" for label in classes]

    @abstractmethod
    def format_columns(self, outputs: OutputArrays) -> Columns:
        """Return the task's columns for `outputs`. An uncertainty that the model does not have is NaN."""

    @abstractmethod
    def measure_change(
        self, before: OutputArrays, after: OutputArrays
    ) -> tuple[dict[str, float], str]:
        """Return a metric, by name, of how predictions differ `before` and `after` quantization, and its summary."""

    @abstractmethod
    def is_within_tolerance(self, before: OutputArrays, after: OutputArrays) -> bool:
        """Return whether the metrics and calibration from `before` quantization still hold `after` it."""

    @property
    def prediction_labels(self) -> list[Any]:
        """The labels that the output `prediction` indexes. The list is empty if it is not an index."""
        return []

    def encode_labels(self, outputs: OutputArrays) -> OutputArrays:
        """Convert `outputs` whose `prediction` holds labels, as with `inputs=columns`, back to indices."""
        return outputs


class ClassificationFormatter(OutputFormatter):
    """Formats the predicted label, a probability column for each class, and any prediction sets."""

    @property
    def prediction_labels(self) -> list[Any]:
        return self.classes

    def format_columns(self, outputs: OutputArrays) -> Columns:
        columns = _select_columns(
            outputs, "prediction", "confidence", *UNCERTAINTY_COLUMNS, "is_ood"
        )
        columns["prediction"] = self._labels.take(outputs["prediction"])
        columns.update(zip(self._probability_names, outputs["probabilities"].T, strict=True))
        if "in_set" in outputs:
            columns["prediction_set"] = self._format_label_sets(outputs["in_set"])
            columns["set_size"] = outputs["in_set"].sum(1)
        return columns

    def _format_label_sets(self, membership: np.ndarray) -> Any:
        """Return the labels of each row of the mask `membership` [N, K], joined by `|`."""
        # Each distinct set is formatted once. Its key is the row's packed bits, viewed as one scalar.
        packed = np.ascontiguousarray(np.packbits(membership, 1))
        byte_count = packed.shape[1]
        if byte_count != 1:
            packed = packed.view(f"V{byte_count}")
        _, first_indices, inverse = np.unique(packed[:, 0], return_index=True, return_inverse=True)

        label_names = [str(label) for label in self.classes]
        distinct_sets = []
        for mask in membership[first_indices].tolist():
            distinct_sets.append("|".join(itertools.compress(label_names, mask)))
        return self._create_label_array(distinct_sets).take(inverse)

    def measure_change(
        self, before: OutputArrays, after: OutputArrays
    ) -> tuple[dict[str, float], str]:
        agreement = self._compute_agreement(before, after)
        return {"agreement": agreement}, f"agreement with the unquantized model is {agreement:.2%}"

    def _compute_agreement(self, before: OutputArrays, after: OutputArrays) -> float:
        is_equal = before["prediction"] == after["prediction"]
        return float(is_equal.mean())

    def is_within_tolerance(self, before: OutputArrays, after: OutputArrays) -> bool:
        if "in_set" in before:
            # The rows have no labels, so coverage is estimated from the float model's probabilities.
            membership_loss = before["in_set"].astype(int) - after["in_set"]
            coverage_losses = (before["probabilities"] * membership_loss).sum(1)
            if coverage_losses.mean() > MAX_COVERAGE_LOSS:
                return False

        is_changed = before["prediction"] != after["prediction"]
        return bool(is_changed.mean() <= MAX_CHANGED_FRACTION)

    def encode_labels(self, outputs: OutputArrays) -> OutputArrays:
        # An ONNX output has one dtype, so classes of mixed types are exported as strings.
        labels = self.classes
        if outputs["prediction"].dtype == object:
            labels = [str(label) for label in self.classes]
        indices_by_label = {label: index for index, label in enumerate(labels)}
        indices = [indices_by_label[label] for label in outputs["prediction"].tolist()]
        return outputs | {"prediction": np.array(indices, int)}


class RegressionFormatter(OutputFormatter):
    """Formats the predicted mean, its variances and its interval."""

    def format_columns(self, outputs: OutputArrays) -> Columns:
        return _select_columns(outputs, "prediction", *VARIANCE_COLUMNS, "lower", "upper", "is_ood")

    def measure_change(
        self, before: OutputArrays, after: OutputArrays
    ) -> tuple[dict[str, float], str]:
        shift = _compute_mean_shift(before, after, "prediction")
        return {"shift": shift}, f"predictions move by {shift:.3f} standard deviations on average"

    def is_within_tolerance(self, before: OutputArrays, after: OutputArrays) -> bool:
        shifts = [_compute_mean_shift(before, after, "prediction")]
        # The interval of an OOD row is widened, and `is_ood` is compared separately.
        is_in_distribution = ~(before["is_ood"] | after["is_ood"])
        if is_in_distribution.any():
            for name in ("lower", "upper"):
                shifts.append(_compute_mean_shift(before, after, name, is_in_distribution))
        return max(shifts) <= MAX_PREDICTION_SHIFT


class MultilabelFormatter(ClassificationFormatter):
    """Formats a row's predicted labels joined by `|`, and each label's probability and uncertainties."""

    @property
    def prediction_labels(self) -> list[Any]:
        return []

    def format_columns(self, outputs: OutputArrays) -> Columns:
        # The base class expects one class index for each row, whose column is then replaced.
        placeholder_indices = np.zeros(len(outputs["is_ood"]), int)
        columns = super().format_columns(outputs | {"prediction": placeholder_indices})
        columns["prediction"] = self._format_label_sets(outputs["prediction"] == 1)

        for uncertainty_type in ("data", "knowledge"):
            uncertainties = outputs.get(f"label_{uncertainty_type}_uncertainty")
            if uncertainties is None:
                uncertainties = np.full_like(outputs["probabilities"], np.nan)
            for label, values in zip(self.classes, uncertainties.T, strict=True):
                columns[f"{uncertainty_type}_uncertainty_{label}"] = values
        return columns

    def _compute_agreement(self, before: OutputArrays, after: OutputArrays) -> float:
        is_equal = before["prediction"] == after["prediction"]
        return float(is_equal.all(1).mean())

    def is_within_tolerance(self, before: OutputArrays, after: OutputArrays) -> bool:
        if not super().is_within_tolerance(before, after):
            return False
        return self._compute_agreement(before, after) >= 1 - MAX_CHANGED_FRACTION

    def encode_labels(self, outputs: OutputArrays) -> OutputArrays:
        return outputs


class MultiTargetFormatter(RegressionFormatter):
    """Formats the regression columns of each target, with the target's name as their suffix, and one `is_ood`."""

    def format_columns(self, outputs: OutputArrays) -> Columns:
        columns = {}
        for target_index, target_name in enumerate(self.classes):
            target_outputs = _select_target(outputs, target_index)
            for name, values in super().format_columns(target_outputs).items():
                if name != "is_ood":
                    columns[f"{name}_{target_name}"] = values
        columns["is_ood"] = outputs["is_ood"]
        return columns


FORMATTER_BY_TASK: dict[str, type[OutputFormatter]] = {
    "classification": ClassificationFormatter,
    "regression": RegressionFormatter,
    "multilabel": MultilabelFormatter,
    "multi_regression": MultiTargetFormatter,
}


def _compute_mean_shift(
    before: OutputArrays,
    after: OutputArrays,
    output_name: str,
    row_mask: np.ndarray | None = None,
) -> float:
    """Return the mean absolute change of `output_name` over `row_mask`, in predicted standard deviations."""
    differences = np.abs(after[output_name] - before[output_name])
    shifts = differences / np.sqrt(before["total_variance"])
    if row_mask is not None:
        shifts = shifts[row_mask]
    return float(shifts.mean())


def _select_columns(outputs: OutputArrays, *names: str) -> Columns:
    """Return the `outputs` [N] with those `names`. One that the model does not have is filled with NaN."""
    columns = {}
    for name in names:
        if name in outputs:
            columns[name] = outputs[name]
        else:
            columns[name] = np.full(len(outputs["is_ood"]), np.nan)
    return columns


def _select_target(outputs: OutputArrays, target_index: int) -> OutputArrays:
    """Return `outputs` with each array [N, K] reduced to its column `target_index`."""
    target_outputs = dict(outputs)
    for name, values in outputs.items():
        if values.ndim == 2:
            target_outputs[name] = values[:, target_index]
    return target_outputs
