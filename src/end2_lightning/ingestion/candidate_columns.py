"""List the columns that may identify entities or contain timestamps.

These heuristics only nominate candidates. `LeakageProbe` measures which of them leak.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import numpy as np
import pandas as pd

from end2_lightning.config import UserDataConfig
from end2_lightning.ingestion.clustering import find_first_indices
from end2_lightning.ingestion.duplicates import DuplicateIndex
from end2_lightning.tabular.entity_columns import (
    MAX_CATEGORY_COUNT,
    find_entity_columns,
    get_entity_ids,
    has_entity_name,
    select_entity_columns,
    split_words,
)
from end2_lightning.tabular.table import Table, to_name_list
from end2_lightning.utils.errors import UserError

TIME_NAME_PATTERN = re.compile(
    r"\b(date|time|timestamp|year|yr|quarter|month|week|day|period|era|epoch|wave|season|t)\b"
)
#: Matches dates that are an attribute of an entity, not the time of an observation.
ATTRIBUTE_DATE_PATTERN = re.compile(r"birth|\b(dob|born|built|founded|expiry|expires)\b")
#: A column named after one of these units counts periods if its values exceed that unit's calendar cycle.
CYCLE_LENGTHS = {
    "quarter": 4,
    "month": 12,
    "week": 53,
    "day": 366,
    "period": 0,
    "era": 0,
    "wave": 0,
}
COUNTER_SUFFIX_PATTERN = re.compile(r" (index|idx|number|num|no|id)$")
#: Matches a year followed by a quarter, a month or week, or a month and a day.
PERIOD_NUMBER_PATTERN = re.compile(
    r"(19|20)\d\d([1-4]|0[1-9]|[1-4]\d|5[0-3]|(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01]))"
)
MIN_YEAR = 1950
MAX_YEAR = 2100
#: A column named "year" with a smaller range is the year of observation, not of manufacture.
MAX_OBSERVATION_YEAR_RANGE = 10
#: Panel data has a row for at least this fraction of all (entity, time) pairs.
MIN_PANEL_DENSITY = 0.2
#: In panel data, at least this fraction of the rows have a distinct (entity, time) pair.
MIN_UNIQUE_PAIR_FRACTION = 0.99

#: The minimum number of entities in a column that is known to identify entities, and in any other candidate.
MIN_NAMED_GROUP_COUNT = 5
MIN_GROUP_COUNT = 20
#: No entity may have this fraction of the rows.
MAX_GROUP_FRACTION = 0.3
#: More than this fraction of the rows must belong to an entity with several rows.
MIN_REPEATING_FRACTION = 0.2
#: One column determines another if the ratio of their distinct pairs to its distinct values is at most this.
MAX_PAIR_RATIO = 1.05
#: Only this many columns, by descending cardinality, are tested for that dependency.
MAX_ATTRIBUTE_COUNT = 50


class EntitySignal(Enum):
    """The reason why a grouping of the rows may correspond to entities, from the strongest to the weakest."""

    DROPPED = 0  # `data.drop` or the privacy rules exclude the column from the inputs
    NAMED = 1  # the column has an entity's name, such as "patient"
    IDENTIFIER = 2  # the values look like identifiers
    CATEGORY = 3  # any other categorical column
    INTEGER = 4  # any other integer column
    SIMILARITY = 5  # no column identifies the entities, but their rows are similar


@dataclass(frozen=True, eq=False)
class EntityCandidate:
    """A grouping of the n labeled rows that may correspond to entities, such as patients.

    Attributes:
        column: The column that defines the grouping, or None for clusters of similar rows.
        entity_ids: The entity [n] of each row.
        signal: The reason for the nomination.
    """

    column: str | None
    entity_ids: np.ndarray
    signal: EntitySignal

    @property
    def is_known_entity(self) -> bool:
        """Whether the column's name or the configuration indicates entities, and not only its values."""
        return self.signal in (EntitySignal.DROPPED, EntitySignal.NAMED)


def get_timestamps(table: Table, column: str) -> np.ndarray:
    """Return `column` of `table` as numeric timestamps [N]. A missing value becomes the earliest timestamp."""
    if table.get_column_type(column) == "category":
        raise UserError(
            f"The column {column!r} of {table.source_name} contains neither dates nor numbers. "
            "Set data.time to a date or numeric column.",
            code="invalid_split_column",
        )
    timestamps = table.get_numeric_values(column)
    earliest = np.nanmin(timestamps)
    return np.nan_to_num(timestamps, nan=earliest)


def list_time_candidates(
    table: Table, row_indices: np.ndarray, config: UserDataConfig
) -> Iterator[str]:
    """Yield the columns that may contain the time of observation: dates first, each type by descending resolution.

    Args:
        table: The training file.
        row_indices: The labeled rows [n] of `table`, without duplicates.
        config: The keys under `data`.
    """

    def get_sort_key(column: str) -> tuple[bool, int]:
        is_number = table.get_column_type(column) != "date"
        distinct_count = len(table.parse_column(column).distinct_cells)
        return is_number, -distinct_count

    input_columns = _list_input_columns(table, config)
    ordinal_columns = [
        column for column in input_columns if table.get_column_type(column) != "category"
    ]

    for column in sorted(ordinal_columns, key=get_sort_key):
        if ATTRIBUTE_DATE_PATTERN.search(split_words(column)):
            continue
        is_date = table.get_column_type(column) == "date"
        if not is_date and not _is_numeric_time(table, column, row_indices, input_columns):
            continue
        time_range = np.ptp(get_timestamps(table, column))
        if time_range:
            yield column


def list_entity_candidates(
    duplicate_index: DuplicateIndex,
    row_indices: np.ndarray,
    group_ids: np.ndarray,
    config: UserDataConfig,
) -> Iterator[EntityCandidate]:
    """Yield every grouping of the labeled rows that may correspond to entities: columns first, then clusters.

    Args:
        duplicate_index: The index of the file's N rows.
        row_indices: The labeled rows [n].
        group_ids: The groups [n] that the split already keeps together.
        config: The keys under `data`.
    """
    table = duplicate_index.table
    if table:
        dropped_columns = duplicate_index.dropped_columns
        yield from _list_column_candidates(table, dropped_columns, row_indices, group_ids, config)

    similarity_ids = duplicate_index.find_similarity_clusters()
    attribute_ids = _group_by_common_attributes(duplicate_index)
    for cluster_ids in (similarity_ids, attribute_ids):
        if cluster_ids is None:
            continue
        entity_ids = cluster_ids[row_indices]
        if is_plausible_grouping(entity_ids, group_ids, MIN_GROUP_COUNT):
            yield EntityCandidate(None, entity_ids, EntitySignal.SIMILARITY)


def is_plausible_grouping(
    entity_ids: np.ndarray, group_ids: np.ndarray, min_entity_count: int
) -> bool:
    """Return whether there are enough entities, none is dominant, and they span several existing groups.

    Args:
        entity_ids: The candidate entity [n] of each row.
        group_ids: The groups [n] that the split already keeps together. Each counts as one row.
        min_entity_count: The minimum number of entities.
    """
    first_indices = find_first_indices(group_ids)
    _, entity_sizes = np.unique(entity_ids[first_indices], return_counts=True)
    if len(entity_sizes) < min_entity_count:
        return False

    total_size = entity_sizes.sum()
    repeating_size = entity_sizes[entity_sizes > 1].sum()
    is_repeating = repeating_size > MIN_REPEATING_FRACTION * total_size
    is_balanced = entity_sizes.max() < MAX_GROUP_FRACTION * total_size
    return bool(is_balanced and is_repeating)


def _list_column_candidates(
    table: Table,
    dropped_columns: list[str],
    row_indices: np.ndarray,
    group_ids: np.ndarray,
    config: UserDataConfig,
) -> Iterator[EntityCandidate]:
    """Yield a candidate for each discrete column of `table` that is a plausible grouping."""
    declared_features: list[str] = []
    for config_key in ("categorical", "numeric"):
        declared_features.extend(getattr(config, config_key, []))
    identifier_columns = find_entity_columns(table, declared_features)
    private_columns = select_entity_columns(table, config)

    for column in _list_input_columns(table, config):
        if not _is_discrete(table, column):
            continue

        if column in dropped_columns or column in private_columns:
            signal = EntitySignal.DROPPED
        elif has_entity_name(column):
            signal = EntitySignal.NAMED
        elif column in identifier_columns:
            signal = EntitySignal.IDENTIFIER
        elif table.get_column_type(column) == "category":
            signal = EntitySignal.CATEGORY
        else:
            signal = EntitySignal.INTEGER

        entity_ids = get_entity_ids(table, column)[row_indices]
        candidate = EntityCandidate(column, entity_ids, signal)
        min_entity_count = MIN_GROUP_COUNT
        if candidate.is_known_entity:
            min_entity_count = MIN_NAMED_GROUP_COUNT
        if is_plausible_grouping(entity_ids, group_ids, min_entity_count):
            yield candidate


def _group_by_common_attributes(duplicate_index: DuplicateIndex) -> np.ndarray | None:
    """Return group IDs [N] by a repeating non-integer column that determines another one, as after a join."""
    assert duplicate_index.compute_probe_features
    features = duplicate_index.compute_probe_features()
    distinct_row_count = len(np.unique(duplicate_index.duplicate_ids))

    cardinalities = features.nunique()
    is_measurement = cardinalities > MAX_CATEGORY_COUNT
    is_repeating = cardinalities <= distinct_row_count / 2
    cardinalities = cardinalities[is_measurement & is_repeating]

    attribute_columns = []
    for column in cardinalities.sort_values(ascending=False).index:
        if (features[column] % 1).any():
            attribute_columns.append(column)
    if not attribute_columns:
        return None

    key_column = attribute_columns[0]
    max_pair_count = MAX_PAIR_RATIO * cardinalities[key_column]
    for column in attribute_columns[1:MAX_ATTRIBUTE_COUNT]:
        distinct_pairs = features[[key_column, column]].drop_duplicates()
        if len(distinct_pairs) <= max_pair_count:
            group_ids, _ = pd.factorize(features[key_column])
            return group_ids
    return None


def _is_numeric_time(
    table: Table, column: str, row_indices: np.ndarray, input_columns: list[str]
) -> bool:
    """Return whether the numeric `column` is a time of observation, unlike a duration or a year of manufacture."""
    name = split_words(column)
    values = get_timestamps(table, column)
    are_integers = not (values % 1).any()
    if are_integers and _are_period_numbers(values):
        return True

    are_years = are_integers and values.min() >= MIN_YEAR and values.max() <= MAX_YEAR
    if not are_years and not TIME_NAME_PATTERN.search(name):
        return False

    unit_name = COUNTER_SUFFIX_PATTERN.sub("", name)
    cycle_length = CYCLE_LENGTHS.get(unit_name, np.inf)
    is_counter = are_integers and values.max() > cycle_length
    is_observation_year = name in ("year", "yr") and np.ptp(values) < MAX_OBSERVATION_YEAR_RANGE
    if is_counter or is_observation_year or _is_monotonic(values) or "timestamp" in name:
        return True

    for other_column in input_columns:
        if other_column == column or not _is_discrete(table, other_column):
            continue
        entity_ids = get_entity_ids(table, other_column)
        if _is_panel(entity_ids[row_indices], values[row_indices]):
            return True
    return False


def _are_period_numbers(values: np.ndarray) -> bool:
    """Return whether all integer `values` encode a calendar period, as 20241 or 20240131 do."""
    texts = (f"{value:.0f}" for value in pd.unique(values))
    return all(PERIOD_NUMBER_PATTERN.fullmatch(text) for text in texts)


def _is_monotonic(values: np.ndarray) -> bool:
    differences = np.diff(values)
    is_ascending = (differences >= 0).all()
    is_descending = (differences <= 0).all()
    return bool(is_ascending or is_descending)


def _is_panel(entity_ids: np.ndarray, timestamps: np.ndarray) -> bool:
    """Return whether `entity_ids` [n] and `timestamps` [n] form panel data: one row for each entity and period."""
    pairs = pd.DataFrame({"entity": entity_ids, "time": timestamps})
    row_count = len(pairs)
    cardinalities = pairs.nunique()

    is_dense = row_count >= MIN_PANEL_DENSITY * cardinalities.prod()
    has_repeats = row_count >= 2 * cardinalities.max()
    if not (is_dense and has_repeats):
        return False
    distinct_pair_count = len(pairs.drop_duplicates())
    return distinct_pair_count >= MIN_UNIQUE_PAIR_FRACTION * row_count


def _is_discrete(table: Table, column: str) -> bool:
    """Return whether `column` of `table` contains categories or integers."""
    column_type = table.get_column_type(column)
    if column_type == "number":
        fractional_parts = table.get_numbers_or_nan(column) % 1
        return not (fractional_parts > 0).any()
    return column_type == "category"


def _list_input_columns(table: Table, config: UserDataConfig) -> list[str]:
    """Return the nonempty columns of `table` that `config` does not name as the target, a text or the weight."""
    reserved_columns = []
    for config_key in ("target", "text", "weight"):
        for name in to_name_list(getattr(config, config_key, None)):
            reserved_columns.append(table.resolve_name(name))

    input_columns = []
    for column in table.cells:
        if column not in reserved_columns and not table.get_missing_mask(column).all():
            input_columns.append(column)
    return input_columns
