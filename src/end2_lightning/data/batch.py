"""The `Batch` that the DataModule passes to the LightningModules, and the `BatchPlan` that sizes a training run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from end2_lightning.config import TrainingConfig
from end2_lightning.data.splitting import resolve_row_count
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs, Named, get_components

# An epoch makes several passes over a tiny dataset, or the overhead between epochs would outweigh the steps.
MIN_STEPS_PER_EPOCH = 30

_NETWORK_OUTPUTS = "network outputs"
_TEACHER_OUTPUTS = "teacher outputs"


class Batch(NamedTuple):
    """The tensors of one step. The leading axes `...` are [B] for one network, or [R, B] for R batched models.

    Attributes:
        inputs: The network's input [..., *input_shape].
        labels: [...], in the units of the module's task. Missing labels are NaN, or the field is None.
        is_auxiliary: [...], whether each row is an auxiliary input.
        auxiliary_fraction: The mean of `is_auxiliary` over an epoch.
        teacher: The members' logits [B, M, K], or their means and variances.
        targets: The method's targets [..., T] at `temperature`. Once they are set, the batch is ready for the loss.
        temperature: This step's temperature, which may be a 0-d tensor.
        row_weight: The factor on each row's loss, such that the mean over processes is the mean over the global batch.
        adversarial_step: The FGSM step size for each input feature.
        indices: [B], each row's index in its split. Auxiliary rows are numbered after the training rows.
        split_name: The split that the rows come from.
        original_inputs: A copy of `inputs` as the Dataset returned them, to detect changes by a batch hook.
        progress: The completed fraction of the run, which may be a 0-d tensor.
        is_ignored: [...], whether a pixel or token has the label `ignore_index`.
        spatial_shape: The axes of pixels or tokens that `flatten_positions` has merged into the rows.
        augmentation_params: [R·B, E], the view that `BatchTransform` takes of each row.
        mixup_weights: [R, B], the weight with which `BatchTransform` mixes another row into each row.
        member_indices: [m], the members of a sampled teacher. If set, the targets are `Method.sampled_targets`.
    """

    inputs: Inputs
    labels: Tensor | None = None
    is_auxiliary: Tensor | None = None
    auxiliary_fraction: float = 0.0
    teacher: Tensor | None = None
    targets: Tensor | None = None
    temperature: float = 1.0
    row_weight: float | Tensor = 1.0
    adversarial_step: Tensor | None = None
    indices: Tensor | None = None
    split_name: str = "train"
    original_inputs: Tensor | None = None
    progress: float = 0.0
    is_ignored: Tensor | None = None
    spatial_shape: tuple[int, ...] | None = None
    augmentation_params: Tensor | None = None
    mixup_weights: Tensor | None = None
    member_indices: Tensor | None = None

    @classmethod
    def from_loader_batch(cls, batch: object) -> Batch:
        """Convert a plain DataLoader's `batch`, which is `(x, y)` or `x`. A `Batch` is returned unchanged."""
        if isinstance(batch, cls):
            return batch
        fields = batch if isinstance(batch, tuple | list) else [batch]
        inputs, *other_fields = fields
        if not isinstance(inputs, Tensor | Named):
            raise UserError(
                f"A batch is a {type(batch).__name__}; expected tensors x or (x, y). Pass the loader to "
                "TransferDataModule, with unpack.",
                code="invalid_batch",
            )
        first_tensor = get_components(inputs)[0]
        is_auxiliary = first_tensor.new_zeros(len(inputs), dtype=torch.bool)

        labels: Any = other_fields[0] if other_fields else None
        if labels is None:
            labels = is_auxiliary + torch.nan  # all NaN, on the device of the inputs
        labels = labels.double()
        if labels.numel() == len(inputs):
            labels = labels.reshape(-1)
        return cls(inputs, labels, is_auxiliary)

    def flatten_positions(
        self, ignore_index: float, output_shape: Sequence[int] | None = None
    ) -> Batch:
        """Return a single network's batch with a row for each pixel or token. The inputs are unchanged.

        Args:
            ignore_index: Positions with this label are marked in `is_ignored`, and their label is set to 0.
            output_shape: The axes S of the network's outputs [B, *S, O]. Before the forward pass it is None: S is
                then that of the teacher's outputs or the labels, and `flatten_outputs` checks it.
        """
        assert self.labels is not None and self.is_auxiliary is not None
        if output_shape is None:
            spatial_shape = self._infer_spatial_shape()
            reference_name = _TEACHER_OUTPUTS
        else:
            spatial_shape = tuple(output_shape)
            reference_name = _NETWORK_OUTPUTS

        labels = self.labels
        if labels.ndim > 1 + len(spatial_shape):
            labels = labels.squeeze(1)
        self._check_spatial_shape(labels, spatial_shape, reference_name)
        if not spatial_shape:
            return self._replace(spatial_shape=spatial_shape)

        position_count = math.prod(spatial_shape)
        labels = labels.reshape(len(labels), -1)
        labels = labels.expand(-1, position_count).flatten()
        is_ignored = labels == ignore_index
        teacher = self.teacher
        if teacher is not None:
            teacher = teacher.flatten(0, -3)
        indices = self.indices
        if indices is not None:
            indices = position_count * indices[:, None] + torch.arange(position_count)
            indices = indices.flatten()
        return self._replace(
            labels=labels.masked_fill(is_ignored, 0),
            is_auxiliary=self.is_auxiliary.repeat_interleave(position_count),
            teacher=teacher,
            indices=indices,
            is_ignored=is_ignored,
            spatial_shape=spatial_shape,
        )

    def flatten_outputs(self, outputs: Tensor) -> Tensor:
        """Flatten `outputs` [B, *spatial_shape, O] to one row per target, if `flatten_positions` was applied."""
        if self.spatial_shape is None:
            return outputs
        output_shape = outputs.shape[1:-1]
        if output_shape not in (self.spatial_shape, (1, *self.spatial_shape)):
            name = "labels" if self.teacher is None else _TEACHER_OUTPUTS
            raise _build_shape_error(_NETWORK_OUTPUTS, output_shape, name, self.spatial_shape)
        return outputs.flatten(0, -2)

    def _infer_spatial_shape(self) -> tuple[int, ...]:
        if self.teacher is not None:
            return tuple(self.teacher.shape[1:-2])
        assert self.labels is not None
        if self.labels.ndim == 1:
            return ()
        labels = self.labels.squeeze(1)  # A mask may have a channel axis of size 1.
        return tuple(labels.shape[1:])

    def _check_spatial_shape(
        self, labels: Tensor, spatial_shape: tuple[int, ...], reference_name: str
    ) -> None:
        """Raise `UserError` if the teacher's outputs or `labels` do not have the `spatial_shape` of the reference."""
        if self.teacher is not None:
            teacher_shape = self.teacher.shape[1:-2]
            if teacher_shape != spatial_shape:
                raise _build_shape_error(
                    reference_name, spatial_shape, _TEACHER_OUTPUTS, teacher_shape
                )
        if labels.shape[1:] != spatial_shape:
            is_unlabeled = labels.ndim == 1 and labels.isnan().all()
            if not is_unlabeled:
                raise _build_shape_error(reference_name, spatial_shape, "labels", labels.shape[1:])


def _build_shape_error(
    reference_name: str, reference_shape: Sequence[int], name: str, shape: Sequence[int]
) -> UserError:
    return UserError(
        f"The {reference_name} cover {_describe_spatial_shape(reference_shape)}, but the {name} cover "
        f"{_describe_spatial_shape(shape)}. Expected outputs [B, K], [B, T, K] or [B, K, H, W], and labels of the "
        "same shape without K.",
        code="output_shape_mismatch",
    )


def _describe_spatial_shape(shape: Sequence[int]) -> str:
    if not shape:
        return "one position per input"
    sizes = " × ".join(map(str, shape))
    return f"{sizes} positions per input"


@dataclass(frozen=True)
class BatchPlan:
    """The number of rows, steps and epochs of a training run.

    Attributes:
        labeled_count: The number of training rows in one pass.
        auxiliary_count: The number of auxiliary rows in one pass.
        passes_per_epoch: The number of passes in an epoch, which exceeds 1 only for a tiny dataset.
        steps_per_epoch: The number of batches in an epoch.
        epoch_count: The number of epochs.
    """

    labeled_count: int
    auxiliary_count: int
    passes_per_epoch: int
    steps_per_epoch: int
    epoch_count: int

    @classmethod
    def from_config(
        cls,
        training_config: TrainingConfig,
        labeled_count: int,
        auxiliary_count: int = 0,
        auxiliary_fraction: float | None = None,
    ) -> BatchPlan:
        """Return the plan for a dataset of the given size.

        Args:
            training_config: Sets the batch size, the holdout, and either the epochs or the steps.
            labeled_count: The number of training rows, including those of `training_config.holdout`.
            auxiliary_count: The number of auxiliary rows that are available.
            auxiliary_fraction: The fraction of auxiliary rows in a batch. With None, each appears once in a pass.
        """
        if training_config.holdout:
            labeled_count -= resolve_row_count(training_config.holdout, labeled_count)
        if auxiliary_count and auxiliary_fraction:
            auxiliary_count = math.ceil(
                labeled_count * auxiliary_fraction / (1 - auxiliary_fraction)
            )
        rows_per_pass = labeled_count + auxiliary_count
        batch_size = training_config.batch_size

        passes_per_epoch = 1
        if not training_config.epochs:
            min_steps = min(MIN_STEPS_PER_EPOCH, training_config.steps)
            passes_per_epoch = math.ceil(min_steps * batch_size / rows_per_pass)
        # Batches are of nearly equal size, so that the last is never too small for batch norm.
        steps_per_epoch = math.ceil(passes_per_epoch * rows_per_pass / batch_size)
        epoch_count = _compute_epoch_count(training_config, passes_per_epoch, steps_per_epoch)
        return cls(labeled_count, auxiliary_count, passes_per_epoch, steps_per_epoch, epoch_count)

    @property
    def rows_per_epoch(self) -> int:
        return self.passes_per_epoch * (self.labeled_count + self.auxiliary_count)

    @property
    def total_steps(self) -> int:
        return self.epoch_count * self.steps_per_epoch


def _compute_epoch_count(
    config: TrainingConfig, passes_per_epoch: int, steps_per_epoch: int
) -> int:
    """Return `config.epochs`, or else the epochs of `config.steps`. `min_epochs` and `max_epochs` bound the passes."""
    if config.epochs:
        return config.epochs
    epoch_count = config.steps / steps_per_epoch
    if config.max_epochs:
        epoch_count = min(epoch_count, config.max_epochs / passes_per_epoch)
    epoch_count = max(epoch_count, config.min_epochs / passes_per_epoch)
    return math.ceil(epoch_count)


class StepCounter(NamedTuple):
    """Maps the batches of one epoch to optimizer steps, by which the temperature is annealed.

    Attributes:
        first_step: The number of optimizer steps before the epoch.
        total_steps: The number of optimizer steps in the run.
        batches_per_step: The number of batches whose gradients are accumulated.
    """

    first_step: int
    total_steps: float
    batches_per_step: int = 1

    def get_step(self, batch_index: int) -> int:
        """Return the optimizer step to which the epoch's batch at `batch_index` contributes."""
        return self.first_step + batch_index // self.batches_per_step
