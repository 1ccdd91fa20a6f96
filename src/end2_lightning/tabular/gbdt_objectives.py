"""The LightGBM objectives of each task, and the conversion of raw scores to an ensemble member's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from end2_lightning.losses.regression import MIN_VARIANCE
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.multioutput import MultiOutputTask
from end2_lightning.tasks.regression import RegressionTask
from end2_lightning.utils.errors import UserError

if TYPE_CHECKING:
    from lightgbm import Booster

#: Squared errors are noisy targets, so the trees that learn the variance are small.
VARIANCE_TREE_LEAVES = 8


class BoosterTrainer(Protocol):
    """Trains one LightGBM model on `targets` [N], with LightGBM's `options`."""

    def __call__(self, targets: np.ndarray, /, **options: Any) -> Booster: ...


class BoostingObjective[Calibration](Protocol):
    """Trains the boosters of one ensemble member. The boosters' names and the calibration are cached."""

    def train_boosters(
        self,
        train_booster: BoosterTrainer,
        features: np.ndarray,
        labels: np.ndarray,
        train_indices: np.ndarray,
        validation_indices: np.ndarray,
    ) -> tuple[dict[str, Booster], Calibration]:
        """Train one member.

        Args:
            train_booster: Trains on `train_indices`, and stops early on `validation_indices`.
            features: The inputs [N, F].
            labels: The labels, [N] or [N, L].
            train_indices: The rows that the boosters are fitted to.
            validation_indices: The rows that calibrate the member.

        Returns:
            The boosters by name, and the member's calibration.
        """

    def convert_scores(self, raw_scores: Mapping[str, Tensor], calibration: Calibration) -> Tensor:
        """Convert the boosters' `raw_scores`, by name, to the member's outputs [N, K]."""


def create_boosting_objective(task: Task) -> BoostingObjective[Any]:
    """Return the boosting objective of `task`."""
    match task:
        case ClassificationTask():
            return ClassificationObjective(task.output_size)
        case RegressionTask():
            return RegressionObjective()
        case MultiOutputTask():
            return MultiOutputObjective(create_boosting_objective(task.base_task), task.classes)
    raise TypeError(f"{type(task).__name__} has no BoostingObjective.")


@dataclass(frozen=True)
class ClassificationObjective:
    """One booster, whose raw scores are logits."""

    class_count: int

    def train_boosters(
        self,
        train_booster: BoosterTrainer,
        features: np.ndarray,
        labels: np.ndarray,
        train_indices: np.ndarray,
        validation_indices: np.ndarray,
    ) -> tuple[dict[str, Booster], float]:
        if self.class_count == 2:
            booster = train_booster(labels, objective="binary")
        else:
            booster = train_booster(labels, objective="multiclass", num_class=self.class_count)
        return {"trees": booster}, 1.0

    def convert_scores(self, raw_scores: Mapping[str, Tensor], calibration: float) -> Tensor:
        logits = raw_scores["trees"]
        if logits.ndim == 1:
            # A binary booster returns only the logit of class 1, relative to class 0.
            return torch.stack([torch.zeros_like(logits), logits], 1)
        return logits


class RegressionObjective:
    """One booster for the mean, and a smaller one that learns the variance from the first one's squared errors."""

    def train_boosters(
        self,
        train_booster: BoosterTrainer,
        features: np.ndarray,
        labels: np.ndarray,
        train_indices: np.ndarray,
        validation_indices: np.ndarray,
    ) -> tuple[dict[str, Booster], float]:
        mean_booster = train_booster(labels, objective="l2")
        residuals = labels - mean_booster.predict(features)
        squared_errors = np.square(residuals) + MIN_VARIANCE
        # Training errors are too small, so they are rescaled to the mean of the validation errors.
        validation_error = squared_errors[validation_indices].mean()
        train_error = squared_errors[train_indices].mean()
        squared_errors[train_indices] *= validation_error / train_error

        variance_booster = train_booster(
            squared_errors, objective="gamma", num_leaves=VARIANCE_TREE_LEAVES, extra_trees=True
        )
        validation_variances = variance_booster.predict(features[validation_indices])
        variance_ratios = squared_errors[validation_indices] / validation_variances
        calibration = float(variance_ratios.mean())
        return {"trees": mean_booster, "variance": variance_booster}, calibration

    def convert_scores(self, raw_scores: Mapping[str, Tensor], calibration: float) -> Tensor:
        variances = raw_scores["variance"].exp() * calibration
        variances = variances.clamp(min=MIN_VARIANCE)
        return torch.stack([raw_scores["trees"], variances], 1)


@dataclass(frozen=True)
class MultiOutputObjective:
    """Separate boosters for each output, named `<output index>/<name>`, trained on the rows with its label."""

    output_objective: BoostingObjective[float]
    output_names: Sequence[object]

    def train_boosters(
        self,
        train_booster: BoosterTrainer,
        features: np.ndarray,
        labels: np.ndarray,
        train_indices: np.ndarray,
        validation_indices: np.ndarray,
    ) -> tuple[dict[str, Booster], list[float]]:
        boosters = {}
        calibrations = []
        for index, output_labels in enumerate(labels.T):
            has_label = ~np.isnan(output_labels)
            labeled_train_indices = train_indices[has_label[train_indices]]
            labeled_validation_indices = validation_indices[has_label[validation_indices]]
            if not len(labeled_train_indices) or not len(labeled_validation_indices):
                raise UserError(
                    f"Too few rows have {self.output_names[index]!r} for trees. Add teacher=networks.",
                    code="too_few_rows",
                )
            output_boosters, calibration = self.output_objective.train_boosters(
                train_booster,
                features,
                output_labels,
                labeled_train_indices,
                labeled_validation_indices,
            )
            for name, booster in output_boosters.items():
                boosters[f"{index}/{name}"] = booster
            calibrations.append(calibration)
        return boosters, calibrations

    def convert_scores(self, raw_scores: Mapping[str, Tensor], calibration: list[float]) -> Tensor:
        outputs = []
        for index in range(len(self.output_names)):
            prefix = f"{index}/"
            output_scores = {}
            for name, scores in raw_scores.items():
                if name.startswith(prefix):
                    output_scores[name.removeprefix(prefix)] = scores
            outputs.append(self.output_objective.convert_scores(output_scores, calibration[index]))
        return torch.cat(outputs, 1)
