"""`MomentMethod`, the base class of the losses that need only the ensemble's mean and its mutual information."""

import copy
from typing import Self

import torch
from torch import Tensor

from end2_lightning.losses import categorical
from end2_lightning.losses.categorical import SoftTargetMethod
from end2_lightning.losses.knowledge import KNOWLEDGE_FLOOR, estimate_ensemble_moments
from end2_lightning.losses.prediction import Prediction
from end2_lightning.losses.top_k import (
    TopKSummary,
    compute_top_k_loss,
    pack_top_k_targets,
    summarize_members,
)


class MomentMethod(SoftTargetMethod):
    """Learns the mean p̄ with K logits, and the mutual information I* with one further output.

    The targets are [√I*, p̄], followed by any soft targets. If `top_k` is not None, the result of `pack_top_k_targets`
    replaces all but √I*. A subclass defines `loss`, `sampled_loss` and `predict`, and calls `compute_mean_loss`.
    """

    family = "end2"
    top_k: int | None = None

    def output_size(self, classes: int) -> int:
        return classes + 1

    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        if self.top_k is not None:
            return self.top_k_targets(summarize_members(teacher.unbind(-2), self.top_k))
        targets = self.mean_targets(categorical.predict_ensemble(teacher))
        return self.append_soft_targets(targets, teacher).to(teacher.dtype)

    def sampled_targets(self, teacher: Tensor, temperature: float, member_count: int) -> Tensor:
        targets = estimate_ensemble_moments(teacher, member_count)
        return self.append_soft_targets(targets, teacher)

    def mean_targets(self, ensemble: Prediction) -> Tensor:
        """Return the targets [N, 1 + K] for the prediction `ensemble`, without any soft targets."""
        return _prepend_sqrt_knowledge(ensemble.get_knowledge_or_total(), ensemble.mean)

    def top_k_targets(self, summary: TopKSummary) -> Tensor:
        """Convert `summary` to the targets [N, 2k + 2] of an instance whose `top_k` is not None."""
        return _prepend_sqrt_knowledge(summary.knowledge, pack_top_k_targets(summary))

    def with_top_k(self, top_k: int) -> Self:
        """Return a copy that learns from `top_k` classes. It predicts as this one does, and is saved as this one is."""
        method = copy.copy(self)
        method.top_k = top_k
        return method

    def compute_mean_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss [...] of the mean's `logits` [..., K] for `targets` [..., T], with the soft term."""
        class_targets = targets[..., 1:]
        if self.top_k is not None:
            return compute_top_k_loss(logits, class_targets, self.soft_temperature)
        target_mean, soft_loss = self.split_soft_loss(logits, class_targets)
        return categorical.compute_categorical_kl(target_mean, logits.log_softmax(-1)) + soft_loss


def _prepend_sqrt_knowledge(knowledge: Tensor, targets: Tensor) -> Tensor:
    sqrt_knowledge = (knowledge + KNOWLEDGE_FLOOR).sqrt()
    return torch.cat([sqrt_knowledge.unsqueeze(-1), targets], -1)
