"""Categorical distributions: the uncertainty of one network or of an ensemble, and the losses of softmax networks."""

import math

import numpy as np
import torch
from torch import Tensor

from end2_lightning.losses.method import Method
from end2_lightning.losses.prediction import Prediction
from end2_lightning.utils.errors import create_invalid_choice_error

# The floor that keeps 0 · ln 0, and its gradient, at 0 instead of NaN.
MIN_LOG_PROBABILITY = -1e4
# A smaller mutual information is the rounding error of identical members, and must not rank the inputs.
MIN_MUTUAL_INFORMATION = 1e-14


def compute_entropy(log_probabilities: Tensor) -> Tensor:
    """Return H[p] = −Σ_k p_k ln p_k, [...], from `log_probabilities` [..., K]."""
    probabilities = log_probabilities.exp()
    finite_logs = log_probabilities.clamp(min=MIN_LOG_PROBABILITY)
    return -(probabilities * finite_logs).sum(-1)


def compute_categorical_kl(target: Tensor, log_probabilities: Tensor) -> Tensor:
    """Return KL(q ‖ p), [...], from the probabilities q in `target` [..., K] and `log_probabilities` ln p [..., K]."""
    terms = torch.xlogy(target, target) - target * log_probabilities
    return terms.sum(-1)


def predict_single(logits: Tensor) -> Prediction:
    """Return the prediction of one network from its `logits` [..., K]. It has only total uncertainty."""
    log_probabilities = logits.double().log_softmax(-1)
    return Prediction(
        mean=log_probabilities.exp(),
        total=compute_entropy(log_probabilities),
    )


def predict_ensemble(logits: Tensor) -> Prediction:
    """Return the prediction of an ensemble from its members' `logits` [..., M, K].

    With member probabilities p_m and their mean p̄:

        total = H[p̄]
        data = mean_m H[p_m]
        knowledge = total − data, the mutual information between the class and the member
    """
    member_count = logits.shape[-2]
    member_log_probabilities = logits.double().log_softmax(-1)
    log_mean = member_log_probabilities.logsumexp(-2) - math.log(member_count)

    total = compute_entropy(log_mean)
    mean_member_entropy = compute_entropy(member_log_probabilities).mean(-1)
    knowledge = total - mean_member_entropy
    knowledge = knowledge.masked_fill(knowledge < MIN_MUTUAL_INFORMATION, 0)
    return Prediction(
        mean=log_mean.exp(),
        total=total,
        data=total - knowledge,
        knowledge=knowledge,
    )


def compute_mean_probabilities(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """Return mean_m softmax(`logits` / `temperature`), [..., K], from the members' logits [..., M, K]."""
    scaled_logits = logits.double() / temperature
    return scaled_logits.softmax(-1).mean(-2)


def compute_smoothed_probabilities(
    logits: Tensor, smoothing: float, temperature: float = 1.0
) -> Tensor:
    """Return (1 − `smoothing`) · softmax(`logits` / `temperature`) + `smoothing` / K, in the shape of `logits`."""
    class_count = logits.shape[-1]
    scaled_logits = logits.double() / temperature
    probabilities = scaled_logits.softmax(-1)
    return (1 - smoothing) * probabilities + smoothing / class_count


def compute_reverse_mutual_information(probabilities: Tensor) -> Tensor:
    """Return mean_m KL(p̄ ‖ p_m), [...], from the members' strictly positive `probabilities` [..., M, K]."""
    mean_probabilities = probabilities.mean(-2)
    mean_log_probabilities = probabilities.log().mean(-2)
    return compute_categorical_kl(mean_probabilities, mean_log_probabilities)


def compute_cross_entropy(logits: Tensor, one_hot: Tensor) -> Tensor:
    """Return −Σ_k y_k ln p_k, [...], from `logits` [..., K] and the labels y in `one_hot` [..., K]."""
    log_probabilities = logits.log_softmax(-1)
    return -(one_hot * log_probabilities).sum(-1)


def compute_distillation_loss(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Return τ² · KL(`targets` ‖ softmax(`logits` / τ)), [...], for the `temperature` τ."""
    log_probabilities = (logits / temperature).log_softmax(-1)
    return temperature**2 * compute_categorical_kl(targets, log_probabilities)


def compute_brier_loss(logits: Tensor, one_hot: Tensor) -> Tensor:
    """Return mean_k (y_k − p_k)², [...], from `logits` [..., K] and the labels y in `one_hot` [..., K]."""
    errors = one_hot - logits.softmax(-1)
    return errors.square().mean(-1)


def get_fixed_noise(logits: Tensor, sample_count: int) -> Tensor:
    """Return standard normal samples that are the same on every call, so that predictions are deterministic.

    Args:
        logits: A tensor [..., K] that determines K, the dtype and the device.
        sample_count: The number of samples S. An odd number is rounded down.

    Returns:
        Antithetic samples [S, K]. Each column has mean 0 and variance 1 exactly.
    """
    generator = np.random.RandomState(0)
    class_count = logits.shape[-1]
    samples = generator.standard_normal((sample_count // 2, class_count))
    antithetic_samples = np.concatenate([samples, -samples])
    standard_deviations = np.sqrt(np.square(samples).mean(0))
    return logits.new_tensor(antithetic_samples / standard_deviations)


SCORING_RULES = {"nll": compute_cross_entropy, "brier": compute_brier_loss}


class SupervisedLoss(Method):
    """Trains one network on the labels with a proper scoring rule (`model=individual`, and every ensemble member).

    With one-hot labels y [..., K] and p = softmax(outputs) [..., K]:

        nll:   loss = −Σ_k y_k ln p_k
        brier: loss = mean_k (y_k − p_k)²

    Args:
        rule: "nll" or "brier". None selects "nll".

    Reference:
        Lakshminarayanan, Pritzel and Blundell (2017), "Simple and Scalable Predictive Uncertainty Estimation using
        Deep Ensembles".
    """

    family = "individual"
    uses_teacher = False
    uses_auxiliary = False
    supports_float32 = True

    def __init__(self, rule: str | None = None) -> None:
        if not rule:
            rule = "nll"
        if rule not in SCORING_RULES:
            raise create_invalid_choice_error("model.options.rule", rule, SCORING_RULES)
        self.rule = SCORING_RULES[rule]

    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        return teacher

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return self.rule(outputs, targets)

    def predict(self, outputs: Tensor) -> Prediction:
        return predict_single(outputs)


class MCDropoutLoss(SupervisedLoss):
    """Trains with `SupervisedLoss`, and predicts as an ensemble of dropout masks (`model=mc_dropout`).

    Reference:
        Gal and Ghahramani (2016), "Dropout as a Bayesian Approximation".
    """

    samples_dropout = True
    supports_float32 = True


class DistillationLoss(Method):
    """Ensemble distillation, EnD (`model=end`). The student learns the ensemble's mean, and only total uncertainty.

    With member logits φ [N, M, K], student logits z [..., K] and temperature τ:

        targets = mean_m softmax(φ_m / τ)                  [N, K]
        loss = τ² · KL(targets ‖ softmax(z / τ))

    Reference:
        Hinton, Vinyals and Dean (2015), "Distilling the Knowledge in a Neural Network".
    """

    uses_temperature = True
    supports_float32 = True
    supports_sampling = True

    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        return compute_mean_probabilities(teacher, temperature)

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return compute_distillation_loss(outputs, targets, temperature)

    def predict(self, outputs: Tensor) -> Prediction:
        return predict_single(outputs)


class SoftTargetMethod(Method):
    """The base class of losses that can add `DistillationLoss`, which teaches the ranking of the unlikely classes.

    A subclass calls `append_soft_targets` in `targets`, and `split_soft_loss` in `loss`.

    Args:
        soft_temperature: The temperature of the added loss. 0 disables it.
    """

    soft_temperature = 0.0  # The default for a subclass that does not call `__init__`.

    def __init__(self, soft_temperature: float) -> None:
        if soft_temperature < 0:
            raise ValueError(f"soft_temperature must be at least 0, got {soft_temperature}")
        self.soft_temperature = soft_temperature

    def append_soft_targets(self, targets: Tensor, teacher: Tensor) -> Tensor:
        """Append the soft targets [N, K] of the logits `teacher` [N, M, K] to `targets` [N, T], if they are enabled."""
        if not self.soft_temperature:
            return targets
        soft_targets = compute_mean_probabilities(teacher, self.soft_temperature)
        return torch.cat([targets, soft_targets], -1)

    def split_soft_loss(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | float]:
        """Remove the soft targets from `targets`, and compute their loss.

        Args:
            logits: The logits of the student's mean, [..., K].
            targets: The result of `append_soft_targets`.

        Returns:
            The subclass's targets [..., T], and the distillation loss [...], which is 0.0 if it is disabled.
        """
        if not self.soft_temperature:
            return targets, 0.0
        class_count = logits.shape[-1]
        main_targets = targets[..., :-class_count]
        soft_targets = targets[..., -class_count:]
        soft_loss = compute_distillation_loss(logits, soft_targets, self.soft_temperature)
        return main_targets, soft_loss
