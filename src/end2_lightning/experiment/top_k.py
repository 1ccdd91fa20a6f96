"""Resolve `teacher.top_k`, and adapt the student's loss to it."""

from end2_lightning.config import ExperimentConfig
from end2_lightning.losses.categorical import DistillationLoss
from end2_lightning.losses.direct import DirectLoss
from end2_lightning.losses.dirichlet import MomentMatchingLoss
from end2_lightning.losses.method import Method
from end2_lightning.losses.moments import MomentMethod
from end2_lightning.losses.top_k import TopKDistillationLoss
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.utils.errors import UserError

#: `teacher.top_k=auto` keeps every member's logits up to this many classes, and `AUTO_TOP_K` classes beyond it.
MAX_DENSE_CLASS_COUNT = 256
AUTO_TOP_K = 32
#: The losses that `adapt_method` supports. A subclass may read the targets differently, so it gets all logits.
TOP_K_METHOD_CLASSES = (MomentMatchingLoss, DirectLoss, DistillationLoss)


def resolve_top_k(
    config: ExperimentConfig, method: Method | None, task: Task, is_precomputed: bool
) -> int | None:
    """Return the number of classes that the cache keeps for each row, or None for every member's logits.

    Args:
        config: The configuration, in which `teacher.top_k` defaults to auto.
        method: The student's loss, or None without a student.
        task: The task, with its classes.
        is_precomputed: Whether the user supplies the members' outputs.

    Raises:
        UserError: If `teacher.top_k` is invalid, or is a number that this experiment cannot use.
    """
    top_k = config.teacher.get("top_k", "auto")
    if top_k is None:
        return None
    conflict = _find_conflict(config, method, task, is_precomputed)
    if top_k == "auto":
        has_many_classes = task.output_size > MAX_DENSE_CLASS_COUNT
        return AUTO_TOP_K if has_many_classes and conflict is None else None

    if type(top_k) is not int or top_k < 1:
        raise UserError(
            f"teacher.top_k={top_k} is not valid. Expected auto, null, or an integer of at least 1.",
            code="invalid_value",
        )
    if conflict is not None:
        raise UserError(
            f"teacher.top_k={top_k} does not work with {conflict}. Set teacher.top_k=null.",
            code="unsupported_setting",
        )
    return min(top_k, task.output_size - 1)


def _find_conflict(
    config: ExperimentConfig, method: Method | None, task: Task, is_precomputed: bool
) -> str | None:
    """Describe the part of the experiment that rules out top-k outputs, or return None."""
    if not isinstance(task, ClassificationTask):
        return f"data.task={task.name}"
    if is_precomputed:
        return "precomputed outputs, which are not cached"
    if method is None or not method.uses_teacher:
        return None
    if config.teacher.get("sample_size") is not None:
        return "teacher.sample_size, which labels each batch instead of reading the cache"
    if type(method) not in TOP_K_METHOD_CLASSES:
        return f"model={config.model.name}, which needs every member's logits"
    if method.uses_temperature and config.temperature.initial != 1:
        return (
            f"temperature.initial={config.temperature.initial:g}, which needs every member's logits"
        )
    if isinstance(method, MomentMethod) and method.top_k is not None:
        return "model.options.top_k"
    return None


def adapt_method(method: Method, top_k: int | None) -> Method:
    """Return the form of `method` that learns from the outputs of `top_k`, a result of `resolve_top_k`."""
    if top_k is None or not method.uses_teacher:
        return method
    if isinstance(method, MomentMethod):
        return method.with_top_k(top_k)
    return TopKDistillationLoss(top_k)
