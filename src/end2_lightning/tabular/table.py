"""A table of unparsed cells, with case-insensitive column lookup and inference of its number and date formats."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from end2_lightning.tabular.column_cells import ColumnCells
from end2_lightning.tabular.date_parser import detect_date_order, parse_datetime
from end2_lightning.tabular.number_parser import DECIMAL_MARKS, parse_number
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.row_parser import (
    RowEncoder,
    format_cell_location,
    get_default_decimal_mark,
)
from end2_lightning.tabular.schema import Column
from end2_lightning.utils.errors import UserError, find_closest_match
from end2_lightning.utils.text_normalization import normalize_name

#: The name of the label column, or the names of several.
Target = str | Sequence[str]


@dataclass(frozen=True)
class Table:
    """The N rows of a table as they were saved. Methods take a column's name in any letter case and spacing.

    Attributes:
        cells: The cells, indexed by the row numbers that messages show.
        source_name: The name of the table in messages.
        parse_options: How the cells are parsed.
        separator: The field separator, if the file is delimited text.
        data_row_indices: The 0-based index [N] of each row below the header. A skipped empty row keeps its index.
        encoding: The encoding with which a text file was decoded.
    """

    cells: pd.DataFrame
    source_name: str
    parse_options: ParseOptions
    separator: str | None = None
    data_row_indices: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    encoding: str | None = None
    _parsed_columns: dict[str, ColumnCells] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def _names_by_normalized_name(self) -> dict[str, str]:
        return index_by_normalized_name(self.cells.columns.tolist(), self.source_name)

    def resolve_name(self, name: str) -> str:
        """Return the exact name of the column that matches `name`, or raise `UserError`."""
        return match_names([name], self._names_by_normalized_name, self.source_name)[0]

    def resolve_target(self, target: Target) -> Target:
        """Return `target` with `resolve_name` applied to its name or names."""
        if isinstance(target, str):
            return self.resolve_name(target)
        return [self.resolve_name(name) for name in target]

    def has_column(self, name: str) -> bool:
        return normalize_name(name) in self._names_by_normalized_name

    def get_column(self, name: str) -> pd.Series:
        """Return the unparsed cells [N] of the column `name`."""
        return self.cells[self.resolve_name(name)]

    def parse_column(self, name: str) -> ColumnCells:
        """Return the parsed cells of the column `name`. The result is cached."""
        if name not in self._parsed_columns:
            name = self.resolve_name(name)
        if name not in self._parsed_columns:
            roles = self.parse_options.declared_roles
            role = roles.get(normalize_name(name)) if roles else None
            self._parsed_columns[name] = ColumnCells(
                self.cells[name], self.parse_options.missing_values, role
            )
        return self._parsed_columns[name]

    def drop_columns(self, names: Iterable[str], target: Target | None = None) -> Table:
        """Return a table without the columns `names`, so that they do not affect format inference. `target` is kept."""
        dropped_names = {self.resolve_name(name) for name in names}
        target_names = {self.resolve_name(name) for name in to_name_list(target)}
        cells = self.cells.drop(columns=list(dropped_names - target_names))
        table = replace(self, cells=cells)
        # Both tables use one cache, so that no column is parsed twice.
        vars(table)["_parsed_columns"] = self._parsed_columns
        return table

    def require_header(self) -> None:
        """Raise `UserError` if all column names are numbers, as a data row was then read as the header."""
        names = self.cells.columns.tolist()
        if is_numeric_text(names).all() and not is_default_header(names):
            raise UserError(
                f"{self.source_name} starts with a row of numbers. Add a header row that names the columns, "
                f"or add {self.parse_options.key_prefix}header=false.",
                code="missing_header",
            )

    def get_missing_mask(self, name: str) -> np.ndarray:
        """Return whether each row [N] has a missing value in the column `name`."""
        return self.parse_column(name).is_missing.copy()

    def get_column_type(self, name: str) -> str:
        """Return the inferred type of the column `name`: `number`, `date` or `category`."""
        return self.parse_column(name).column_type

    def get_texts(self, name: str) -> pd.Series:
        """Return the cells [N] of the column `name` as stripped text."""
        cells = self.parse_column(name)
        distinct_texts = np.array(cells.texts, object)
        return pd.Series(distinct_texts[cells.distinct_indices], self.cells.index, object)

    def get_categories(self, name: str, is_case_sensitive: bool = False) -> np.ndarray:
        """Return each row's category [N] in the column `name`, with the empty string for a missing value."""
        cells = self.parse_column(name)
        category_names = cells.get_category_names(self.decimal, is_case_sensitive)
        return category_names[cells.distinct_indices]

    def get_numbers_or_nan(self, name: str) -> np.ndarray:
        """Return the numbers [N] in the column `name`, with NaN for each cell that is not a number."""
        cells = self.parse_column(name)
        if cells.typed_numbers is not None:
            return cells.typed_numbers.copy()
        mark_index = DECIMAL_MARKS.index(self.decimal)
        return cells.parsed_numbers[cells.distinct_indices, mark_index]

    def get_numbers(self, name: str, required: bool = False) -> np.ndarray:
        """Return the numbers [N] in the column `name`, and raise `UserError` for a non-numeric cell.

        A missing value is NaN, or an error if `required` is true.
        """
        if required:
            is_nan = np.isnan(self.get_numbers_or_nan(name))
            if is_nan.any():
                location = self._format_first_location(name, is_nan)
                raise UserError(
                    f"{location} is not a number. Enter a number in that cell.", code="invalid_cell"
                )
        return self.get_codes(Column(name, "number"))

    def get_numeric_values(self, name: str) -> np.ndarray:
        """Return the column `name` [N] as days since 1970-01-01 if it has dates, and otherwise as numbers or NaN."""
        if self.get_column_type(name) == "date":
            column = Column(name, "date", has_timezone=self.has_timezone(name))
            return self.get_codes(column)
        return self.get_numbers_or_nan(name)

    def get_codes(self, column: Column) -> np.ndarray:
        """Return the codes [N] of `column`, using the decimal mark and date order inferred from all columns."""
        if column.column_type == "date":
            parse_options = replace(self.parse_options, day_first=self.day_first)
        else:
            parse_options = replace(self.parse_options, decimal=self.decimal)
        cells = self.parse_column(column.name)
        column = replace(column, has_serial_dates=cells.has_serial_dates)
        encoder = RowEncoder([column], parse_options, self.source_name)
        return encoder.encode_column(column, cells).copy()

    def has_timezone(self, name: str) -> bool:
        """Return whether any time in the column `name` has a time zone."""
        cells = self.parse_column(name)
        if cells.has_typed_dates:
            return cells.has_typed_zone
        for text in cells.texts:
            if cells.missing_values.is_missing(text):
                continue
            timestamp = parse_datetime(text, day_first=self.day_first is not False)
            if timestamp is not None and timestamp.tzinfo is not None:
                return True
        return False

    @cached_property
    def decimal(self) -> str:
        """The decimal mark. By precedence: the user's option, most cells, the training file, the field separator."""
        if self.parse_options.decimal:
            return self.parse_options.decimal
        if self._decimal_point_margin > 0:
            return "point"
        if self._decimal_point_margin < 0:
            return "comma"
        training_mark = self.parse_options.training_decimal.get(str(self.separator))
        if training_mark:
            return training_mark

        default_mark, default_character = get_default_decimal_mark(self.separator)
        self._check_ambiguous_numbers(default_character)
        return default_mark

    def get_confirmed_decimal(self) -> dict[str, str]:
        """Return `{separator: decimal}` if the user or the cells determine the mark, and otherwise an empty dict."""
        if self.parse_options.decimal or self._decimal_point_margin:
            return {str(self.separator): self.decimal}
        return {}

    @cached_property
    def day_first(self) -> bool | None:
        """Whether dates start with the day: the user's choice, else inferred from the cells, else None."""
        if self.parse_options.day_first is not None:
            return self.parse_options.day_first

        rows_by_order = self._find_rows_by_date_order()
        if "day" in rows_by_order and "month" in rows_by_order:
            raise UserError(
                f"{self.source_name} has dates with the day first (row {rows_by_order['day']}) and with the month "
                f"first (row {rows_by_order['month']}). Use one format, preferably 2024-12-31.",
                code="ambiguous_date",
            )
        if "month" in rows_by_order:
            return False
        if "day" in rows_by_order or "dotted" in rows_by_order:
            return True
        return None

    @cached_property
    def _decimal_point_margin(self) -> int:
        """The number of distinct cells that are valid with a decimal point, minus the number valid with a comma."""
        invalid_counts = np.zeros(len(DECIMAL_MARKS))
        for cells in self._get_untyped_columns("number").values():
            invalid_counts += np.isnan(cells.parsed_numbers).sum(0)
        invalid_with_point, invalid_with_comma = invalid_counts
        return int(invalid_with_comma - invalid_with_point)

    def _check_ambiguous_numbers(self, decimal_character: str) -> None:
        """Raise `UserError` if a number such as `1,234` is ambiguous and does not contain `decimal_character`."""
        for name, cells in self._get_untyped_columns("number").items():
            point_values, comma_values = cells.parsed_numbers.T
            is_ambiguous = np.abs(point_values - comma_values) > 0
            for index in np.flatnonzero(is_ambiguous):
                if decimal_character not in cells.texts[index]:
                    location = self._format_first_location(name, cells.distinct_indices == index)
                    raise self.parse_options.build_decimal_error(location)

    def _find_rows_by_date_order(self) -> dict[str | None, object]:
        """Return the label of an example row for each result of `detect_date_order` in the date columns."""
        rows_by_order = {}
        for cells in self._get_untyped_columns("date").values():
            distinct_orders = np.array([detect_date_order(text) for text in cells.texts], object)
            orders = distinct_orders[cells.distinct_indices]
            for order in set(orders):
                first_index = (orders == order).argmax()
                rows_by_order[order] = self.cells.index[first_index]
        return rows_by_order

    def _get_untyped_columns(self, column_type: str) -> dict[str, ColumnCells]:
        """Return the columns of `column_type` that may contain text, by name. Typed values have no format."""
        columns = {}
        for name in self.cells:
            cells = self.parse_column(name)
            if cells.column_type != column_type:
                continue
            if cells.typed_numbers is None and not cells.has_typed_dates:
                columns[name] = cells
        return columns

    def _format_first_location(self, name: str, row_mask: np.ndarray) -> str:
        """Return the location, for a message, of the first cell of the column `name` that is in `row_mask` [N]."""
        index = row_mask.argmax()
        text = self.get_texts(name).iloc[index]
        return format_cell_location(self.source_name, self.cells.index[index], name, text)


def to_name_list(names: Target | None) -> list[str]:
    """Return `names`, which is None, one column name or a sequence of them, as a list."""
    if isinstance(names, str):
        return [names]
    if not names:
        return []
    return list(names)


def index_by_normalized_name[Name](names: list[Name], source_name: str) -> dict[str, Name]:
    """Return the column `names` of the input `source_name` by their normalized form, which must be unique."""
    names_by_key = {normalize_name(name): name for name in names}
    if len(names_by_key) < len(names):
        name_counts = Counter(map(normalize_name, names))
        duplicate_name, _ = name_counts.most_common(1)[0]
        raise UserError(
            f"{source_name} has two columns called {duplicate_name!r}. Rename one.",
            code="duplicate_column",
        )
    return names_by_key


def match_names[Name](
    names: list[str], available_names: Mapping[str, Name], source_name: str
) -> list[Name]:
    """Return the exact name of each requested column, or raise `UserError` if one does not exist.

    Args:
        names: The requested names, in any letter case and spacing.
        available_names: The result of `index_by_normalized_name`.
        source_name: The name of the input in messages.
    """
    matches = []
    for name in names:
        key = normalize_name(name)
        if key not in available_names:
            closest_name: object = ""
            if available_names:
                closest_name = available_names[find_closest_match(name, available_names)]
            raise UserError(
                f"{source_name} has no column {name!r}; the nearest is {closest_name!r:.60}. Check its header.",
                code="missing_column",
            )
        matches.append(available_names[key])
    return matches


def is_numeric_text(texts: Sequence[str]) -> np.ndarray:
    """Return whether each of `texts` [N] is a number under either decimal mark."""
    numbers = [parse_number(text) for text in texts]
    return ~np.isnan(numbers).all(1)


def is_default_header(names: list[str]) -> bool:
    """Return whether `names` are 0, 1, 2 and so on, the header that pandas writes for unnamed columns."""
    return names == [str(index) for index in range(len(names))]


def convert_to_pandas(x: Any) -> Any:
    """Return `x` as a pandas object if it is a data frame or series of another library, and otherwise unchanged."""
    if isinstance(x, dict | list | np.ndarray | pd.DataFrame | pd.Series):
        return x
    frame = nw.from_native(x, pass_through=True, allow_series=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, nw.DataFrame | nw.Series):
        return frame.to_pandas()
    return x
