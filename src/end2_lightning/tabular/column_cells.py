"""The parsed cells of one column, and the inference of its type from them."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from end2_lightning.tabular.cell_parser import MissingValues, format_cell, normalize_category
from end2_lightning.tabular.date_parser import has_date_format, parse_datetime
from end2_lightning.tabular.number_parser import ONE_SECOND, parse_numbers
from end2_lightning.tabular.periods import parse_period
from end2_lightning.tabular.serial_dates import are_likely_serials, has_date_name_and_serials
from end2_lightning.utils.text_normalization import compose_unicode, normalize_name

#: If this fraction of a column's cells are numbers or dates, the column has that type, and its other cells are errors.
MAJORITY_TYPE_FRACTION = 0.6
#: This fraction suffices if the numbers or dates have many distinct values, and the column has no declared role.
MINORITY_TYPE_FRACTION = 0.2
MIN_DISTINCT_NUMBERS = 20
MIN_DISTINCT_DATES = 3
#: At most this many date-formatted cells are parsed to count the valid dates.
MAX_VALIDATED_DATES = 100
#: A column of at most this many rows is not deduplicated if its first `UNIQUENESS_SAMPLE_SIZE` cells all differ.
MAX_SHORT_COLUMN_ROWS = 2000
UNIQUENESS_SAMPLE_SIZE = 20

# Results of `pd.api.types.infer_dtype`.
_NUMERIC_OBJECT_TYPES = ("floating", "integer", "mixed-integer-float")
_HOMOGENEOUS_OBJECT_TYPES = ("string", "boolean", "integer", "empty")


class ColumnCells:
    """The N cells of one column. Each of the D distinct cells is parsed at most once, on first use.

    Attributes:
        series: The cells [N].
        missing_values: The cell contents that denote a missing value.
        role: The key under `data` that lists the column, such as `numeric` or `drop`. If it is set, weak evidence does
            not make the column numeric or a date.
        has_typed_dates: Whether `series` has a datetime dtype.
        has_typed_zone: Whether that dtype is timezone-aware.
    """

    def __init__(
        self, series: pd.Series, missing_values: MissingValues, role: str | None = None
    ) -> None:
        self.series = series
        self.missing_values = missing_values
        self.role = role
        has_naive_dtype = isinstance(series.dtype, np.dtype) and series.dtype.kind == "M"
        self.has_typed_zone = isinstance(series.dtype, pd.DatetimeTZDtype)
        self.has_typed_dates = self.has_typed_zone or has_naive_dtype

    @cached_property
    def typed_numbers(self) -> np.ndarray | None:
        """The values [N] if every cell is a finite typed number, a duration or missing (NaN), and otherwise None."""
        series = self.series
        if series.dtype.kind == "m":
            series = series / ONE_SECOND
        if not _is_numeric_series(series):
            return None

        with suppress(OverflowError, TypeError):
            values = series.to_numpy(float, na_value=np.nan)
            if self.missing_values.numbers:
                is_declared_missing = np.isin(values, list(self.missing_values.numbers))
                values = np.where(is_declared_missing, np.nan, values)
            if not np.isinf(values).any():
                return values
        return None

    @cached_property
    def _factorization(self) -> tuple[np.ndarray, list[Any]]:
        return _factorize_cells(self.series)

    @property
    def distinct_indices(self) -> np.ndarray:
        """The index [N] of each row's cell in `distinct_cells`."""
        return self._factorization[0]

    @property
    def distinct_cells(self) -> list[Any]:
        """The D distinct cells. A short column of mostly unique cells is not deduplicated."""
        return self._factorization[1]

    @cached_property
    def texts(self) -> list[str]:
        """The D distinct cells as text."""
        return list(map(format_cell, self.distinct_cells))

    def find_first_rows(self, mask: np.ndarray) -> Iterable[tuple[int, object]]:
        """Return the index of each distinct cell in `mask` [D], with the label of the first row that contains it."""
        if not mask.any():
            return []
        first_rows = _find_first_occurrences(self.distinct_indices, len(mask))
        row_labels = self.series.index[first_rows[mask]]
        cell_indices = np.flatnonzero(mask)
        return zip(cell_indices.tolist(), row_labels.tolist(), strict=True)

    @cached_property
    def _numbers_and_missing_mask(self) -> tuple[np.ndarray, np.ndarray]:
        """`parsed_numbers` [D, 2], and whether each distinct cell [D] is missing."""
        cells = self.distinct_cells
        numbers = parse_numbers(cells)

        # A number denotes a missing value only if `data.missing` lists it.
        candidate_indices: Sequence[int] = range(len(cells))
        if not self.missing_values.declared:
            is_non_numeric = np.isnan(numbers).all(1)
            candidate_indices = np.flatnonzero(is_non_numeric).tolist()

        missing_mask = np.zeros(len(cells), bool)
        for index in candidate_indices:
            text = format_cell(cells[index])
            missing_mask[index] = self.missing_values.is_missing(text)
        numbers[missing_mask] = np.nan
        return numbers, missing_mask

    @property
    def parsed_numbers(self) -> np.ndarray:
        """The result [D, 2] of `parse_number` for each distinct cell, with NaN for a missing value."""
        return self._numbers_and_missing_mask[0]

    def get_approximate_numbers(self) -> np.ndarray:
        """Return each row's value [N] without resolving the decimal mark: the larger of the two, or NaN if neither."""
        if self.typed_numbers is not None:
            return self.typed_numbers
        point_values, comma_values = self.parsed_numbers.T
        return np.fmax(point_values, comma_values)[self.distinct_indices]

    @cached_property
    def is_missing(self) -> np.ndarray:
        """Whether each row [N] has a missing value."""
        if self.has_typed_dates:
            return self.series.isna().to_numpy()
        if self.typed_numbers is not None:
            return np.isnan(self.typed_numbers)
        _, missing_mask = self._numbers_and_missing_mask
        return missing_mask[self.distinct_indices]

    def get_category_names(self, decimal: str, is_case_sensitive: bool) -> np.ndarray:
        """Return the category [D] of each distinct cell, or the empty string for a missing value.

        `decimal` and `is_case_sensitive` are passed to `normalize_category`.
        """
        names = []
        for text in map(compose_unicode, self.texts):
            if self.missing_values.is_missing(text, is_case_sensitive):
                names.append("")
            else:
                names.append(normalize_category(text, decimal, is_case_sensitive))
        return np.array(names, object)

    @cached_property
    def has_serial_dates(self) -> bool:
        """Whether the column contains spreadsheet serial dates, possibly mixed with formatted dates."""
        if self.has_typed_dates:
            return False
        values = self.get_approximate_numbers()
        is_nan = np.isnan(values)
        numbers = values[~is_nan]
        if not len(numbers):
            return False

        name = normalize_name(self.series.name)
        is_text = is_nan & ~self.is_missing
        has_text = bool(is_text.any())
        is_likely = not self.role and are_likely_serials(
            name, numbers, has_formatted_dates=has_text
        )
        if not is_likely and not has_date_name_and_serials(name, numbers):
            return False
        if not has_text:
            return True
        text_indices = self.distinct_indices[is_text]
        return bool(self._date_format_mask[text_indices].all())

    @cached_property
    def has_periods(self) -> bool:
        """Whether every non-missing cell is a calendar period, such as `2023-01` or `2023Q1`."""
        present_texts = itertools.filterfalse(self.missing_values.is_missing, self.texts)
        if self.is_missing.all():
            return False
        return all(map(parse_period, present_texts))

    @cached_property
    def column_type(self) -> str:
        """`number` or `date` if enough of the non-missing cells are of that type, and otherwise `category`."""
        if self.has_typed_dates or self.has_serial_dates:
            return "date"
        if self.series.dtype.kind in "iuf" or self.typed_numbers is not None:
            return "number"

        is_number = np.isfinite(self.parsed_numbers).any(1)
        number_fraction = self._compute_row_fraction(is_number)
        if number_fraction >= MAJORITY_TYPE_FRACTION:
            # `30 days` and `60 days` beside `on receipt` are categories, and not durations with an invalid cell.
            if number_fraction < 1 and self._has_durations_in_days():
                return "category"
            return "number"
        if self.role == "numeric" and number_fraction > 0:
            return "number"

        date_fraction = self._compute_row_fraction(self._date_format_mask)
        if date_fraction == 1 or self.has_periods:
            return "date"
        if self.role:
            return "category"
        if date_fraction >= MAJORITY_TYPE_FRACTION:
            return "date"
        if date_fraction >= MINORITY_TYPE_FRACTION and self._has_distinct_dates():
            return "date"
        if number_fraction >= MINORITY_TYPE_FRACTION and self._has_measurements(is_number):
            return "number"
        return "category"

    @cached_property
    def _date_format_mask(self) -> np.ndarray:
        """Whether each distinct cell [D] is formatted like a date."""
        return np.array([has_date_format(text) for text in self.texts], bool)

    def _compute_row_fraction(self, mask: np.ndarray) -> float:
        """Return the fraction of the non-missing rows whose cell is in `mask` [D]."""
        present_indices = self.distinct_indices[~self.is_missing]
        if not len(present_indices):
            return 0.0
        return float(mask[present_indices].mean())

    def _has_durations_in_days(self) -> bool:
        mentions_days = np.array(["day" in text for text in self.texts], bool)
        return self._compute_row_fraction(mentions_days) >= MAJORITY_TYPE_FRACTION

    def _has_distinct_dates(self) -> bool:
        """Return whether several cells are valid dates, as opposed to free text that starts with a date."""
        candidates = itertools.compress(self.texts, self._date_format_mask)
        valid_count = 0
        for text in itertools.islice(candidates, MAX_VALIDATED_DATES):
            if parse_datetime(text, day_first=True) or parse_datetime(text, day_first=False):
                valid_count += 1
        return valid_count >= MIN_DISTINCT_DATES

    def _has_measurements(self, is_number: np.ndarray) -> bool:
        """Return whether the cells in `is_number` [D] have too many distinct values to be categories."""
        point_values, comma_values = self.parsed_numbers[is_number].T
        unique_numbers = np.unique(np.fmax(point_values, comma_values))
        if len(unique_numbers) <= MIN_DISTINCT_NUMBERS:
            return False
        is_fractional = unique_numbers % 1 > 0
        is_mostly_fractional = is_fractional.mean() > 0.5
        if is_mostly_fractional:
            return True

        # Integers must be mostly unique, and the column must have few other values.
        distinct_text_count = (~is_number).sum()
        numeric_row_count = is_number[self.distinct_indices].sum()
        is_mostly_unique = 2 * len(unique_numbers) > numeric_row_count
        return bool(distinct_text_count <= MIN_DISTINCT_NUMBERS and is_mostly_unique)


def _is_numeric_series(series: pd.Series) -> bool:
    if series.dtype == object:
        return pd.api.types.infer_dtype(series) in _NUMERIC_OBJECT_TYPES
    return series.dtype.kind in "iuf"


def _factorize_cells(series: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Return the index [N] of each cell of `series` among its distinct cells, and those cells."""
    if _is_short_and_unique(series):
        # Deduplication would cost more than it saves. This holds for most columns of a wide table.
        return np.arange(len(series)), series.tolist()

    if isinstance(series.dtype, pd.ArrowDtype) and series.dtype.type in (list, dict):
        series = pd.Series(series.tolist(), dtype=object)
    if series.dtype != object:
        indices, unique_values = pd.factorize(series.array)
    elif pd.api.types.infer_dtype(series) in _HOMOGENEOUS_OBJECT_TYPES:
        indices, unique_values = pd.factorize(series.to_numpy())
    else:
        return _factorize_mixed_cells(series.tolist())

    # `tolist` would convert a float32 to a float64, which is formatted with more digits.
    is_float = series.dtype.kind == "f"
    distinct_cells = list(unique_values) if is_float else unique_values.tolist()

    is_null = indices < 0
    if is_null.any():
        indices = np.where(is_null, len(distinct_cells), indices)
        distinct_cells.append(None)
    return indices, distinct_cells


def _is_short_and_unique(series: pd.Series) -> bool:
    if len(series) > MAX_SHORT_COLUMN_ROWS or series.dtype != object:
        return False
    sample = series.to_numpy()[:UNIQUENESS_SAMPLE_SIZE]
    return len(set(map(str, sample))) == UNIQUENESS_SAMPLE_SIZE


def _factorize_mixed_cells(cells: list[Any]) -> tuple[np.ndarray, list[Any]]:
    """Factorize `cells` by type and text, as 1, 1.0 and True compare equal but are formatted differently."""
    indices_by_key: dict[tuple[type, str], int] = {}
    index_list = []
    distinct_cells: list[object] = []
    for cell in cells:
        key = (type(cell), str(cell))
        if key not in indices_by_key:
            indices_by_key[key] = len(distinct_cells)
            distinct_cells.append(cell)
        index_list.append(indices_by_key[key])
    return np.array(index_list, np.intp), distinct_cells


def _find_first_occurrences(values: np.ndarray, value_count: int) -> np.ndarray:
    """Return the first index [value_count] at which each integer occurs in `values` [N], without sorting."""
    first_indices = np.zeros(value_count, np.intp)
    # Of several assignments to one element, the last takes effect.
    first_indices[values[::-1]] = np.arange(len(values))[::-1]
    return first_indices
