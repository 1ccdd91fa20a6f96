"""Read a CSV, TSV, JSON Lines, xlsx or Parquet file as a `Table`, at once or in chunks."""

import itertools
import json
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from end2_lightning.tabular.header_detection import (
    MAX_HEADER_SEARCH_ROWS,
    HeaderScore,
    detect_header,
    detect_separator,
    score_header_rows,
    take_leading_rows,
    validate_column_names,
)
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.table import Table, index_by_normalized_name
from end2_lightning.tabular.table_file import Cells, DataRow, NumberedRow, TableFile, is_empty_row
from end2_lightning.tabular.text_file import CsvError, choose_encoding, read_lines, read_records
from end2_lightning.utils import console, diagnostics, limits
from end2_lightning.utils.errors import UserError, find_closest_match
from end2_lightning.utils.extras import require_packages
from end2_lightning.utils.text_normalization import normalize_name

if TYPE_CHECKING:
    from openpyxl import Workbook

ROWS_PER_CHUNK = 20_000
#: A table with more columns has proportionally fewer rows in a chunk.
MAX_FULL_CHUNK_COLUMNS = 100
PARQUET_SUFFIXES = (".parquet", ".pq")
UNSUPPORTED_FORMATS = {
    ".arff": "an ARFF file",
    ".xls": "an old Excel workbook",
    ".ods": "an OpenDocument spreadsheet",
    ".json": "JSON; with an object on each line, name it .jsonl",
}
#: The exceptions that the libraries raise for a corrupt file.
CORRUPT_FILE_ERRORS = (
    CsvError,
    ValueError,
    LookupError,
    EOFError,
    SyntaxError,
    RuntimeError,  # a password-protected zip file
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    tarfile.TarError,
)


def read_table(
    path: Path,
    required_columns: Sequence[str],
    parse_options: ParseOptions,
    sheet: str | None = None,
) -> Table:
    """Read all rows of a table file.

    Args:
        path: A file, or a directory of Parquet files.
        required_columns: The columns that must exist. The header is the first row that contains their names.
        parse_options: The encoding, and whether there is a header. The table inherits these options.
        sheet: The sheet of a workbook to read. By default it is the sheet that has `required_columns`.

    Returns:
        The table. Its cells are indexed by the row numbers that an editor shows.
    """
    chunks = []
    cell_count = 0
    for chunk in read_chunks(path, required_columns, parse_options, sheet):
        cell_count += chunk.cells.size
        limits.check_limit("cells", cell_count, str(path))
        chunks.append(chunk)

    cells = pd.concat([chunk.cells for chunk in chunks])
    data_row_indices = np.concatenate([chunk.data_row_indices for chunk in chunks])
    return replace(chunks[-1], cells=cells, data_row_indices=data_row_indices)


def read_chunks(
    path: Path,
    required_columns: Sequence[str],
    parse_options: ParseOptions,
    sheet: str | None = None,
) -> Iterator[Table]:
    """Yield the result of `read_table(path, required_columns, parse_options, sheet)` in one or more chunks."""
    file = TableFile(path, required_columns, parse_options, sheet)
    row_count = 0
    with _translate_read_errors(path, parse_options):
        if is_table_directory(path):
            tables = _read_parquet(file)
        else:
            read_format = READERS_BY_SUFFIX.get(file.format_suffix, _read_delimited)
            tables = read_format(file)
        for table in tables:
            row_count += len(table)
            yield table
    if row_count == 0:
        raise UserError(
            f"{path} has no rows below its header. Use a file with data.", code="empty_input"
        )


def is_table_directory(path: Path) -> bool:
    """Return whether the directory `path` contains only Parquet files, ignoring those that start with `.` or `_`."""
    has_parquet_file = False
    for entry in path.rglob("[!._]*"):
        if not entry.is_file():
            continue
        if entry.suffix.lower() not in PARQUET_SUFFIXES:
            return False
        has_parquet_file = True
    return has_parquet_file


def read_text(path: Path, parse_options: ParseOptions | None = None) -> str:
    """Return the content of the text file `path` with LF line endings. `parse_options` may set its encoding."""
    if parse_options is None:
        parse_options = ParseOptions()
    with _translate_read_errors(path, parse_options):
        encoding = choose_encoding(path, parse_options)
        text = "".join(read_lines(path, encoding))
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def _translate_read_errors(path: Path, parse_options: ParseOptions) -> Iterator[None]:
    """Convert the exceptions of reading `path` to `UserError`."""
    try:
        yield
    except UnicodeError as error:
        raise UserError(
            f"{path} cannot be decoded ({error}). Set its encoding with {parse_options.key_prefix}encoding.",
            code="unreadable_file",
        ) from error
    except OSError as error:
        # gzip and Arrow raise an OSError without an errno for content in another format.
        if error.errno is None and path.exists():
            raise _build_format_error(path, error) from error
        reason = error.strerror if error.strerror else "it does not exist"
        raise UserError(
            f"{path} cannot be read ({reason}). Check the path.", code="unreadable_file"
        ) from error
    except CORRUPT_FILE_ERRORS as error:
        raise _build_format_error(path, error) from error


def _build_format_error(path: Path, reason: object) -> UserError:
    return UserError(
        f"{path} cannot be read as a table ({reason}). Save it again as UTF-8 CSV, xlsx or Parquet.",
        code="unreadable_file",
    )


def _read_delimited(file: TableFile) -> Iterator[Table]:
    """Read delimited text with `csv`. pandas silently pads a short row, and neither it nor Arrow reports its line."""
    if file.format_suffix in UNSUPPORTED_FORMATS:
        raise _build_format_error(file.path, f"it is {UNSUPPORTED_FORMATS[file.format_suffix]}")

    encoding = choose_encoding(file.path, file.parse_options)
    remaining_lines = read_lines(file.path, encoding)
    leading_lines = list(itertools.islice(remaining_lines, 1 + MAX_HEADER_SEARCH_ROWS))
    for line in leading_lines:
        if line.lower().startswith(("@relation ", "@attribute ")):
            raise _build_format_error(file.path, f"it is {UNSUPPORTED_FORMATS['.arff']}")

    separator = detect_separator(leading_lines, file.required_columns)
    lines: Iterable[str] = itertools.chain(leading_lines, remaining_lines)
    if separator == " ":
        lines = (line.rstrip() + "\n" for line in lines)
    rows = read_records(lines, separator, file.path)
    for table in _read_rows_below_header(file, rows, separator):
        yield replace(table, encoding=encoding)


def _read_workbook(file: TableFile) -> Iterator[Table]:
    require_packages(str(file.path), "openpyxl")
    import openpyxl  # slow to import, and seldom needed

    workbook = openpyxl.load_workbook(file.path, read_only=True, data_only=True)
    with closing(workbook):
        sheet_name = _select_sheet(file, workbook)
        rows = _iterate_sheet_rows(workbook, sheet_name)
        yield from _read_rows_below_header(file, rows, separator=None)


def _select_sheet(file: TableFile, workbook: Workbook) -> str:
    """Return `file.sheet` if it is set and `workbook` has several sheets, or else the sheet with the best header."""
    sheet_names = [sheet.title for sheet in workbook.worksheets]
    if file.sheet is not None and len(sheet_names) != 1:
        if file.sheet not in sheet_names:
            closest_name = find_closest_match(file.sheet, sheet_names)
            raise UserError(
                f"{file.path} has no sheet {file.sheet}. Did you mean data.sheet={closest_name}?",
                code="missing_sheet",
            )
        return file.sheet

    scores = {}
    matching_names = []
    for name in sheet_names:
        leading_rows = take_leading_rows(_iterate_sheet_rows(workbook, name))
        leading_cells = [cells for _, cells in leading_rows]
        row_scores = score_header_rows(leading_cells, file.required_columns)
        score = max(row_scores, default=HeaderScore(0, 0))
        scores[name] = score
        has_required_columns = score.required_name_count == len(file.required_columns)
        if has_required_columns and score.filled_cell_count > 0:
            matching_names.append(name)

    if len(matching_names) > 1:
        raise UserError(
            f"{file.path} has the table in sheets {' and '.join(matching_names)}. Choose one with data.sheet.",
            code="ambiguous_sheet",
        )
    return max(sheet_names, key=scores.__getitem__)


def _iterate_sheet_rows(workbook: Workbook, sheet_name: str) -> Iterator[NumberedRow]:
    sheet = workbook[sheet_name]
    sheet.reset_dimensions()  # some programs store wrong dimensions, and rows would be lost
    return enumerate(sheet.iter_rows(values_only=True), 1)


def _read_parquet(file: TableFile) -> Iterator[Table]:
    """Read a Parquet file, or a directory of them in path order. A subdirectory such as `year=2024` adds a column."""
    require_packages(str(file.path), "pyarrow")
    from pyarrow import dataset, parquet  # slow to import

    partitioning = "hive" if file.path.is_dir() else None
    arrow_dataset = dataset.dataset(
        file.path.absolute(), format="parquet", partitioning=partitioning
    )
    schema_names = arrow_dataset.schema.names
    names = validate_column_names(file, schema_names)
    chunk_size = _get_chunk_size(len(names))

    # The dataset's scanner reads ahead, so files and batches are read one at a time to bound memory.
    row_count = 0
    for fragment in arrow_dataset.get_fragments():
        partition_keys = dataset.get_partition_keys(fragment.partition_expression)
        with parquet.ParquetFile(fragment.path) as parquet_file:
            fragment_names = {*parquet_file.schema_arrow.names, *partition_keys}
            mismatched_names = fragment_names ^ set(schema_names)
            if mismatched_names:
                raise UserError(
                    f"{fragment.path} and the other files differ in the column {min(mismatched_names)!r}. "
                    "Save all files with the same columns.",
                    code="missing_column",
                )

            for batch in parquet_file.iter_batches(chunk_size):
                # As objects, large integers keep all their digits in a chunk that has a missing value.
                cells = batch.to_pandas(ignore_metadata=True, integer_object_nulls=True)
                cells = cells.assign(**partition_keys)[schema_names]
                data_row_indices = row_count + np.arange(len(cells))
                row_count += len(cells)
                row_numbers = data_row_indices + 1
                cells = cells.set_axis(names, axis=1).set_axis(row_numbers)
                yield Table(cells, str(file.path), file.parse_options, None, data_row_indices)


def _read_json_lines(file: TableFile) -> Iterator[Table]:
    """Read a file with a JSON object on each line. A first pass collects the keys, as any line may omit some."""
    encoding = choose_encoding(file.path, file.parse_options)
    keys_by_normalized_name = _collect_json_keys(file.path, encoding)
    if not keys_by_normalized_name:
        raise UserError(
            f"{file.path} is empty. Write one JSON object on each line.", code="empty_input"
        )

    names = validate_column_names(file, list(keys_by_normalized_name.values()))
    rows = _iterate_json_rows(file.path, encoding, list(keys_by_normalized_name))
    for table in _build_chunks(file, rows, names, separator=None):
        yield replace(table, encoding=encoding)


def _collect_json_keys(path: Path, encoding: str) -> dict[str, str]:
    """Return the first occurrence of each key in the JSON Lines file `path`, by its normalized name."""
    key_tuples = (tuple(record) for _, record in _iterate_json_records(path, encoding))
    keys_by_normalized_name: dict[str, str] = {}
    for keys in dict.fromkeys(key_tuples):
        record_keys = index_by_normalized_name(list(keys), str(path))
        for normalized_name, key in record_keys.items():
            keys_by_normalized_name.setdefault(normalized_name, key)
    return keys_by_normalized_name


def _iterate_json_rows(path: Path, encoding: str, normalized_names: list[str]) -> Iterator[DataRow]:
    """Yield each record's values in the order of `normalized_names`, with None for an absent key."""
    for index, (line_number, record) in enumerate(_iterate_json_records(path, encoding)):
        values_by_name = {normalize_name(key): value for key, value in record.items()}
        cells = [values_by_name.get(name) for name in normalized_names]
        yield index, line_number, cells


def _iterate_json_records(path: Path, encoding: str) -> Iterator[tuple[int, dict[str, object]]]:
    """Yield the number and the JSON object of each non-empty line."""
    for line_number, line in enumerate(read_lines(path, encoding), 1):
        text = line.removeprefix("\ufeff").strip()
        if text:
            yield line_number, _parse_json_object(text, f"{path}, line {line_number},")


def _parse_json_object(text: str, location: str) -> dict[str, object]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise UserError(
            f"{location} is not JSON ({reason}). Write one JSON object on each line.",
            code="invalid_json",
        ) from error
    if not isinstance(record, dict):
        raise UserError(
            f'{location} is not an object. Write one JSON object on each line, such as {{"age": 39}}.',
            code="invalid_json",
        )
    return record


#: A file with any other suffix is read as delimited text.
READERS_BY_SUFFIX: dict[str, Callable[[TableFile], Iterator[Table]]] = {
    **dict.fromkeys(PARQUET_SUFFIXES, _read_parquet),
    ".xlsx": _read_workbook,
    ".xlsm": _read_workbook,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
}


def _read_rows_below_header(
    file: TableFile, rows: Iterable[NumberedRow], separator: str | None
) -> Iterator[Table]:
    """Detect the header among `rows`, and return the chunks below it. `separator` is None for a workbook."""
    rows, lookahead = itertools.tee(rows)
    leading_rows = take_leading_rows(lookahead)
    del lookahead  # otherwise `tee` would buffer every remaining row
    if not leading_rows:
        raise UserError(f"{file.path} is empty. Use a table with a header row.", code="empty_input")

    names, data_index = detect_header(file, [cells for _, cells in leading_rows])
    header_number = 0
    padded_width = len(names)
    if data_index > 0:
        header_number, header_cells = leading_rows[data_index - 1]
        padded_width = len(header_cells)

    # As in pandas and R, a blank line of text is not a row. In a single column, however, it is a missing value.
    keeps_blank_lines = separator is None or len(names) == 1
    body_rows = _iterate_body_rows(rows, header_number, keeps_blank_lines)
    data_rows = _iterate_data_rows(
        file.path, body_rows, len(names), padded_width, is_delimited=separator is not None
    )
    return _build_chunks(file, data_rows, names, separator)


def _iterate_body_rows(
    rows: Iterable[NumberedRow], header_number: int, keeps_blank_lines: bool
) -> Iterator[NumberedRow]:
    for row_number, cells in rows:
        if row_number <= header_number:
            continue
        if keeps_blank_lines or len(cells) > 1 or not is_empty_row(cells):
            yield row_number, cells


def _iterate_data_rows(
    path: Path, rows: Iterable[NumberedRow], width: int, padded_width: int, is_delimited: bool
) -> Iterator[DataRow]:
    """Yield the non-empty `rows`, each with exactly `width` cells, and then report what was skipped.

    Args:
        path: The file, for messages.
        rows: The rows below the header.
        width: The number of columns.
        padded_width: The number of cells in the header row. It exceeds `width` if a spreadsheet padded every row up
            to a cell beside the table.
        is_delimited: Whether the file is text. A workbook omits a row's trailing empty cells, so it is never ragged.
    """
    data_row_count = 0
    total_row_count = 0  # excludes trailing blank lines, which are not reported
    extra_cell_rows = []
    for index, (row_number, cells) in enumerate(rows):
        if is_empty_row(cells):
            if is_delimited and cells:
                total_row_count = index + 1
            continue
        total_row_count = index + 1

        if len(cells) != width:
            has_extra_cells = not is_empty_row(cells[width:])
            is_too_long = has_extra_cells and len(cells) != padded_width
            if is_delimited and (is_too_long or len(cells) < width):
                raise _build_ragged_row_error(path, row_number, cells, width)
            if has_extra_cells:
                extra_cell_rows.append(str(row_number))
            padding = [None] * (width - len(cells))
            cells = [*cells[:width], *padding]

        data_row_count += 1
        yield index, row_number, cells

    _report_skipped_cells(path, extra_cell_rows, total_row_count - data_row_count)


def _build_ragged_row_error(path: Path, row_number: int, cells: Cells, width: int) -> UserError:
    return UserError(
        f"{path}, row {row_number}, has {len(cells)} cells, but the table has {width} columns. "
        "Correct or remove that row, and quote any cell that contains the separator.",
        code="ragged_input",
    )


def _report_skipped_cells(path: Path, extra_cell_rows: list[str], empty_row_count: int) -> None:
    if extra_cell_rows:
        diagnostics.emit_note(
            "unnamed_cells",
            f"Ignored the cells of {path} beyond its last named column: row {console.format_list(extra_cell_rows)}.",
            "To use them, name their column in the header.",
        )
    if empty_row_count > 0:
        empty_rows = console.format_count(empty_row_count, "empty row")
        diagnostics.emit_note("empty_rows", f"Skipped {empty_rows} of {path}.")


def _get_chunk_size(column_count: int) -> int:
    """Return the number of rows in a chunk of a table with `column_count` columns."""
    max_cell_count = MAX_FULL_CHUNK_COLUMNS * ROWS_PER_CHUNK
    row_count = max_cell_count // max(column_count, 1)
    return max(1, min(ROWS_PER_CHUNK, row_count))


def _build_chunks(
    file: TableFile, rows: Iterator[DataRow], names: list[str], separator: str | None
) -> Iterator[Table]:
    """Group `rows` into tables with the column `names`."""
    for chunk in itertools.batched(rows, _get_chunk_size(len(names))):
        data_row_indices, row_numbers, cells = zip(*chunk, strict=True)
        frame = pd.DataFrame(list(cells), index=list(row_numbers), columns=names, dtype=object)
        yield Table(
            frame, str(file.path), file.parse_options, separator, np.array(data_row_indices)
        )
