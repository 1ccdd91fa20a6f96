"""`RawDataset`, a user's labeled rows before any preprocessing is fitted to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from end2_lightning.data.numpy_files import read_arrays, select_array
from end2_lightning.tabular.association import has_association
from end2_lightning.tabular.table import Table, Target, to_name_list
from end2_lightning.utils.errors import UserError

#: In an association test, a column with at most this many distinct values is categorical.
MAX_CATEGORICAL_CARDINALITY = 20


class LabelParser(Protocol):
    """Parses one task's labels into a Series of the user's original values. `create_label_reader` returns one."""

    def read_table(
        self, table: Table, targets: list[str], is_categorical: bool
    ) -> tuple[np.ndarray, pd.Series]:
        """Read labels from a table.

        Args:
            table: The table.
            targets: The columns that `data.target` names.
            is_categorical: Whether `data.categorical` lists the target.

        Returns:
            The indices of the rows that have a label, and those labels, indexed by their row numbers.
        """

    def read_array(
        self,
        array: np.ndarray,
        row_count: int,
        source_name: str,
        names: Sequence[object] = (),
    ) -> pd.Series:
        """Read labels from an array.

        Args:
            array: The labels, [N] or [N, L].
            row_count: The expected N.
            source_name: The name of `array` in messages.
            names: The class names that the values may index, or the names of the L columns.
        """

    def read_directory_names(self, names: pd.Series, source_name: str) -> pd.Series:
        """Read labels from the `names` of the images' directories. `source_name` is their parent in messages."""


@dataclass(frozen=True)
class RawDataset:
    """The N rows of a user's file or objects, of which n have a label.

    Attributes:
        inputs: All N inputs, in any form that their reader accepts.
        row_count: N.
        labels: The user's original labels [n], indexed by the row numbers that messages use.
        labeled_indices: The index [n] in `inputs` of each label's row.
        labels_source_name: The name of the labels in messages.
        inputs_source_name: The name of the inputs in messages.
        classes: The class names that were stored with the labels, in order, or empty.
        table: The file's cells, if the labels are a column of a table.
    """

    inputs: Any
    row_count: int
    labels: pd.Series
    labeled_indices: np.ndarray
    labels_source_name: str
    inputs_source_name: str
    classes: Sequence[object] = ()
    table: Table | None = None

    @classmethod
    def from_labeled_inputs(
        cls,
        inputs: object,
        labels: pd.Series,
        labels_source_name: str,
        inputs_source_name: str,
        classes: Sequence[object] = (),
    ) -> RawDataset:
        """Return the dataset in which every row has a label.

        Args:
            inputs: The N inputs.
            labels: The N labels.
            labels_source_name: The name of `labels` in messages.
            inputs_source_name: The name of `inputs` in messages.
            classes: The class names that were stored with the labels.
        """
        row_count = len(labels)
        return cls(
            inputs=inputs,
            row_count=row_count,
            labels=labels,
            labeled_indices=np.arange(row_count),
            labels_source_name=labels_source_name,
            inputs_source_name=inputs_source_name,
            classes=classes,
        )

    @classmethod
    def from_table(
        cls,
        table: Table,
        target: Target,
        label_parser: LabelParser,
        is_categorical: bool = False,
    ) -> RawDataset:
        """Return the dataset of a table that contains its labels.

        Args:
            table: The inputs and the labels.
            target: The label column or columns.
            label_parser: The parser of the task's labels.
            is_categorical: Whether `data.categorical` lists the target.
        """
        target_columns = to_name_list(table.resolve_target(target))
        if len(set(target_columns)) < len(target_columns):
            raise UserError(
                f"The target names a column twice: {target_columns!s:.200}. List each column once.",
                code="invalid_value",
            )

        labeled_indices, labels = label_parser.read_table(table, target_columns, is_categorical)
        if len(target_columns) == 1:
            labels.name = target_columns[0]
            labels_source_name = f"The column {target_columns[0]!r} of {table.source_name}"
        else:
            labels.name = tuple(target_columns)
            labels_source_name = f"The target in {table.source_name}"

        return cls(
            inputs=table,
            row_count=len(table),
            labels=labels,
            labeled_indices=labeled_indices,
            labels_source_name=labels_source_name,
            inputs_source_name=table.source_name,
            table=table,
        )

    @classmethod
    def from_npz(
        cls,
        path: Path,
        label_parser: LabelParser,
        suffixes: Sequence[str],
        classes: Sequence[object] = (),
    ) -> RawDataset:
        """Return the dataset of the arrays `x<suffix>` and `y<suffix>` in an .npz file.

        Args:
            path: The file.
            label_parser: The parser of the task's labels.
            suffixes: The suffixes to try, in order.
            classes: The class names that the labels may index, unless the file has an array `classes`.
        """
        arrays = read_arrays(path)
        inputs = select_array(arrays, [f"x{suffix}" for suffix in suffixes], path)
        array_names = {name.lower() for name in arrays}
        input_suffixes = [suffix for suffix in suffixes if f"x{suffix}" in array_names]
        input_suffix = input_suffixes[0]

        # Labels with another suffix are acceptable only if they do not belong to other inputs.
        label_names = [f"y{input_suffix}"]
        for suffix in suffixes:
            if suffix not in input_suffixes:
                label_names.append(f"y{suffix}")

        classes = _read_class_names(arrays, classes)
        labels_source_name = f"y{input_suffix} in {path}"
        inputs_source_name = f"x{input_suffix} in {path}"
        row_count = len(inputs) if inputs.ndim else 0
        label_array = select_array(arrays, label_names, path)
        labels = label_parser.read_array(label_array, row_count, labels_source_name, classes)
        return cls.from_labeled_inputs(
            inputs, labels, labels_source_name, inputs_source_name, classes
        )

    def get_row_numbers(self) -> np.ndarray:
        """Return the number [N] by which messages refer to each row, or 0 for a row without a label."""
        row_numbers = np.zeros(self.row_count, int)
        row_numbers[self.labeled_indices] = self.labels.index
        return row_numbers

    def is_predictable_from_inputs(self, values: np.ndarray, row_mask: np.ndarray) -> bool:
        """Return whether any input column is associated with a categorical variable.

        Args:
            values: The variable [m], for the rows that `row_mask` selects.
            row_mask: A mask [n] of the labeled rows to test.
        """
        row_indices = self.labeled_indices[row_mask]
        tested_columns = []
        for column in self._list_input_columns():
            # A strictly increasing column is a row number, which would predict any contiguous block of rows.
            if column.dtype.kind == "f" and (np.diff(column) > 0).all():
                continue
            if len(pd.unique(column)) <= MAX_CATEGORICAL_CARDINALITY:
                column, _ = pd.factorize(column)
            tested_columns.append(column[row_indices])
        return has_association(values, tested_columns)

    def _list_input_columns(self) -> list[np.ndarray]:
        """Return the values [N] of each input column of a table or a matrix. Other inputs have no columns."""
        table = self.table
        if table is None:
            if isinstance(self.inputs, np.ndarray) and self.inputs.ndim == 2:
                return list(self.inputs.T.astype(float))
            return []

        target_columns = to_name_list(self.labels.name)
        columns = []
        for name in table.cells.columns.drop(target_columns):
            if table.get_column_type(name) == "number":
                columns.append(table.get_numeric_values(name))
            else:
                columns.append(table.get_categories(name))
        return columns


def _read_class_names(
    arrays: Mapping[str, np.ndarray], default_names: Sequence[object]
) -> list[object]:
    """Return the array `classes` of `arrays`, or else `default_names`. The result is empty if a name repeats."""
    names = arrays.get("classes", np.array(default_names)).reshape(-1)
    if names.dtype.kind == "S":
        names = np.char.decode(names, errors="replace")
    if len(set(names)) < len(names):
        return []
    return names.tolist()
