"""Convert cells to codes, for training and for prediction alike. A cell's code never depends on other rows.

`RowEncoder.encode_rows` and the methods that it calls for each cell dominate the latency of a single-row prediction.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import pandas as pd

from end2_lightning.tabular.cell_parser import format_cell, normalize_category
from end2_lightning.tabular.column_cells import ColumnCells
from end2_lightning.tabular.date_parser import detect_date_order, parse_datetime, to_epoch_days
from end2_lightning.tabular.number_parser import DECIMAL_MARKS, parse_number
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.schema import UNSEEN_CODE, Column
from end2_lightning.tabular.serial_dates import SERIAL_DATE_RANGE, UNIX_EPOCH_SERIAL
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.text_normalization import compose_unicode

#: A Python number of smaller magnitude is a finite float64, and needs no parsing.
MAX_MAGNITUDE = 1e308
#: The error about an invalid date lists at most this many non-date cells.
MAX_LISTED_WORDS = 10

#: A cell's row label, column name and text.
CellReference = tuple[object, str, str]


class NamedColumns(Protocol):
    """The cells that a `RowEncoder` reads, by column name. `Table` implements it."""

    @property
    def separator(self) -> str | None:
        """The field separator of the file, if it is delimited text."""

    def __len__(self) -> int:
        """Return the number of rows."""

    def get_column(self, name: str, /) -> pd.Series:
        """Return the cells of the column `name`."""

    def get_texts(self, name: str, /) -> pd.Series:
        """Return the cells of the column `name` as strings."""


class ConventionTracker:
    """Detects that an input contradicts the convention, such as a decimal mark, assumed for its ambiguous cells.

    Attributes:
        observed: The conventions of the unambiguous cells.
        assumed: The first ambiguous cell that was parsed with each convention. A key is the convention, and whether
            an unambiguous cell must confirm it.
    """

    def __init__(self) -> None:
        self.observed: set[str] = set()
        self.assumed: dict[tuple[str, bool], CellReference] = {}

    def check_assumptions(self, source_name: str, build_error: Callable[[str], UserError]) -> None:
        """Raise `build_error(location)` for the first contradicted or unconfirmed cell of the input `source_name`."""
        for (convention, needs_confirmation), cell in self.assumed.items():
            is_contradicted = bool(self.observed - {convention})
            is_unconfirmed = needs_confirmation and not self.observed
            if is_contradicted or is_unconfirmed:
                raise build_error(format_cell_location(source_name, *cell))


class RowEncoder:
    """Converts one input, which may arrive in chunks, to codes. `Column` defines the code of each column type.

    Attributes:
        columns: The C fitted columns.
        parse_options: How the input's cells are parsed.
        source_name: The name of the input in messages.
        unseen_counts: By column, the number of categories and missing values that did not occur in training.
        truncated_counts: By column, the number of texts that exceed the vocabulary's `max_length`.
        coerced_counts: By column, the number of non-numeric cells that were read as missing values.
    """

    def __init__(
        self, columns: Sequence[Column], parse_options: ParseOptions, source_name: str
    ) -> None:
        self.columns = columns
        self.parse_options = parse_options
        self.source_name = source_name
        self.unseen_counts: Counter[str] = Counter()
        self.truncated_counts: Counter[str] = Counter()
        self.coerced_counts: Counter[str] = Counter()
        self._separator: str | None = None
        self._decimal_tracker = ConventionTracker()
        self._date_order_tracker = ConventionTracker()

    def encode_rows(self, rows: Sequence[Sequence[object]]) -> np.ndarray:
        """Return the codes [N, C] and text tokens of `rows`, whose cells are in the order of `columns`.

        For few rows, this is faster than `encode_table`.
        """
        missing_values = self.parse_options.missing_values
        flat_codes = []
        for row_index, cells in enumerate(rows):
            for column, cell in zip(self.columns, cells, strict=True):
                code = self.encode_cell(column, cell, row_index)
                flat_codes.append(code)
                if column.column_type == "category":
                    if code == UNSEEN_CODE:
                        self.unseen_counts[column.name] += 1
                elif math.isnan(code):
                    if not column.has_missing_values:
                        self.unseen_counts[column.name] += 1
                    if column.coerces_text and not missing_values.is_missing(format_cell(cell)):
                        self.coerced_counts[column.name] += 1
        self.check_conventions()

        def get_texts(column_index: int) -> list[str]:
            return [format_cell(cells[column_index]) for cells in rows]

        codes = np.array(flat_codes, float).reshape(len(rows), -1)
        return self.append_tokens(codes, get_texts)

    def encode_table(self, table: NamedColumns) -> np.ndarray:
        """Return the codes [N, C] and text tokens of `table`, whose columns are matched by name."""
        self._separator = table.separator
        codes = np.empty((len(self.columns), len(table)))
        for column, column_codes in zip(self.columns, codes, strict=True):
            cells = ColumnCells(table.get_column(column.name), self.parse_options.missing_values)
            column_codes[:] = self.encode_column(column, cells)
            if column.has_missing_values:
                continue
            is_unseen = column_codes == UNSEEN_CODE if column.categories else np.isnan(column_codes)
            self.unseen_counts[column.name] += int(is_unseen.sum())
        self.check_conventions()

        def get_texts(column_index: int) -> list[str]:
            name = self.columns[column_index].name
            return table.get_texts(name).tolist()

        return self.append_tokens(codes.T, get_texts)

    def encode_column(self, column: Column, cells: ColumnCells) -> np.ndarray:
        """Return the codes [N] of the `cells` of `column`. A text column gets zeros, which `append_tokens` replaces."""
        if column.column_type == "text":
            return np.zeros(len(cells.series))
        if column.column_type == "number" and cells.typed_numbers is not None:
            return cells.typed_numbers
        is_timezone_compatible = column.has_timezone in (None, cells.has_typed_zone)
        if column.column_type == "date" and cells.has_typed_dates and is_timezone_compatible:
            timestamps = cells.series.to_numpy("datetime64[us]")
            unix_epoch = np.datetime64(0, "us")
            return (timestamps - unix_epoch) / np.timedelta64(1, "D")

        distinct_codes = self._encode_distinct_cells(column, cells)
        codes = distinct_codes[cells.distinct_indices]
        if column.coerces_text:
            is_coerced = np.isnan(codes) & ~cells.is_missing
            self.coerced_counts[column.name] += int(is_coerced.sum())
        return codes

    def append_tokens(
        self, codes: np.ndarray, get_texts: Callable[[int], Sequence[str]]
    ) -> np.ndarray:
        """Return `codes` followed by the tokens [N, L] of each text column.

        Args:
            codes: The codes [N, C]. A text column's are set in place to its token counts, or NaN for an empty text.
            get_texts: Returns the N texts of the column with that index.
        """
        blocks = [codes]
        for column_index, column in enumerate(self.columns):
            if not column.vocabulary:
                continue
            tokens, is_truncated = column.vocabulary.tokenize(get_texts(column_index))
            token_counts = np.count_nonzero(tokens, 1)
            codes[:, column_index] = np.where(token_counts > 0, token_counts, np.nan)
            self.truncated_counts[column.name] += int(is_truncated.sum())
            blocks.append(tokens)
        if len(blocks) == 1:
            return codes
        return np.hstack(blocks)

    def emit_warnings(self) -> None:
        """Warn about the truncated texts, coerced cells and unseen values in all rows encoded so far."""
        for column in self.columns:
            if column.vocabulary and self.truncated_counts[column.name]:
                diagnostics.emit_warning(
                    "texts_cut",
                    f"Only the first {column.vocabulary.max_length} words of {column.name!r} are read in "
                    f"{self.truncated_counts[column.name]:,} rows of {self.source_name}.",
                )

        if any(self.coerced_counts.values()):
            diagnostics.emit_warning(
                "coerced_cells",
                f"{self.source_name} has non-numeric cells, which are read as missing values: "
                f"{_format_counts(self.coerced_counts)}.",
            )

        if any(self.unseen_counts.values()):
            diagnostics.emit_warning(
                "unseen_values",
                f"{self.source_name} has categories or missing values unseen in training: "
                f"{_format_counts(self.unseen_counts)}. An unseen or rare category is encoded as unknown, "
                "and a missing number as the median.",
            )

    def validate_row(self, cells: Sequence[object], row: object) -> None:
        """Raise `UserError` if one of `cells` is invalid, or is ambiguous given the rows encoded so far.

        The ambiguous cells of those rows are discarded. `row` is the label of `cells` in messages.
        """
        self._decimal_tracker.assumed.clear()
        self._date_order_tracker.assumed.clear()
        for column, cell in zip(self.columns, cells, strict=True):
            self.encode_cell(column, cell, row)
        self.check_conventions()

    def check_conventions(self) -> None:
        """Raise `UserError` if the cells so far contradict an assumed decimal mark or date order."""
        options = self.parse_options
        self._decimal_tracker.check_assumptions(self.source_name, options.build_decimal_error)
        self._date_order_tracker.check_assumptions(self.source_name, options.build_date_order_error)

    def _encode_distinct_cells(self, column: Column, cells: ColumnCells) -> np.ndarray:
        """Return the code [D] of each distinct cell. Only cells without a vectorized result are parsed one by one."""
        distinct_cells = cells.distinct_cells
        if column.column_type == "number":
            codes = self._select_numbers(column, cells)
        else:
            codes = np.full(len(distinct_cells), np.nan)

        for index, row in cells.find_first_rows(np.isnan(codes)):
            try:
                codes[index] = self.encode_cell(column, distinct_cells[index], row)
            except UserError as error:
                if column.column_type != "date" or error.code != "invalid_cell":
                    raise
                raise UserError(f"{error}{_describe_non_dates(cells)}", code=error.code) from error
        return codes

    def _select_numbers(self, column: Column, cells: ColumnCells) -> np.ndarray:
        """Return the result [D] of `_select_number` for each distinct cell, or NaN if it is not a number."""
        if self.parse_options.decimal:
            mark_index = DECIMAL_MARKS.index(self.parse_options.decimal)
            return cells.parsed_numbers[:, mark_index].copy()

        point_values, comma_values = cells.parsed_numbers.T
        is_point_valid = ~np.isnan(point_values)
        is_comma_valid = ~np.isnan(comma_values)
        if (is_point_valid & ~is_comma_valid).any():
            self._decimal_tracker.observed.add("point")
        if (is_comma_valid & ~is_point_valid).any():
            self._decimal_tracker.observed.add("comma")

        values = np.fmax(point_values, comma_values)  # the value that is not NaN
        is_ambiguous = np.abs(point_values - comma_values) > 0
        for index, row in cells.find_first_rows(is_ambiguous):
            text = format_cell(cells.distinct_cells[index])
            point_value = point_values.item(index)
            comma_value = comma_values.item(index)
            values[index] = self._select_number(column, point_value, comma_value, text, row)
        return values

    def encode_cell(self, column: Column, cell: Any, row: object) -> float:
        """Return the code of one `cell` of `column`. `row` is its row label in messages."""
        column_type = column.column_type
        missing_values = self.parse_options.missing_values
        if column_type == "text":
            return 0.0
        is_typed_number = column_type == "number" and type(cell) in (int, float)
        if is_typed_number and -MAX_MAGNITUDE < cell < MAX_MAGNITUDE:
            return math.nan if cell in missing_values.numbers else cell

        text = format_cell(cell)
        if missing_values.is_missing(text, column.is_case_sensitive):
            if column_type == "category":
                return column.category_codes.get("", UNSEEN_CODE)
            return math.nan
        if column_type == "category":
            return self._encode_category(column, text, row)
        if column.coerces_text and all(map(math.isnan, parse_number(cell))):
            return math.nan

        if column_type == "date":
            value = self._encode_date(column, text, row)
        else:
            point_value, comma_value = parse_number(cell)
            value = self._select_number(column, point_value, comma_value, text, row)
        if math.isnan(value):
            location = format_cell_location(self.source_name, row, column.name, text)
            raise self.parse_options.build_invalid_cell_error(column_type, location, text)
        return value

    def _encode_category(self, column: Column, text: str, row: object) -> float:
        name = normalize_category(text, "point", column.is_case_sensitive)
        code = column.category_codes.get(name, UNSEEN_CODE)
        if code != UNSEEN_CODE:
            return code

        # Unicode composition is only a fallback, as an older bundle may store a decomposed category.
        composed_text = compose_unicode(text)
        if composed_text != text:
            return self.encode_cell(column, composed_text, row)

        if "," in text and self._has_decimal_comma(text):
            name = normalize_category(text, "comma", column.is_case_sensitive)
            return column.category_codes.get(name, UNSEEN_CODE)
        return UNSEEN_CODE

    def _has_decimal_comma(self, text: str) -> bool:
        """Return whether the comma in `text` is not a thousands separator."""
        point_value, _ = parse_number(text)
        if math.isnan(point_value):
            return True
        decimal_mark, _ = self._resolve_decimal_mark(text)
        return decimal_mark == "comma"

    def _select_number(
        self, column: Column, point_value: float, comma_value: float, text: str, row: object
    ) -> float:
        """Return whichever of `point_value` and `comma_value` applies to the cell `text`, and track its mark."""
        if point_value == comma_value or self.parse_options.decimal:
            decimal_mark = self.parse_options.decimal
        elif math.isnan(point_value):
            decimal_mark = "comma"
            self._decimal_tracker.observed.add(decimal_mark)
        elif math.isnan(comma_value):
            decimal_mark = "point"
            self._decimal_tracker.observed.add(decimal_mark)
        else:
            decimal_mark, needs_confirmation = self._resolve_decimal_mark(text)
            cell = (row, column.name, text)
            self._decimal_tracker.assumed.setdefault((decimal_mark, needs_confirmation), cell)
        return comma_value if decimal_mark == "comma" else point_value

    def _resolve_decimal_mark(self, text: str) -> tuple[str, bool]:
        """Return the decimal mark of an ambiguous `text` such as `1,234`, and whether another cell must confirm it."""
        if self.parse_options.decimal:
            return self.parse_options.decimal, False

        # The mark of training applies to an in-memory input, and to a file with the training file's separator.
        marks_by_separator = self.parse_options.training_decimal
        training_mark = next(iter(marks_by_separator.values()), None)
        applicable_mark = training_mark
        if self._separator:
            applicable_mark = marks_by_separator.get(self._separator)
        if applicable_mark:
            return applicable_mark, False

        default_mark, default_character = get_default_decimal_mark(self._separator)
        if default_character in text:
            return default_mark, False
        if training_mark:
            return training_mark, True
        return "point", True

    def _encode_date(self, column: Column, text: str, row: object) -> float:
        """Return the date `text` as days since 1970-01-01, or NaN if it is not a date."""
        if column.has_serial_dates:
            serial = np.fmax(*parse_number(text))
            min_serial, max_serial = SERIAL_DATE_RANGE
            if min_serial <= serial <= max_serial:
                return serial - UNIX_EPOCH_SERIAL

        options = self.parse_options
        day_first = options.day_first
        if day_first is None:
            day_first = self._resolve_day_first(column, text, row)
        timestamp = parse_datetime(text, day_first)
        if timestamp is None:
            return math.nan

        has_timezone = timestamp.tzinfo is not None
        if column.has_timezone not in (None, has_timezone) and options.zone is None:
            location = format_cell_location(self.source_name, row, column.name, text)
            raise options.build_timezone_error(location, bool(column.has_timezone))
        return to_epoch_days(timestamp, column.has_timezone, options.zone)

    def _resolve_day_first(self, column: Column, text: str, row: object) -> bool:
        """Return whether the date `text` starts with the day, if the user has not set `day_first`."""
        order = detect_date_order(text)
        if order is None:
            return False
        if order in ("day", "month"):
            self._date_order_tracker.observed.add(order)
            return order == "day"

        cell = (row, column.name, text)
        training_day_first = self.parse_options.training_day_first
        if order == "either" and training_day_first is None:
            location = format_cell_location(self.source_name, *cell)
            raise self.parse_options.build_date_order_error(location)

        if training_day_first is False:
            # A date with dots nearly always starts with the day, so the opposite needs confirmation.
            needs_confirmation = order == "dotted"
            self._date_order_tracker.assumed.setdefault(("month", needs_confirmation), cell)
            return False
        self._date_order_tracker.assumed.setdefault(("day", False), cell)
        return True


def format_cell_location(source_name: str, row: object, name: str, text: str) -> str:
    """Return the subject of a message about the cell `text`, in `row` and column `name` of the input `source_name`."""
    return f"{source_name}, row {row}, column {name!r}: {text!r:.60}"


def get_default_decimal_mark(separator: str | None) -> tuple[str, str]:
    """Return the name and the character of the conventional decimal mark in a file with this field `separator`."""
    if separator == ";":
        return "comma", ","
    return "point", "."


def _format_counts(counts: Counter[str]) -> str:
    """Return the non-zero `counts` by column name as text, such as `2 in 'age', 1 in 'city'`."""
    descriptions = []
    for name, count in counts.items():
        if count:
            descriptions.append(f"{count:,} in {name!r}")
    return ", ".join(descriptions)


def _describe_non_dates(cells: ColumnCells) -> str:
    """Return an error message suffix that lists the non-date words in `cells`, or "" if there are fewer than two."""
    words = []
    for text in dict.fromkeys(cells.texts):
        if not text[:1].isalpha() or cells.missing_values.is_missing(text):
            continue
        if parse_datetime(text, day_first=True) is None:
            words.append(f"{text!r:.30}")
    if len(words) < 2:
        return ""
    return f" The column's words are {console.format_list(words, MAX_LISTED_WORDS)}."
