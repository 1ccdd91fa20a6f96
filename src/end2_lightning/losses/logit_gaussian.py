"""Distribution distillation in logit space, a baseline for the Dirichlet losses."""

import torch
from torch import Tensor
from torch.nn import functional

from end2_lightning.losses import categorical
from end2_lightning.losses.prediction import Prediction

# If every member predicts a class with probability 1, its variance is 0. This floor keeps the likelihood bounded.
MIN_VARIANCE = 1e-2


class LogitGaussianLoss(categorical.SoftTargetMethod):
    """Fits a diagonal Gaussian to the members' log probabilities by maximum likelihood (`model=logit_gaussian`).

    The network has 2K outputs: logits z and unconstrained variances s. With the mean μ* and the variance v* of the
    members' log probabilities:

        targets = [μ*, v*]                                 [N, 2K]
        μ = log_softmax(z),  v = softplus(s) + 0.01
        loss = likelihood_weight · mean_k ½ · (ln v_k + (v*_k + (μ*_k − μ_k)²) / v_k)

    As in the paper, `DistillationLoss` is added by default. The model predicts as an ensemble of samples from N(μ, v).

    Args:
        likelihood_weight: The weight of the likelihood relative to the distillation loss.
        soft_temperature: The temperature of the added `DistillationLoss`. 0 disables it.
        least_logit: The lower bound on a member's log probability. Far from the training data these reach the
            thousands, and would dominate the loss.
        draws: The number of samples per prediction. The noise is fixed, so predictions are deterministic.

    Reference:
        Fathullah, Xia and Gales (2023), "Logit-Based Ensemble Distribution Distillation for Robust Autoregressive
        Sequence Uncertainties".
    """

    family = "end2"

    def __init__(
        self,
        likelihood_weight: float = 1.0,
        soft_temperature: float = 1.0,
        least_logit: float = -12.0,
        draws: int = 64,
    ) -> None:
        super().__init__(soft_temperature)
        if draws < 2:
            raise ValueError(f"draws must be at least 2, got {draws}")
        self.likelihood_weight = likelihood_weight
        self.min_log_probability = least_logit
        self.draws = draws

    def output_size(self, classes: int) -> int:
        return 2 * classes

    def compute_moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Convert `outputs` [..., 2K] to the mean μ [..., K] and the variance v [..., K]."""
        logits, raw_variance = outputs.chunk(2, -1)
        mean = logits.log_softmax(-1)
        variance = functional.softplus(raw_variance) + MIN_VARIANCE
        return mean, variance

    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        log_probabilities = teacher.log_softmax(-1).clamp(min=self.min_log_probability)
        mean = log_probabilities.mean(1)
        variance = log_probabilities.var(1, correction=0)
        return self.append_soft_targets(torch.cat([mean, variance], -1), teacher)

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        mean, variance = self.compute_moments(outputs)
        targets, soft_loss = self.split_soft_loss(mean, targets)
        target_mean, target_variance = targets.chunk(2, -1)

        log_variance = variance.log()
        mean_squared_error = target_variance + (target_mean - mean).square()
        nll = 0.5 * (log_variance + mean_squared_error / variance)
        return self.likelihood_weight * nll.mean(-1) + soft_loss

    def predict(self, outputs: Tensor) -> Prediction:
        mean, variance = self.compute_moments(outputs)
        mean = mean.unsqueeze(-2)
        standard_deviation = variance.unsqueeze(-2).sqrt()
        noise = categorical.get_fixed_noise(mean, self.draws)
        sampled_logits = mean + standard_deviation * noise  # [..., draws, K]
        return categorical.predict_ensemble(sampled_logits)
