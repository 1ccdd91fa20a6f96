"""Identify the entities that the privacy thresholds count, independently of how the rows are split."""

import numpy as np
import torch
from torch import Tensor

from end2_lightning.config import UserDataConfig
from end2_lightning.data.splitting import SplitConstraints
from end2_lightning.ingestion.duplicates import DuplicateIndex
from end2_lightning.tabular.entity_columns import (
    find_fingerprint_columns,
    get_entity_ids,
    select_entity_columns,
)
from end2_lightning.utils.privacy import is_nested_in


def collect_entity_ids(
    duplicate_index: DuplicateIndex,
    row_indices: np.ndarray,
    config: UserDataConfig,
    user_group_ids: np.ndarray | None,
    constraints: SplitConstraints | None,
) -> Tensor | None:
    """Collect every grouping in which several rows describe one entity.

    The groupings are not merged, because merging customers with the clerks who serve them would leave one entity.

    Args:
        duplicate_index: The duplicates and the table of all N rows.
        row_indices: The rows [n] to return IDs for.
        config: The keys under `data`.
        user_group_ids: The `groups` argument [N], if any.
        constraints: The split's constraints on the n rows. A grouping that equals their `group_ids` is omitted.

    Returns:
        The IDs [n, G], with a column for each distinct grouping, or None if there is none.
    """
    candidates = [duplicate_index.duplicate_ids]
    if user_group_ids is not None:
        candidates.append(user_group_ids)

    table = duplicate_index.table
    if table is not None:
        entity_columns = select_entity_columns(table, config)
        fingerprint_columns = find_fingerprint_columns(table, config)
        for column in [*entity_columns, *fingerprint_columns]:
            candidates.append(get_entity_ids(table, column))

    singleton_ids = np.arange(len(row_indices))
    seen_groupings: list[np.ndarray] = [singleton_ids]
    if constraints:
        seen_groupings.append(constraints.group_ids.numpy())

    new_groupings = []
    for candidate in candidates:
        entity_ids = candidate[row_indices]
        is_redundant = any(_is_same_grouping(entity_ids, seen_ids) for seen_ids in seen_groupings)
        if not is_redundant:
            new_groupings.append(entity_ids)
            seen_groupings.append(entity_ids)

    if not new_groupings:
        return None
    return torch.from_numpy(np.column_stack(new_groupings)).long()


def _is_same_grouping(first_ids: np.ndarray, second_ids: np.ndarray) -> bool:
    """Return whether `first_ids` [n] and `second_ids` [n] are equal up to renumbering."""
    return is_nested_in(first_ids, second_ids) and is_nested_in(second_ids, first_ids)
