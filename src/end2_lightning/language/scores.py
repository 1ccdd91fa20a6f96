"""The predictions for tokens without their vocabulary axis, and the metrics of a language model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from end2_lightning.losses.prediction import Prediction
from end2_lightning.metrics.ranking import compute_auroc, compute_spearman


@dataclass(frozen=True)
class TokenScores:
    """One model's predictions for n tokens. Uncertainties are in nats.

    Attributes:
        sequence_ids: The sequence [n] that each token belongs to.
        labels: The actual tokens [n].
        predicted_tokens: The most probable tokens [n].
        log_probabilities: The log probabilities [n] of `labels`.
        total: The total uncertainty [n].
        knowledge: The knowledge uncertainty [n], or None if the model cannot decompose its uncertainty.
    """

    sequence_ids: Tensor
    labels: Tensor
    predicted_tokens: Tensor
    log_probabilities: Tensor
    total: Tensor
    knowledge: Tensor | None = None

    @classmethod
    def from_prediction(cls, prediction: Prediction, labels: Tensor, sequence_ids: Tensor) -> Self:
        """Reduce a `prediction` with the mean [n, K]."""
        probabilities = prediction.mean.gather(-1, labels.unsqueeze(-1)).squeeze(-1)
        probabilities = probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny)
        return cls(
            sequence_ids=sequence_ids,
            labels=labels,
            predicted_tokens=prediction.mean.argmax(-1),
            log_probabilities=probabilities.log(),
            total=prediction.total,
            knowledge=prediction.knowledge,
        )

    @classmethod
    def concatenate(cls, chunks: Sequence[TokenScores]) -> Self:
        """Concatenate `chunks`, in which different sequences must have different IDs."""
        tensors = {}
        for name in chunks[0].get_tensors():
            tensors[name] = torch.cat([getattr(chunk, name) for chunk in chunks])
        return cls(**tensors)

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the fields that are not None, by name."""
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def get_uncertainties(self) -> dict[str, Tensor]:
        """Return `total` and, if there is one, `knowledge`, by name."""
        if self.knowledge is None:
            return {"total": self.total}
        return {"total": self.total, "knowledge": self.knowledge}

    def move_to_cpu(self) -> TokenScores:
        """Return a copy on the CPU."""
        return TokenScores(**{name: tensor.cpu() for name, tensor in self.get_tensors().items()})

    def select_tokens(self, mask: Tensor) -> TokenScores:
        """Return the tokens for which `mask` [n] is True."""
        return TokenScores(**{name: tensor[mask] for name, tensor in self.get_tensors().items()})

    def average_by_sequence(self, values: Tensor) -> Tensor:
        """Return the mean of `values` [n] over each sequence, by ascending sequence ID."""
        _, indices, token_counts = self.sequence_ids.unique(return_inverse=True, return_counts=True)
        sums = torch.zeros_like(token_counts, dtype=torch.float64)
        return sums.index_add_(0, indices, values.double()) / token_counts


def compute_token_metrics(scores: TokenScores) -> dict[str, float]:
    """Return the means over the tokens of `scores`. The perplexity is exp(nll)."""
    nll = -scores.log_probabilities.double().mean()
    is_wrong = scores.predicted_tokens != scores.labels
    metrics = {
        "nll": float(nll),
        "perplexity": float(nll.exp()),
        "error": float(is_wrong.double().mean()),
    }
    if scores.knowledge is not None:
        metrics["data_uncertainty"] = float((scores.total - scores.knowledge).mean())
        metrics["knowledge_uncertainty"] = float(scores.knowledge.mean())
    return metrics


def compute_token_fidelity(student: TokenScores, teacher: TokenScores) -> dict[str, float]:
    """Compare `student` with `teacher` on the same tokens. `sequence_*` metrics compare the means over sequences."""
    nll_difference = (teacher.log_probabilities - student.log_probabilities).double().mean()
    is_same_token = student.predicted_tokens == teacher.predicted_tokens
    metrics = {
        "perplexity_ratio": float(nll_difference.exp()),
        "agreement": float(is_same_token.double().mean()),
    }
    teacher_uncertainties = teacher.get_uncertainties()
    for name, values in student.get_uncertainties().items():
        expected = teacher_uncertainties[name]
        sequence_correlation = compute_spearman(
            student.average_by_sequence(values), teacher.average_by_sequence(expected)
        )
        metrics[f"{name}_mae"] = float((values - expected).abs().mean())
        metrics[f"{name}_spearman"] = float(compute_spearman(values, expected))
        metrics[f"sequence_{name}_spearman"] = float(sequence_correlation)
    return metrics


def compute_sequence_detection(in_domain: TokenScores, ood: TokenScores) -> dict[str, float]:
    """Return the AUROC with which each uncertainty, averaged over a sequence, separates `ood` from `in_domain`."""
    metrics = {}
    ood_uncertainties = ood.get_uncertainties()
    for name, values in in_domain.get_uncertainties().items():
        in_domain_means = in_domain.average_by_sequence(values)
        ood_means = ood.average_by_sequence(ood_uncertainties[name])
        means = torch.cat([in_domain_means, ood_means])
        is_ood = torch.arange(len(means)) >= len(in_domain_means)
        metrics[f"ood_auroc_{name}"] = float(compute_auroc(means, is_ood))
    return metrics
