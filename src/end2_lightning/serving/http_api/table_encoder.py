"""Encode the rows of a request for a table model, column by column, with one error for each invalid row."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any

import msgspec
import numpy as np

from end2_lightning.data.reader import InputChunk
from end2_lightning.serving.http_api.encoder import (
    SOURCE_NAME,
    RequestEncoder,
    RowErrors,
    capture_row_error,
)
from end2_lightning.serving.http_api.json_codec import JsonSchema, create_record_type
from end2_lightning.tabular.cell_parser import BOOLEAN_ALIASES, format_cell
from end2_lightning.tabular.object_encoding import is_optional_key, match_record_keys
from end2_lightning.tabular.row_parser import RowEncoder
from end2_lightning.tabular.schema import Column
from end2_lightning.tabular.table_reader import TableReader
from end2_lightning.utils.errors import UserError

#: The code of a cell that cannot be parsed. Valid codes are finite or NaN.
INVALID_CODE = math.inf
NUMBER_TYPES = {int, float, NoneType}
NESTED_TYPES = {list, dict}
#: Values of these types can be equal as dict keys, though they are different cells: 1, 1.0 and true.
COLLIDING_TYPES = {bool, int, float}

#: The cells of one row, in the order of the model's columns.
Cells = Sequence[object]


class TableEncoder(RequestEncoder):
    """Encodes JSON objects, whose keys name the columns of `reader`."""

    def __init__(self, reader: TableReader) -> None:
        self._columns = reader.columns.columns
        self._parse_options = reader.columns.merge_parse_options(reader.parse_options)
        # An invalid `timezone` raises here, and not for each row with a date.
        _ = self._parse_options.zone
        self._record_decoder = None
        record_type: Any = create_record_type(tuple(reader.columns.names))
        if record_type is not None:
            self._record_decoder = msgspec.json.Decoder(list[record_type] | record_type)

    def parse_rows(self, body: bytes) -> list[Any]:
        """Return tuples of cells if every row of `body` has each column's exact name, and otherwise JSON values."""
        if self._record_decoder is not None:
            with suppress(ValueError, RecursionError):
                value = self._record_decoder.decode(body)
                records = value if isinstance(value, list) else [value]
                return list(map(msgspec.structs.astuple, records))
        return super().parse_rows(body)

    def encode_rows(self, rows: list[Any], errors: RowErrors) -> Iterator[InputChunk]:
        row_encoder = RowEncoder(self._columns, self._parse_options, SOURCE_NAME)
        row_indices = np.arange(len(rows))
        if rows and not isinstance(rows[0], tuple):
            cells_by_row = _select_cells(row_encoder, rows, errors)
            rows = list(cells_by_row.values())
            row_indices = np.array(list(cells_by_row))
        if not rows:
            return

        cells_by_column = list(zip(*rows, strict=True))
        column_codes = np.empty((len(self._columns), len(rows)))
        for column_index, column in enumerate(self._columns):
            cells = cells_by_column[column_index]
            column_codes[column_index] = _encode_column(row_encoder, column, cells)

        # The rows that may be invalid are parsed again, each with its own index in the message.
        suspect_positions = np.flatnonzero(np.isinf(column_codes).any(0))
        try:
            row_encoder.check_conventions()
        except UserError:
            suspect_positions = np.arange(len(rows))
        for position in suspect_positions.tolist():
            row_index = row_indices.item(position)
            with capture_row_error(errors, row_index):
                _validate_row(row_encoder, rows[position], row_index)

        def get_texts(column_index: int) -> list[str]:
            return list(map(format_cell, cells_by_column[column_index]))

        codes = row_encoder.append_tokens(column_codes.T, get_texts)
        if errors:
            is_valid = ~np.isin(row_indices, list(errors))
            codes = codes[is_valid]
            row_indices = row_indices[is_valid]
        if len(row_indices):
            yield InputChunk(codes, row_indices)

    def build_row_schema(self) -> JsonSchema:
        return {
            "type": "object",
            "description": "One row. null is a missing value, and other keys are ignored.",
            "properties": {column.name: _build_cell_schema(column) for column in self._columns},
            "required": [column.name for column in self._columns if not is_optional_key(column)],
            "examples": [self.create_example_row()],
        }

    def create_example_row(self) -> object:
        return {column.name: _create_example_cell(column) for column in self._columns}


def _select_cells(
    row_encoder: RowEncoder, records: list[Any], errors: RowErrors
) -> dict[int, Cells]:
    """Return the cells of each of `records` by its index, or add it to `errors` if its keys do not match."""
    cells_by_row: dict[int, Cells] = {}
    exact_keys = [column.name for column in row_encoder.columns]
    matches_by_keys: dict[tuple[str, ...], list[Any]] = {}
    for row_index, record in enumerate(records):
        with capture_row_error(errors, row_index):
            if not isinstance(record, dict):
                raise UserError(
                    f"{SOURCE_NAME}, row {row_index}, is not a JSON object. Send an object with a key for each column.",
                    code="invalid_input_type",
                )
            keys = tuple(record)
            if keys not in matches_by_keys:
                if all(key in record for key in exact_keys):
                    matches_by_keys[keys] = exact_keys
                else:
                    matches_by_keys[keys] = match_record_keys(row_encoder, keys, row_index)
            cells_by_row[row_index] = list(map(record.get, matches_by_keys[keys]))
    return cells_by_row


def _try_encode_cell(row_encoder: RowEncoder, column: Column, cell: object) -> float:
    """Return the code of `cell` in `column`, or `INVALID_CODE`."""
    if type(cell) in NESTED_TYPES:
        return INVALID_CODE
    try:
        return row_encoder.encode_cell(column, cell, row=None)
    except UserError:
        return INVALID_CODE


class _CodeCache(dict[object, float]):
    """The codes of the cells of one `column` in one request. `row_encoder` parses each distinct cell once."""

    def __init__(self, row_encoder: RowEncoder, column: Column) -> None:
        self._row_encoder = row_encoder
        self._column = column

    def __missing__(self, cell: object) -> float:
        code = _try_encode_cell(self._row_encoder, self._column, cell)
        self[cell] = code
        return code


def _encode_column(row_encoder: RowEncoder, column: Column, cells: Cells) -> np.ndarray:
    """Return the codes [N] of the `cells` of `column`, with `INVALID_CODE` for each invalid one."""
    cell_types = set(map(type, cells))
    if column.column_type == "number" and cell_types <= NUMBER_TYPES:
        with suppress(OverflowError):
            numbers = np.array(cells, float)
            for missing_number in row_encoder.parse_options.missing_values.numbers:
                numbers[numbers == missing_number] = np.nan
            if not np.isinf(numbers).any():
                return numbers

    has_collisions = len(cell_types & COLLIDING_TYPES) > 1
    if has_collisions or cell_types & NESTED_TYPES:
        cell_codes = [_try_encode_cell(row_encoder, column, cell) for cell in cells]
        return np.array(cell_codes, float)
    code_cache = _CodeCache(row_encoder, column)
    return np.fromiter(map(code_cache.__getitem__, cells), float, len(cells))


def _validate_row(row_encoder: RowEncoder, cells: Cells, row_index: int) -> None:
    """Raise `UserError` if one of the `cells` of the row `row_index` is invalid."""
    for column, cell in zip(row_encoder.columns, cells, strict=True):
        if type(cell) in NESTED_TYPES:
            raise UserError(
                f"{SOURCE_NAME}, row {row_index}, column {column.name!r} has an array or an object. "
                "Send a number, a string, a boolean or null.",
                code="invalid_cell",
            )
    row_encoder.validate_row(cells, row_index)


def _list_categories(column: Column) -> list[str]:
    """Return the frequent categories of `column`, without that of a missing value."""
    return [category for category in column.categories if category]


def _is_boolean(column: Column) -> bool:
    return set(_list_categories(column)) == set(BOOLEAN_ALIASES.values())


def _build_cell_schema(column: Column) -> JsonSchema:
    match column.column_type:
        case "number":
            return {"type": ["number", "null"]}
        case "date":
            date_format = "date-time" if column.has_timezone else "date"
            return {"type": ["string", "null"], "format": date_format}
        case "text":
            return {"type": ["string", "null"], "description": "Free text."}
        case _ if _is_boolean(column):
            return {"type": ["boolean", "string", "null"]}
        case _:
            return {
                "type": ["string", "number", "null"],
                "description": "A category. One that did not occur in training is valid too.",
                "examples": _list_categories(column),
            }


def _create_example_cell(column: Column) -> object:
    match column.column_type:
        case "number":
            return column.fill_value
        case "date":
            date = np.datetime64(math.floor(column.fill_value), "D")
            return f"{date}T00:00:00Z" if column.has_timezone else str(date)
        case "text":
            return "An example text."
        case _:
            return next(iter(_list_categories(column)), None)
