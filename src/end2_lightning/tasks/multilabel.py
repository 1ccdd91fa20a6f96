"""Multilabel classification: each row has any subset of L labels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from end2_lightning.config import ExperimentConfig
from end2_lightning.losses.multioutput import pack_predictions
from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.multioutput import MultiOutputTask, mask_unknown
from end2_lightning.utils.errors import UserError, find_closest_match
from end2_lightning.utils.label_names import normalize_label


@dataclass(frozen=True)
class MultilabelTask(MultiOutputTask):
    """L binary classification tasks. A row counts as an error if any of its labels is wrong.

    Labels [N, L] are 0 or 1. If any is unknown, they are float64, with NaN for the unknown ones.

    Attributes:
        separators: The value of `data.label_separator`.
        blank_label: The value of `data.blank_label`. It is inferred from the training file if it is not set.
    """

    separators: tuple[str, ...] = ()
    blank_label: str | None = None

    base_task = ClassificationTask([0, 1])
    name = "multilabel"
    member_losses = ClassificationTask.member_losses

    @classmethod
    def check_config(cls, config: ExperimentConfig) -> None:
        ClassificationTask.check_config(config)

    def get_output_task(self, output_index: int) -> Task:
        miss_costs = []
        if self.miss_costs:
            miss_costs = [1.0, self.miss_costs[output_index]]
        return replace(self.base_task, miss_costs=miss_costs)

    def unpack_prediction(self, prediction: Prediction) -> Prediction:
        probabilities = torch.stack([1 - prediction.mean, prediction.mean], -1)  # [..., L, 2]
        return Prediction(probabilities, **prediction.get_per_output_uncertainties())

    def fill_unknown(self, labels: Tensor) -> Tensor:
        return labels.nan_to_num(0).long()

    def with_miss_costs(self, miss_cost: Mapping[str, float], labels: Tensor) -> Self:
        label_names = [normalize_label(name) for name in self.classes]
        costs_by_name = {}
        for name, cost in miss_cost.items():
            normalized_name = normalize_label(name)
            if normalized_name not in label_names:
                suggestion = find_closest_match(name, label_names)
                raise UserError(
                    f"decision.miss_cost names {name!r}, which is not a label. Did you mean {suggestion}?",
                    code="unknown_class",
                )
            costs_by_name[normalized_name] = cost

        miss_costs = []
        if costs_by_name:
            miss_costs = [float(costs_by_name.get(name, 1)) for name in label_names]
        return replace(self, miss_costs=miss_costs)

    def encode_labels(self, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        # Applying the full `smoothing` to each label would inflate the positive rate of a rare label.
        smoothing_per_label = smoothing / len(self.classes)
        filled_labels = self.fill_unknown(labels)
        one_hot = self.base_task.encode_labels(filled_labels, smoothing_per_label)  # [N, L, 2]
        is_unknown = labels.isnan().unsqueeze(-1)
        return one_hot.masked_fill(is_unknown, torch.nan).flatten(1)

    def compute_sample_errors(self, prediction: Prediction, labels: Tensor) -> Tensor:
        """Return the probability [N] that `prediction` has any wrong label in each row of `labels` [N, L].

        An unknown label counts as wrong at its error rate in the other rows. If it is unknown in every row, it counts
        as wrong at the rate that the model predicts.
        """
        is_wrong = (prediction.mean > 0.5) != labels
        errors = mask_unknown(is_wrong, labels)
        observed_error_rates = errors.nanmean(-2, keepdim=True)
        errors = torch.where(errors.isnan(), observed_error_rates, errors)
        predicted_error_rates = 0.5 - (prediction.mean - 0.5).abs()
        errors = torch.where(errors.isnan(), predicted_error_rates, errors)
        return 1 - (1 - errors).prod(-1)

    def compute_fidelity(self, student: Prediction, teacher: Prediction) -> dict[str, Tensor]:
        student = self.unpack_prediction(student)
        teacher = self.unpack_prediction(teacher)
        label_fidelity = self.base_task.compute_fidelity(student, teacher)
        return {
            "agreement": label_fidelity["agreement"].amin(-1),
            "mean_kl": label_fidelity["mean_kl"].sum(-1),
        }

    def apply_temperature(self, prediction: Prediction, temperature: Tensor | float) -> Prediction:
        if isinstance(temperature, float) and temperature == 1:
            return prediction
        unpacked = self.unpack_prediction(prediction)
        label_temperature = torch.as_tensor(temperature).unsqueeze(-1)
        return pack_predictions(self.base_task.apply_temperature(unpacked, label_temperature))

    def get_point_prediction(self, prediction: Prediction) -> Tensor:
        """Return 1 for each label [N, L] whose expected cost is higher if it is omitted than if it is predicted."""
        probabilities = prediction.mean
        false_negative_costs = probabilities
        if self.miss_costs:
            false_negative_costs = probabilities * probabilities.new_tensor(self.miss_costs)
        false_positive_costs = 1 - probabilities
        return (false_negative_costs > false_positive_costs).long()
