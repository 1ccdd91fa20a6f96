"""Turn gathered rows into a finished batch: augment, mix and encode them, and have a sampled teacher label them.

In the shapes, R counts models, B the rows of a batch, m the sampled members and K outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from end2_lightning.data.batch import Batch
from end2_lightning.data.input_kind import Augmentation
from end2_lightning.losses.method import Method
from end2_lightning.utils.named_inputs import Inputs


class BatchTeacher(Protocol):
    """An ensemble of which `sample_size` of the `member_count` members label each batch."""

    @property
    def member_count(self) -> int: ...

    @property
    def sample_size(self) -> int: ...

    def to(self, device: torch.device) -> Self:
        """Return this teacher on `device`."""

    def compute_logits(self, raw: Inputs, member_indices: Tensor) -> Tensor:
        """Return the logits [B, m, K] of the members at `member_indices` [m] for the rows `raw` [B, ...]."""


@dataclass(frozen=True)
class BatchTransform:
    """A pure function of a batch's tensors, so that it can be compiled and captured with the rest of the step.

    Attributes:
        augmentation: Applies `Batch.augmentation_params`.
        encode_inputs: Converts raw rows [R·B, ...] to the networks' inputs [R, B, ...].
        method: Computes the targets from the logits of `teacher`.
        teacher: Labels the batch, for one model. With None, the batch already has its targets.
    """

    augmentation: Augmentation | None
    encode_inputs: Callable[[Inputs], Inputs]
    method: Method
    teacher: BatchTeacher | None

    def __call__(self, batch: Batch) -> Batch:
        """Finish `batch`, whose `inputs` are raw rows [R·B, ...]."""
        assert batch.is_auxiliary is not None
        with torch.autocast(batch.is_auxiliary.device.type, enabled=False):
            if self.augmentation is not None and batch.augmentation_params is not None:
                views = self.augmentation.apply_params(batch.inputs, batch.augmentation_params)
                batch = batch._replace(inputs=views)
            if batch.mixup_weights is not None:
                batch = _mix_rows(batch, batch.mixup_weights)
            if self.teacher is not None:
                batch = batch._replace(targets=self._compute_targets(batch, self.teacher))
            return batch._replace(inputs=self.encode_inputs(batch.inputs))

    def _compute_targets(self, batch: Batch, teacher: BatchTeacher) -> Tensor:
        """Return the targets [1, B, T] from the members that `batch` names."""
        assert batch.member_indices is not None
        logits = teacher.compute_logits(batch.inputs, batch.member_indices)
        logits = logits.to(self.method.min_dtype)
        targets = self.method.sampled_targets(logits, batch.temperature, teacher.member_count)
        return targets.to(logits.dtype).unsqueeze(0)


def _mix_rows(batch: Batch, weights: Tensor) -> Batch:
    """Interpolate each image, and any targets, towards the previous row of the same model by `weights` [R, B]."""
    assert batch.is_auxiliary is not None
    images = batch.inputs.float().unflatten(0, weights.shape)
    images = _interpolate_rows(images, weights)
    targets = batch.targets
    if targets is not None:
        targets = _interpolate_rows(targets, weights)
    # A mixed image has no single label, so `label_weight` must skip it, as it does an auxiliary row.
    is_unlabeled = batch.is_auxiliary | (weights > 0)
    return batch._replace(inputs=images.flatten(0, 1), targets=targets, is_auxiliary=is_unlabeled)


def _interpolate_rows(values: Tensor, weights: Tensor) -> Tensor:
    """Interpolate `values` [R, B, ...] towards their previous row by `weights` [R, B]."""
    trailing_axes = [1] * (values.ndim - 2)
    weights = weights.reshape(*weights.shape, *trailing_axes).to(values)
    return values.lerp(values.roll(1, dims=1), weights)
