"""Evidential deep learning, a baseline that predicts a Dirichlet without a teacher or auxiliary data."""

import torch
from torch import Tensor

from end2_lightning.losses.dirichlet import DirichletMethod, compute_dirichlet_kl, soft_clamp


class EvidentialLoss(DirichletMethod):
    """The expected cross-entropy under a Dirichlet, with a penalty on evidence for wrong classes (`model=evidential`).

    With one-hot labels y [..., K] and outputs z [..., K]:

        α = exp(z) + 1
        loss = Σ_k y_k · (ψ(α₀) − ψ(α_k))
        regulariser = kl_weight · min(1, progress / warm_up) · KL(Dir(α̃) ‖ Dir(1))

    where α̃ is α with the concentration of the true class set to 1.

    Args:
        kl_weight: The final weight of the KL term.
        warm_up: The fraction of training over which that weight rises from 0.

    Reference:
        Sensoy, Kaplan and Kandemir (2018), "Evidential Deep Learning to Quantify Classification Uncertainty".
    """

    family = "individual"
    uses_teacher = False
    uses_auxiliary = False
    uses_progress = True

    def __init__(self, kl_weight: float = 1.0, warm_up: float = 0.5) -> None:
        if kl_weight < 0:
            raise ValueError(f"kl_weight must be at least 0, got {kl_weight}")
        if warm_up <= 0:
            raise ValueError(f"warm_up must be above 0, got {warm_up}")
        self.kl_weight = kl_weight
        self.warm_up = warm_up

    def log_concentration(self, outputs: Tensor) -> Tensor:
        evidence = soft_clamp(outputs).exp()
        return (evidence + 1).log()

    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        return teacher

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        alpha = self.log_concentration(outputs).exp()
        precision = alpha.sum(-1, keepdim=True)
        expected_nll = torch.digamma(precision) - torch.digamma(alpha)
        return (targets * expected_nll).sum(-1)

    def regulariser(self, outputs: Tensor, targets: Tensor, progress: float | Tensor) -> Tensor:
        # With label smoothing, the true class has the largest target but not a target of 1.
        is_true_class = targets == targets.amax(-1, keepdim=True)
        alpha = self.log_concentration(outputs).exp()
        misleading_alpha = alpha.masked_fill(is_true_class, 1)
        divergence = compute_dirichlet_kl(misleading_alpha, torch.ones_like(misleading_alpha))
        return self.kl_weight * self._compute_warmup_factor(progress) * divergence

    def _compute_warmup_factor(self, progress: float | Tensor) -> float | Tensor:
        """Return min(1, `progress` / `warm_up`). Python's `min` would read a tensor, which synchronizes a GPU."""
        if isinstance(progress, Tensor):
            return (progress.double() / self.warm_up).clamp(max=1)
        return min(1, progress / self.warm_up)
