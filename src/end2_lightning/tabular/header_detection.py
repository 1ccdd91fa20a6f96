"""Detect the field separator and the header row of a table file from its first rows."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from end2_lightning.tabular.cell_parser import format_cell
from end2_lightning.tabular.table import (
    index_by_normalized_name,
    is_default_header,
    is_numeric_text,
    match_names,
)
from end2_lightning.tabular.table_file import (
    Cells,
    NumberedRow,
    TableFile,
    is_blank_cell,
    is_empty_row,
)
from end2_lightning.tabular.text_file import split_lines
from end2_lightning.utils import limits
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.text_normalization import normalize_name

SEPARATORS = (",", "\t", ";", "|", " ")
MAX_HEADER_SEARCH_ROWS = 50
#: A space is a separator only if it splits more than this fraction of the lines into the same number of cells.
MIN_SPACE_CONSISTENCY = 0.9


class HeaderScore(NamedTuple):
    """How much a row resembles the header. Scores compare lexicographically, and higher is better."""

    required_name_count: int
    filled_cell_count: int


def take_leading_rows(rows: Iterable[NumberedRow]) -> list[NumberedRow]:
    """Return the first `MAX_HEADER_SEARCH_ROWS` non-empty `rows`, among which the header is searched."""
    non_empty_rows = (row for row in rows if not is_empty_row(row[1]))
    return list(itertools.islice(non_empty_rows, MAX_HEADER_SEARCH_ROWS))


def score_header_rows(rows: Sequence[Cells], required_columns: Sequence[str]) -> list[HeaderScore]:
    """Return the score of each of `rows` as a header that must contain `required_columns`."""
    required_names = set(map(normalize_name, required_columns))
    scores = []
    for row in rows:
        # One call normalizes the entire row, as a wide table has very many cells.
        texts = [str(cell) for cell in row if cell is not None]
        normalized_texts = normalize_name("\0".join(texts)).split("\0")
        filled_cells = list(filter(None, map(str.strip, normalized_texts)))
        matched_names = required_names.intersection(filled_cells)
        scores.append(HeaderScore(len(matched_names), len(filled_cells)))
    return scores


def detect_separator(lines: Sequence[str], required_columns: Sequence[str]) -> str:
    """Return the separator that yields the most `required_columns` in `lines`, or else the most consistent split."""
    return max(
        SEPARATORS, key=lambda separator: _score_separator(separator, lines, required_columns)
    )


def _score_separator(
    separator: str, lines: Sequence[str], required_columns: Sequence[str]
) -> tuple[float, ...]:
    """Return a sort key that is higher for a more plausible `separator`."""
    rows = [row for row in split_lines(lines, separator) if not is_empty_row(row)]
    if not rows:
        return ()

    is_space = separator == " "
    width_counts: Counter[int] = Counter()
    for row in rows:
        width = len(row)
        if is_space and is_blank_cell(row[-1]):
            width -= 1
        width_counts[width] += 1
    modal_width, modal_count = width_counts.most_common(1)[0]
    consistency = modal_count / len(rows)

    header_score = max(score_header_rows(rows, required_columns))
    column_count = modal_width
    if header_score.required_name_count:
        column_count = header_score.filled_cell_count
    splits_lines = column_count > 1
    if is_space and consistency <= MIN_SPACE_CONSISTENCY:
        splits_lines = False

    # Commas and spaces also occur inside numbers and text, so tabs and semicolons take precedence.
    is_preferred = splits_lines and separator in "\t;"
    return (
        header_score.required_name_count,
        splits_lines,
        not is_space,
        consistency,
        is_preferred,
        column_count,
    )


def detect_header(file: TableFile, rows: Sequence[Cells]) -> tuple[list[str], int]:
    """Find the column names of `file` in its leading non-empty `rows`.

    Returns:
        The column names, and the index of the first data row in `rows`.
    """
    scores = score_header_rows(rows, file.required_columns)
    if not _has_header(file, max(scores)):
        return _assign_positional_names(file, rows)

    header_index = _find_header_index(scores)
    data_index = header_index + 1
    header = list(rows[header_index])
    while is_blank_cell(header[-1]):
        header.pop()

    try:
        return validate_column_names(file, header), data_index
    except UserError:
        if not _is_data_row(header, rows[data_index:]):
            raise
    raise _build_missing_header_error(file, header)


def validate_column_names(file: TableFile, header: Cells) -> list[str]:
    """Return the column names in `header`, after checking that they are unique and include those `file` requires.

    Whitespace is collapsed, and a blank name becomes `column <number>`.
    """
    names = []
    for number, cell in enumerate(header, 1):
        if is_blank_cell(cell):
            names.append(f"column {number}")
        else:
            names.append(" ".join(str(cell).split()))

    source_name = str(file.path)
    limits.check_limit("columns", len(names), source_name)
    available_names = index_by_normalized_name(names, source_name)
    match_names(list(file.required_columns), available_names, source_name)
    return names


def _has_header(file: TableFile, best_score: HeaderScore) -> bool:
    options = file.parse_options
    if options.header is not None:
        return options.header
    if options.training_header:
        return True
    return 0 < best_score.required_name_count == len(file.required_columns)


def _find_header_index(scores: list[HeaderScore]) -> int:
    """Return the index of the first wide row with the most required names.

    A title row is narrow. The header need not be the widest row, as pandas leaves the name of an index empty.
    """
    best_score = max(scores)
    max_filled_count = max(score.filled_cell_count for score in scores)
    for index, score in enumerate(scores):
        is_wide = 2 * score.filled_cell_count > max_filled_count
        if is_wide and score.required_name_count == best_score.required_name_count:
            return index
    return scores.index(best_score)


def _assign_positional_names(file: TableFile, rows: Sequence[Cells]) -> tuple[list[str], int]:
    """Return the result of `detect_header` for a `file` without a header. Narrow title `rows` are skipped."""
    width_counts = Counter(map(len, rows))
    column_count, _ = width_counts.most_common(1)[0]
    data_index = next(index for index, row in enumerate(rows) if 2 * len(row) > column_count)

    if file.parse_options.layouts:
        names = _select_layout(file, rows[data_index:], column_count)
    else:
        names = [f"c{index + 1}" for index in range(column_count)]
    return validate_column_names(file, names), data_index


def _select_layout(file: TableFile, rows: Sequence[Cells], column_count: int) -> list[str]:
    """Return the training layout that has `column_count` names."""
    layouts = file.parse_options.layouts
    candidate_counts = [column_count]
    # An empty last column may be the target, or only a trailing separator.
    if all(is_empty_row(row[column_count - 1 :]) for row in rows):
        candidate_counts.append(column_count - 1)

    for candidate_count in candidate_counts:
        for layout in layouts:
            if len(layout) == candidate_count:
                return layout

    layout_sizes = {len(layout) for layout in layouts if layout}
    expected_counts = " or ".join(map(str, sorted(layout_sizes)))
    raise UserError(
        f"{file.path} has {column_count} columns and no header; expected {expected_counts}. "
        "Use the columns of the training file in order, or add a header.",
        code="missing_header",
    )


def _is_data_row(header: Cells, data_rows: Sequence[Cells]) -> bool:
    """Return whether most cells of `header` are numbers, or recur in their column of `data_rows`."""
    texts = [format_cell(cell) for cell in header]
    if is_default_header(texts):
        return False

    is_recurring = []
    for index, text in enumerate(texts):
        column_texts = (format_cell(row[index]) for row in data_rows if index < len(row))
        is_recurring.append(text in column_texts)
    is_data_cell = np.logical_or(is_numeric_text(texts), is_recurring)
    return bool(is_data_cell.mean() > 0.5)


def _build_missing_header_error(file: TableFile, first_row: Cells) -> UserError:
    options = file.parse_options
    preview = ", ".join(map(format_cell, first_row))
    message = (
        f"{file.path} seems to have no header row: it starts with {preview:.60}. "
        f"Add one, or add {options.key_prefix}header=false."
    )
    if not options.layouts:
        last_name = f"c{len(first_row)}"
        message += f" Its columns are then c1 to {last_name}, as in data.target={last_name}."
    return UserError(message, code="missing_header")
