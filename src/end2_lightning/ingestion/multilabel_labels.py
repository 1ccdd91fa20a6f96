"""Read the labels of a multilabel task, which has any number of labels for each row.

`label_cells.py` parses the individual cells.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from end2_lightning.ingestion.label_cells import (
    infer_blank_label,
    parse_label_lists,
    read_indicator_column,
    resolve_blanks,
)
from end2_lightning.ingestion.labels import (
    check_output_names,
    create_directory_labels_error,
    create_tuple_series,
    find_class_indices,
    find_labeled_rows,
    has_similar_classes,
    merge_label_spellings,
)
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.tabular.table import Table
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.label_format import apply_label_format, get_label_format
from end2_lightning.tasks.multilabel import MultilabelTask
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.label_names import format_label, normalize_label


@dataclass(frozen=True)
class UnknownLabel:
    """An entry of a row's labels which states that it is unknown whether the label `name` applies."""

    name: object


@dataclass(frozen=True)
class MultilabelReader:
    """The `LabelReader` whose tensor contains indicators [N, L]: int64, or float64 with NaN if any is unknown.

    Attributes:
        task: The task. It has no classes until `fit_task` has read the training file.
    """

    task: MultilabelTask

    def read_table(
        self, table: Table, targets: list[str], is_categorical: bool
    ) -> tuple[np.ndarray, pd.Series]:
        """Read `targets` from `table`: one column that lists each row's labels, or several indicator columns."""
        if len(targets) == 1:
            return self._read_list_column(table, targets[0])

        indicators = np.column_stack([read_indicator_column(table, name) for name in targets])
        blank_label = self._resolve_blank_label(indicators, targets, table.source_name)
        indicators = resolve_blanks(indicators, targets, blank_label, table.source_name)

        is_unlabeled = np.isnan(indicators).all(1)
        row_indices = find_labeled_rows(table, " or ".join(targets), is_unlabeled)
        row_numbers = table.cells.index[row_indices]
        labels = _convert_indicators(indicators[row_indices], row_numbers, targets)
        self._record_label_format(labels, blank_label)
        return row_indices, labels

    def read_array(
        self,
        array: np.ndarray,
        row_count: int,
        source_name: str,
        names: Sequence[object] = (),
    ) -> pd.Series:
        """Read `array`: indicators [row_count, L] of the labels `names`, or each row's labels as a string or a list."""
        has_one_cell_per_row = array.shape == (row_count,) and array.dtype.kind in "USO"
        if has_one_cell_per_row:
            if all(isinstance(cell, str | bytes) for cell in array):
                cells = pd.Series([format_label(cell) for cell in array])
                return self._parse_cells(cells, None, source_name)
            if all(isinstance(cell, Iterable) for cell in array):
                return create_tuple_series(array, None, [])
        return self._read_indicator_matrix(array, row_count, source_name, names)

    def read_directory_names(self, names: pd.Series, source_name: str) -> pd.Series:
        """Raise `UserError`, because each directory in `source_name` specifies only one class."""
        raise create_directory_labels_error(source_name)

    def fit_task(self, raw_dataset: RawDataset, merge_spellings: bool) -> Task:
        """Return the task with the labels of `raw_dataset`. With `merge_spellings`, case and spacing are ignored."""
        attributes = raw_dataset.labels.attrs
        if not attributes["classes"]:
            normalize = normalize_label if merge_spellings else format_label
            all_labels = pd.Series(_flatten_labels(raw_dataset.labels), dtype=object)
            attributes["classes"] = merge_label_spellings(all_labels, normalize)

        classes = attributes["classes"]
        check_output_names(self.task, classes, raw_dataset.labels_source_name)
        task = replace(self.task, classes=classes)
        label_format = attributes.get("label_format", get_label_format(self.task))
        return apply_label_format(task, **label_format)

    def check_task_choice(self, raw_dataset: RawDataset) -> None:
        """Accept any labels, because `parse_label_lists` has rejected ambiguous cells."""

    def to_tensor(self, labels: pd.Series, source_name: str) -> Tensor:
        """Return the indicators [N, L] of `labels`, or raise `UserError` for a label that the task lacks."""
        classes = self.task.classes
        entries = _flatten_labels(labels)
        is_unknown = np.array([isinstance(entry, UnknownLabel) for entry in entries], bool)
        names = pd.Series([_get_label_name(entry) for entry in entries], dtype=object)
        normalize = format_label if has_similar_classes(classes) else normalize_label
        class_indices = find_class_indices(names, classes, source_name, normalize)

        column_names = labels.attrs.get("classes")
        if column_names and len(column_names) < len(classes):
            raise UserError(
                f"{source_name} has {len(column_names)} of the {len(classes)} labels. Provide a column for each.",
                code="length_mismatch",
            )

        dtype = torch.float64 if is_unknown.any() else torch.long
        indicators = torch.zeros(len(labels), len(classes), dtype=dtype)
        entry_counts = labels.map(len)
        row_indices = np.repeat(np.arange(len(labels)), entry_counts)
        indicators.numpy()[row_indices, class_indices] = np.where(is_unknown, np.nan, 1)
        return indicators

    def select_usable_rows(
        self, labels: Tensor, raw_dataset: RawDataset, keep_outliers: bool
    ) -> Tensor:
        """Return a mask [N] of all rows, and warn about the columns of `labels` with fewer than two positives."""
        positive_counts = labels.nansum(0)
        rare_names = []
        for name, positive_count in zip(self.task.classes, positive_counts, strict=True):
            if positive_count < 2:
                rare_names.append(repr(name))
        if rare_names:
            message = f"At most one row has the label {console.format_list(rare_names)}."
            diagnostics.emit_warning("lone_rows", message, "It cannot be learned.")
        return torch.ones(len(labels), dtype=torch.bool)

    def check_test_labels(self, labels: Tensor, raw_dataset: RawDataset) -> None:
        """Accept all `labels`, because `to_tensor` has rejected unknown classes."""

    def get_strata(self, labels: Tensor) -> Tensor:
        """Return the index [N] of each row's rarest label in `labels` [N, L], or L for a row without labels."""
        positives = self.task.fill_unknown(labels)
        positive_counts = positives.sum(0).clamp(min=1)
        rarest_indices = (positives / positive_counts).argmax(1)
        return torch.where(positives.any(1), rarest_indices, len(self.task.classes))

    def _read_list_column(self, table: Table, target: str) -> tuple[np.ndarray, pd.Series]:
        """Read the column `target` of `table`, whose cells list each row's labels."""
        texts = table.get_texts(target)
        # "none" is a label, not a missing value.
        class_names = {"none", *map(normalize_label, self.task.classes)}
        is_class_name = texts.str.casefold().isin(class_names).to_numpy()
        is_missing = table.get_missing_mask(target) & ~is_class_name
        cells = texts.mask(is_missing, "")

        is_empty = (cells == "").to_numpy()
        if not self.task.classes and not self.task.blank_label and is_empty.any():
            empty_rows = console.format_count(int(is_empty.sum()), "row")
            diagnostics.emit_note(
                "no_labels_apply",
                f"An empty {target!r}, as in {empty_rows}, means that no label applies.",
                "If they are not labelled, add data.blank_label=unknown.",
            )

        is_unlabeled = is_empty & (self.task.blank_label == "unknown")
        row_indices = find_labeled_rows(table, target, is_unlabeled)
        cells = cells.iloc[row_indices]
        source_name = f"The column {target!r} of {table.source_name}"
        labels = self._parse_cells(cells, cells.index, source_name)
        return row_indices, labels

    def _parse_cells(self, cells: pd.Series, index: pd.Index | None, source_name: str) -> pd.Series:
        """Return the tuple of labels in each of `cells`, with the row numbers `index`."""
        distinct_cells = cells.unique().tolist()
        labels_by_cell = parse_label_lists(
            distinct_cells, self.task.separators, self.task.classes, source_name
        )
        label_lists = [labels_by_cell[cell] for cell in cells]
        labels = create_tuple_series(label_lists, index, [])
        self._record_label_format(labels, self.task.blank_label)
        return labels

    def _read_indicator_matrix(
        self,
        array: np.ndarray,
        row_count: int,
        source_name: str,
        names: Sequence[object],
    ) -> pd.Series:
        """Read the indicators `array` [row_count, L]. `names` defaults to the task's labels, or to 0, 1, ..."""
        if not _is_indicator_matrix(array, row_count):
            raise UserError(
                f"{source_name} contains {array.dtype} of shape {array.shape}. Provide zeros and ones of shape "
                f"({row_count}, labels), or each row's labels joined by |.",
                code="invalid_label",
            )

        column_count = array.shape[1]
        if not names:
            names = self.task.classes
        if not names:
            names = range(column_count)
        names = list(names)
        if len(names) != column_count:
            raise UserError(
                f"{source_name} has {column_count} columns, and there are {len(names)} labels. "
                "Provide one column for each label.",
                code="length_mismatch",
            )

        blank_label = self._resolve_blank_label(array, names, source_name)
        indicators = resolve_blanks(array, names, blank_label, source_name)
        is_unlabeled = np.isnan(indicators).all(1)
        if is_unlabeled.any():
            raise UserError(
                f"{source_name} has no known label in row {is_unlabeled.argmax()}. Remove that row.",
                code="invalid_label",
            )
        labels = _convert_indicators(indicators, None, names)
        self._record_label_format(labels, blank_label)
        return labels

    def _resolve_blank_label(
        self, indicators: np.ndarray, names: Sequence[object], source_name: str
    ) -> str | None:
        """Return `task.blank_label` if it is configured or fitted, and otherwise infer it from `indicators` [N, L]."""
        if self.task.blank_label or self.task.classes:
            return self.task.blank_label
        return infer_blank_label(indicators, names, source_name)

    def _record_label_format(self, labels: pd.Series, blank_label: str | None) -> None:
        """Store the label format with `blank_label` in `labels.attrs`, for `fit_task`."""
        task = replace(self.task, blank_label=blank_label)
        labels.attrs["label_format"] = get_label_format(task)


def _is_indicator_matrix(array: np.ndarray, row_count: int) -> bool:
    """Return whether `array` is a numeric matrix with `row_count` rows that contains only 0, 1 and NaN."""
    if array.ndim != 2 or len(array) != row_count or array.dtype.kind not in "buif":
        return False
    is_valid = np.isin(array, (0, 1)) | np.isnan(array)
    return bool(is_valid.all())


def _get_label_name(entry: object) -> object:
    if isinstance(entry, UnknownLabel):
        return entry.name
    return entry


def _flatten_labels(labels: pd.Series) -> list[object]:
    """Return the entries of all tuples in `labels`, in order."""
    entries: list[object] = []
    for row_labels in labels:
        entries.extend(row_labels)
    return entries


def _convert_indicators(
    indicators: np.ndarray, index: pd.Index | None, names: Sequence[object]
) -> pd.Series:
    """Convert `indicators` [N, L] to a tuple of `names` for each row, with an `UnknownLabel` for each NaN."""
    unknown_labels = [UnknownLabel(name) for name in names]
    label_lists = []
    for row in indicators:
        row_labels = []
        for column_index in np.flatnonzero(row).tolist():
            if row[column_index] == 1:
                row_labels.append(names[column_index])
            else:
                row_labels.append(unknown_labels[column_index])
        label_lists.append(row_labels)
    return create_tuple_series(label_lists, index, names)
