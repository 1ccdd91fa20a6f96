"""The targets of the loss, and the temperature and progress of each training step."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from end2_lightning.config import TemperatureConfig
from end2_lightning.data.batch import Batch
from end2_lightning.losses.method import Method
from end2_lightning.tasks.base import Task
from end2_lightning.utils.errors import UserError


@dataclass(frozen=True)
class TargetSpec:
    """The settings of a LightningModule that determine its targets."""

    method: Method
    task: Task
    temperature: TemperatureConfig
    label_weight: float
    ignore_index: int

    @property
    def uses_labels(self) -> bool:
        return not self.method.uses_teacher or self.label_weight != 0


class TargetConsumer(Protocol):
    """What the data layer reads from a LightningModule."""

    @property
    def global_step(self) -> int: ...

    @property
    def total_steps(self) -> float: ...

    def get_target_spec(self) -> TargetSpec: ...


class StepScalars(NamedTuple):
    """The arguments of the loss that change from step to step. `progress` runs from 0 to 1."""

    temperature: float
    progress: float


def compute_step_scalars(
    temperature: TemperatureConfig, step: int, total_steps: float
) -> StepScalars:
    """Return the annealed temperature and the progress at optimizer step `step` of `total_steps`."""
    return StepScalars(temperature.get_temperature(step, total_steps), step / total_steps)


def encode_labels(
    task: Task, labels: Tensor, is_auxiliary: Tensor, smoothing: float = 0.0
) -> Tensor:
    """Return the supervision [N, K] of a method without a teacher.

    Args:
        task: Defines the encoding, such as one-hot.
        labels: [N, ...].
        is_auxiliary: [N]. These rows have no label, and are encoded as zeros.
        smoothing: The amount of label smoothing.
    """
    encoded_labels = task.encode_labels(labels, smoothing)
    return encoded_labels.masked_fill(is_auxiliary.unsqueeze(1), 0)


def compute_targets(method: Method, supervision: Tensor, temperature: float) -> Tensor:
    """Return the targets [N, T] of `method` at `temperature`, which are computed in float64.

    `supervision` holds standardized teacher outputs [N, M, K], or encoded labels [N, K].
    """
    return method.targets(supervision.double(), temperature)


def add_targets(batch: Batch, module: TargetConsumer) -> Batch:
    """Add the targets to a user's training batch, unless a hook has already set them.

    Args:
        batch: The rows of one network, with the teacher's outputs if the method uses them.
        module: The module in training.

    Returns:
        The batch with its targets, temperature, progress and row weight. Each pixel or token is a row.
    """
    if batch.targets is not None:
        return batch
    spec = module.get_target_spec()
    if spec.method.uses_teacher and batch.teacher is None:
        raise UserError(
            f"{type(module).__name__} learns from an ensemble. Fit it on a TransferDataModule.",
            code="missing_teacher",
        )
    scalars = compute_module_scalars(module)

    batch = batch.flatten_positions(spec.ignore_index)
    assert batch.labels is not None and batch.is_auxiliary is not None
    labels = batch.labels
    if spec.uses_labels:
        labels = spec.task.validate_labels(labels.masked_fill(batch.is_auxiliary, 0))
    if spec.method.uses_teacher:
        assert batch.teacher is not None
        supervision = spec.task.standardize_outputs(batch.teacher.double())
    else:
        supervision = encode_labels(spec.task, labels, batch.is_auxiliary)

    row_count: int | Tensor = len(labels)
    if batch.is_ignored is not None:
        row_count = (~batch.is_ignored).sum().clamp(min=1)
    return batch._replace(
        labels=labels,
        targets=compute_targets(spec.method, supervision, scalars.temperature),
        temperature=scalars.temperature,
        progress=scalars.progress,
        row_weight=1 / row_count,
    )


def compute_module_scalars(module: TargetConsumer) -> StepScalars:
    """Return the temperature and the progress at the current step of `module`."""
    spec = module.get_target_spec()
    total_steps = _get_schedule_length(module, spec)
    return compute_step_scalars(spec.temperature, module.global_step, total_steps)


def _get_schedule_length(module: TargetConsumer, spec: TargetSpec) -> float:
    """Return the step count of the run if the loss depends on it, and otherwise infinity."""
    if spec.temperature.schedule == "annealed":
        dependent_name = "anneal=True"
    elif spec.method.uses_progress:
        dependent_name = type(spec.method).__name__
    else:
        return math.inf
    total_steps = module.total_steps
    if total_steps == math.inf:
        raise UserError(
            f"{dependent_name} needs a run of known length. Pass max_epochs or max_steps to the Trainer.",
            code="invalid_trainer",
        )
    return total_steps
