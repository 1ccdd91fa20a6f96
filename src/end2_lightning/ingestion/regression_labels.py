"""Read the targets of a regression task, which has one or several numbers for each row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from end2_lightning.ingestion.labels import (
    check_output_names,
    create_directory_labels_error,
    create_tuple_series,
    find_labeled_rows,
    get_single_target,
    read_label_vector,
)
from end2_lightning.ingestion.outlier_targets import (
    select_inlier_targets,
    warn_about_outlier_targets,
)
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.tabular.table import Table
from end2_lightning.tasks.multi_regression import MultiRegressionTask
from end2_lightning.tasks.regression import RegressionTask
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.text_normalization import normalize_name


@dataclass(frozen=True)
class RegressionLabelReader:
    """The `LabelReader` whose tensor contains float64 targets [N].

    Attributes:
        task: The task.
    """

    task: RegressionTask

    def read_table(
        self, table: Table, targets: list[str], is_categorical: bool
    ) -> tuple[np.ndarray, pd.Series]:
        """Read the only column in `targets` from `table`, as numbers."""
        target = get_single_target(targets, self.task.name)
        row_indices = find_labeled_rows(table, target, table.get_missing_mask(target))
        values = pd.Series(table.get_numbers(target), table.cells.index)
        return row_indices, values.iloc[row_indices]

    def read_array(
        self,
        array: np.ndarray,
        row_count: int,
        source_name: str,
        names: Sequence[object] = (),
    ) -> pd.Series:
        """Read `row_count` finite numbers from `array`, which is [N] or [N, 1]. `names` is unused."""
        is_matrix = array.ndim == 2 and len(array) == row_count
        if is_matrix and array.dtype.kind in "uif" and array.shape[1] > 1:
            raise UserError(
                f"{source_name} has {array.shape[1]} targets. Provide one, or train with data.task=multi_regression.",
                code="task_mismatch",
            )
        return read_label_vector(
            array, row_count, source_name, dtype_kinds="buif", expected="number"
        )

    def read_directory_names(self, names: pd.Series, source_name: str) -> pd.Series:
        """Raise `UserError`, because the directories in `source_name` specify classes."""
        raise UserError(
            f"{source_name} has a directory for each class, but the task is regression. Provide an .npz file with x "
            "and y, and train with data=arrays.",
            code="task_mismatch",
        )

    def fit_task(self, raw_dataset: RawDataset, merge_spellings: bool) -> RegressionTask:
        """Return the task unchanged: it has no classes to infer from `raw_dataset`."""
        return self.task

    def check_task_choice(self, raw_dataset: RawDataset) -> None:
        """Accept any numeric targets."""

    def to_tensor(self, labels: pd.Series, source_name: str) -> Tensor:
        """Return `labels` as float64 targets [N]."""
        return torch.tensor(labels.to_numpy(float))

    def select_usable_rows(
        self, labels: Tensor, raw_dataset: RawDataset, keep_outliers: bool
    ) -> Tensor:
        """Return a mask [N] of the `labels` that are not sentinels, or of all with `keep_outliers`."""
        is_usable = select_inlier_targets(labels.numpy(), raw_dataset, keep_outliers)
        return torch.from_numpy(is_usable)

    def check_test_labels(self, labels: Tensor, raw_dataset: RawDataset) -> None:
        """Warn about outliers among the `labels` of `raw_dataset`."""
        warn_about_outlier_targets(labels.numpy(), raw_dataset)

    def get_strata(self, labels: Tensor) -> None:
        """Return None: regression splits are not stratified."""
        return


@dataclass(frozen=True)
class MultiRegressionLabelReader:
    """The `LabelReader` whose tensor contains float64 targets [N, L], with NaN for a missing value.

    Attributes:
        task: The task. After `fit_task`, its `classes` are the names of the L targets.
    """

    task: MultiRegressionTask

    def read_table(
        self, table: Table, targets: list[str], is_categorical: bool
    ) -> tuple[np.ndarray, pd.Series]:
        """Read the columns `targets` from `table`. If they are the training targets, they get the training order."""
        if len(targets) == 1:
            raise UserError(
                f"data.task={self.task.name} needs several columns. List them, as in data.target=[{targets[0]},other].",
                code="task_mismatch",
            )

        training_names = [normalize_name(str(name)) for name in self.task.classes]
        if sorted(training_names) == sorted(map(normalize_name, targets)):
            targets = sorted(targets, key=lambda name: training_names.index(normalize_name(name)))

        values = np.column_stack([table.get_numbers(name) for name in targets])
        is_unlabeled = np.isnan(values).all(1)
        row_indices = find_labeled_rows(table, " or ".join(targets), is_unlabeled)
        row_numbers = table.cells.index[row_indices]
        labels = create_tuple_series(values[row_indices].tolist(), row_numbers, targets)
        return row_indices, labels

    def read_array(
        self,
        array: np.ndarray,
        row_count: int,
        source_name: str,
        names: Sequence[object] = (),
    ) -> pd.Series:
        """Read `array` [row_count, L]. Its columns are numbered unless there are L `names`."""
        if array.ndim != 2 or len(array) != row_count or array.dtype.kind not in "buif":
            raise UserError(
                f"{source_name} contains {array.dtype} of shape {array.shape}. "
                f"Provide numbers of shape ({row_count}, targets).",
                code="invalid_label",
            )

        is_invalid = np.isinf(array).any(1) | np.isnan(array).all(1)
        if is_invalid.any():
            raise UserError(
                f"{source_name} has an infinite value, or none, in row {is_invalid.argmax()}. Remove that row.",
                code="invalid_label",
            )

        target_count = array.shape[1]
        if len(names) != target_count:
            names = range(target_count)
        return create_tuple_series(array.tolist(), None, names)

    def read_directory_names(self, names: pd.Series, source_name: str) -> pd.Series:
        """Raise `UserError`, because the directories in `source_name` specify classes."""
        raise create_directory_labels_error(source_name)

    def fit_task(self, raw_dataset: RawDataset, merge_spellings: bool) -> MultiRegressionTask:
        """Return the task with the target names of `raw_dataset`."""
        names = raw_dataset.labels.attrs["classes"]
        check_output_names(self.task, names, raw_dataset.labels_source_name)
        return replace(self.task, classes=names)

    def check_task_choice(self, raw_dataset: RawDataset) -> None:
        """Accept any numeric targets."""

    def to_tensor(self, labels: pd.Series, source_name: str) -> Tensor:
        """Return `labels` as float64 targets [N, L], or raise `UserError` if L differs from that of training."""
        targets = torch.tensor(labels.tolist(), dtype=torch.float64)
        if targets.shape[1] != len(self.task.classes):
            raise UserError(
                f"{source_name} has {targets.shape[1]} targets. Provide all of {self.task.classes!s:.200}.",
                code="length_mismatch",
            )
        return targets

    def select_usable_rows(
        self, labels: Tensor, raw_dataset: RawDataset, keep_outliers: bool
    ) -> Tensor:
        """Return a mask [N] of the rows of `labels` without a sentinel, or of all with `keep_outliers`."""
        is_usable = np.ones(len(labels), bool)
        for values, is_present, target_dataset in self._iterate_targets(labels, raw_dataset):
            if len(values) < 2:
                raise UserError(
                    f"{target_dataset.labels_source_name} has {len(values)} values; expected at least 2. "
                    "Provide more, or remove it from data.target.",
                    code="too_few_rows",
                )
            is_usable[is_present] &= select_inlier_targets(values, target_dataset, keep_outliers)
        return torch.from_numpy(is_usable)

    def check_test_labels(self, labels: Tensor, raw_dataset: RawDataset) -> None:
        """Warn about outliers in each column of the `labels` of `raw_dataset`."""
        for values, _, target_dataset in self._iterate_targets(labels, raw_dataset):
            if len(values):
                warn_about_outlier_targets(values, target_dataset)

    def get_strata(self, labels: Tensor) -> None:
        """Return None: regression splits are not stratified."""
        return

    def _iterate_targets(
        self,
        labels: Tensor,
        raw_dataset: RawDataset,
    ) -> Iterator[tuple[np.ndarray, np.ndarray, RawDataset]]:
        """For each column of `labels`, yield its non-missing values [n], their mask [N], and their dataset."""
        for name, column in zip(self.task.classes, labels.numpy().T, strict=True):
            is_present = ~np.isnan(column)
            values = column[is_present]
            row_numbers = raw_dataset.labels.index[is_present]
            target_dataset = replace(
                raw_dataset,
                labels=pd.Series(values, row_numbers, name=raw_dataset.labels.name),
                labeled_indices=raw_dataset.labeled_indices[is_present],
                labels_source_name=f"The target {name!r} of {raw_dataset.inputs_source_name}",
            )
            yield values, is_present, target_dataset
