"""Verify that held-out rows do not leak, select those that count in the metrics, and describe them.

A split that the library draws raises an error if it leaks. A split that the user provides is respected: only duplicates
and rows of a specified group are excluded from it, and any other leakage becomes a finding.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from end2_lightning.config import UserDataConfig
from end2_lightning.data.dataset import Labelled
from end2_lightning.data.splitting import SplitConstraints
from end2_lightning.ingestion.candidate_columns import get_timestamps
from end2_lightning.ingestion.clustering import merge_groupings
from end2_lightning.ingestion.duplicates import DuplicateIndex
from end2_lightning.ingestion.entity_search import mark_training_values
from end2_lightning.ingestion.labeled_duplicates import (
    find_duplicate_ids,
    mark_distinctive_rows,
    mark_exact_duplicates,
)
from end2_lightning.ingestion.split_constraints import SplitRequirements
from end2_lightning.tabular.entity_columns import get_entity_ids
from end2_lightning.tabular.table import Table
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.diagnostics import Finding, Severity
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.sample_weights import get_weights_or_ones

#: The `Dataset.holdout_description` of test rows that the user provides.
USER_HOLDOUT_DESCRIPTION = "the test rows that you gave"
#: If at most this fraction of a user's held-out rows violate an inferred constraint, the bias is negligible.
MAX_LEAKING_FRACTION = 0.1
#: If a larger fraction of the training rows equal another by chance, no match rate can show duplication.
MAX_CHANCE_RATE = 0.9
#: A match rate up to this multiple of the chance rate is not tested for significance.
MAX_CHANCE_RATE_RATIO = 1.5
#: The significance level of the binomial test in `mark_training_duplicates`.
MAX_P_VALUE = 0.001
#: Even rows with rare values are occasionally equal, and this fraction of duplicates would barely change a metric.
MAX_IGNORED_MATCH_FRACTION = 0.02


def select_scored_rows(
    requirements: SplitRequirements, train_indices: Tensor, held_out_indices: Tensor
) -> Tensor:
    """Return a mask [h] of the held-out rows that duplicate neither a training row nor, exactly, an earlier row.

    Args:
        requirements: The requirements on n rows.
        train_indices: The indices of the training rows.
        held_out_indices: The indices [h] of the held-out rows.
    """
    is_in_training = _mark_crossing_rows(
        requirements.duplicate_ids, train_indices, held_out_indices
    )
    is_scored = torch.from_numpy(~is_in_training)
    constraints = requirements.constraints
    if constraints and constraints.is_duplicate is not None:
        is_scored &= ~constraints.is_duplicate[held_out_indices]
    return is_scored


def verify_split(
    requirements: SplitRequirements, train_indices: Tensor, held_out_indices: Tensor
) -> None:
    """Raise `UserError` if a group or a duplicate is on both sides of a split, or a training row is not earlier.

    Args:
        requirements: The requirements on n rows.
        train_indices: The indices of the training rows.
        held_out_indices: The indices of the scored held-out rows.
    """
    constraints = requirements.constraints
    if constraints is None:
        return

    for group_ids in (requirements.user_group_ids, constraints.group_ids.numpy()):
        if group_ids is None:
            continue
        if _mark_crossing_rows(group_ids, train_indices, held_out_indices).any():
            raise constraints.make_group_error()

    if _mark_crossing_rows(requirements.duplicate_ids, train_indices, held_out_indices).any():
        raise UserError(
            "Held-out rows duplicate training rows. Remove the duplicates from data.path, or set data.test.",
            code="invalid_split",
        )

    if constraints.timestamps is not None and len(held_out_indices):
        training_end = constraints.timestamps[train_indices].max()
        held_out_start = constraints.timestamps[held_out_indices].min()
        if training_end >= held_out_start:
            raise constraints.make_time_error()


def check_user_folds(
    fold_ids: Tensor, constraints: SplitConstraints, has_user_groups: bool
) -> None:
    """Emit a finding if a user's cross-validation folds violate the constraints.

    Args:
        fold_ids: The fold [n] of each row.
        constraints: The constraints on those rows. Any folds violate a time constraint.
        has_user_groups: Whether the user specified the groups, in which case no violation is tolerated.
    """
    folds_by_group = pd.Series(fold_ids.numpy()).groupby(constraints.group_ids.numpy())
    is_in_split_group = folds_by_group.transform("nunique") > 1
    max_fraction = 0 if has_user_groups else MAX_LEAKING_FRACTION
    splits_groups = is_in_split_group.mean() > max_fraction
    if constraints.timestamps is None and not splits_groups:
        return

    violation = "separate rows that belong together"
    if constraints.time_column:
        violation = f"mix earlier and later rows by {constraints.time_column!r}"
    finding = Finding(
        "leaking_folds",
        Severity.DOUBT,
        f"Your folds {violation}, so the metrics are optimistic.",
        "Cross-validate by group, or pass later rows as x_test.",
        f"your folds {violation}",
    )
    diagnostics.emit_finding(finding)


def constrain_holdout_rows(
    dataset: Labelled,
    duplicate_index: DuplicateIndex,
    train_constraints: SplitConstraints | None,
) -> Labelled:
    """Add groups and timestamps to a user's held-out rows, and weight each set of exact duplicates as one row.

    Args:
        dataset: The n held-out rows.
        duplicate_index: The index of their file.
        train_constraints: The constraints on the training rows. Their columns apply where the file has them.

    Returns:
        `dataset` with its weights and, unless its rows are independent, its constraints.
    """
    assert dataset.row_indices is not None
    row_indices = dataset.row_indices.numpy()
    targets = dataset.labels.reshape(len(dataset), -1).numpy()
    duplicate_ids = find_duplicate_ids(duplicate_index, row_indices, targets)
    is_duplicate = mark_exact_duplicates(duplicate_index, row_indices, targets, duplicate_ids)
    if is_duplicate.any():
        row_hashes = duplicate_index.row_hashes[row_indices]
        weights = _downweight_duplicates(dataset, is_duplicate, duplicate_ids, row_hashes)
        dataset = replace(dataset, weights=weights)

    group_ids = duplicate_ids
    if duplicate_index.group_ids is not None:
        group_ids = merge_groupings(group_ids, duplicate_index.group_ids[row_indices])

    table = duplicate_index.table
    timestamps = None
    if train_constraints and table:
        for column in _list_group_columns(train_constraints, table):
            entity_ids = get_entity_ids(table, column)[row_indices]
            group_ids = merge_groupings(group_ids, entity_ids)
        time_column = train_constraints.time_column
        if time_column and table.has_column(time_column):
            timestamps = torch.from_numpy(get_timestamps(table, time_column)[row_indices])

    if len(np.unique(group_ids)) == len(dataset) and timestamps is None:
        return dataset

    group_tensor = torch.from_numpy(group_ids).long()
    constraints = SplitConstraints(group_tensor)
    if train_constraints:
        constraints = replace(
            train_constraints, group_ids=group_tensor, timestamps=timestamps, is_duplicate=None
        )
    return replace(dataset, constraints=constraints)


def mark_training_duplicates(
    hashes: np.ndarray, training_hashes: np.ndarray, is_distinctive: np.ndarray
) -> np.ndarray:
    """Return a mask [n] of the new rows that duplicate a training row.

    A row that equals a distinctive training row is a duplicate. Other rows can be equal by chance, so they are
    duplicates only if a binomial test shows that they match more often than the training rows match each other.

    Args:
        hashes: The hashes [n] of the new rows.
        training_hashes: The hashes [N] of the training rows.
        is_distinctive: A mask [N] of the distinctive training rows.
    """
    distinctive_hashes = training_hashes[is_distinctive]
    is_certain_duplicate = np.isin(hashes, distinctive_hashes)
    is_match = np.isin(hashes, training_hashes)
    if is_match.mean() <= MAX_IGNORED_MATCH_FRACTION:
        return np.zeros(len(hashes), bool)

    common_hashes = pd.Index(training_hashes[~is_distinctive])
    observation_count = len(common_hashes) + len(np.unique(distinctive_hashes))
    chance_rate = common_hashes.duplicated(keep=False).sum() / observation_count

    match_count = int((is_match & ~is_certain_duplicate).sum())
    tested_row_count = int((~is_certain_duplicate).sum())
    max_match_rate = min(MAX_CHANCE_RATE_RATIO * chance_rate, (1 + chance_rate) / 2)
    if chance_rate > MAX_CHANCE_RATE or match_count <= max_match_rate * tested_row_count:
        return is_certain_duplicate

    p_value = special.bdtrc(match_count - 1, tested_row_count, chance_rate)
    if p_value < MAX_P_VALUE:
        return is_match
    return is_certain_duplicate


def mark_repeated_hashes(dataset: Labelled, hashes: np.ndarray) -> np.ndarray:
    """Return a mask [N] of the `hashes` [N] of `dataset` that belong to an exact duplicate or to its original."""
    constraints = dataset.constraints
    if constraints is None or constraints.is_duplicate is None:
        return np.zeros(len(hashes), bool)
    duplicate_hashes = hashes[constraints.is_duplicate.numpy()]
    return np.isin(hashes, duplicate_hashes)


def mark_unseen_rows(
    row_indices: np.ndarray,
    duplicate_index: DuplicateIndex,
    train: Labelled,
    training_index: DuplicateIndex,
    config: UserDataConfig,
    source_name: str,
    argument_name: str,
) -> np.ndarray:
    """Return a mask [n] of a user's held-out rows that neither duplicate a training row nor have its `data.group`.

    An inferred constraint never excludes a row.

    Args:
        row_indices: The labeled rows [n] of the held-out file.
        duplicate_index: The index of the held-out file.
        train: The usable rows of the training file.
        training_index: The index of the training file.
        config: The keys under `data`.
        source_name: The name of the held-out file in messages.
        argument_name: The key or argument that names the held-out file.

    Raises:
        UserError: If no row is unseen.
    """
    assert train.row_indices is not None
    train_indices = train.row_indices.numpy()
    train_targets = train.labels.reshape(len(train_indices), -1).numpy()
    training_hashes = training_index.row_hashes[train_indices]
    is_distinctive = mark_distinctive_rows(
        training_index, train_indices, train_targets, training_hashes
    )
    holdout_hashes = duplicate_index.row_hashes[row_indices]
    is_seen = mark_training_duplicates(holdout_hashes, training_hashes, is_distinctive)
    cause = "are copies of training rows"

    table = duplicate_index.table
    training_table = training_index.table
    if config.group and training_table and table and table.has_column(config.group):
        has_training_value = mark_training_values(table, training_table, config.group)
        is_in_training_group = has_training_value[row_indices]
        if is_in_training_group.any():
            is_seen |= is_in_training_group
            cause = f"have a value of data.group={config.group} that also occurs in training"

    if is_seen.all():
        raise UserError(
            f"All rows of {source_name} {cause}. Provide unseen rows as {argument_name}, or remove it.",
            code="no_unseen_rows",
        )
    if is_seen.any():
        diagnostics.emit_warning(
            "overlapping_rows",
            f"{is_seen.sum():,} of the {len(row_indices):,} rows in {source_name} are excluded, because they {cause}.",
            "Provide rows that are not in the training data.",
        )
    return ~is_seen


def check_holdout_rows(
    dataset: Labelled,
    duplicate_index: DuplicateIndex,
    training_index: DuplicateIndex,
    train_constraints: SplitConstraints | None,
    config: UserDataConfig,
    source_name: str,
) -> None:
    """Emit findings if a user's held-out rows have the training rows' entities, or are not later by `data.time`.

    Args:
        dataset: The result of `constrain_holdout_rows`.
        duplicate_index: The index of the held-out file.
        training_index: The index of the training file.
        train_constraints: The constraints on the training rows.
        config: The keys under `data`.
        source_name: The name of the held-out file in messages.
    """
    assert dataset.row_indices is not None
    table = duplicate_index.table
    training_table = training_index.table
    if not train_constraints or not table or not training_table:
        return

    row_indices = dataset.row_indices.numpy()
    for column in _list_group_columns(train_constraints, table, training_table):
        is_seen = mark_training_values(table, training_table, column)
        seen_fraction = is_seen[row_indices].mean()
        if seen_fraction > MAX_LEAKING_FRACTION:
            _report_entity_overlap(column, seen_fraction, source_name)

    if not config.time or train_constraints.timestamps is None:
        return
    if dataset.constraints is None or dataset.constraints.timestamps is None:
        return
    is_earlier = dataset.constraints.timestamps < train_constraints.timestamps.max()
    earlier_fraction = float(is_earlier.double().mean())
    if earlier_fraction > MAX_LEAKING_FRACTION:
        _report_earlier_rows(config.time, earlier_fraction, source_name)


def describe_holdout(
    held_out_constraints: SplitConstraints | None,
    file_constraints: SplitConstraints | None,
    duplicate_index: DuplicateIndex,
) -> str:
    """Return a phrase that relates the held-out rows to a model, such as "14 values of 'mouse' that it never saw".

    Args:
        held_out_constraints: The constraints on the held-out rows.
        file_constraints: The constraints on all usable rows of the file.
        duplicate_index: The index of the file.
    """
    if held_out_constraints is None or file_constraints is None:
        return "rows drawn at random"

    phrases = []
    table = duplicate_index.table
    timestamps = held_out_constraints.timestamps
    time_column = held_out_constraints.time_column
    if timestamps is not None and table and time_column:
        is_date = table.get_column_type(time_column) == "date"
        time_range = _format_time_range(timestamps, is_date)
        phrases.append(f"later rows than it learned from ({time_column!r} {time_range})")

    if held_out_constraints.group_column:
        group_columns = [
            held_out_constraints.group_column,
            *held_out_constraints.other_group_columns,
        ]
        column_names = " and ".join(map(repr, group_columns))
        group_count = len(held_out_constraints.group_ids.unique())
        formatted_count = console.format_count(group_count, "value")
        phrases.append(f"{formatted_count} of {column_names} that it never saw")

    if not phrases:
        group_ids = file_constraints.group_ids
        is_grouped = group_ids.bincount()[group_ids] > 1
        grouped_rows = f"{int(is_grouped.sum()):,} {duplicate_index.duplicate_description}"
        phrases.append(f"rows drawn at random, with {grouped_rows} kept together")

    description = ", and of those ".join(phrases)
    if file_constraints.is_duplicate is not None:
        duplicate_count = int(file_constraints.is_duplicate.sum())
        description += f"; {console.format_count(duplicate_count, 'repeated row')} did not count"
    return description


def _mark_crossing_rows(
    ids: np.ndarray, train_indices: Tensor, held_out_indices: Tensor
) -> np.ndarray:
    """Return a mask of the `held_out_indices` whose value in `ids` [n] also occurs at `train_indices`."""
    held_out_ids = ids[held_out_indices.numpy()]
    train_ids = ids[train_indices.numpy()]
    return np.isin(held_out_ids, train_ids)


def _list_group_columns(constraints: SplitConstraints, *tables: Table) -> list[str]:
    """Return the group columns of `constraints` that all `tables` have."""
    columns = []
    for column in (constraints.group_column, *constraints.other_group_columns):
        if column and all(table.has_column(column) for table in tables):
            columns.append(column)
    return columns


def _downweight_duplicates(
    dataset: Labelled,
    is_duplicate: np.ndarray,
    duplicate_ids: np.ndarray,
    row_hashes: np.ndarray,
) -> Tensor:
    """Return the weights [n] of `dataset`, with a mean of 1, in which each set of exact duplicates counts once."""
    is_original = pd.Series(~is_duplicate)
    duplicate_sets = is_original.groupby([duplicate_ids, row_hashes])
    original_fractions = duplicate_sets.transform("mean").to_numpy()
    weights = get_weights_or_ones(dataset.weights, len(dataset))
    weights = weights * torch.tensor(original_fractions)
    return weights / weights[weights > 0].mean()


def _format_time_range(timestamps: Tensor, is_date: bool) -> str:
    """Format the range of `timestamps`, which are days since the epoch if `is_date`."""
    bounds = []
    for timestamp in timestamps.aminmax():
        if is_date:
            day = np.datetime64(int(timestamp // 1), "D")
            bounds.append(str(day))
        else:
            bounds.append(f"{timestamp:.10g}")

    start, end = bounds
    if start == end:
        return start
    return f"from {start} to {end}"


def _report_entity_overlap(column: str, fraction: float, source_name: str) -> None:
    finding = Finding(
        "shared_entities",
        Severity.DOUBT,
        f"{fraction:.0%} of the rows in {source_name} have a value of {column!r} that also occurs in training.",
        f"To test on new values only, set data.group={column}. If they recur, set data.split=random.",
        f"its held-out rows share values of {column!r} with the training rows",
    )
    diagnostics.emit_finding(finding)


def _report_earlier_rows(time_column: str, fraction: float, source_name: str) -> None:
    finding = Finding(
        "earlier_rows",
        Severity.DOUBT,
        f"{fraction:.0%} of the rows in {source_name} precede a training row by data.time={time_column}.",
        "Hold out later rows.",
        "its held-out rows are not later than the training rows",
    )
    diagnostics.emit_finding(finding)
