"""Read the labels of a classification task, which has one class for each row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from end2_lightning.ingestion.labels import (
    MAX_NUMERIC_CLASS_COUNT,
    check_ambiguous_missing_value,
    check_similar_spellings,
    find_class_indices,
    find_joined_class,
    find_labeled_rows,
    get_single_target,
    has_similar_classes,
    infer_classes,
    read_label_vector,
)
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.tabular.table import Table
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.label_names import format_label, normalize_label

#: Matches the cells that parsing as a number would alter: leading zeros, as in 007, and durations, as in `2 days`.
FORMATTED_NUMBER_PATTERN = "0[0-9]|.*(day|:)"
INTEGER_PATTERN = "-?[0-9]+"


@dataclass(frozen=True)
class ClassificationLabelReader:
    """The `LabelReader` whose tensor contains int64 indices [N] into `task.classes`.

    Attributes:
        task: The task. It has no classes until `fit_task` has read the training file.
    """

    task: ClassificationTask

    def read_table(
        self, table: Table, targets: list[str], is_categorical: bool
    ) -> tuple[np.ndarray, pd.Series]:
        """Read the only column in `targets` from `table`. With `is_categorical`, only empty cells are missing."""
        target = get_single_target(targets, self.task.name)
        texts = table.get_texts(target)
        is_missing = table.get_missing_mask(target)
        has_text_classes = any(isinstance(name, str) for name in self.task.classes)
        is_numeric = table.get_column_type(target) == "number" and not has_text_classes

        if is_categorical:
            is_missing = (texts == "").to_numpy()
        elif not is_numeric:
            is_missing = is_missing & ~self._mark_class_names(texts)
            if not self.task.classes:
                check_ambiguous_missing_value(table, target, is_missing)

        hint = ""
        missing_marker = max(texts[is_missing], default="")
        if missing_marker:
            hint = f"If {missing_marker!r} is a class, list {target!r} in data.categorical."
        row_indices = find_labeled_rows(table, target, is_missing, hint)

        labels = texts.iloc[row_indices]
        if is_numeric:
            labels = _parse_numeric_labels(labels, table, target, row_indices, is_categorical)
        return row_indices, labels

    def read_array(
        self,
        array: np.ndarray,
        row_count: int,
        source_name: str,
        names: Sequence[object] = (),
    ) -> pd.Series:
        """Read `row_count` labels from `array`, and replace them with `names` if they are all indices into those."""
        labels = read_label_vector(
            array, row_count, source_name, dtype_kinds="buifUS", expected="label, not one-hot,"
        )

        # If no class is numeric, a numeric label can only be a class index.
        if not names and all(map(_is_non_numeric_name, self.task.classes)):
            names = self.task.classes

        are_indices = labels.isin(range(len(names))).all()
        if are_indices:
            return labels.map(lambda index: names[int(index)])
        return labels

    def read_directory_names(self, names: pd.Series, source_name: str) -> pd.Series:
        """Return `names` unchanged: each directory name is a class."""
        return names

    def fit_task(self, raw_dataset: RawDataset, merge_spellings: bool) -> ClassificationTask:
        """Return the task with the classes of `raw_dataset`. With `merge_spellings`, case and spacing are ignored."""
        normalize = format_label
        if merge_spellings:
            check_similar_spellings(raw_dataset)
            normalize = normalize_label

        labels = raw_dataset.labels
        declared_classes = raw_dataset.classes
        if len(declared_classes) and labels.isin(declared_classes).all():
            classes = list(declared_classes)
        else:
            classes = infer_classes(labels, raw_dataset.labels_source_name, normalize)
        return replace(self.task, classes=classes, is_case_sensitive=not merge_spellings)

    def check_task_choice(self, raw_dataset: RawDataset) -> None:
        """Raise `UserError` if a class of `raw_dataset` looks like a list of labels."""
        joined_class = find_joined_class(self.task.classes)
        if joined_class:
            raise UserError(
                f"{raw_dataset.labels_source_name} has cells such as {joined_class!r:.60}, which look like several "
                "labels. If they are, add data.task=multilabel. If each cell is one class, add "
                "data.plain_classes=true.",
                code="ambiguous_label",
            )

    def to_tensor(self, labels: pd.Series, source_name: str) -> Tensor:
        """Return the class index [N] of each of `labels`, or raise `UserError` for an unknown class."""
        classes = self.task.classes
        normalize = normalize_label
        if self.task.is_case_sensitive or has_similar_classes(classes):
            normalize = format_label
        class_indices = find_class_indices(labels, classes, source_name, normalize)
        return torch.from_numpy(class_indices)

    def select_usable_rows(
        self, labels: Tensor, raw_dataset: RawDataset, keep_outliers: bool
    ) -> Tensor:
        """Return a mask [N] of all rows, and warn about the classes that occur only once in `labels`."""
        is_singleton = labels.bincount() == 1
        singleton_indices = is_singleton.nonzero().flatten()
        singleton_names = [repr(self.task.classes[index]) for index in singleton_indices]
        if singleton_names:
            diagnostics.emit_warning(
                "lone_rows",
                f"Only one row has the class {console.format_list(singleton_names)}.",
                "It is trained on, and cannot be tested.",
            )
        return torch.ones_like(labels, dtype=torch.bool)

    def check_test_labels(self, labels: Tensor, raw_dataset: RawDataset) -> None:
        """Accept all `labels`, because `to_tensor` has rejected unknown classes."""

    def get_strata(self, labels: Tensor) -> Tensor:
        """Return `labels` [N]: splits are stratified by class."""
        return labels

    def _mark_class_names(self, texts: pd.Series) -> np.ndarray:
        """Return a mask [N] of the `texts` that are a class even if they look like a missing value."""
        # "None" is always a class. "NA" is one if it was declared in training.
        class_names = {"none", *map(normalize_label, self.task.classes)}
        class_names.discard("")
        return texts.str.casefold().isin(class_names).to_numpy()


def _is_non_numeric_name(name: object) -> bool:
    return isinstance(name, str) and not name.isdigit()


def _parse_numeric_labels(
    texts: pd.Series,
    table: Table,
    target: str,
    row_indices: np.ndarray,
    is_categorical: bool,
) -> pd.Series:
    """Return `texts`, the cells at `row_indices` of the column `target`, as numbers, or unchanged if that is lossy."""
    if texts.str.match(FORMATTED_NUMBER_PATTERN).any():
        return texts
    if texts.str.fullmatch(INTEGER_PATTERN).all():
        return texts.map(int)  # exact for any number of digits

    numbers = table.get_numbers_or_nan(target)
    values = pd.Series(numbers[row_indices], texts.index)
    if values.notna().all():
        if (values % 1).any():
            return values
        return values.map(int)

    if values.nunique() > MAX_NUMERIC_CLASS_COUNT and not is_categorical:
        table.get_numbers(target)  # raises an error that names the non-numeric cell
    return texts
