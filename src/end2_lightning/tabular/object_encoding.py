"""Encode in-memory rows with named values: a DataFrame, a Series, a dict or a list of dicts."""

import difflib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from end2_lightning.tabular.row_parser import RowEncoder
from end2_lightning.tabular.schema import Column
from end2_lightning.tabular.table import Table, index_by_normalized_name, match_names
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.text_normalization import normalize_name

#: Up to this many rows, encoding cell by cell is faster than encoding with pandas.
MAX_ROWWISE_ROWS = 64
#: An unknown key with at least this `difflib` similarity to an absent column is treated as a misspelling of it.
MIN_MISSPELLING_SIMILARITY = 0.8

_COLUMN_TYPES = (list, np.ndarray, pd.Series)


def is_named_rows(x: object) -> bool:
    """Return whether `x` is a DataFrame, a Series, a dict or a list of dicts."""
    if isinstance(x, list | tuple):
        return len(x) > 0 and isinstance(x[0], Mapping)
    return isinstance(x, dict | pd.DataFrame | pd.Series | Mapping)


def encode_object(encoder: RowEncoder, x: Any) -> np.ndarray:
    """Return the codes [N, C] and text tokens of named rows.

    Args:
        encoder: Defines the C columns.
        x: An object for which `is_named_rows` holds. A dict is one row, unless all of its values are columns.
    """
    names = [column.name for column in encoder.columns]
    if isinstance(x, Mapping):
        if _has_column_values(x):
            frame = _build_frame(x, encoder.source_name)
            return _encode_frame(encoder, frame, names)
        return _encode_records(encoder, [x], names)
    if isinstance(x, pd.DataFrame):
        return _encode_frame(encoder, x, names)
    if isinstance(x, pd.Series):
        cells = x.to_numpy()
        indices = _find_column_indices(names, x.index.tolist(), encoder.source_name)
        row = [cells[index] for index in indices]
        return encoder.encode_rows([row])
    return _encode_records(encoder, x, names)


def _has_column_values(mapping: Mapping[Hashable, object]) -> bool:
    if not mapping:
        return False
    return all(isinstance(value, _COLUMN_TYPES) for value in mapping.values())


def _build_frame(columns: Mapping[Hashable, Sequence[object]], source_name: str) -> pd.DataFrame:
    lengths = {len(cells) for cells in columns.values()}
    if len(lengths) > 1:
        raise UserError(
            f"{source_name} has columns of different lengths, from {min(lengths)} to {max(lengths)}. "
            "Pass one value for each row in every column.",
            code="ragged_input",
        )
    cells_by_name = {name: list(cells) for name, cells in columns.items()}
    return pd.DataFrame(cells_by_name, dtype=object)


def _encode_frame(encoder: RowEncoder, frame: pd.DataFrame, names: list[str]) -> np.ndarray:
    if 0 < len(frame) <= MAX_ROWWISE_ROWS:
        indices = _find_column_indices(names, frame.columns.tolist(), encoder.source_name)
        cells = frame.to_numpy(object)[:, indices]
        is_category = [column.column_type == "category" for column in encoder.columns]
        # As a Python float, a float32 category would be formatted with digits that it does not have.
        if not _has_fractional_floats(cells[:, is_category]):
            return encoder.encode_rows(cells.tolist())
    table = Table(frame.reset_index(drop=True), encoder.source_name, encoder.parse_options)
    return encoder.encode_table(table)


def _has_fractional_floats(cells: np.ndarray) -> bool:
    return any(isinstance(cell, float) and cell % 1 > 0 for cell in cells.flat)


def _find_column_indices(names: list[str], labels: list[Any], source_name: str) -> list[int]:
    """Return the index of each of `names` in `labels`. Names are normalized only if an exact lookup fails."""
    indices_by_label = {label: index for index, label in enumerate(labels)}
    has_duplicates = len(indices_by_label) < len(labels)
    if has_duplicates or not all(name in indices_by_label for name in names):
        available_names = index_by_normalized_name(labels, source_name)
        names = match_names(names, available_names, source_name)
    return [indices_by_label[name] for name in names]


def _encode_records(encoder: RowEncoder, records: Sequence[Any], names: list[str]) -> np.ndarray:
    """Return the codes of `records`, each of which should be a dict with the keys `names`."""
    try:
        rows = []
        for record in records:
            rows.append([record[name] for name in names])
    except (LookupError, TypeError):
        rows = _match_record_keys(encoder, records, names)

    if len(rows) <= MAX_ROWWISE_ROWS:
        return encoder.encode_rows(rows)
    frame = pd.DataFrame(rows, columns=names, dtype=object)
    return encoder.encode_table(Table(frame, encoder.source_name, encoder.parse_options))


def _match_record_keys(
    encoder: RowEncoder, records: Sequence[object], names: list[str]
) -> list[list[object]]:
    """Return the cells of each of `records` in the order of `names`, with None for an absent optional key.

    Keys are matched by their normalized form. Each record is validated independently of the others.
    """
    rows = []
    present_names = set()
    for row_index, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise UserError(
                f"{encoder.source_name}, row {row_index}, is not a dict, but of type {type(record).__name__}. "
                "Pass a dict for every row.",
                code="invalid_input_type",
            )

        cells: list[object] = []
        matched_keys = match_record_keys(encoder, list(record), row_index)
        for name, key in zip(names, matched_keys, strict=True):
            if key is None:
                cells.append(None)
            else:
                cells.append(record[key])
                present_names.add(name)
        rows.append(cells)

    absent_names = [repr(name) for name in names if name not in present_names]
    if absent_names:
        diagnostics.emit_warning(
            "absent_keys",
            f"No row of {encoder.source_name} has {console.format_list(absent_names)}, "
            "which is read as a missing value.",
        )
    return rows


def match_record_keys[Key](
    encoder: RowEncoder, keys: Sequence[Key], row_index: int
) -> list[Key | None]:
    """Return the element of `keys` that names each column of `encoder`, or None for an absent optional column.

    Raises:
        UserError: If a required column is absent from the row `row_index`, or two keys name one column.
    """
    location = f"{encoder.source_name}, row {row_index},"
    record_keys = index_by_normalized_name(list(keys), encoder.source_name)
    matched_keys = []
    for column in encoder.columns:
        normalized_name = normalize_name(column.name)
        if normalized_name not in record_keys:
            _check_key_is_optional(column, record_keys, encoder, location)
        matched_keys.append(record_keys.get(normalized_name))
    return matched_keys


def is_optional_key(column: Column) -> bool:
    """Return whether a row may lack `column`, which requires that it had missing values in training."""
    return column.has_missing_values or "" in column.category_codes


def _check_key_is_optional(
    column: Column, record_keys: Mapping[str, object], encoder: RowEncoder, location: str
) -> None:
    """Raise `UserError` unless `column` had missing values in training, and none of `record_keys` misspells it."""
    known_names = [known_column.name for known_column in encoder.columns]
    for layout in encoder.parse_options.layouts:
        known_names += layout
    unknown_keys = record_keys.keys() - set(map(normalize_name, known_names))
    misspellings = difflib.get_close_matches(
        normalize_name(column.name), unknown_keys, n=1, cutoff=MIN_MISSPELLING_SIMILARITY
    )
    if is_optional_key(column) and not misspellings:
        return

    suggestion = ""
    if misspellings:
        suggestion = f"; the nearest is {record_keys[misspellings[0]]!r:.60}"
    raise UserError(
        f"{location} has no column {column.name!r}{suggestion}. Add that key, with None for a missing value.",
        code="missing_column",
    )
