"""The losses of networks that predict a Dirichlet: the three EnD² losses, and that of the Prior Network.

A Dirichlet has concentrations α [..., K], precision α₀ = Σ_k α_k and mean α / α₀. ψ is the digamma function. The terms
of these formulas cancel at large α₀, so they need float64. `MomentMatchingLoss` trains with a form that does not.
"""

import math

import torch
from torch import Tensor

from end2_lightning.losses import categorical, knowledge
from end2_lightning.losses.categorical import SoftTargetMethod, compute_entropy
from end2_lightning.losses.knowledge import KNOWLEDGE_FLOOR
from end2_lightning.losses.method import Method
from end2_lightning.losses.moments import MomentMethod
from end2_lightning.losses.prediction import Prediction

# Keeps the arguments of ln and lnΓ above 0.
EPSILON = 1e-8
# `soft_clamp` is the identity from minus to plus this value.
LINEAR_RANGE = 20.0
# A Dirichlet's mutual information is below (K − 1) / α₀. `MomentMatchingLoss` penalizes a precision that exceeds
# (K − 1) / (the target's mutual information) by more than this factor.
OVERSHOOT_FACTOR = 10.0


def soft_clamp(log_concentration: Tensor) -> Tensor:
    """Compress `log_concentration` logarithmically outside ±`LINEAR_RANGE`.

    Its exponential then stays finite. Unlike a hard clamp, this is strictly increasing, so the gradient is never 0.
    """
    clamped = log_concentration.clamp(-LINEAR_RANGE, LINEAR_RANGE)
    excess = log_concentration - clamped
    return clamped + torch.asinh(excess)


def compute_expected_entropy(alpha: Tensor) -> Tensor:
    """Return E[H[p]] = ψ(α₀ + 1) − Σ_k α_k ψ(α_k + 1) / α₀, [...], for the concentrations `alpha` [..., K]."""
    precision = alpha.sum(-1)
    precision_term = torch.digamma(precision + 1)
    class_terms = alpha * torch.digamma(alpha + 1)
    return precision_term - class_terms.sum(-1) / precision


def predict_dirichlet(log_alpha: Tensor) -> Prediction:
    """Return the prediction of the Dirichlet with log concentrations `log_alpha` [..., K]. It is differentiable.

    Total uncertainty is H[α / α₀], data uncertainty is E[H[p]], and knowledge uncertainty is their difference.
    """
    log_mean = log_alpha.log_softmax(-1)
    alpha = log_alpha.exp()
    total = compute_entropy(log_mean)
    mutual_information = total - compute_expected_entropy(alpha)
    mutual_information = mutual_information.clamp(min=0)
    return Prediction(
        mean=log_mean.exp(),
        total=total,
        data=total - mutual_information,
        knowledge=mutual_information,
        concentration=alpha,
    )


def compute_log_normalizer(alpha: Tensor, epsilon: float = 0.0) -> Tensor:
    """Return ln B(α) = Σ_k lnΓ(α_k + `epsilon`) − lnΓ(α₀ + `epsilon`), [...], for `alpha` [..., K]."""
    class_terms = torch.lgamma(alpha + epsilon).sum(-1)
    precision = alpha.sum(-1)
    return class_terms - torch.lgamma(precision + epsilon)


def compute_dirichlet_nll(alpha: Tensor, mean_log_probabilities: Tensor) -> Tensor:
    """Return the mean negative log likelihood of the members' probabilities p_m under Dir(α).

    Args:
        alpha: The concentrations [..., K].
        mean_log_probabilities: The sufficient statistic A = mean_m ln p_m, [..., K].

    Returns:
        ln B(α) − Σ_k (α_k − 1) · A_k, [...].
    """
    log_normalizer = compute_log_normalizer(alpha, EPSILON)
    class_terms = (alpha - 1) * mean_log_probabilities
    return log_normalizer - class_terms.sum(-1)


def compute_dirichlet_kl(alpha: Tensor, beta: Tensor) -> Tensor:
    """Return KL(Dir(α) ‖ Dir(β)), [...], for the concentrations `alpha` and `beta` [..., K].

    It is ln B(β) − ln B(α) + Σ_k (α_k − β_k) · (ψ(α_k) − ψ(α₀)).
    """
    class_digammas = torch.digamma(alpha)
    precision = alpha.sum(-1, keepdim=True)
    expected_log_probabilities = class_digammas - torch.digamma(precision)
    log_normalizer_ratio = compute_log_normalizer(beta) - compute_log_normalizer(alpha)
    class_terms = (alpha - beta) * expected_log_probabilities
    return log_normalizer_ratio + class_terms.sum(-1)


class DirichletMethod(Method):
    """The base class of methods whose K outputs are ln α. A subclass defines only `targets` and `loss`."""

    family = "end2"

    def log_concentration(self, outputs: Tensor) -> Tensor:
        """Convert `outputs` [..., O] to ln α [..., K]."""
        return soft_clamp(outputs)

    def predict(self, outputs: Tensor) -> Prediction:
        log_alpha = self.log_concentration(outputs.double())
        return predict_dirichlet(log_alpha)


class DirichletNLLLoss(SoftTargetMethod, DirichletMethod):
    """The original EnD² loss (`model=end2`): the negative log likelihood of the members' probabilities.

    With member logits φ [N, M, K], student outputs z [..., K] and temperature τ:

        p_m = (1 − smoothing) · softmax(φ_m / τ) + smoothing / K
        targets = A = mean_m ln p_m                        [N, K]
        α = exp(z / τ)
        loss = τ² · (Σ_k lnΓ(α_k) − lnΓ(α₀) − Σ_k (α_k − 1) · A_k)

    Args:
        smoothing: The weight of the uniform distribution in p_m, which keeps ln p_m finite.
        soft_temperature: The temperature of an added `DistillationLoss`. 0 disables it.

    Reference:
        Malinin, Mlodozeniec and Gales (2020), "Ensemble Distribution Distillation".
    """

    uses_temperature = True
    supports_sampling = True

    def __init__(self, smoothing: float = 1e-3, soft_temperature: float = 0.0) -> None:
        super().__init__(soft_temperature)
        self.smoothing = smoothing

    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        probabilities = categorical.compute_smoothed_probabilities(
            teacher, self.smoothing, temperature
        )
        log_probabilities = (probabilities + EPSILON).log()
        return self.append_soft_targets(log_probabilities.mean(-2), teacher)

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        mean_log_probabilities, soft_loss = self.split_soft_loss(outputs, targets)
        alpha = self.log_concentration(outputs / temperature).exp()
        nll = compute_dirichlet_nll(alpha, mean_log_probabilities)
        return temperature**2 * nll + soft_loss


class ProxyDirichletLoss(SoftTargetMethod, DirichletMethod):
    """EnD² for many classes (`model=end2_proxy`): the reverse KL to a Dirichlet that is fitted to the members.

    With smoothed member probabilities p_m [N, M, K], their mean p̄ and student outputs z [..., K]:

        β₀ = (K − 1) / (2 · mean_m KL(p̄ ‖ p_m))
        targets = β₀ · p̄                                   [N, K]
        loss = KL(Dir(exp(z) + 1) ‖ Dir(targets + 1)) / β₀

    Args:
        smoothing: The weight of the uniform distribution in p_m.
        max_precision: The upper bound on β₀, which is infinite for identical members.
        predict_with_offset: Whether `predict` uses α = exp(z) + 1, as training does, instead of α = exp(z). The
            offset flattens the mean where β₀ is small.
        soft_temperature: The temperature of an added `DistillationLoss`. 0 disables it.

    Reference:
        Ryabinin, Malinin and Gales (2021), "Scaling Ensemble Distribution Distillation to Many Classes with Proxy
        Targets".
    """

    def __init__(
        self,
        smoothing: float = 1e-3,
        max_precision: float = 1e4,
        predict_with_offset: bool = True,
        soft_temperature: float = 0.0,
    ) -> None:
        super().__init__(soft_temperature)
        self.smoothing = smoothing
        self.max_precision = max_precision
        self.predict_with_offset = predict_with_offset

    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        class_count = teacher.shape[-1]
        probabilities = categorical.compute_smoothed_probabilities(teacher, self.smoothing)
        probabilities = probabilities + EPSILON
        divergence = categorical.compute_reverse_mutual_information(probabilities).clamp(min=0)
        precision = (class_count - 1) / (2 * divergence)
        precision = precision.clamp(max=self.max_precision)
        beta = probabilities.mean(-2) * precision.unsqueeze(-1)
        return self.append_soft_targets(beta, teacher)

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        beta, soft_loss = self.split_soft_loss(outputs, targets)
        alpha = self.log_concentration(outputs).exp()
        divergence = compute_dirichlet_kl(alpha + 1, beta + 1)
        return divergence / beta.sum(-1) + soft_loss

    def predict(self, outputs: Tensor) -> Prediction:
        log_alpha = self.log_concentration(outputs.double())
        if self.predict_with_offset:
            log_alpha = log_alpha.exp().log1p()
        return predict_dirichlet(log_alpha)


class MomentMatchingLoss(MomentMethod, DirichletMethod):
    """The default EnD² loss (`model=end2_matched`): matches the ensemble's mean and its mutual information.

    An ensemble is not a Dirichlet, so the optimum of `DirichletNLLLoss` has neither of these. Total and data
    uncertainty follow from them. The network has K + 1 outputs: the logits z of the mean, and ln α₀. With the
    ensemble's mean p̄ and mutual information I*, and the student's mutual information I:

        targets = [√I*, p̄]                                 [N, 1 + K]
        α = α₀ · softmax(z)
        overshoot = max(0, ln α₀ − ln(10 · (K − 1) / I*))
        loss = KL(p̄ ‖ softmax(z)) + knowledge_weight · ((√I − √I*)² + I* · overshoot)

    The gradient of (√I − √I*)² vanishes as α₀ grows. Without the overshoot term, a student with no knowledge
    uncertainty could not recover. docs/methods.md compares this loss with the published ones.

    With a sampled teacher, I* is a jackknife estimate, the Poisson loss replaces (√I − √I*)², and the bound on α₀
    is a constant, so that the gradient is linear in I*.

    Args:
        knowledge_weight: The weight of the mutual information's terms.
        soft_temperature: The temperature of an added `DistillationLoss`. 0 disables it.

    >>> method = MomentMatchingLoss()
    >>> targets = method.targets(torch.randn(8, 5, 3).double(), temperature=1.0)  # 8 rows, 5 members, 3 classes
    >>> method.loss(torch.randn(8, 3 + 1).double(), targets, temperature=1.0).shape
    torch.Size([8])
    """

    supports_float32 = True
    supports_sampling = True

    def __init__(self, knowledge_weight: float = 4.0, soft_temperature: float = 0.0) -> None:
        super().__init__(soft_temperature)
        self.knowledge_weight = knowledge_weight

    def log_concentration(self, outputs: Tensor) -> Tensor:
        log_mean = outputs[..., :-1].log_softmax(-1)
        log_precision = soft_clamp(outputs[..., -1:])
        return log_mean + log_precision

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        mean_loss, predicted_knowledge = self._compute_shared_terms(outputs, targets)
        target_sqrt_knowledge = targets[..., 0]
        target_knowledge = target_sqrt_knowledge.square()
        knowledge_error = predicted_knowledge.sqrt() - target_sqrt_knowledge
        overshoot = _compute_overshoot(outputs, target_knowledge.log())
        knowledge_loss = knowledge_error.square() + target_knowledge * overshoot
        return mean_loss + self.knowledge_weight * knowledge_loss

    def sampled_loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        mean_loss, predicted_knowledge = self._compute_shared_terms(outputs, targets)
        target_knowledge = targets[..., 0]
        knowledge_loss = knowledge.compute_poisson_loss(predicted_knowledge, target_knowledge)
        overshoot = _compute_overshoot(outputs, math.log(OVERSHOOT_FACTOR * KNOWLEDGE_FLOOR))
        return mean_loss + self.knowledge_weight * (knowledge_loss + target_knowledge * overshoot)

    def _compute_shared_terms(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss [...] of the mean, and the student's mutual information plus `KNOWLEDGE_FLOOR` [...]."""
        logits = outputs[..., :-1]
        log_mean = logits.log_softmax(-1)
        mean_loss = self.compute_mean_loss(logits, targets)
        log_precision = soft_clamp(outputs[..., -1])
        predicted_knowledge = knowledge.compute_dirichlet_knowledge(log_mean, log_precision)
        return mean_loss, predicted_knowledge + KNOWLEDGE_FLOOR


def _compute_overshoot(outputs: Tensor, log_knowledge: Tensor | float) -> Tensor:
    """Return max(0, ln α₀ − ln(OVERSHOOT_FACTOR · (K − 1) / I)), [...], for ln I in `log_knowledge`."""
    class_count = outputs.shape[-1] - 1
    log_max_precision = math.log(OVERSHOOT_FACTOR * (class_count - 1)) - log_knowledge
    return (outputs[..., -1] - log_max_precision).relu()


class PriorNetworkLoss(DirichletMethod):
    """Trains a Dirichlet without a teacher (`model=prior_network`): sharp on labeled rows, flat on auxiliary rows.

    With one-hot labels y [N, K], which are all zero in auxiliary rows, and outputs z [..., K]:

        targets = 1 + target_concentration · y             [N, K]
        loss = KL(Dir(exp(z)) ‖ Dir(targets)) / target_concentration

    Args:
        target_concentration: The concentration that is added to the true class.
        auxiliary_weight: γ, the weight of the auxiliary rows' mean loss. `PriorNetworkModule` applies it.

    Reference:
        Malinin and Gales (2019), "Reverse KL-Divergence Training of Prior Networks".
    """

    family = "prior_network"
    uses_teacher = False
    needs_auxiliary = True

    def __init__(self, target_concentration: float = 100.0, auxiliary_weight: float = 1.0) -> None:
        self.target_concentration = target_concentration
        self.auxiliary_weight = auxiliary_weight

    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        return 1 + self.target_concentration * teacher

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        alpha = self.log_concentration(outputs).exp()
        return compute_dirichlet_kl(alpha, targets) / self.target_concentration
