"""The constructor arguments of the LightningModules: their validation, and the plain form that checkpoints store."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from end2_lightning.acceleration.accelerated_step import Acceleration
from end2_lightning.losses.method import Method, get_method_spec
from end2_lightning.tasks.base import Task, get_task_class
from end2_lightning.utils.errors import UserError


@dataclass(frozen=True)
class LoopOptions:
    """The options of the training loop that an experiment sets. The defaults suit a user's Trainer.

    Attributes:
        dropout_seeds: One seed per model. If set, the dropout masks depend only on the seed, the epoch and the rank.
        penalty_weight: The weight in the loss of the networks' regularization term.
        fused_optimizer: Whether Adam and AdamW are fused. A Trainer then refuses `gradient_clip_val` in 16 bits.
        plateau_monitor: The metric that `ReduceLROnPlateau` monitors.
        log_step_loss: Whether each step logs `train/loss_step`, which takes a fifth of a short step.
        validate_per_model: Whether validation computes a few curves per model, instead of all metrics of one network.
        acceleration: Whether the step is compiled, and whether it is replayed as a CUDA graph.
    """

    dropout_seeds: Sequence[int] = ()
    penalty_weight: float = 0.0
    fused_optimizer: bool = False
    plateau_monitor: str = "val/nll"
    log_step_loss: bool = True
    validate_per_model: bool = False
    acceleration: Acceleration = field(default_factory=Acceleration)


def build_task(task_name: str, classes: int | Sequence[Any] | None) -> Task:
    """Build a task from a number of classes, their names (also as an array), or None."""
    plain_classes: Any = classes
    if hasattr(plain_classes, "tolist"):
        plain_classes = plain_classes.tolist()
    if not plain_classes:
        class_names = []
    elif isinstance(plain_classes, int):
        class_names = list(range(plain_classes))
    else:
        class_names = list(plain_classes)
    task_class = get_task_class(task_name)
    if not task_class.accepts_classes(class_names):
        raise UserError(
            f"classes={classes} is not valid. {task_class.classes_hint}", code="invalid_value"
        )
    return task_class(class_names)


def get_plain_classes(class_names: Sequence[Any]) -> int | Sequence[Any]:
    """Return the class count if the names are 0 to K - 1, and otherwise the names."""
    if class_names == list(range(len(class_names))):
        return len(class_names)
    return class_names


def get_plain_method_spec(method: Method) -> dict[str, Any]:
    """Return the method's `_target_` and scalar arguments. A custom method is passed again on loading."""
    spec = get_method_spec(method)
    scalar_types = bool | int | float | str | None
    return {name: value for name, value in spec.items() if isinstance(value, scalar_types)}


def check_label_weight(label_weight: float, method: Method) -> None:
    """Raise `UserError` if `label_weight` is negative, or is set for a `method` that has no teacher."""
    if label_weight < 0:
        raise UserError(
            f"label_weight={label_weight} is not valid; expected 0 or more.", code="invalid_value"
        )
    if label_weight and not method.uses_teacher:
        raise UserError(
            f"label_weight={label_weight} is not valid, because {type(method).__name__} has no teacher. Omit it.",
            code="invalid_value",
        )


def check_output_size(outputs: Tensor, method: Method, task: Task) -> None:
    """Raise `UserError` unless the `outputs` [..., O] of `net` have the size O that `method` needs for `task`."""
    expected_size = method.output_size(len(task.classes))
    if outputs.shape[-1] == expected_size:
        return
    hint = f"Resize its last layer to {expected_size} outputs"
    if outputs.ndim != 2:
        hint += (
            f", shaped [B, T, {expected_size}] for tokens or [B, {expected_size}, H, W] for pixels"
        )
    raise UserError(
        f"net returns {outputs.shape[-1]} outputs per input, and {type(method).__name__} needs {expected_size} "
        f"for {task}. {hint}.",
        code="output_shape_mismatch",
    )
