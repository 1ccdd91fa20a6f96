"""`DirectLoss`: EnD² without a Dirichlet, at little more than the cost of plain distillation."""

import math
from typing import NamedTuple

from torch import Tensor

from end2_lightning.losses import categorical
from end2_lightning.losses.dirichlet import OVERSHOOT_FACTOR
from end2_lightning.losses.knowledge import (
    KNOWLEDGE_FLOOR,
    compute_poisson_loss,
)
from end2_lightning.losses.moments import MomentMethod
from end2_lightning.losses.prediction import Prediction
from end2_lightning.losses.regression import GaussianMomentMatchingLoss

# The logit of the fraction is penalized above this value, where the sigmoid is 0.99995.
MAX_FRACTION_LOGIT = 10.0


class _LossTerms(NamedTuple):
    """The loss of the mean, the student's I + `KNOWLEDGE_FLOOR`, and the saturation term, each [...]."""

    mean_loss: Tensor
    knowledge: Tensor
    saturation: Tensor


class DirectLoss(MomentMethod):
    """Predicts the ensemble's mean, and knowledge uncertainty as a fraction of its entropy (`model=end2_direct`).

    The network has K + 1 outputs: the logits z of the mean, and the logit f of the fraction. With the ensemble's mean
    p̄ and mutual information I*:

        targets = [√I*, p̄]                                 [N, 1 + K]
        I = sigmoid(f) · H[softmax(z)], with no gradient through H
        saturation = the distance of f from [ln(I* / (10 · ln K)), 10]
        loss = KL(p̄ ‖ softmax(z)) + knowledge_weight · ((√I − √I*)² + I* · saturation)

    The saturation term restores a gradient where that of the sigmoid vanishes. Every function computes in the dtype of
    its arguments, and float32 is sufficient.

    Args:
        knowledge_weight: The weight of the mutual information's terms.
        soft_temperature: The temperature of an added `DistillationLoss`. 0 disables it.
        top_k: If not None, the targets are [N, 2 · top_k + 2], and `compute_top_k_loss` replaces the KL.

    >>> import torch
    >>> method = DirectLoss(top_k=20)
    >>> targets = method.targets(torch.randn(8, 5, 1000), temperature=1.0)  # 8 rows, 5 members, 1,000 classes
    >>> targets.shape, method.loss(torch.randn(8, 1000 + 1), targets, temperature=1.0).shape
    (torch.Size([8, 42]), torch.Size([8]))
    """

    supports_float32 = True
    supports_sampling = True

    def __init__(
        self, knowledge_weight: float = 4.0, soft_temperature: float = 0.0, top_k: int | None = None
    ) -> None:
        super().__init__(soft_temperature)
        if top_k is not None and top_k < 1:
            raise ValueError(f"top_k must be at least 1, got {top_k}")
        self.knowledge_weight = knowledge_weight
        self.top_k = top_k

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        target_sqrt_knowledge = targets[..., 0]
        target_knowledge = target_sqrt_knowledge.square()
        terms = self._compute_terms(outputs, targets, target_knowledge.log())
        knowledge_error = terms.knowledge.sqrt() - target_sqrt_knowledge
        knowledge_loss = knowledge_error.square() + target_knowledge * terms.saturation
        return terms.mean_loss + self.knowledge_weight * knowledge_loss

    def sampled_loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        target_knowledge = targets[..., 0]
        terms = self._compute_terms(outputs, targets, math.log(OVERSHOOT_FACTOR * KNOWLEDGE_FLOOR))
        knowledge_loss = compute_poisson_loss(terms.knowledge, target_knowledge)
        knowledge_loss = knowledge_loss + target_knowledge * terms.saturation
        return terms.mean_loss + self.knowledge_weight * knowledge_loss

    def _compute_terms(
        self, outputs: Tensor, targets: Tensor, log_knowledge: Tensor | float
    ) -> _LossTerms:
        """Compute what `loss` and `sampled_loss` share. `log_knowledge` is the ln I* of the saturation term."""
        class_count = outputs.shape[-1] - 1
        # The backward pass of `split` allocates one gradient [..., K + 1], and that of two slices allocates two.
        logits, fraction_logit = outputs.split([class_count, 1], -1)
        fraction_logit = fraction_logit.squeeze(-1)
        total = categorical.compute_entropy(logits.detach().log_softmax(-1))
        knowledge = fraction_logit.sigmoid() * total + KNOWLEDGE_FLOOR

        min_logit = log_knowledge - math.log(OVERSHOOT_FACTOR * math.log(class_count))
        saturation = (min_logit - fraction_logit).relu()
        saturation = saturation + (fraction_logit - MAX_FRACTION_LOGIT).relu()
        return _LossTerms(self.compute_mean_loss(logits, targets), knowledge, saturation)

    def predict(self, outputs: Tensor) -> Prediction:
        log_mean = outputs[..., :-1].log_softmax(-1)
        total = categorical.compute_entropy(log_mean)
        knowledge = outputs[..., -1].sigmoid() * total
        return Prediction(
            mean=log_mean.exp(),
            total=total,
            data=total - knowledge,
            knowledge=knowledge,
        )


class DirectRegressionLoss(GaussianMomentMatchingLoss):
    """`model=end2_direct` for regression. The matched loss already predicts both variances without a prior."""
