"""Enforce a minimum support: no value in a saved model may describe fewer than `MIN_SUPPORT_ROWS` training rows.

Ten copies of a row, or ten rows of one person, would still describe one individual. So `group_ids` [N] assigns such
rows one ID, and the supporting rows must come from distinct groups. Rows may be grouped in several ways, such as by
customer and by clerk. `group_ids` is then [N, K], and the rule holds for each of its columns. Without `group_ids`, each
row is a separate group.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd

MIN_SUPPORT_ROWS = 10
# With fewer groups than this, such as a few hospitals, a stored value needs the support of only a tenth of them.
FULL_SUPPORT_GROUP_COUNT = 100
MAX_PARTITIONS = 80
#: With several group columns, rows are assigned to partitions in a Python loop, so only this many are sampled.
MAX_ASSIGNED_ROWS = 20_000


@dataclass(frozen=True)
class _GroupConstraint:
    """A partition may hold at most `capacity` rows with the same value of `group_ids` [N]."""

    group_ids: np.ndarray
    capacity: int


def compute_min_group_count(group_ids: np.ndarray) -> int:
    """Return the number of distinct `group_ids` [N] that the supporting rows of a stored value must have."""
    group_count = _count_groups(group_ids)
    lower_bound = 2 if group_count >= MIN_SUPPORT_ROWS else 1
    capped_count = min(group_count, FULL_SUPPORT_GROUP_COUNT)
    proportional_count = MIN_SUPPORT_ROWS * capped_count // FULL_SUPPORT_GROUP_COUNT
    return max(lower_bound, proportional_count)


def _count_groups(group_ids: np.ndarray) -> int:
    return len(pd.unique(group_ids))


def split_group_columns(group_ids: np.ndarray) -> list[np.ndarray]:
    """Return the K columns [N] of `group_ids` [N] or [N, K]."""
    if group_ids.ndim == 1:
        return [group_ids]
    return list(group_ids.T)


def is_nested_in(inner_ids: np.ndarray, outer_ids: np.ndarray) -> bool:
    """Return whether rows with equal `inner_ids` [N] always have equal `outer_ids` [N]."""
    _, first_indices, inverse = np.unique(inner_ids, return_index=True, return_inverse=True)
    first_outer_ids = outer_ids[first_indices]
    return np.array_equal(first_outer_ids[inverse], outer_ids)


def partition_rows(row_count: int, group_ids: np.ndarray | None) -> list[np.ndarray]:
    """Partition the rows so that any `MIN_SUPPORT_ROWS` rows of a partition come from enough distinct groups.

    >>> [len(row_indices) for row_indices in partition_rows(350, np.arange(350) % 100)]
    [100, 100, 100, 50]

    Args:
        row_count: The number of rows, N.
        group_ids: The groups [N] or [N, K] of the rows, or None if the rows are independent.

    Returns:
        The sorted row indices of at most `MAX_PARTITIONS` partitions. The first has as many groups as possible. A later
        one is dropped if it has fewer than `2 * MIN_SUPPORT_ROWS` rows.
    """
    constraints = [] if group_ids is None else _list_group_constraints(group_ids)
    if not constraints:
        return [np.arange(row_count)]

    row_indices = np.random.default_rng(0).permutation(row_count)
    if len(constraints) == 1:
        assignments = _assign_by_occurrence(row_indices, constraints[0])
    else:
        row_indices = row_indices[:MAX_ASSIGNED_ROWS]
        assignments = _assign_first_fit(row_indices, constraints)

    is_retained = np.bincount(assignments) >= 2 * MIN_SUPPORT_ROWS
    is_retained[0] = True
    partitions = []
    for partition_index in np.flatnonzero(is_retained)[:MAX_PARTITIONS]:
        partition = row_indices[assignments == partition_index]
        partitions.append(np.sort(partition))
    return partitions


def _list_group_constraints(group_ids: np.ndarray) -> list[_GroupConstraint]:
    """Return a constraint for each column of `group_ids`, except those that a coarser column implies."""
    constraints: list[_GroupConstraint] = []
    for column in sorted(split_group_columns(group_ids), key=_count_groups):
        required_count = compute_min_group_count(column)
        if required_count == 1:
            continue
        capacity = (MIN_SUPPORT_ROWS - 1) // (required_count - 1)
        stricter = [constraint for constraint in constraints if constraint.capacity <= capacity]
        is_implied = any(is_nested_in(column, constraint.group_ids) for constraint in stricter)
        if not is_implied:
            constraints.append(_GroupConstraint(column, capacity))
    return constraints


def _assign_by_occurrence(row_indices: np.ndarray, constraint: _GroupConstraint) -> np.ndarray:
    """Return the partition index [N] of each of `row_indices`, from the number of earlier rows of its group."""
    rows_by_group = pd.Series(row_indices).groupby(constraint.group_ids[row_indices])
    earlier_row_counts = rows_by_group.cumcount().to_numpy()
    return earlier_row_counts // constraint.capacity


def _assign_first_fit(row_indices: np.ndarray, constraints: list[_GroupConstraint]) -> np.ndarray:
    """Return for each of `row_indices` the first partition [N] in which all of its groups are below capacity."""
    columns = [constraint.group_ids[row_indices] for constraint in constraints]
    # A group is a pair (column index, ID). Its mask has one bit for each partition in which it is at capacity.
    full_masks: dict[tuple[int, int], int] = defaultdict(int)
    row_counts: Counter[tuple[tuple[int, int], int]] = Counter()

    assignments = []
    for row_group_ids in np.column_stack(columns).tolist():
        groups = list(enumerate(row_group_ids))
        blocked_mask = 0
        for group in groups:
            blocked_mask |= full_masks[group]
        lowest_unset_bit = ~blocked_mask & (blocked_mask + 1)
        partition_index = lowest_unset_bit.bit_length() - 1
        assignments.append(partition_index)

        for group, constraint in zip(groups, constraints, strict=True):
            row_counts[group, partition_index] += 1
            if row_counts[group, partition_index] == constraint.capacity:
                full_masks[group] |= lowest_unset_bit
    return np.array(assignments)


def microaggregate_values(
    values: np.ndarray, partitions: list[np.ndarray] | None = None
) -> np.ndarray:
    """Replace each rare value by the mean of at least `MIN_SUPPORT_ROWS` neighboring rare values.

    A value is rare if it occurs in fewer than `MIN_SUPPORT_ROWS` rows. No row is in two means, as their difference
    would disclose it. If there are frequent values, and too few rare ones for a mean, the rare ones are dropped.

    >>> microaggregate_values(np.array([0] * 10 + [*range(1, 21)]))[::10].tolist()
    [0.0, 5.5, 15.5]
    >>> microaggregate_values(np.array([0] * 10 + [999])).max().item()
    0.0

    Args:
        values: One column [N].
        partitions: The result of `partition_rows`. Each partition is aggregated separately.

    Returns:
        At most N sorted values, of which any extreme or quantile may be stored.
    """
    if partitions is not None:
        aggregated = [microaggregate_values(values[row_indices]) for row_indices in partitions]
        return np.sort(np.concatenate(aggregated))

    distinct_values, counts = np.unique(values, return_counts=True)
    sorted_values = distinct_values.astype(float).repeat(counts)
    is_frequent = (counts >= MIN_SUPPORT_ROWS).repeat(counts)
    frequent_values = sorted_values[is_frequent]
    rare_values = sorted_values[~is_frequent]
    rare_count = len(rare_values)
    if rare_count < MIN_SUPPORT_ROWS and len(frequent_values):
        return frequent_values

    bin_count = rare_count // MIN_SUPPORT_ROWS
    bin_indices = np.arange(rare_count) * bin_count // rare_count
    bin_means = np.bincount(bin_indices, rare_values) / np.bincount(bin_indices)
    return np.sort(np.concatenate([frequent_values, bin_means[bin_indices]]))


def has_min_support(values: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return a mask [N] of the `values` [N] that occur in enough rows and distinct `group_ids` to be stored."""
    is_supported = np.ones(len(values), bool)
    for column in split_group_columns(group_ids):
        ids_by_value = pd.Series(column).groupby(values)
        row_counts = ids_by_value.transform("size")
        group_counts = ids_by_value.transform("nunique")
        is_supported &= np.asarray(row_counts >= MIN_SUPPORT_ROWS)
        is_supported &= np.asarray(group_counts >= compute_min_group_count(column))
    return is_supported
