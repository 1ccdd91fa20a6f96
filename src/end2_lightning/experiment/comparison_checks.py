"""Refuse a comparison whose outcome would mislead: of models of different problems, or on their training rows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from end2_lightning.artifacts.predictions import read_predictions
from end2_lightning.artifacts.run_directory import find_run_directory
from end2_lightning.deployment.decision_checks import describe_error_limit
from end2_lightning.deployment.overlap import has_training_rows
from end2_lightning.experiment.saved_model import SavedModel
from end2_lightning.experiment.training_overlap import was_trained_on
from end2_lightning.tabular.table import to_name_list
from end2_lightning.tasks.base import Task
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.label_names import format_label
from end2_lightning.utils.text_normalization import normalize_name


def check_compatible_models(new: SavedModel, baseline: SavedModel) -> None:
    """Raise `UserError` unless `new` can replace `baseline`: it must take the same inputs and give the same outputs."""
    _check_same_names("task", [new.task.name], [baseline.task.name])
    _check_same_names("input type", [new.input_kind.modality], [baseline.input_kind.modality])
    if new.default_target and baseline.default_target:
        new_targets = _normalize_names(to_name_list(new.default_target))
        baseline_targets = _normalize_names(to_name_list(baseline.default_target))
        _check_same_names("target", new_targets, baseline_targets)
    _check_same_names("class", _list_class_names(new.task), _list_class_names(baseline.task))

    new_columns = _normalize_names(new.reader.required_columns)
    baseline_columns = _normalize_names(baseline.reader.required_columns)
    _check_same_names("input column", new_columns, baseline_columns)

    if baseline.decision_rule is not None and new.decision_rule is None:
        raise UserError(
            f"The baseline accepts rows that are {describe_error_limit(baseline.decision_rule)}, and {new.path} has "
            "no error limit. Add decision.max_error to it with `end2 calibrate`.",
            code="incompatible_models",
        )


def _normalize_names(names: Sequence[str]) -> list[str]:
    return [normalize_name(name) for name in names]


def _list_class_names(task: Task) -> list[str]:
    """Return the classes, labels or targets of `task` as text, in which the class 1.0 equals the class 1."""
    return [format_label(label).removesuffix(".0") for label in task.classes]


def _check_same_names(noun: str, new_names: Sequence[str], baseline_names: Sequence[str]) -> None:
    only_new = [repr(name) for name in new_names if name not in baseline_names]
    only_baseline = [repr(name) for name in baseline_names if name not in new_names]
    clauses = []
    if only_new:
        clauses.append(f"only the new model has the {noun} {console.format_list(only_new)}")
    if only_baseline:
        clauses.append(f"only the baseline has the {noun} {console.format_list(only_baseline)}")
    if clauses:
        raise UserError(
            f"The models cannot be compared: {', and '.join(clauses)}. Check each one with `end2 evaluate`.",
            code="incompatible_models",
        )


def match_class_order(new_task: Task, baseline_task: Task) -> list[int]:
    """Return the index in `baseline_task` of each class, label or target of `new_task`."""
    baseline_indices = {name: index for index, name in enumerate(_list_class_names(baseline_task))}
    return [baseline_indices[name] for name in _list_class_names(new_task)]


def find_unseen_rows(model: SavedModel, row_hashes: np.ndarray, input_path: Path) -> np.ndarray:
    """Return the mask [n] of the rows that `model` was not trained on, as far as that can be checked.

    Args:
        model: One of the compared models.
        row_hashes: The result [n] of `hash_examples` for the labeled rows of `input_path`.
        input_path: The compared file.

    Raises:
        UserError: If `end2 evaluate` would report the file as in-sample. Fewer training rows are only excluded.
    """
    run = find_run_directory(model.path)
    if was_trained_on(row_hashes, input_path, model.metadata, run):
        raise UserError(
            f"{model.path} was trained on rows of {input_path}, which would favor it. "
            "Compare on rows that neither model was trained on.",
            code="in_sample",
        )

    is_unseen = np.ones(len(row_hashes), bool)
    training_hashes = None if run is None else read_predictions(run.path).train_row_hashes
    if training_hashes is None:
        _report_partial_check(model, input_path)
    elif has_training_rows(row_hashes, training_hashes, min_fraction=0):
        is_unseen = ~np.isin(row_hashes, training_hashes)
        seen_rows = console.format_count(int((~is_unseen).sum()), "row")
        diagnostics.emit_warning(
            "training_rows_excluded",
            f"{model.path} was trained on {seen_rows} of {input_path}, which the comparison excludes.",
        )
    return is_unseen


def _report_partial_check(model: SavedModel, input_path: Path) -> None:
    """Report that `model` holds no hashes of single training rows, so it may have been trained on `input_path`."""
    hint = f"Make sure that {input_path} has none of them."
    if model.drift_reference is None or model.drift_reference.row_digests is None:
        message = f"{model.path} does not record its training rows."
        diagnostics.emit_warning("training_rows_unknown", message, hint)
    else:
        message = f"{model.path} recognizes its whole training file, but not single rows of it."
        diagnostics.emit_note("training_file_checked", message, hint)
