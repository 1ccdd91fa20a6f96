"""`DuplicateIndex`, which records the related rows of a file, and the statistical test for duplicated table rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import pandas as pd

from end2_lightning.ingestion.clustering import (
    compute_group_sizes,
    find_entity_clusters,
    find_first_indices,
)
from end2_lightning.tabular.entity_columns import MAX_CATEGORY_COUNT
from end2_lightning.tabular.table import Table

#: The significance level of the test that a row repeats more often than independent columns explain.
MAX_P_VALUE = 0.01
#: A row is distinctive if it has a value that at most this fraction of the distinct rows have.
RARE_VALUE_FRACTION = 0.01
#: A row is also distinctive if fewer equal rows are expected by chance. Categories are often strongly correlated, so
#: a row without a measurement has the stricter limit.
MAX_EXPECTED_MATCHES = 0.01
MAX_EXPECTED_CATEGORICAL_MATCHES = 1e-4
#: If a larger fraction of the repeated rows have a one-cell variant, only a rare value makes a row distinctive.
MAX_VARIANT_FRACTION = 0.5
#: A set of equal rows is large if it exceeds both this fraction of the rows and this size.
LARGE_SET_FRACTION = 0.05
LARGE_SET_SIZE = 20
#: With fewer measurements, which are numeric columns of high cardinality, clusters occur by chance.
MIN_MEASUREMENT_COUNT = 3


@dataclass(frozen=True)
class DuplicateIndex:
    """The duplicates and groups among a file's N rows, found from the inputs before any split.

    Attributes:
        row_hashes: A hash [N] of each input, which is comparable between files.
        duplicate_ids: An ID [N] that is equal for exact and near duplicates.
        is_distinctive: A mask [N] of the inputs so specific that an equal input is a duplicate, and not an
            independent observation.
        duplicate_description: The name in messages of rows with the same duplicate ID.
        compute_probe_features: Returns numeric features [N, C] for `LeakageProbe`. None disables the probe.
        find_similarity_clusters: Returns cluster IDs [N] of rows that may be repeated measurements, or None.
        group_ids: The groups [N] that the directory structure implies, if any.
        table: The file's cells, which may include an entity column or a time column.
        dropped_columns: The columns of `table` that `data.drop` lists.
    """

    row_hashes: np.ndarray
    duplicate_ids: np.ndarray
    is_distinctive: np.ndarray
    duplicate_description: str = "copies and near copies"
    compute_probe_features: Callable[[], pd.DataFrame] | None = None
    find_similarity_clusters: Callable[[], np.ndarray | None] = lambda: None
    group_ids: np.ndarray | None = None
    table: Table | None = None
    dropped_columns: list[str] = field(default_factory=list)

    @classmethod
    def from_contents(cls, contents: Iterable[bytes | str]) -> DuplicateIndex:
        """Return the index in which all rows with equal `contents` are duplicates."""
        content_array = np.array(list(contents), object)
        row_hashes = pd.util.hash_array(content_array, categorize=False)
        duplicate_ids, _ = pd.factorize(row_hashes)
        is_distinctive = np.ones(len(row_hashes), bool)
        return cls(row_hashes, duplicate_ids, is_distinctive)

    @classmethod
    def from_cells(cls, cells: pd.DataFrame) -> DuplicateIndex:
        """Return the index of `cells` [N, C], whose columns are floats or categories.

        Rows that are equal by chance are not duplicates, and neither are placeholders such as a row of zeros.
        """
        row_hashes = pd.util.hash_pandas_object(cells, index=False).to_numpy()
        pattern_ids, patterns = pd.factorize(row_hashes)

        duplicate_ids = pattern_ids
        is_distinctive = np.ones(len(cells), bool)
        if len(patterns) < len(cells):
            is_duplicated, is_distinctive = _classify_equal_rows(cells, pattern_ids)
            is_distinctive &= is_duplicated
            is_common = mark_large_sets(pattern_ids) & ~is_distinctive
            duplicate_ids = assign_singleton_ids(pattern_ids, ~is_duplicated | is_common)

        features = _encode_cells(cells)
        is_numeric = np.array([dtype.kind == "f" for dtype in cells.dtypes])
        return cls(
            row_hashes,
            duplicate_ids,
            is_distinctive,
            compute_probe_features=lambda: features,
            find_similarity_clusters=partial(
                _cluster_measurements, features, is_numeric, pattern_ids
            ),
        )


class _RowStatistics(NamedTuple):
    """The probability of each of N rows if the columns are independent, and properties of its values.

    Attributes:
        log_probability: The log probability [N] under the value frequencies of all rows.
        log_distinct_probability: The log probability [N] under the value frequencies of the distinct rows.
        has_measurement: Whether [N] the row has a measurement that is not a fill value.
        has_rare_value: Whether [N] one of those measurements is rare.
    """

    log_probability: np.ndarray
    log_distinct_probability: np.ndarray
    has_measurement: np.ndarray
    has_rare_value: np.ndarray


def mark_large_sets(set_ids: np.ndarray) -> np.ndarray:
    """Return a mask [N] of the rows whose set in `set_ids` [N] is so large that new rows will belong to it too."""
    size_threshold = max(LARGE_SET_FRACTION * len(set_ids), LARGE_SET_SIZE)
    return compute_group_sizes(set_ids) > size_threshold


def assign_singleton_ids(set_ids: np.ndarray, is_singleton: np.ndarray) -> np.ndarray:
    """Return `set_ids` [N] with a new, unique ID for each row where `is_singleton` [N] is true."""
    first_unused_id = set_ids.max(initial=0) + 1
    unique_ids = first_unused_id + np.arange(len(set_ids))
    return np.where(is_singleton, unique_ids, set_ids)


def _classify_equal_rows(
    cells: pd.DataFrame, pattern_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Test which repeated rows of `cells` are duplicates. Equal rows have equal `pattern_ids` [N].

    Returns:
        A mask [N] of the rows that repeat significantly often, and a mask [N] of the distinctive rows.
    """
    from scipy import special  # slow to import, and serving does not need it

    first_indices = find_first_indices(pattern_ids)
    statistics = _compute_row_statistics(cells, first_indices)

    # With independent columns, the number of other rows that equal a row has a Poisson distribution.
    repeat_counts = compute_group_sizes(pattern_ids)
    poisson_rates = len(cells) * np.exp(statistics.log_probability)
    # `pdtrc(k, rate)` is P(X > k), and a row has `repeat_counts - 1` such matches.
    p_values = special.pdtrc(np.maximum(repeat_counts - 2, 0), poisson_rates)
    is_duplicated = p_values < MAX_P_VALUE

    expected_matches = len(first_indices) * np.exp(statistics.log_distinct_probability)
    max_matches = np.where(
        statistics.has_measurement, MAX_EXPECTED_MATCHES, MAX_EXPECTED_CATEGORICAL_MATCHES
    )
    is_improbable = expected_matches < max_matches

    # Correlated columns make a row more probable than that, and then rows that differ from it in one cell occur too.
    distinct_rows = cells.iloc[first_indices]
    has_variant = _mark_one_cell_variants(distinct_rows)[pattern_ids]
    variant_fraction = has_variant[repeat_counts > 1].mean()
    is_improbable &= ~has_variant & (variant_fraction <= MAX_VARIANT_FRACTION)

    return is_duplicated, statistics.has_rare_value | is_improbable


def _compute_row_statistics(cells: pd.DataFrame, first_indices: np.ndarray) -> _RowStatistics:
    """Return the statistics of each row of `cells`. `first_indices` selects the distinct rows."""
    row_count = len(cells)
    distinct_row_count = len(first_indices)
    max_rare_count = max(1, RARE_VALUE_FRACTION * distinct_row_count)

    log_probability = np.zeros(row_count)
    log_fill_probability = np.zeros(row_count)
    log_distinct_probability = np.zeros(row_count)
    has_measurement = np.zeros(row_count, bool)
    has_rare_value = np.zeros(row_count, bool)

    for _, column in cells.items():
        codes, values = pd.factorize(column, use_na_sentinel=False)
        distinct_counts = np.bincount(codes[first_indices])[codes]
        is_measurement = len(values) > MAX_CATEGORY_COUNT
        is_fill = _mark_fill_values(column) & (is_measurement | (distinct_counts == 1))
        is_informative = ~is_fill

        log_frequencies = np.log(compute_group_sizes(codes) / row_count)
        log_distinct_frequencies = np.log(distinct_counts / distinct_row_count)
        log_probability += is_informative * log_frequencies
        log_fill_probability += is_fill * log_frequencies
        log_distinct_probability += is_informative * log_distinct_frequencies

        if is_measurement:
            has_measurement |= is_informative
            has_rare_value |= is_informative & (distinct_counts <= max_rare_count)

    # The fill values of a placeholder row are not independent, so they count only in a row with a measurement.
    log_probability += has_measurement * log_fill_probability
    return _RowStatistics(
        log_probability, log_distinct_probability, has_measurement, has_rare_value
    )


def _mark_one_cell_variants(distinct_rows: pd.DataFrame) -> np.ndarray:
    """Return a mask [M] of the `distinct_rows` [M, C] that equal another row in all columns but one."""
    generator = np.random.default_rng(0)
    column_hashes = []
    for _, column in distinct_rows.items():
        codes, values = pd.factorize(column, use_na_sentinel=False)
        value_hashes = generator.integers(2**64, size=len(values), dtype=np.uint64)
        column_hashes.append(value_hashes[codes])

    # This is Zobrist hashing: a second XOR with a column's hashes removes that column from the row hashes.
    row_hashes = reduce(np.bitwise_xor, column_hashes)
    has_variant = np.zeros(len(distinct_rows), bool)
    for cell_hashes in column_hashes:
        hashes_without_column = pd.Index(row_hashes ^ cell_hashes)
        has_variant |= hashes_without_column.duplicated(keep=False)
    return has_variant


def _mark_fill_values(column: pd.Series) -> np.ndarray:
    """Return a mask [N] of the cells of `column` that are missing, zero, or an extreme value such as -1 or 999."""
    if column.dtype.kind != "f":
        return (column == "").to_numpy(bool)
    fill_values = [0, column.min(), column.max()]
    is_fill = column.isna() | column.isin(fill_values)
    return is_fill.to_numpy()


def _encode_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Return `cells` as floats, with ordinal codes for categories and the median for missing values."""

    def encode_column(column: pd.Series) -> pd.Series | np.ndarray:
        if column.dtype.kind == "f":
            return column
        codes, _ = pd.factorize(column, sort=True)
        return codes

    encoded = cells.apply(encode_column)
    medians = encoded.median()
    return encoded.astype(float).fillna(medians).fillna(0)


def _cluster_measurements(
    features: pd.DataFrame, is_numeric: np.ndarray, pattern_ids: np.ndarray
) -> np.ndarray | None:
    """Return cluster IDs [N] by the high-cardinality columns of `features` where `is_numeric` [C], or None."""
    distinct_rows = features.iloc[find_first_indices(pattern_ids)]
    has_high_cardinality = (distinct_rows.nunique() > MAX_CATEGORY_COUNT).to_numpy()
    measurements = distinct_rows.loc[:, is_numeric & has_high_cardinality]
    if measurements.shape[1] < MIN_MEASUREMENT_COUNT:
        return None

    standardized = (measurements - measurements.mean()) / measurements.std()
    points = np.nan_to_num(standardized.to_numpy(np.float32), posinf=0, neginf=0)
    cluster_ids = find_entity_clusters(points)
    if cluster_ids is None:
        return None
    return cluster_ids[pattern_ids]
