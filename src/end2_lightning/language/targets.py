"""The targets of a language model's loss, computed without holding every member's logits where the loss allows it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from end2_lightning.language.forward import get_vocabulary_size
from end2_lightning.language.model import TOKENS_PER_CHUNK, LanguageModel
from end2_lightning.language.scores import TokenScores
from end2_lightning.losses.categorical import DistillationLoss
from end2_lightning.losses.direct import DirectLoss
from end2_lightning.losses.top_k import (
    average_members,
    summarize_members,
)


def compute_teacher_targets(
    student: LanguageModel, member_logits: Iterable[Tensor], temperature: float
) -> Tensor:
    """Return `student.method.targets` [n, ...] for the logits [n, K] of each member."""
    method = student.method
    if type(method) is DistillationLoss:
        return average_members(logits / temperature for logits in member_logits).mean
    if type(method) is DirectLoss and method.top_k is not None:
        return method.top_k_targets(summarize_members(member_logits, method.top_k))
    if type(method) is DirectLoss and not method.soft_temperature:
        return method.mean_targets(average_members(member_logits))

    members = [logits.split(TOKENS_PER_CHUNK) for logits in member_logits]
    chunks = []
    for member_chunks in zip(*members, strict=True):
        teacher = torch.stack(member_chunks, 1).to(student.method.min_dtype)
        chunks.append(method.targets(teacher, temperature).to(student.method.min_dtype))
    return torch.cat(chunks)


def compute_label_targets(student: LanguageModel, labels: Tensor) -> Tensor:
    """Return `student.method.targets` [n, ...] for `labels` [n]."""
    vocabulary_size = get_vocabulary_size(student.model)
    one_hot = labels.new_zeros(len(labels), vocabulary_size, dtype=student.method.min_dtype)
    one_hot.scatter_(1, labels.unsqueeze(1), 1)
    return student.method.targets(one_hot, temperature=1.0)


def score_ensemble(
    member_logits: Iterable[Tensor], labels: Tensor, sequence_ids: Tensor
) -> TokenScores:
    """Return the scores of the ensemble whose members have the logits [n, K], for `labels` [n]."""
    return TokenScores.from_prediction(average_members(member_logits), labels, sequence_ids)
