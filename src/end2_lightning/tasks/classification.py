"""Single-label classification."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from end2_lightning.config import ExperimentConfig
from end2_lightning.losses import categorical
from end2_lightning.losses.method import Method
from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.base import Task, check_labels
from end2_lightning.utils.chunks import compute_chunk_size
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.label_names import format_label, normalize_label

# Class 0 is the positive class of a binary task if it has less than this fraction of the rows.
RARE_CLASS_FRACTION = 0.4


@dataclass(frozen=True)
class ClassificationTask(Task):
    """Each row has one of K classes. Labels [N] are indices into `classes`, and a member's outputs are logits [N, K].

    Attributes:
        is_case_sensitive: Whether labels that differ only in letter case or whitespace are different classes.
    """

    is_case_sensitive: bool = False

    name = "classification"
    member_losses = ("nll", "brier")
    classes_hint = "Pass the number of classes or their names, or task='regression'."

    @classmethod
    def check_config(cls, config: ExperimentConfig) -> None:
        super().check_config(config)
        if config.calibration.by_class and not config.calibration.coverage:
            raise UserError(
                "calibration.by_class=true needs a coverage. Add calibration.coverage=0.9, or another fraction.",
                code="missing_setting",
            )
        if config.decision.tolerance:
            raise UserError(
                "decision.tolerance is for regression, and the task is classification. Remove the key.",
                code="unsupported_setting",
            )

    @classmethod
    def accepts_classes(cls, classes: Sequence[Any]) -> bool:
        return len(classes) >= 2 and len(set(classes)) == len(classes)

    @property
    def output_size(self) -> int:
        return len(self.classes)

    def validate_labels(self, labels: Tensor) -> Tensor:
        is_in_range = (labels >= 0) & (labels < self.output_size)
        is_integer = labels % 1 == 0
        expected = f"class indices from 0 to {self.output_size - 1}"
        check_labels(is_in_range & is_integer, labels, expected)
        return labels.long()

    def with_miss_costs(self, miss_cost: Mapping[str, float], labels: Tensor) -> Self:
        """Return a copy with the costs in `miss_cost`, which default to 1, and a positive class.

        The positive class is the one with the highest cost. If all costs are equal, it is class 0 if that is rare in
        `labels` [N], and otherwise class 1.
        """
        costs = []
        if miss_cost:
            costs = [1.0] * self.output_size
        for name, cost in miss_cost.items():
            costs[self._find_class_index(name)] = cost

        if len(set(costs)) > 1:
            positive_class = int(np.argmax(costs))
        else:
            first_class_fraction = (labels == 0).double().mean()
            positive_class = 1 if first_class_fraction >= RARE_CLASS_FRACTION else 0
        return replace(self, miss_costs=costs, positive_class=positive_class)

    def _find_class_index(self, name: str) -> int:
        """Return the index of the only class that matches `name`: exactly, or else ignoring case and whitespace."""
        # Removing ".0" lets the name "1" match the class 1.0.
        for to_key in (format_label, normalize_label):
            class_keys = [to_key(label).removesuffix(".0") for label in self.classes]
            key = to_key(name).removesuffix(".0")
            if class_keys.count(key) == 1:
                return class_keys.index(key)
        raise UserError(
            f"decision.miss_cost names {name!r}, which is not a class. Use one of {self.classes!s:.200}.",
            code="unknown_class",
        )

    def encode_labels(self, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        floor = smoothing / self.output_size
        encoded = labels.new_full((*labels.shape, self.output_size), floor, dtype=torch.float64)
        return encoded.scatter_(-1, labels.unsqueeze(-1), 1 - smoothing + floor)

    def build_member_method(self, loss: str | None) -> Method:
        return categorical.SupervisedLoss(loss)

    def convert_member_outputs(
        self, method: Method, outputs: Tensor, variance_scale: Tensor | float
    ) -> Tensor:
        return outputs

    def predict_single(self, outputs: Tensor) -> Prediction:
        return categorical.predict_single(outputs)

    def predict_ensemble(self, outputs: Tensor) -> Prediction:
        return categorical.predict_ensemble(outputs)

    def compute_nll(self, prediction: Prediction, labels: Tensor) -> Tensor:
        label_probabilities = prediction.mean.gather(-1, labels.unsqueeze(-1)).squeeze(-1)
        return -_compute_finite_log(label_probabilities)

    def compute_sample_errors(self, prediction: Prediction, labels: Tensor) -> Tensor:
        is_wrong = prediction.mean.argmax(-1) != labels
        return is_wrong.double()

    def compute_fidelity(self, student: Prediction, teacher: Prediction) -> dict[str, Tensor]:
        is_same_class = student.mean.argmax(-1) == teacher.mean.argmax(-1)
        chunk_size = compute_chunk_size(self.output_size)
        chunks = zip(teacher.mean.split(chunk_size), student.mean.split(chunk_size), strict=True)
        divergences = []
        for teacher_mean, student_mean in chunks:
            log_mean = _compute_finite_log(student_mean)
            divergences.append(categorical.compute_categorical_kl(teacher_mean, log_mean))
        return {"agreement": is_same_class.double(), "mean_kl": torch.cat(divergences)}

    def apply_temperature(self, prediction: Prediction, temperature: Tensor | float) -> Prediction:
        """Divide the log probabilities of `prediction` by `temperature`, and cap `knowledge` at the new `total`."""
        if isinstance(temperature, float) and temperature == 1:
            return prediction
        divisor = torch.as_tensor(temperature).to(prediction.mean).unsqueeze(-1)
        scaled = categorical.predict_single(_compute_finite_log(prediction.mean) / divisor)
        if prediction.knowledge is None:
            return scaled
        knowledge = torch.minimum(prediction.knowledge, scaled.total)
        return replace(scaled, data=scaled.total - knowledge, knowledge=knowledge)

    def get_point_prediction(self, prediction: Prediction) -> Tensor:
        """Return the class [N] with the lowest expected cost, which without `miss_costs` is the most probable one."""
        scores = prediction.mean
        if self.miss_costs:
            scores = scores * scores.new_tensor(self.miss_costs)
        return scores.argmax(-1)


def get_scored_classes(task: Task, labels: Tensor) -> Tensor:
    """Return the classes to average a metric over: the positive class of a binary `task`, or all those in `labels`."""
    if task.output_size == 2:
        return torch.tensor([task.positive_class])
    return labels.unique()


def _compute_finite_log(probabilities: Tensor) -> Tensor:
    """Return the logarithm of `probabilities`. It is finite even where one has underflowed to 0."""
    min_probability = torch.finfo(probabilities.dtype).tiny
    return probabilities.clamp(min=min_probability).log()
