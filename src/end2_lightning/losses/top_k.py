"""Top-k targets: the k most probable classes of an ensemble's mean, and one bucket for all other classes.

Their size depends on neither the number of classes K nor the number of members M.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from end2_lightning.losses import categorical
from end2_lightning.losses.prediction import Prediction


@dataclass(frozen=True)
class TopKSummary:
    """An ensemble's prediction for N rows, truncated to k classes in each row.

    Attributes:
        class_indices: The k most probable classes in descending order of probability, int64 [N, k].
        probabilities: Their mean probabilities, and then the total probability of all other classes, [N, k + 1].
        total: The entropy of the mean over all K classes, [N].
        knowledge: The mutual information over all K classes, [N].
    """

    class_indices: Tensor
    probabilities: Tensor
    total: Tensor
    knowledge: Tensor


@runtime_checkable
class TopKMethod(Protocol):
    """A `Method` that can learn from a `TopKSummary`."""

    def top_k_targets(self, summary: TopKSummary) -> Tensor:
        """Convert `summary` to the targets [N, T] that `loss` takes."""


@torch.no_grad()
def average_members(member_logits: Iterable[Tensor]) -> Prediction:
    """Return `predict_ensemble` of the logits [N, K] of each member, in their dtype and one member at a time."""
    probability_sum = None
    member_entropies = []
    for logits in member_logits:
        log_probabilities = logits.log_softmax(-1)
        probabilities = log_probabilities.exp()
        log_probabilities.clamp_(min=categorical.MIN_LOG_PROBABILITY)
        member_entropies.append(-log_probabilities.mul_(probabilities).sum(-1))
        if probability_sum is None:
            probability_sum = probabilities
        else:
            probability_sum += probabilities
    if probability_sum is None:
        raise ValueError("member_logits is empty; expected at least one member")

    mean = probability_sum.div_(len(member_entropies))
    min_probability = torch.finfo(mean.dtype).tiny
    total = -mean.clamp(min=min_probability).log_().mul_(mean).sum(-1)
    knowledge = total - torch.stack(member_entropies).mean(0)
    knowledge = knowledge.clamp(min=0)
    return Prediction(mean=mean, total=total, data=total - knowledge, knowledge=knowledge)


@torch.no_grad()
def summarize_members(member_logits: Iterable[Tensor], top_k: int) -> TopKSummary:
    """Reduce the members' logits to a `TopKSummary`, one member at a time.

    Args:
        member_logits: The logits [N, K] of each member, in float32 or float64. With a generator, memory does not grow
            with the number of members.
        top_k: The number of classes k. At most K − 1 are kept, which loses nothing.

    >>> summary = summarize_members(torch.randn(5, 8, 1000), top_k=20)  # 5 members, 8 rows, 1,000 classes
    >>> summary.class_indices.shape, summary.probabilities.shape
    (torch.Size([8, 20]), torch.Size([8, 21]))
    """
    ensemble = average_members(member_logits)
    mean = ensemble.mean
    class_count = mean.shape[-1]
    top_probabilities, class_indices = mean.topk(min(top_k, class_count - 1))
    # 1 − Σ top_probabilities would be rounding error where the other classes are improbable.
    other_probability = mean.scatter_(-1, class_indices, 0).sum(-1, keepdim=True)
    return TopKSummary(
        class_indices=class_indices,
        probabilities=torch.cat([top_probabilities, other_probability], -1),
        total=ensemble.total,
        knowledge=ensemble.get_knowledge_or_total(),
    )


def pack_top_k_targets(summary: TopKSummary) -> Tensor:
    """Return the probabilities and then the class indices, [N, 2k + 1]. float32 holds indices up to 2²⁴ exactly."""
    class_indices = summary.class_indices.to(summary.probabilities.dtype)
    return torch.cat([summary.probabilities, class_indices], -1)


def compute_top_k_loss(logits: Tensor, targets: Tensor, soft_temperature: float = 0.0) -> Tensor:
    """Compare a student with top-k targets.

    With the teacher's mean p̄, the student's p = softmax(logits) and the top k classes S:

        loss = Σ_{c ∈ S} p̄_c ln(p̄_c / p_c) + p̄_other ln(p̄_other / p_other)

    It is a lower bound on KL(p̄ ‖ p), and is 0 at p = p̄. A `soft_temperature` τ adds τ² times the KL between p̄^(1/τ)
    and p^(1/τ), each normalized over S.

    Args:
        logits: The student's logits [..., K].
        targets: The result of `pack_top_k_targets`, [..., 2k + 1].
        soft_temperature: τ. 0 disables the second term.

    Returns:
        The losses [...].
    """
    top_k = targets.shape[-1] // 2
    probabilities = targets[..., : top_k + 1]
    class_indices = targets[..., top_k + 1 :].long()

    top_logits = logits.gather(-1, class_indices)
    other_logit = logits.scatter(-1, class_indices, -torch.inf).logsumexp(-1, keepdim=True)
    log_probabilities = torch.cat([top_logits, other_logit], -1).log_softmax(-1)
    loss = categorical.compute_categorical_kl(probabilities, log_probabilities)
    if not soft_temperature:
        return loss

    soft_targets = (probabilities[..., :-1].log() / soft_temperature).softmax(-1)
    return loss + categorical.compute_distillation_loss(top_logits, soft_targets, soft_temperature)


class TopKDistillationLoss(categorical.DistillationLoss):
    """`DistillationLoss` at temperature 1, on the `top_k` most probable classes and one bucket for the others."""

    uses_temperature = False
    supports_float32 = True

    def __init__(self, top_k: int) -> None:
        self.top_k = top_k

    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        return self.top_k_targets(summarize_members(teacher.unbind(-2), self.top_k))

    def top_k_targets(self, summary: TopKSummary) -> Tensor:
        """Convert `summary` to the targets [N, 2k + 1]."""
        return pack_top_k_targets(summary)

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return compute_top_k_loss(outputs, targets)
