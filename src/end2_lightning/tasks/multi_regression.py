"""Regression with L targets, any of which may be missing in a row."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from end2_lightning.config import ExperimentConfig
from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.multioutput import MultiOutputTask
from end2_lightning.tasks.regression import RegressionTask
from end2_lightning.utils.errors import UserError


class MultiRegressionTask(MultiOutputTask):
    """L regression tasks. Labels are [N, L], with NaN for a missing value.

    Each target is standardized separately, and has its own prediction interval. After standardization, all targets
    have equal weight.
    """

    base_task = RegressionTask()
    name = "multi_regression"
    member_losses = RegressionTask.member_losses
    ignored_keys = RegressionTask.ignored_keys
    penalty_scale = RegressionTask.penalty_scale

    @classmethod
    def check_config(cls, config: ExperimentConfig) -> None:
        # The rules are those of one target, except that `decision.tolerance` may list one value per target.
        tolerance = config.decision.tolerance
        if isinstance(tolerance, list):
            decision = replace(config.decision, tolerance=tolerance[0])
            config = replace(config, decision=decision)
        RegressionTask.check_config(config)

    def get_output_task(self, output_index: int) -> RegressionTask:
        if not self.target_scalings:
            return RegressionTask()
        shift, scale, offset = self.target_scalings[output_index]
        return RegressionTask(shift=shift, scale=scale, offset=offset)

    def unpack_prediction(self, prediction: Prediction) -> Prediction:
        variances = prediction.get_per_output_uncertainties()
        return Prediction(prediction.mean.unsqueeze(-1), degrees=prediction.degrees, **variances)

    def get_output_prediction(self, prediction: Prediction, output_index: int) -> Prediction:
        output_prediction = super().get_output_prediction(prediction, output_index)
        return self.get_output_task(output_index).with_offset(output_prediction)

    def _get_shifts(self, like: Tensor) -> Tensor:
        if not self.target_scalings:
            return like.new_zeros(1)
        return like.new_tensor([shift for shift, _, _ in self.target_scalings])

    def get_scales(self, like: Tensor) -> Tensor:
        """Return the targets' scales [L], or [1] before `fit`, with the dtype and the device of `like`."""
        if not self.target_scalings:
            return like.new_ones(1)
        return like.new_tensor([scale for _, scale, _ in self.target_scalings])

    def fit(self, read_labels: Callable[[], Tensor]) -> Self:
        target_scalings = []
        for name, values in zip(self.classes, read_labels().T, strict=True):
            known_values = values[~values.isnan()]
            if len(known_values.unique()) < 2:
                raise UserError(
                    f"The target {name!r} does not vary in the training rows. Remove it from data.target.",
                    code="constant_target",
                )
            task = self.base_task.fit(read_labels=known_values.clone)
            target_scalings.append([task.shift, task.scale, task.offset])
        return replace(self, target_scalings=target_scalings)

    def standardize_labels(self, labels: Tensor) -> Tensor:
        return (labels - self._get_shifts(labels)) / self.get_scales(labels)

    def encode_labels(self, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        return self.standardize_labels(labels)

    def fit_variance_scale(self, prediction: Prediction, labels: Tensor) -> Tensor:
        variances = prediction.get_per_output_uncertainties()["total"]
        squared_z_scores = (prediction.mean - labels).square() / variances
        return squared_z_scores.nanmean((-2, -1))

    def restore_units(self, prediction: Prediction) -> Prediction:
        """Convert the mean and the `each_*` variances of `prediction`. Their sums stay in standardized units."""
        restored_outputs = []
        for output_index in range(len(self.classes)):
            standardized = super().get_output_prediction(prediction, output_index)
            restored_outputs.append(self.get_output_task(output_index).restore_units(standardized))

        variances = {}
        for name in prediction.get_per_output_uncertainties():
            columns = [getattr(output, name) for output in restored_outputs]
            variances[f"each_{name}"] = torch.stack(columns, -1)
        mean = torch.cat([output.mean for output in restored_outputs], -1)
        return replace(prediction, mean=mean, **variances)

    def compute_sample_errors(self, prediction: Prediction, labels: Tensor) -> Tensor:
        """Return standardized squared errors [N] whose mean weights all targets equally, even the rarely known ones."""
        errors = (prediction.mean - labels) / self.get_scales(labels)
        squared_errors = errors.square()
        is_known = ~labels.isnan()
        known_fractions = is_known.to(errors.dtype).mean(-2, keepdim=True)
        weighted_errors = squared_errors / known_fractions
        return weighted_errors.nansum(-1) / known_fractions.count_nonzero(-1)

    def compute_primary_metric(self, mean_error: Tensor) -> Tensor:
        return mean_error.sqrt()

    def compute_fidelity(self, student: Prediction, teacher: Prediction) -> dict[str, Tensor]:
        student = self.unpack_prediction(student)
        teacher = self.unpack_prediction(teacher)
        target_fidelity = self.base_task.compute_fidelity(student, teacher)
        return {"mean_kl": target_fidelity["mean_kl"].sum(-1)}

    def apply_temperature(self, prediction: Prediction, temperature: Tensor | float) -> Prediction:
        target_temperature = temperature
        if isinstance(temperature, Tensor):
            target_temperature = temperature.unsqueeze(-1)
        variances = {}
        for name, values in prediction.get_per_output_uncertainties().items():
            variances[f"each_{name}"] = values * target_temperature
        scaled = self.base_task.apply_temperature(prediction, temperature)
        return replace(scaled, **variances)

    def get_point_prediction(self, prediction: Prediction) -> Tensor:
        return prediction.mean
