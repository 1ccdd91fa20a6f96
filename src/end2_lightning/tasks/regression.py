"""Regression with one target."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from end2_lightning.config import ExperimentConfig
from end2_lightning.losses import gaussian, regression
from end2_lightning.losses.method import Method
from end2_lightning.losses.prediction import Prediction
from end2_lightning.losses.regression import MIN_VARIANCE
from end2_lightning.tasks.base import Task, check_labels
from end2_lightning.utils.errors import UserError

# A non-negative target gets non-negative predictions if its mean is less than this many standard deviations above 0.
MAX_NON_NEGATIVE_Z_SCORE = 4
# At the highest uncertainty, the predicted mean of such a target is at least its training mean divided by this.
MIN_MEAN_DIVISOR = 4
# In `_estimate_log_offset`, the asymmetry is at least the targets' standard deviation divided by this.
MIN_ASYMMETRY_DIVISOR = 100
# The estimated offset is at least the targets' mean divided by this.
MIN_OFFSET_DIVISOR = 1e4


class RegressionTask(Task):
    """Each row has one numeric target. Labels are [N], and a member's outputs are a mean and a variance, [N, 2]."""

    name = "regression"
    member_losses = regression.SCORING_RULES
    ignored_keys = ("ensemble.label_smoothing", "model.label_smoothing")
    classes_hint = "A regression module has no classes. Omit that argument."
    penalty_scale = 0.1  # `beta_nll` is weighted by σ, which makes it several times smaller than a cross-entropy.

    @classmethod
    def check_config(cls, config: ExperimentConfig) -> None:
        super().check_config(config)
        decision = config.decision
        if config.calibration.by_class:
            raise UserError(
                "calibration.by_class=true is for classes, and the task is regression. Remove the key.",
                code="unsupported_setting",
            )
        if decision.miss_cost:
            raise UserError(
                "decision.miss_cost is for classes, and the task is regression. Remove the key.",
                code="unsupported_setting",
            )
        if isinstance(decision.tolerance, list):
            raise UserError(
                f"decision.tolerance={decision.tolerance} is a list, and the task has one target. Set it to a number.",
                code="unsupported_setting",
            )
        if decision.max_error and not decision.tolerance:
            raise UserError(
                "decision.max_error needs the largest absolute error that counts as correct. "
                "Add decision.tolerance, in the target's units.",
                code="missing_setting",
            )

    @classmethod
    def accepts_classes(cls, classes: Sequence[Any]) -> bool:
        return not classes

    @property
    def output_size(self) -> int:
        return 2

    def validate_labels(self, labels: Tensor) -> Tensor:
        check_labels(labels.isfinite(), labels, "finite targets")
        return labels

    def fit(self, read_labels: Callable[[], Tensor]) -> Self:
        labels = read_labels()
        if labels.min() == labels.max():
            raise UserError(
                f"The target is {labels[0]:g} in every training row. Choose a data.target that varies.",
                code="constant_target",
            )
        mean = float(labels.mean())
        standard_deviation = float(labels.std())
        offset = 0.0
        if labels.min() >= 0 and mean < MAX_NON_NEGATIVE_Z_SCORE * standard_deviation:
            offset = _estimate_log_offset(labels.numpy())
        return replace(self, shift=mean, scale=standard_deviation, offset=offset)

    def standardize_labels(self, labels: Tensor) -> Tensor:
        return (labels - self.shift) / self.scale

    def encode_labels(self, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        return self.standardize_labels(labels).unsqueeze(-1)

    def build_member_method(self, loss: str | None) -> Method:
        return regression.SupervisedRegressionLoss(loss)

    def convert_member_outputs(
        self, method: Method, outputs: Tensor, variance_scale: Tensor | float
    ) -> Tensor:
        prediction = method.predict(outputs)
        mean = prediction.mean[..., 0]
        variance = prediction.total * variance_scale
        return torch.stack([mean, variance], -1)

    def fit_variance_scale(self, prediction: Prediction, labels: Tensor) -> Tensor:
        z_scores = gaussian.compute_z_scores(prediction, labels)
        return z_scores.square().mean(-1)

    def predict_single(self, outputs: Tensor) -> Prediction:
        return gaussian.predict_single(outputs)

    def predict_ensemble(self, outputs: Tensor) -> Prediction:
        return gaussian.predict_ensemble(outputs)

    def restore_units(self, prediction: Prediction) -> Prediction:
        # ONNX would store a Python float as float32.
        shift = prediction.mean.new_tensor(self.shift)
        mean = prediction.mean * self.scale + shift
        if self.offset:
            # An uncertain non-negative quantity has a positive mean, which grows with its standard deviation.
            standard_deviation = prediction.total.sqrt().clamp(max=1)
            min_mean = shift / MIN_MEAN_DIVISOR * standard_deviation.unsqueeze(-1)
            mean = torch.maximum(mean, min_mean)
        rescaled = self.apply_temperature(prediction, self.scale**2)
        return self.with_offset(replace(rescaled, mean=mean))

    def with_offset(self, prediction: Prediction) -> Prediction:
        """Return `prediction`, which is in the original units, with its `offset` set if the target is non-negative."""
        if not self.offset:
            return prediction
        offset = torch.zeros_like(prediction.total) + self.offset
        return replace(prediction, offset=offset)

    def standardize_outputs(self, outputs: Tensor) -> Tensor:
        mean, variance = outputs.unbind(-1)
        mean = self.standardize_labels(mean)
        variance = (variance / self.scale**2).clamp(min=MIN_VARIANCE)
        return torch.stack([mean, variance], -1)

    def compute_nll(self, prediction: Prediction, labels: Tensor) -> Tensor:
        mean = prediction.mean[..., 0]
        if prediction.degrees is None:
            return gaussian.compute_gaussian_nll(mean, prediction.total, labels)
        return gaussian.compute_student_t_nll(mean, prediction.total, prediction.degrees, labels)

    def compute_sample_errors(self, prediction: Prediction, labels: Tensor) -> Tensor:
        return (prediction.mean[..., 0] - labels).square()

    def compute_primary_metric(self, mean_error: Tensor) -> Tensor:
        return mean_error.sqrt()

    def compute_fidelity(self, student: Prediction, teacher: Prediction) -> dict[str, Tensor]:
        teacher_mean = teacher.mean[..., 0]
        student_mean = student.mean[..., 0]
        divergence = gaussian.compute_gaussian_kl(
            teacher_mean, teacher.total, student_mean, student.total
        )
        return {"mean_kl": divergence}

    def apply_temperature(self, prediction: Prediction, temperature: Tensor | float) -> Prediction:
        """Multiply each variance of `prediction` by `temperature`."""
        variances = prediction.get_uncertainties()
        scaled_variances = {name: variance * temperature for name, variance in variances.items()}
        return replace(prediction, **scaled_variances)

    def get_point_prediction(self, prediction: Prediction) -> Tensor:
        return prediction.mean[:, 0]


def _estimate_log_offset(targets: np.ndarray) -> float:
    """Estimate the c for which ln(target + c) is approximately symmetric, from non-negative `targets` [N].

    It is near 0 for a log-normal target, and large for a symmetric one. It is rounded to two significant digits, so
    that a saved model reveals no training value.
    """
    # This solves (median + c)² = (lower + c) · (upper + c). The floor on the asymmetry keeps c finite.
    lower, median, upper = np.quantile(targets, [0.05, 0.5, 0.95])
    asymmetry = max(lower + upper - 2 * median, targets.std() / MIN_ASYMMETRY_DIVISOR)
    symmetric_offset = (median**2 - lower * upper) / asymmetry

    # Exact zeros need a larger offset, so that intervals can reach them.
    zero_fraction = (targets == 0).mean()
    positive_mean = targets[targets > 0].mean()
    zero_offset = np.sqrt(zero_fraction) * positive_mean / 2

    min_offset = targets.mean() / MIN_OFFSET_DIVISOR
    offset = max(symmetric_offset, zero_offset, min_offset)
    return float(f"{offset:.2g}")
