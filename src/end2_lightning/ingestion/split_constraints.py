"""Determine the constraints on every split of a user's rows: duplicates, groups and time.

A group or time column that the user sets is always a constraint. Inference only adds constraints, where `LeakageProbe`
shows that the split leaks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pandas as pd
import torch

from end2_lightning.config import UserDataConfig
from end2_lightning.data.splitting import SplitConstraints
from end2_lightning.ingestion.candidate_columns import (
    EntityCandidate,
    get_timestamps,
    list_entity_candidates,
    list_time_candidates,
)
from end2_lightning.ingestion.clustering import find_first_indices
from end2_lightning.ingestion.duplicates import DuplicateIndex
from end2_lightning.ingestion.entity_search import EntitySearch
from end2_lightning.ingestion.labeled_duplicates import (
    find_duplicate_ids,
    mark_exact_duplicates,
    merge_duplicates_into_groups,
)
from end2_lightning.ingestion.leakage_probe import LeakageProbe
from end2_lightning.tabular.entity_columns import get_entity_ids
from end2_lightning.tabular.table import Table
from end2_lightning.utils import diagnostics
from end2_lightning.utils.diagnostics import Finding, Severity
from end2_lightning.utils.errors import UserError

#: With fewer distinct rows, nothing is inferred.
MIN_PROBE_ROW_COUNT = 60
#: Entities recur if more than `MIN_RECURRING_FRACTION` of the rows after this time quantile have an earlier entity.
LATEST_QUANTILE = 0.9
MIN_RECURRING_FRACTION = 0.8
#: Above this loss ratio between periods, the tested periods do not predict the performance in the next one.
MAX_DRIFT_RATIO = 1.5
#: A candidate is a proxy for the class if the largest entities of all classes have more than this fraction of the rows.
MIN_CLASS_PROXY_FRACTION = 0.8


@dataclass(frozen=True)
class SplitRequirements:
    """The conditions that every split of a file's n labeled rows must satisfy.

    Attributes:
        constraints: The constraints for a `Splitter`, or None if the rows are independent.
        duplicate_ids: The duplicate IDs [n]. No scored row may have the ID of a training row.
        user_group_ids: The groups [n] that the user specified, if any.
    """

    constraints: SplitConstraints | None
    duplicate_ids: np.ndarray
    user_group_ids: np.ndarray | None


@dataclass(frozen=True)
class _SplitStructure:
    """The dependencies between n labeled rows that have been specified or inferred so far.

    Attributes:
        group_ids: The groups [n] to keep together, including those of duplicates.
        duplicate_ids: The duplicate IDs [n].
        user_group_ids: The groups [n] that the user specified, if any.
        group_columns: The columns that define the groups, starting with the user's.
        time_column: The column by which the latest rows are held out, if any.
        drift_ratio: The loss ratio of the finding `drift`, if it was emitted.
    """

    group_ids: np.ndarray
    duplicate_ids: np.ndarray
    user_group_ids: np.ndarray | None
    group_columns: list[str]
    time_column: str | None
    drift_ratio: float | None = None


def find_split_requirements(
    duplicate_index: DuplicateIndex,
    row_indices: np.ndarray,
    targets: np.ndarray,
    config: UserDataConfig,
    user_group_ids: np.ndarray | None = None,
    class_ids: np.ndarray | None = None,
    read_test_table: Callable[[], Table | None] = lambda: None,
) -> SplitRequirements:
    """Return the conditions that every split of the labeled rows of a file must satisfy.

    Args:
        duplicate_index: The index of the file's N rows.
        row_indices: The labeled rows [n].
        targets: Their numeric targets [n, T], which the probe predicts.
        config: The keys under `data`.
        user_group_ids: The `groups` argument [N], if any.
        class_ids: The class [n] of each row, or None for regression.
        read_test_table: Returns the cells of the user's test file, which are a sample of new rows, or None.
    """
    structure = _find_initial_structure(
        duplicate_index, row_indices, targets, config, user_group_ids
    )
    if config.split == "auto":
        probe = _create_probe(duplicate_index, row_indices, targets, structure)
        if probe is not None:
            structure = _infer_structure(
                structure, probe, duplicate_index, row_indices, class_ids, config, read_test_table
            )

    row_count = len(row_indices)
    has_groups = len(np.unique(structure.group_ids)) < row_count
    has_duplicates = len(np.unique(structure.duplicate_ids)) < row_count
    if not (has_groups or has_duplicates or structure.time_column or structure.group_columns):
        return SplitRequirements(None, structure.duplicate_ids, None)

    constraints = _create_constraints(structure, duplicate_index, row_indices, targets)
    return SplitRequirements(constraints, structure.duplicate_ids, structure.user_group_ids)


def _find_initial_structure(
    duplicate_index: DuplicateIndex,
    row_indices: np.ndarray,
    targets: np.ndarray,
    config: UserDataConfig,
    file_group_ids: np.ndarray | None,
) -> _SplitStructure:
    """Return the structure that needs no probe: the user's groups and time, the subdirectories, and the duplicates."""
    table = duplicate_index.table
    group_column = _resolve_split_column(table, "group", config)
    time_column = _resolve_split_column(table, "time", config)

    user_group_ids = None
    if table and group_column:
        user_group_ids = get_entity_ids(table, group_column)[row_indices]
    elif file_group_ids is not None:
        group_column = "groups"  # the name of the argument
        user_group_ids = file_group_ids[row_indices]

    duplicate_ids = find_duplicate_ids(duplicate_index, row_indices, targets)
    group_ids = duplicate_ids
    if user_group_ids is not None:
        group_ids, duplicate_ids = merge_duplicates_into_groups(user_group_ids, duplicate_ids)
    elif config.split == "auto" and duplicate_index.group_ids is not None:
        directory_ids = duplicate_index.group_ids[row_indices]
        group_ids, duplicate_ids = merge_duplicates_into_groups(directory_ids, duplicate_ids)

    group_columns = [group_column] if group_column else []
    return _SplitStructure(group_ids, duplicate_ids, user_group_ids, group_columns, time_column)


def _create_probe(
    duplicate_index: DuplicateIndex,
    row_indices: np.ndarray,
    targets: np.ndarray,
    structure: _SplitStructure,
) -> LeakageProbe | None:
    """Return the probe of the split by `structure`, or None if there are no features or too few distinct rows."""
    if duplicate_index.compute_probe_features is None:
        return None
    is_duplicate = mark_exact_duplicates(
        duplicate_index, row_indices, targets, structure.duplicate_ids
    )
    probed_indices = np.flatnonzero(~is_duplicate)
    if len(probed_indices) < MIN_PROBE_ROW_COUNT:
        return None

    file_features = duplicate_index.compute_probe_features()
    features = file_features.iloc[row_indices[probed_indices]]
    ranks = features.rank(pct=True).astype(np.float32)
    return LeakageProbe(probed_indices, ranks, targets[probed_indices], structure.group_ids)


def _infer_structure(
    structure: _SplitStructure,
    probe: LeakageProbe,
    duplicate_index: DuplicateIndex,
    row_indices: np.ndarray,
    class_ids: np.ndarray | None,
    config: UserDataConfig,
    read_test_table: Callable[[], Table | None],
) -> _SplitStructure:
    """Return `structure` with the time column and the entities through which `probe` finds leakage."""
    table = duplicate_index.table
    time_column = structure.time_column
    if table and not time_column:
        time_column = _infer_time_column(probe, table, row_indices, structure.duplicate_ids, config)
    timestamps = None
    if table and time_column:
        timestamps = get_timestamps(table, time_column)[row_indices]

    candidates = _list_new_candidates(structure, duplicate_index, row_indices, class_ids, config)
    transient_candidates = candidates
    if timestamps is not None:
        transient_candidates = _select_transient_candidates(candidates, time_column, timestamps)

    create_search = partial(
        EntitySearch,
        probe,
        structure.duplicate_ids,
        structure.user_group_ids,
        table,
        cache(read_test_table),
    )
    search = create_search()
    search.hold_out_leaks(transient_candidates)

    if timestamps is not None:
        # Entities whose rows are close in time look like drift until they are held out, so it is measured again.
        drift_ratio = search.probe.measure_drift(timestamps)
        if drift_ratio is None and not config.time:
            time_column = None
        elif drift_ratio is not None and drift_ratio > MAX_DRIFT_RATIO:
            _report_drift(str(time_column), drift_ratio)
            structure = replace(structure, drift_ratio=drift_ratio)

    # Without a temporal split, the candidates that it excluded may leak.
    if time_column is None and len(transient_candidates) < len(candidates):
        search = create_search()
        search.hold_out_leaks(candidates)

    for finding in search.findings:
        diagnostics.emit_finding(finding)
    return replace(
        structure,
        group_ids=search.probe.group_ids,
        duplicate_ids=search.duplicate_ids,
        group_columns=structure.group_columns + search.columns,
        time_column=time_column,
    )


def _create_constraints(
    structure: _SplitStructure,
    duplicate_index: DuplicateIndex,
    row_indices: np.ndarray,
    targets: np.ndarray,
) -> SplitConstraints:
    """Convert `structure` to the constraints of a `Splitter`."""
    duplicate_mask = mark_exact_duplicates(
        duplicate_index, row_indices, targets, structure.duplicate_ids
    )
    is_duplicate = None
    if duplicate_mask.any():
        is_duplicate = torch.from_numpy(duplicate_mask)

    timestamps = None
    if duplicate_index.table and structure.time_column:
        file_timestamps = get_timestamps(duplicate_index.table, structure.time_column)
        timestamps = torch.from_numpy(file_timestamps[row_indices])

    group_columns = structure.group_columns
    return SplitConstraints(
        group_ids=torch.from_numpy(structure.group_ids).long(),
        timestamps=timestamps,
        group_column=group_columns[0] if group_columns else None,
        time_column=structure.time_column,
        other_group_columns=tuple(group_columns[1:]),
        is_duplicate=is_duplicate,
        drift_ratio=structure.drift_ratio,
    )


def _resolve_split_column(
    table: Table | None, config_key: str, config: UserDataConfig
) -> str | None:
    """Return the validated column of `table` that `data.<config_key>` names, or None if that key is unset."""
    name = getattr(config, config_key)
    if not name:
        return None

    if table is None:
        raise UserError(
            f"data.{config_key} names a column, but data={config.name} has no columns. Remove data.{config_key}.",
            code="unsupported_setting",
        )
    if config.split == "random":
        raise UserError(
            f"data.{config_key} and data.split=random contradict each other. Remove one of them.",
            code="conflicting_settings",
        )
    if table.get_texts(name).nunique() < 2:
        raise UserError(
            f"The column {name!r} of {table.source_name} has one value; expected at least two. "
            f"Choose another data.{config_key}.",
            code="invalid_split_column",
        )
    return table.resolve_name(name)


def _infer_time_column(
    probe: LeakageProbe,
    table: Table,
    row_indices: np.ndarray,
    duplicate_ids: np.ndarray,
    config: UserDataConfig,
) -> str | None:
    """Return the column of `table` along which the rows drift most, or None if they do not drift."""
    distinct_indices = row_indices[find_first_indices(duplicate_ids)]
    drift_ratios: dict[str, float] = {}
    drifting_timestamps: list[np.ndarray] = []
    for column in list_time_candidates(table, distinct_indices, config):
        timestamps = get_timestamps(table, column)[row_indices]
        is_redundant = any(
            _is_coarser_time(timestamps, finer_timestamps)
            for finer_timestamps in drifting_timestamps
        )
        if is_redundant:
            continue
        ratio = probe.measure_drift(timestamps)
        if ratio is not None:
            drift_ratios[column] = ratio
            drifting_timestamps.append(timestamps)

    if not drift_ratios:
        return None
    return max(drift_ratios, key=lambda column: drift_ratios[column])


def _is_coarser_time(timestamps: np.ndarray, finer_timestamps: np.ndarray) -> bool:
    """Return whether `timestamps` [n] never decrease along `finer_timestamps` [n], like the year of a date."""
    order = np.lexsort([timestamps, finer_timestamps])
    differences = np.diff(timestamps[order])
    return bool((differences >= 0).all())


def _list_new_candidates(
    structure: _SplitStructure,
    duplicate_index: DuplicateIndex,
    row_indices: np.ndarray,
    class_ids: np.ndarray | None,
    config: UserDataConfig,
) -> list[EntityCandidate]:
    """Return the entity candidates, except for the columns in the initial `structure` and proxies for the class."""
    user_columns = list(structure.group_columns)
    if structure.time_column:
        user_columns.append(structure.time_column)

    candidates = []
    for candidate in list_entity_candidates(
        duplicate_index, row_indices, structure.group_ids, config
    ):
        if candidate.column not in user_columns and not _is_class_proxy(candidate, class_ids):
            candidates.append(candidate)
    return candidates


def _select_transient_candidates(
    candidates: list[EntityCandidate],
    time_column: str | None,
    timestamps: np.ndarray,
) -> list[EntityCandidate]:
    """Return the `candidates` that a temporal split must consider: not `time_column`, nor entities that recur."""
    is_latest = timestamps >= np.quantile(timestamps, LATEST_QUANTILE)
    transient_candidates = []
    for candidate in candidates:
        if candidate.column == time_column:
            continue
        entity_ids = candidate.entity_ids
        has_earlier_rows = np.isin(entity_ids[is_latest], entity_ids[~is_latest])
        is_recurring = has_earlier_rows.mean() > MIN_RECURRING_FRACTION
        if not is_recurring:
            transient_candidates.append(candidate)
    return transient_candidates


def _is_class_proxy(candidate: EntityCandidate, class_ids: np.ndarray | None) -> bool:
    """Return whether holding out an entity of `candidate` would hold out one of the classes in `class_ids` [n]."""
    if candidate.is_known_entity or class_ids is None:
        return False
    pairs = pd.DataFrame({"class": class_ids, "entity": candidate.entity_ids})
    largest_entity_sizes = pairs.value_counts().groupby("class").max()
    return bool(largest_entity_sizes.sum() > MIN_CLASS_PROXY_FRACTION * len(class_ids))


def _report_drift(column: str, loss_ratio: float) -> None:
    """Emit the finding that training on another period of `column` multiplies the loss by `loss_ratio`."""
    finding = Finding(
        "drift",
        Severity.DOUBT,
        f"The rows drift along {column!r}: a small model of another period has {loss_ratio:.1f} times the loss.",
        "Retrain as new rows arrive, and check each period with end2 evaluate.",
        f"the target's relation changes with {column!r}",
    )
    diagnostics.emit_finding(finding)
