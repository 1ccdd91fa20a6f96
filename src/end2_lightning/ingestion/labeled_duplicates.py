"""Refine a `DuplicateIndex` with the rows' targets, and merge duplicates into groups.

Equal inputs with equal targets are duplicates. Equal inputs with varying targets are independent observations.
"""

import numpy as np
import pandas as pd

from end2_lightning.ingestion.clustering import compute_group_sizes, merge_groupings
from end2_lightning.ingestion.duplicates import (
    DuplicateIndex,
    assign_singleton_ids,
    mark_large_sets,
)

#: Equal inputs are one observation only if at least this fraction of them have the same target.
MIN_TARGET_AGREEMENT = 0.9
#: If a larger fraction of the sets of equal inputs disagree in their targets, all of them are repeated measurements.
MAX_DISAGREEING_FRACTION = 0.2
#: A row that occurs in more groups than this is a common value, which new groups will have too.
MAX_GROUPS_PER_DUPLICATE = 3
#: A group is merged with other groups only if more than this fraction of its distinct rows occur in them.
MIN_OVERLAP_FRACTION = 0.5
#: No groups are merged if one would then contain more than this fraction of the rows.
MAX_MERGED_FRACTION = 0.6


def find_duplicate_ids(
    duplicate_index: DuplicateIndex, row_indices: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Return the duplicate IDs [n] of the labeled rows.

    In a large set of equal inputs with varying targets, each row gets a unique ID.

    Args:
        duplicate_index: The index of the file's N rows.
        row_indices: The labeled rows [n].
        targets: Their targets [n, T].
    """
    content_ids, _ = pd.factorize(duplicate_index.row_hashes[row_indices])
    is_common = mark_large_sets(content_ids) & ~_mark_agreeing_sets(content_ids, targets)
    return assign_singleton_ids(duplicate_index.duplicate_ids[row_indices], is_common)


def mark_exact_duplicates(
    duplicate_index: DuplicateIndex,
    row_indices: np.ndarray,
    targets: np.ndarray,
    duplicate_ids: np.ndarray,
) -> np.ndarray:
    """Return a mask [n] of the distinctive rows that equal an earlier row in both inputs and targets.

    Args:
        duplicate_index: The index of the file's N rows.
        row_indices: The labeled rows [n].
        targets: Their targets [n, T].
        duplicate_ids: Their duplicate IDs [n].
    """
    keys = pd.DataFrame(
        {
            "duplicate": duplicate_ids,
            "content": duplicate_index.row_hashes[row_indices],
            "target": _hash_targets(targets),
        }
    )
    is_distinctive = mark_distinctive_rows(duplicate_index, row_indices, targets, duplicate_ids)
    return is_distinctive & keys.duplicated().to_numpy()


def mark_distinctive_rows(
    duplicate_index: DuplicateIndex,
    row_indices: np.ndarray,
    targets: np.ndarray,
    duplicate_ids: np.ndarray,
) -> np.ndarray:
    """Return a mask [n] of the rows whose inputs and targets show that an equal row is a duplicate of them.

    Args:
        duplicate_index: The index of the file's N rows.
        row_indices: The labeled rows [n].
        targets: Their targets [n, T].
        duplicate_ids: Their duplicate IDs [n].
    """
    keys = pd.DataFrame(
        {"duplicate": duplicate_ids, "content": duplicate_index.row_hashes[row_indices]}
    )
    content_ids = keys.groupby(["duplicate", "content"]).ngroup().to_numpy()
    is_distinctive = duplicate_index.is_distinctive[row_indices]
    is_repeated = is_distinctive & (compute_group_sizes(content_ids) > 1)
    is_agreeing = _mark_agreeing_sets(content_ids, targets)

    repeated_set_count = len(np.unique(content_ids[is_repeated]))
    disagreeing_set_count = len(np.unique(content_ids[is_repeated & ~is_agreeing]))
    max_disagreeing_count = max(1, MAX_DISAGREEING_FRACTION * repeated_set_count)
    are_repeated_measurements = disagreeing_set_count > max_disagreeing_count
    if are_repeated_measurements:
        return is_distinctive & ~is_repeated
    return is_distinctive & is_agreeing


def merge_duplicates_into_groups(
    group_ids: np.ndarray, duplicate_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge the groups that are mostly duplicates of each other.

    A few duplicated rows must not chain all groups into one. So some duplicates may still span groups, and
    `select_scored_rows` excludes those from the metrics.

    >>> merge_duplicates_into_groups(np.array([0, 0, 1, 1, 2, 2, 3]), np.array([5, 6, 6, 7, 8, 9, 9]))[0].tolist()
    [0, 0, 1, 1, 2, 2, 2]

    Args:
        group_ids: The group [n] of each row. No group is ever split.
        duplicate_ids: The duplicate IDs [n].

    Returns:
        The merged group IDs [n], and the duplicate IDs [n] in which common values are no longer duplicates.
    """
    pairs = pd.DataFrame({"group": group_ids, "duplicate": duplicate_ids})
    distinct_pairs = pairs.drop_duplicates()
    group_counts = distinct_pairs["duplicate"].value_counts()
    distinct_row_counts = distinct_pairs["group"].value_counts()

    is_in_several_groups = distinct_pairs["duplicate"].map(group_counts) > 1
    overlap_fractions = is_in_several_groups.groupby(distinct_pairs["group"]).mean()
    is_in_overlapping_group = pairs["group"].map(overlap_fractions) > MIN_OVERLAP_FRACTION
    is_link = is_in_overlapping_group.groupby(duplicate_ids).transform("any").to_numpy()

    # A common value links only the groups that contain nothing else, as when each duplicate has a unique group ID.
    is_common = pairs["duplicate"].map(group_counts).to_numpy() > MAX_GROUPS_PER_DUPLICATE
    is_only_row = pairs["group"].map(distinct_row_counts).to_numpy() == 1
    is_link = is_link & (~is_common | is_only_row)

    link_ids = assign_singleton_ids(duplicate_ids, ~is_link)
    merged_ids = merge_groupings(group_ids, link_ids)
    if np.bincount(merged_ids).max() > MAX_MERGED_FRACTION * len(merged_ids):
        unmerged_ids, _ = pd.factorize(group_ids)
        return unmerged_ids, assign_singleton_ids(duplicate_ids, is_common)
    return merged_ids, assign_singleton_ids(duplicate_ids, is_common & ~is_link)


def _hash_targets(targets: np.ndarray) -> np.ndarray:
    """Return a hash [n] of each row of `targets` [n, T]."""
    return pd.util.hash_pandas_object(pd.DataFrame(targets), index=False).to_numpy()


def _mark_agreeing_sets(set_ids: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return a mask [n] of the rows whose set in `set_ids` [n] has nearly constant `targets` [n, T]."""
    rows_by_set_and_target = pd.Series(set_ids).groupby([set_ids, _hash_targets(targets)])
    target_counts = rows_by_set_and_target.transform("size")
    majority_counts = target_counts.groupby(set_ids).transform("max").to_numpy()
    return majority_counts >= MIN_TARGET_AGREEMENT * compute_group_sizes(set_ids)
