"""Store `data.label_separator` and `data.blank_label` on a task, which carries them from the dataset to the bundle."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from end2_lightning.tasks.base import Task
from end2_lightning.tasks.multilabel import MultilabelTask
from end2_lightning.utils.errors import UserError


def get_label_format(task: Task) -> dict[str, Any]:
    """Return the keyword arguments of `apply_label_format`, as a bundle stores them. Only multilabel has any."""
    if not isinstance(task, MultilabelTask):
        return {}
    return {"separator": list(task.separators), "blank_label": task.blank_label}


def apply_label_format(
    task: Task, separator: str | Sequence[str] | None = None, blank_label: str | None = None
) -> Task:
    """Return a copy of `task` with a label format.

    Args:
        task: The task to copy.
        separator: The value of `data.label_separator`.
        blank_label: The value of `data.blank_label`.

    Raises:
        UserError: If `separator` is invalid, or if a format is set and `task` is not multilabel.
    """
    if isinstance(task, MultilabelTask):
        return replace(task, separators=_parse_separators(separator), blank_label=blank_label)
    for key, value in (("label_separator", separator), ("blank_label", blank_label)):
        if value:
            raise UserError(
                f"data.{key} is for multilabel data, and the task is {task.name}. Add data.task=multilabel.",
                code="unsupported_setting",
            )
    return task


def _parse_separators(separator: str | Sequence[str] | None) -> tuple[str, ...]:
    """Convert one separator, a list of them or None to a tuple of non-empty strings."""
    values = separator if isinstance(separator, list | tuple) else [separator]
    separators = []
    for value in values:
        if value is None:
            continue
        if not isinstance(value, str) or not value:
            raise UserError(
                f"data.label_separator={separator!r} is not valid. Use a string, such as space or /, or a list.",
                code="invalid_value",
            )
        separators.append(value)
    return tuple(separators)
