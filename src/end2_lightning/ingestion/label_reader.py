"""The protocol by which loaders read and validate labels, and the lookup of its implementation.

Labels are first a Series of the user's original values. `to_tensor` converts them to a tensor [N], or [N, L] for a task
with L outputs.
"""

from typing import Protocol

import pandas as pd
from torch import Tensor

from end2_lightning.ingestion.classification_labels import ClassificationLabelReader
from end2_lightning.ingestion.multilabel_labels import MultilabelReader
from end2_lightning.ingestion.raw_dataset import LabelParser, RawDataset
from end2_lightning.ingestion.regression_labels import (
    MultiRegressionLabelReader,
    RegressionLabelReader,
)
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.multi_regression import MultiRegressionTask
from end2_lightning.tasks.multilabel import MultilabelTask
from end2_lightning.tasks.regression import RegressionTask


class LabelReader(LabelParser, Protocol):
    """Parses one task's labels, validates them, and converts them to a tensor."""

    def fit_task(self, raw_dataset: RawDataset, merge_spellings: bool) -> Task:
        """Return the task with the classes and the label format of the training data.

        Args:
            raw_dataset: The training data.
            merge_spellings: Whether labels that differ only in letter case or spacing are one class.
        """

    def check_task_choice(self, raw_dataset: RawDataset) -> None:
        """Raise `UserError` if the labels of `raw_dataset` look like those of another task."""

    def to_tensor(self, labels: pd.Series, source_name: str) -> Tensor:
        """Return `labels` as class indices, indicators or float64 targets. `source_name` is their name in messages."""

    def select_usable_rows(
        self, labels: Tensor, raw_dataset: RawDataset, keep_outliers: bool
    ) -> Tensor:
        """Return a mask [N] of the rows to train on, and warn about suspicious labels.

        Args:
            labels: The result of `to_tensor`.
            raw_dataset: The training data that `labels` are from.
            keep_outliers: The value of `data.keep_wild_targets`.
        """

    def check_test_labels(self, labels: Tensor, raw_dataset: RawDataset) -> None:
        """Warn about the `labels` of the test data `raw_dataset` that would distort the metrics."""

    def get_strata(self, labels: Tensor) -> Tensor | None:
        """Return the stratum [N] of each of `labels` for a stratified split, or None if the task has no strata."""


def create_label_reader(task: Task) -> LabelReader:
    """Return the label reader of `task`. If `task` has classes, labels are read as they were in training."""
    match task:
        case ClassificationTask():
            return ClassificationLabelReader(task)
        case RegressionTask():
            return RegressionLabelReader(task)
        case MultilabelTask():
            return MultilabelReader(task)
        case MultiRegressionTask():
            return MultiRegressionLabelReader(task)
    raise TypeError(f"{type(task).__name__} has no LabelReader.")
