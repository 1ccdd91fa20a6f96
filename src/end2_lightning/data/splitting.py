"""All splits of a set of rows. Each type of split has its own random stream, so none affects another.

The rows of a group stay on one side of every split, or training data would leak into testing, early stopping or
calibration. A test or validation split that cannot satisfy its constraints raises a `UserError`.

In the shapes, N counts rows and G groups.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from end2_lightning.utils.errors import UserError
from end2_lightning.utils.seeds import create_generator

TARGET_ENCODING_FOLD_COUNT = 10
DETECTOR_FOLD_COUNT = 10
#: Timestamped rows are cut into this many blocks for the splits that need not hold out the latest rows.
TIME_BLOCK_COUNT = 40
#: Cross-validation over time tests at most this many periods, each with `PERIOD_FRACTION` of the rows.
MAX_PERIODS = 3
PERIOD_FRACTION = 0.15
#: A period is tested only if this fraction of all rows can train before it.
MIN_EARLIER_FRACTION = 0.1
MIN_TRAINING_ROWS = 2
#: If over this fraction of the earlier rows share a group with a period, only `TESTED_GROUP_FRACTION` of it is tested.
MAX_GROUP_OVERLAP = 0.5
TESTED_GROUP_FRACTION = 1 / 3

#: The row indices of the two sides of a split.
IndexSplit = tuple[Tensor, Tensor]


def resolve_row_count(size: int | float, total_rows: int) -> int:
    """Return an integer `size` unchanged, and a float as that fraction of `total_rows`, at least 1 if positive."""
    if not isinstance(size, float):
        return size
    min_count = 1 if size > 0 else 0
    return max(min_count, round(size * total_rows))


@dataclass(frozen=True)
class SplitConstraints:
    """The dependencies between N rows that a split must respect. Indexing selects rows.

    Attributes:
        group_ids: [N]. The rows of one entity, and the duplicates of one row, have the same ID.
        timestamps: [N], if the latest rows are to be held out.
        group_column: The column that `group_ids` comes from, if any.
        time_column: The column that `timestamps` comes from, if any.
        other_group_columns: Further entity columns whose rows `group_ids` keeps together.
        is_duplicate: Marks the exact duplicates [N] of an earlier row, if any. They train, but enter no metric.
        drift_ratio: The factor by which training on another period raises the loss, if the rows drift strongly.
    """

    group_ids: Tensor
    timestamps: Tensor | None = None
    group_column: str | None = None
    time_column: str | None = None
    other_group_columns: tuple[str, ...] = ()
    is_duplicate: Tensor | None = None
    drift_ratio: float | None = None

    def __getitem__(self, index: Tensor | slice) -> SplitConstraints:
        timestamps = None if self.timestamps is None else self.timestamps[index]
        is_duplicate = None if self.is_duplicate is None else self.is_duplicate[index]
        return replace(
            self, group_ids=self.group_ids[index], timestamps=timestamps, is_duplicate=is_duplicate
        )

    def fingerprint(self) -> list[Tensor | None]:
        """Return the fields that enter a cache key."""
        return [self.group_ids, self.timestamps]

    def make_group_error(self) -> UserError:
        """Return the error for rows whose groups are too few to be split."""
        if self.group_column is None:
            return UserError(
                "Too few rows are independent to hold any out: they are duplicates, or of one entity. Add more rows. "
                "To ignore inferred entities, set data.split=random.",
                code="too_few_rows",
            )
        key = "groups" if self.group_column == "groups" else f"data.group={self.group_column}"
        return UserError(
            f"{key} leaves too few groups to train on some and hold out others. Add more groups, or change {key}.",
            code="invalid_split",
        )

    def make_time_error(self) -> UserError:
        """Return the error for rows that cannot be split into earlier and later ones."""
        return UserError(
            f"data.time={self.time_column} leaves under {MIN_EARLIER_FRACTION:.0%} of the rows to train on before the "
            "rows to hold out. Choose a finer data.time, or pass later rows as data.test and data.validation.",
            code="invalid_split",
        )


@dataclass(frozen=True)
class Splitter:
    """Splits `row_count` rows under `constraints`. A `split_` method returns row indices, and an `assign_` method IDs.

    >>> train, test = Splitter(10).split_stratified(0.2, seed=0, key="data.test_size", strata=torch.arange(10) % 2)
    >>> len(train), (test % 2).sort().values.tolist()
    (8, [0, 1])
    >>> pairs = Splitter(6, SplitConstraints(group_ids=torch.tensor([0, 1, 2, 0, 1, 2])))
    >>> sorted(test.tolist() for _, test in pairs.split_folds(3, seed=0, strata=None))
    [[0, 3], [1, 4], [2, 5]]
    """

    row_count: int
    constraints: SplitConstraints | None = None

    # Groups and blocks.

    @property
    def _timestamps(self) -> Tensor | None:
        return None if self.constraints is None else self.constraints.timestamps

    @cached_property
    def _group_ids(self) -> Tensor:
        """Each row's group [N], numbered from 0.

        If there is only one group, each row forms its own, so that early stopping and similar splits still work.
        `split_stratified` and `split_folds` reject that case.
        """
        if self.constraints is not None:
            group_ids = _encode_consecutively(self.constraints.group_ids)
            if group_ids.any():
                return group_ids
        return torch.arange(self.row_count)

    @cached_property
    def block_ids(self) -> Tensor:
        """Each row's block [N]. Blocks are assumed independent: they are groups or, with timestamps, short periods."""
        if self._timestamps is None or self.row_count == 0:
            return self._group_ids
        return self.assign_periods(TIME_BLOCK_COUNT)

    def assign_periods(self, period_count: int = MAX_PERIODS) -> Tensor:
        """Return each row's period [N], of at most `period_count`. A group belongs to the period of its first row."""
        assert self._timestamps is not None
        time_ranks = self._timestamps.argsort(stable=True).argsort()
        first_ranks = _compute_group_minima(time_ranks, self._group_ids)
        period_ids = first_ranks[self._group_ids] * period_count // self.row_count
        return _encode_consecutively(period_ids)

    # Random splits.

    def split_randomly(self, size: int | float, seed: int, purpose: str) -> IndexSplit:
        """Return the remaining rows and a random sample of blocks, both in random order.

        Args:
            size: The approximate number of rows in the sample, or their fraction.
            seed: The seed of the random stream.
            purpose: The name of the random stream.
        """
        order = self._shuffle_blocks(seed, purpose)
        sample_size = resolve_row_count(size, self.row_count)
        sampled_indices, remaining_indices = self._split_at_block_boundary(order, sample_size)
        return remaining_indices, sampled_indices

    def split_holdout(self, fraction: float, seed: int) -> IndexSplit:
        """Return the rows that the network with `seed` trains on, and the `fraction` that selects its best epoch."""
        order = self._shuffle_blocks(seed, "holdout")
        training_count = self.row_count - resolve_row_count(fraction, self.row_count)
        return self._split_at_block_boundary(order, training_count)

    def split_halves(self) -> IndexSplit:
        """Return two random halves, for two fits that must not share rows."""
        order = self._shuffle_blocks(0, "calibration")
        return self._split_at_block_boundary(order, math.ceil(self.row_count / 2))

    def split_alternating(self) -> IndexSplit:
        """Return the rows of the even-numbered blocks, and those of the odd-numbered blocks."""
        is_even = self.block_ids % 2 == 0
        return _find_indices(is_even), _find_indices(~is_even)

    def draw_bootstrap(self, row_indices: Tensor, seed: int) -> Tensor:
        """Return a block bootstrap of `row_indices`: their blocks are resampled with replacement, using `seed`."""
        block_ids = _encode_consecutively(self.block_ids[row_indices])
        block_count = _count_ids(block_ids)
        generator = create_generator(seed, "bootstrap")
        sampled_blocks = torch.randint(block_count, (block_count,), generator=generator)
        repeat_counts = sampled_blocks.bincount(minlength=block_count)
        return row_indices.repeat_interleave(repeat_counts[block_ids])

    def _shuffle_blocks(self, seed: int, purpose: str) -> Tensor:
        """Return the row indices [N] with the blocks in random order. The rows of a block are adjacent."""
        block_count = _count_ids(self.block_ids) if self.row_count else 0
        generator = create_generator(seed, purpose)
        block_ranks = torch.randperm(block_count, generator=generator).argsort()
        return block_ranks[self.block_ids].argsort(stable=True)

    def _split_at_block_boundary(self, order: Tensor, index: int) -> IndexSplit:
        """Split the row indices `order` [N] at the block boundary that is nearest to `index`."""
        if self.constraints is not None and 0 < index < self.row_count:
            index = _find_nearest_boundary(self.block_ids[order], index)
        return order[:index], order[index:]

    # Test and validation splits.

    def split_stratified(
        self, size: int | float, seed: int, key: str, strata: Tensor | None
    ) -> IndexSplit:
        """Return the remaining rows and the test or validation rows, both in file order.

        With timestamps, the latest rows are held out. Otherwise the strata are held out in proportion, and each
        keeps at least one group for training.

        Args:
            size: The approximate number of rows to hold out, or their fraction.
            seed: The seed of the random stream.
            key: The config key that sets `size`. It also names the random stream.
            strata: Each row's stratum [N], such as its class, or None.
        """
        held_out_count = resolve_row_count(size, self.row_count)
        if held_out_count == 0:
            return torch.arange(self.row_count), torch.arange(0)
        size_error = UserError(
            f"{key}={size} leaves too few of the {self.row_count} rows to train on. Lower it, or add more rows.",
            code="too_few_rows",
        )
        if held_out_count > self.row_count - MIN_TRAINING_ROWS:
            raise size_error

        constraints = self.constraints
        if constraints is not None and constraints.timestamps is not None:
            splits = self._split_latest_periods([held_out_count], seed)
            if not splits:
                raise constraints.make_time_error()
            return splits[0]

        self._check_group_count()
        group_order, is_reserved = self._interleave_strata(seed, key, strata)
        group_sizes = self._group_ids.bincount()
        cumulative_sizes = group_sizes[group_order[~is_reserved]].cumsum(0)
        if len(cumulative_sizes) == 0 or held_out_count > int(cumulative_sizes[-1]):
            if constraints is not None and constraints.group_column:
                raise constraints.make_group_error()
            raise size_error

        size_differences = (cumulative_sizes - held_out_count).abs()
        group_count = min(int(size_differences.argmin()) + 1, len(group_order) - 1)
        is_held_out = torch.isin(self._group_ids, group_order[:group_count])
        return _find_indices(~is_held_out), _find_indices(is_held_out)

    def split_folds(self, fold_count: int, seed: int, strata: Tensor | None) -> list[IndexSplit]:
        """Return the training rows and the test rows of each cross-validation fold. No row is tested twice.

        With timestamps, the folds are those of `split_periods`.

        Args:
            fold_count: The maximum number of folds.
            seed: The seed of the random stream.
            strata: Each row's stratum [N], which the folds share evenly, or None.
        """
        if self.constraints is not None and self.constraints.timestamps is not None:
            splits = self.split_periods(fold_count, seed)
            if not splits:
                raise self.constraints.make_time_error()
            return splits

        self._check_group_count()
        group_order, _ = self._shuffle_within_strata(seed, "folds", strata)
        group_ranks = group_order.argsort()
        fold_ids = group_ranks[self._group_ids] % fold_count
        splits = []
        for fold_id in fold_ids.unique():
            is_test = fold_ids == fold_id
            splits.append((_find_indices(~is_test), _find_indices(is_test)))
        return splits

    def split_periods(self, period_count: int, seed: int) -> list[IndexSplit]:
        """Return the earlier rows and the rows of each of at most `period_count` final periods. There may be none."""
        period_size = resolve_row_count(PERIOD_FRACTION, self.row_count)
        period_sizes = [period_size] * min(period_count, MAX_PERIODS)
        return self._split_latest_periods(period_sizes, seed)

    def _check_group_count(self) -> None:
        if self.constraints is not None and len(self.constraints.group_ids.unique()) < 2:
            raise self.constraints.make_group_error()

    def _shuffle_within_strata(
        self, seed: int, purpose: str, strata: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the groups [G], sorted by stratum and shuffled within each, and their strata [G].

        A group has the stratum of its first row.
        """
        first_rows = _compute_group_minima(torch.arange(self.row_count), self._group_ids)
        generator = create_generator(seed, purpose)
        group_order = torch.randperm(len(first_rows), generator=generator)
        if strata is None:
            return group_order, None
        shuffled_strata = strata[first_rows[group_order]]
        group_strata, positions = shuffled_strata.sort(stable=True)
        return group_order[positions], group_strata

    def _interleave_strata(
        self, seed: int, purpose: str, strata: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Order the groups so that every prefix has the strata in proportion.

        Returns:
            The groups [G], and the mask [G] of those that are reserved for training. There is one for each stratum,
            and they come last.
        """
        group_order, group_strata = self._shuffle_within_strata(seed, purpose, strata)
        if group_strata is None:
            return group_order, torch.zeros_like(group_order, dtype=torch.bool)
        group_counts = group_strata.bincount()
        offsets = group_counts.cumsum(0) - group_counts
        ranks = torch.arange(len(group_order)) - offsets[group_strata]
        stratum_sizes = group_counts[group_strata]
        quantiles = (ranks + 0.5) / stratum_sizes
        is_last_of_stratum = ranks == stratum_sizes - 1
        quantiles = quantiles.masked_fill(is_last_of_stratum, torch.inf)
        sorted_quantiles, positions = quantiles.sort(stable=True)
        return group_order[positions], sorted_quantiles.isinf()

    def _split_latest_periods(self, period_sizes: list[int], seed: int) -> list[IndexSplit]:
        """Return the training rows and the test rows of final periods of about `period_sizes`, in time order."""
        timestamps = self._timestamps
        assert timestamps is not None
        group_ids = self._group_ids
        generator = create_generator(seed, "periods")
        group_priorities = torch.rand(self.row_count, generator=generator)[group_ids]
        min_training_count = max(MIN_TRAINING_ROWS, MIN_EARLIER_FRACTION * self.row_count)

        splits = []
        remaining_timestamps = timestamps.sort().values
        for period_size in period_sizes:
            if remaining_timestamps[0] == remaining_timestamps[-1]:
                break
            start = _find_nearest_boundary(
                remaining_timestamps, len(remaining_timestamps) - period_size
            )
            is_earlier = timestamps < remaining_timestamps[start]
            is_test = ~is_earlier & (timestamps <= remaining_timestamps[-1])
            remaining_timestamps = remaining_timestamps[:start]

            overlap = torch.isin(group_ids[is_earlier], group_ids[is_test]).double().mean()
            if overlap > MAX_GROUP_OVERLAP:
                # Testing every long-lived entity would leave nothing to train on.
                max_priority = group_priorities[is_test].quantile(
                    TESTED_GROUP_FRACTION, interpolation="lower"
                )
                is_test &= group_priorities <= max_priority

            is_training = is_earlier & ~torch.isin(group_ids, group_ids[is_test])
            if is_training.sum() >= min_training_count:
                splits.append((_find_indices(is_training), _find_indices(is_test)))
        return splits[::-1]

    # Folds with a fixed seed.

    def assign_target_encoding_folds(self) -> np.ndarray:
        """Return each row's fold [N], for target statistics that exclude the row's own target."""
        generator = np.random.default_rng(0)
        block_ranks = generator.permutation(_count_ids(self.block_ids))
        return block_ranks[self.block_ids.numpy()] % TARGET_ENCODING_FOLD_COUNT

    def assign_jackknife_folds(self, fold_count: int) -> Tensor:
        """Return each row's fold [N], of at most `fold_count`, for a leave-one-fold-out confidence interval."""
        generator = torch.Generator().manual_seed(0)
        block_ranks = torch.randperm(_count_ids(self.block_ids), generator=generator)
        return block_ranks[self.block_ids] % fold_count

    def split_detector_folds(self, sample_count: int) -> tuple[Tensor, list[Tensor]]:
        """Return a permutation [N] of the rows, and the OOD detector's folds as positions in that permutation.

        The folds cover at least its first `sample_count` positions.
        """
        generator = create_generator(0, "guard")
        order = torch.randperm(self.row_count, generator=generator)
        positions = torch.arange(self.row_count)
        fold_size = min(math.ceil(self.row_count / DETECTOR_FOLD_COUNT), sample_count)
        if fold_size == 0:
            return order, []
        if self.constraints is None:
            return order, list(positions[:sample_count].split(fold_size))
        fold_ids = self.assign_jackknife_folds(DETECTOR_FOLD_COUNT)[order]
        required_fold_ids = fold_ids[:sample_count].unique()
        return order, [positions[fold_ids == fold_id] for fold_id in required_fold_ids]


def _find_indices(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]


def _encode_consecutively(ids: Tensor) -> Tensor:
    """Renumber `ids` [N] as consecutive integers from 0, in the same order."""
    _, consecutive_ids = ids.unique(return_inverse=True)
    return consecutive_ids


def _count_ids(consecutive_ids: Tensor) -> int:
    return int(consecutive_ids.max()) + 1


def _compute_group_minima(values: Tensor, group_ids: Tensor) -> Tensor:
    """Return the minimum [G] of `values` [N] in each group of `group_ids` [N]."""
    minima = values.new_zeros(_count_ids(group_ids))
    return minima.scatter_reduce(0, group_ids, values, "amin", include_self=False)


def _find_nearest_boundary(values: Tensor, index: int) -> int:
    """Return the position nearest to `index` at which `values` [N] changes, or `index` if it is constant."""
    boundaries = _find_indices(values.diff() != 0) + 1
    if len(boundaries) == 0:
        return index
    distances = (boundaries - index).abs()
    return int(boundaries[distances.argmin()])
