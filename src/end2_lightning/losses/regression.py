"""The losses for regression. Targets are standardized, and each member's outputs are a mean μ_m and a variance σ_m²."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from end2_lightning.losses import gaussian
from end2_lightning.losses.dirichlet import soft_clamp
from end2_lightning.losses.method import Method
from end2_lightning.losses.prediction import Prediction
from end2_lightning.utils.errors import create_invalid_choice_error

MIN_VARIANCE = 1e-6
# The first is the default.
SCORING_RULES = ("beta_nll", "nll", "mse")


class GaussianMethod(Method):
    """The base class of methods whose two outputs are a mean μ and, through a softplus, a variance σ²."""

    task = "regression"

    def output_size(self, classes: int) -> int:
        return 2

    def predict(self, outputs: Tensor) -> Prediction:
        mean = outputs[..., :1]
        variance = functional.softplus(outputs[..., 1]) + MIN_VARIANCE
        return Prediction(mean=mean, total=variance)


class SupervisedRegressionLoss(GaussianMethod):
    """Trains one network on the targets y [..., 1] (`model=individual`, and every ensemble member).

        nll:      loss = ½ · (ln 2πσ² + (y − μ)² / σ²)
        beta_nll: loss = stop_gradient(σ) · nll
        mse:      loss = (y − μ)², and the predicted variance is `MIN_VARIANCE`

    Plain NLL underfits the rows to which it assigns a high variance. The weight σ counteracts that.

    Args:
        rule: "beta_nll", "nll" or "mse". None selects "beta_nll".

    Reference:
        Seitzer et al. (2022), "On the Pitfalls of Heteroscedastic Uncertainty Estimation with Probabilistic Neural
        Networks".
    """

    family = "individual"
    uses_teacher = False
    uses_auxiliary = False

    def __init__(self, rule: str | None = None) -> None:
        if not rule:
            rule = SCORING_RULES[0]
        if rule not in SCORING_RULES:
            raise create_invalid_choice_error("model.options.rule", rule, SCORING_RULES)
        self.rule = rule

    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        return teacher

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        if self.rule == "mse":
            errors = outputs[..., 0] - targets[..., 0]
            return errors.square()
        variance = self.predict(outputs).total
        nll = gaussian.compute_gaussian_nll(outputs[..., 0], variance, targets[..., 0])
        if self.rule == "beta_nll":
            return nll * variance.detach().sqrt()
        return nll

    def predict(self, outputs: Tensor) -> Prediction:
        if self.rule != "mse":
            return super().predict(outputs)
        mean = outputs[..., :1]
        variance = torch.full_like(outputs[..., 0], MIN_VARIANCE)
        return Prediction(mean=mean, total=variance)


class MCDropoutRegressionLoss(SupervisedRegressionLoss):
    """Trains with `SupervisedRegressionLoss`, and predicts as an ensemble of dropout masks (`model=mc_dropout`).

    Reference:
        Gal and Ghahramani (2016), "Dropout as a Bayesian Approximation".
    """

    samples_dropout = True


class GaussianDistillationLoss(GaussianMethod):
    """Ensemble distillation for regression (`model=end`). The student learns only the total variance.

    With the mean μ* and the variance v* of the members' mixture:

        targets = [μ*, v*]                                 [N, 2]
        loss = KL(N(μ*, v*) ‖ N(μ, σ²))

    Reference:
        Malinin et al. (2020), "Regression Prior Networks".
    """

    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        ensemble = gaussian.predict_ensemble(teacher)
        return torch.stack([ensemble.mean[..., 0], ensemble.total], -1)

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        target_mean, target_variance = targets.unbind(-1)
        mean = outputs[..., 0]
        variance = self.predict(outputs).total
        return gaussian.compute_gaussian_kl(target_mean, target_variance, mean, variance)


class NormalGammaNLLLoss(Method):
    """EnD² for regression (`model=end2`): the Normal-Gamma likelihood of the members' means and precisions.

    The network's three outputs are m, −ln(νL) and ln κ. With member precisions Λ_m = 1 / σ_m² and ν = κ + 3:

        Λ ~ Gamma(shape ν/2, rate 1/(2L)),  μ | Λ ~ N(m, 1/(κΛ))
        targets = [mean Λ_m, mean ln Λ_m, the Λ-weighted mean of μ_m, the Λ-weighted variance of μ_m]      [N, 4]
        loss = −mean_m ln p(μ_m, Λ_m)

    The prediction is a Student-t with ν degrees of freedom. Its data variance is 1 / (L · (ν − 2)), and its knowledge
    variance is the data variance divided by κ.

    Reference:
        Malinin et al. (2020), "Regression Prior Networks".
    """

    task = "regression"
    family = "end2"

    def output_size(self, classes: int) -> int:
        return 3

    def compute_parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Convert `outputs` [..., 3] to the mean m, the expected precision νL, and κ, each [...]."""
        mean = outputs[..., 0]
        expected_precision = torch.exp(-soft_clamp(outputs[..., 1]))
        kappa = torch.exp(soft_clamp(outputs[..., 2]))
        return mean, expected_precision, kappa

    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        means = teacher[..., 0]
        precisions = 1 / teacher[..., 1]
        weights = precisions / precisions.sum(-1, keepdim=True)
        weighted_mean = (weights * means).sum(-1)
        deviations = means - weighted_mean.unsqueeze(-1)
        weighted_variance = (weights * deviations.square()).sum(-1)

        mean_precision = precisions.mean(-1)
        mean_log_precision = precisions.log().mean(-1)
        return torch.stack(
            [mean_precision, mean_log_precision, weighted_mean, weighted_variance], -1
        )

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        mean, expected_precision, kappa = self.compute_parameters(outputs)
        mean_precision, mean_log_precision, weighted_mean, weighted_variance = targets.unbind(-1)

        shape = (kappa + 3) / 2
        rate = shape / expected_precision
        gamma_log_constant = shape * rate.log() - torch.lgamma(shape)
        gamma_log_likelihood = (
            gamma_log_constant + (shape - 1) * mean_log_precision - rate * mean_precision
        )

        normal_precision = kappa * mean_precision
        mean_squared_error = weighted_variance + (weighted_mean - mean).square()
        quadratic_term = normal_precision * mean_squared_error
        normal_log_constant = torch.log(kappa / (2 * math.pi))
        normal_log_likelihood = 0.5 * (normal_log_constant + mean_log_precision - quadratic_term)
        return -gamma_log_likelihood - normal_log_likelihood

    def predict(self, outputs: Tensor) -> Prediction:
        mean, expected_precision, kappa = self.compute_parameters(outputs)
        data = (kappa + 3) / (kappa + 1) / expected_precision
        return Prediction(
            mean=mean.unsqueeze(-1),
            total=data + data / kappa,
            data=data,
            knowledge=data / kappa,
            degrees=kappa + 3,
        )


class GaussianMomentMatchingLoss(Method):
    """The default regression loss (`model=end2_matched`): matches the ensemble's mean and both of its variances.

    The network's three outputs are the mean μ, ln(data variance) and ln(knowledge variance). With the total variance v,
    s = √(knowledge variance / v), and the ensemble's values marked by *:

        targets = [μ*, v*, s*]                             [N, 3]
        loss = (μ − μ*)² / (2v*) + ¼ · ln²(v / v*) + knowledge_weight · (s − s*)²

    Args:
        knowledge_weight: The weight of the last term.
    """

    task = "regression"
    family = "end2"

    def __init__(self, knowledge_weight: float = 4.0) -> None:
        self.knowledge_weight = knowledge_weight

    def output_size(self, classes: int) -> int:
        return 3

    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        ensemble = gaussian.predict_ensemble(teacher)
        return torch.stack(_compute_matched_moments(ensemble), -1)

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        mean, variance, sqrt_fraction = _compute_matched_moments(self.predict(outputs))
        target_mean, target_variance, target_sqrt_fraction = targets.unbind(-1)
        mean_loss = (mean - target_mean).square() / (2 * target_variance)
        variance_loss = torch.log(variance / target_variance).square() / 4
        knowledge_loss = (sqrt_fraction - target_sqrt_fraction).square()
        return mean_loss + variance_loss + self.knowledge_weight * knowledge_loss

    def predict(self, outputs: Tensor) -> Prediction:
        data = soft_clamp(outputs[..., 1]).exp()
        knowledge = soft_clamp(outputs[..., 2]).exp()
        return Prediction(
            mean=outputs[..., :1],
            total=data + knowledge,
            data=data,
            knowledge=knowledge,
        )


def _compute_matched_moments(prediction: Prediction) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, the total variance and √(knowledge variance / total variance), each [...]."""
    mean = prediction.mean[..., 0]
    knowledge_fraction = prediction.get_knowledge_or_total() / prediction.total
    return mean, prediction.total, knowledge_fraction.sqrt()
