"""Partition the labeled rows of a file into training, validation and test rows, and into cross-validation folds.

Every held-out set that is drawn here is verified against the `SplitRequirements` before it is returned.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from end2_lightning.config import DEFAULT_VALIDATION_FRACTION, UserDataConfig
from end2_lightning.data.dataset import Labelled
from end2_lightning.data.splitting import Splitter
from end2_lightning.ingestion.class_coverage import split_with_class_coverage
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.ingestion.split_constraints import SplitRequirements
from end2_lightning.ingestion.split_verification import (
    check_user_folds,
    select_scored_rows,
    verify_split,
)
from end2_lightning.tasks.base import Task
from end2_lightning.utils.errors import UserError

DEFAULT_TEST_FRACTION = 0.2
#: Only as many folds are used as are needed to test this many independent groups.
MIN_TESTED_GROUP_COUNT = 4000
#: Below this many rows, cross-validation is an error.
MIN_CROSS_VALIDATION_ROW_COUNT = 4
#: With more rows than this, a test set and a validation set of `MAX_HOLDOUT_ROW_COUNT` rows replace cross-validation.
MAX_CROSS_VALIDATION_ROW_COUNT = 100_000
MAX_HOLDOUT_ROW_COUNT = 5000
#: If the training rows are a single period, this fraction of the test period becomes the validation rows.
TEST_PERIOD_VALIDATION_FRACTION = 1 / 3


class IndexSplit(NamedTuple):
    """The indices of the rows that a model trains on, and of the rows that it is tested on."""

    train_indices: Tensor
    held_out_indices: Tensor


class Partition(NamedTuple):
    """The splits of a file's rows. `validation`, `test` and `folds` may be empty, and `folds` index `train`."""

    train: Labelled
    validation: Labelled
    test: Labelled
    folds: list[IndexSplit]


@dataclass(frozen=True)
class Partitioner:
    """Partitions the usable rows of a training file.

    Attributes:
        dataset: The n rows, with their split constraints.
        requirements: The conditions that every split of those rows must satisfy.
        task: The task, which defines the strata.
        config: The keys under `data`.
        has_test_file: Whether the user provides the test rows.
        has_validation_file: Whether the user provides the validation rows.
        user_fold_ids: The user's fold [N] of each row of the file, if any.
    """

    dataset: Labelled
    requirements: SplitRequirements
    task: Task
    config: UserDataConfig
    has_test_file: bool
    has_validation_file: bool
    user_fold_ids: np.ndarray | None

    def split_rows(self) -> Partition:
        """Return the partition, or raise `UserError` if it cannot satisfy the requirements."""
        uses_folds = self._uses_cross_validation()
        train_indices, validation_indices, test_indices = self._split_holdout_sets(uses_folds)
        is_validation_scored = self._mark_scored_rows(train_indices, validation_indices)
        validation_indices = validation_indices[is_validation_scored]
        is_test_scored = self._mark_scored_rows(train_indices, test_indices)
        test_indices = test_indices[is_test_scored]
        train = self.dataset[train_indices]

        folds = []
        if self.user_fold_ids is not None:
            folds = self._split_by_user_folds(train, self.user_fold_ids)
        elif uses_folds:
            folds = self._split_folds(train, train_indices)
        return Partition(train, self.dataset[validation_indices], self.dataset[test_indices], folds)

    def _uses_cross_validation(self) -> bool:
        """Return whether cross-validation replaces a validation set."""
        if self.user_fold_ids is not None:
            return True
        has_validation_size = self.config.validation_size is not None
        if has_validation_size or self.config.train_size or self.has_validation_file:
            return False
        return len(self.dataset) <= MAX_CROSS_VALIDATION_ROW_COUNT or has_timestamps(self.dataset)

    def _split_holdout_sets(self, uses_folds: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Return the indices into `dataset` of the training, the validation and the test rows."""
        config = self.config
        train_indices = torch.arange(len(self.dataset))
        validation_indices = train_indices[:0]
        test_indices = train_indices[:0]

        if not self.has_test_file and (config.test_size or not uses_folds):
            train_indices, test_indices = self._hold_out(
                train_indices, config.test_size, DEFAULT_TEST_FRACTION, "data.test_size"
            )

        if not uses_folds and not self.has_validation_file:
            if self._needs_validation_from_test_period(train_indices, test_indices):
                test_indices, validation_indices = self._split_test_period(test_indices)
            else:
                train_indices, validation_indices = self._hold_out(
                    train_indices,
                    config.validation_size,
                    DEFAULT_VALIDATION_FRACTION,
                    "data.validation_size",
                )

        if config.train_size and config.train_size < len(train_indices):
            splitter = self.dataset[train_indices].splitter
            _, sample_positions = splitter.split_randomly(
                config.train_size, config.seed, "data.train_size"
            )
            train_indices = train_indices[sample_positions]
        return train_indices, validation_indices, test_indices

    def _hold_out(
        self,
        indices: Tensor,
        size: int | float | None,
        default_fraction: float,
        config_key: str,
    ) -> IndexSplit:
        """Split `size` rows off `indices`. If `size`, the value of `config_key`, is None, a default applies."""
        if size is None:
            size = default_fraction
            if len(self.dataset) > MAX_CROSS_VALIDATION_ROW_COUNT:
                size = MAX_HOLDOUT_ROW_COUNT

        subset = self.dataset[indices]
        strata = create_label_reader(self.task).get_strata(subset.labels)
        train_positions, held_out_positions = split_with_class_coverage(
            subset, strata, size, self.config.seed, config_key
        )
        return IndexSplit(indices[train_positions], indices[held_out_positions])

    def _needs_validation_from_test_period(
        self, train_indices: Tensor, test_indices: Tensor
    ) -> bool:
        """Return whether the rows at `train_indices` are a single period, so that no later rows can be split off."""
        if (
            not has_timestamps(self.dataset)
            or len(test_indices) == 0
            or self.config.validation_size == 0
        ):
            return False
        splitter = self.dataset[train_indices].splitter
        return not splitter.split_periods(1, 0)

    def _split_test_period(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Split the test period's `indices` by group, regardless of time, into test and validation indices."""
        assert self.dataset.constraints is not None
        constraints = replace(self.dataset.constraints[indices], timestamps=None)
        splitter = Splitter(len(indices), constraints)
        test_positions, validation_positions = splitter.split_stratified(
            TEST_PERIOD_VALIDATION_FRACTION, self.config.seed, "data.validation_size", None
        )
        return indices[test_positions], indices[validation_positions]

    def _split_folds(self, train: Labelled, train_indices: Tensor) -> list[IndexSplit]:
        """Return verified folds of `train`, which is `dataset[train_indices]`. A large table needs only a few."""
        if len(train) < MIN_CROSS_VALIDATION_ROW_COUNT:
            raise UserError(
                f"{len(train)} rows are too few to train on and to test. "
                f"Provide at least {MIN_CROSS_VALIDATION_ROW_COUNT}.",
                code="too_few_rows",
            )

        strata = create_label_reader(self.task).get_strata(train.labels)
        all_folds = train.splitter.split_folds(self.config.folds, self.config.seed, strata)
        block_count = len(train.splitter.block_ids.unique())
        fold_count = math.ceil(len(all_folds) * MIN_TESTED_GROUP_COUNT / block_count)

        folds = []
        for train_positions, held_out_positions in all_folds[:fold_count]:
            is_scored = self._mark_scored_rows(
                train_indices[train_positions], train_indices[held_out_positions]
            )
            folds.append(IndexSplit(train_positions, held_out_positions[is_scored]))
        return folds

    def _split_by_user_folds(self, train: Labelled, file_fold_ids: np.ndarray) -> list[IndexSplit]:
        """Return the folds of `train` by `file_fold_ids` [N]. Duplicates count once, unless that empties a fold."""
        fold_ids = torch.from_numpy(file_fold_ids)[train.row_indices]
        distinct_fold_ids = fold_ids.unique()
        is_scored = torch.ones(len(train), dtype=torch.bool)

        constraints = train.constraints
        if constraints:
            has_user_groups = self.requirements.user_group_ids is not None
            check_user_folds(fold_ids, constraints, has_user_groups)
            if constraints.is_duplicate is not None:
                is_original = ~constraints.is_duplicate
                if len(fold_ids[is_original].unique()) == len(distinct_fold_ids):
                    is_scored = is_original

        indices = torch.arange(len(train))
        folds = []
        for fold_id in distinct_fold_ids:
            is_in_fold = fold_ids == fold_id
            folds.append(IndexSplit(indices[~is_in_fold], indices[is_in_fold & is_scored]))
        return folds

    def _mark_scored_rows(self, train_indices: Tensor, held_out_indices: Tensor) -> Tensor:
        """Return a mask of the `held_out_indices` that count in the metrics, after verifying that they do not leak."""
        is_scored = select_scored_rows(self.requirements, train_indices, held_out_indices)
        constraints = self.requirements.constraints
        if constraints and len(held_out_indices) and not is_scored.any():
            raise constraints.make_group_error()
        verify_split(self.requirements, train_indices, held_out_indices[is_scored])
        return is_scored


def has_timestamps(dataset: Labelled) -> bool:
    """Return whether the splits of `dataset` must hold out its latest rows."""
    return dataset.constraints is not None and dataset.constraints.timestamps is not None
