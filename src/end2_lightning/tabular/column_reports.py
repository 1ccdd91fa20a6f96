"""Report to the user how the columns of a training table were read."""

import numpy as np

from end2_lightning.tabular.schema import UNSEEN_CODE, Column, TableSchema
from end2_lightning.tabular.table import Table
from end2_lightning.tabular.type_inference import MAX_LISTED_NAMES
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.privacy import MIN_SUPPORT_ROWS

COLUMN_TYPE_TITLES = {
    "number": "Numbers",
    "date": "Dates",
    "category": "Categories",
    "text": "Texts",
}


def print_column_summary(table: Table, schema: TableSchema) -> None:
    """Print the row count and the encoding of `table`, and the columns of `schema` by type."""
    row_count = console.format_count(len(table), "row")
    console.print_message(f"Read {row_count} from {table.source_name}")
    if table.encoding:
        console.print_message(f"  Encoding: {table.encoding}")

    for column_type, title in COLUMN_TYPE_TITLES.items():
        columns = [column for column in schema if column.column_type == column_type]
        if columns:
            descriptions = [_describe_column(table, column) for column in columns]
            listed_columns = console.format_list(descriptions, MAX_LISTED_NAMES)
            console.print_message(f"  {title}: {listed_columns}")


def _describe_column(table: Table, column: Column) -> str:
    """Return the name of `column`, with its category count and missing count, as in `city (3; 8 missing)`."""
    details = []
    if column.column_type == "category":
        categories = column.category_codes.keys() - {""}
        details.append(f"{len(categories):,}")
    if not column.is_case_sensitive:
        missing_count = int(table.get_missing_mask(column.name).sum())
        if missing_count:
            details.append(f"{missing_count:,} missing")

    if not details:
        return column.name
    return f"{column.name} ({'; '.join(details)})"


def report_serial_dates(column: Column, codes: np.ndarray) -> None:
    """Report the date range of `codes` [N] if `column` was read as spreadsheet serial dates."""
    if not column.has_serial_dates:
        return
    first_date = np.datetime64(int(np.nanmin(codes)), "D")
    last_date = np.datetime64(int(np.nanmax(codes)), "D")
    diagnostics.emit_note(
        "serial_dates",
        f"{column.name!r} is read as a spreadsheet's serial numbers for dates, from {first_date} to {last_date}.",
        "If they are amounts, list it in data.numeric.",
    )


def report_coerced_cells(table: Table, column: Column, codes: np.ndarray) -> None:
    """Report the non-numeric cells of `column` in `table` that became missing values in `codes` [N].

    Raises:
        UserError: If the column has such cells, and no number.
    """
    if not column.coerces_text:
        return
    is_coerced = np.isnan(codes) & ~table.get_missing_mask(column.name)
    if not is_coerced.any():
        return
    if np.isnan(codes).all():
        raise UserError(
            f"The column {column.name!r} of {table.source_name} contains no number. Remove it from data.numeric.",
            code="invalid_cell",
        )

    row_labels = table.cells.index[is_coerced]
    cell_count = console.format_count(len(row_labels), "cell")
    diagnostics.emit_note(
        "coerced_cells",
        f"In {column.name!r}, {cell_count} without a number, the first in row {row_labels[0]}, "
        "are read as missing values.",
    )


def report_truncated_texts(name: str, max_length: int, is_truncated: np.ndarray) -> None:
    """Report the rows in `is_truncated` [n], whose text in the column `name` has more than `max_length` words."""
    if is_truncated.any():
        diagnostics.emit_note(
            "training_texts_cut",
            f"Only the first {max_length} words of {name!r} are read, and {is_truncated.sum():,} rows have more.",
        )


def report_rare_categories(
    columns: list[Column], codes: np.ndarray, train_indices: np.ndarray, hint: str
) -> None:
    """Report how many training rows have a category that is too rare to be stored.

    Args:
        columns: The C fitted columns.
        codes: The codes [N, C] of all rows.
        train_indices: The indices [n] of the training rows.
        hint: The suggested fix that follows the message.
    """
    descriptions = []
    for index, column in enumerate(columns):
        if column.column_type != "category":
            continue
        unseen_count = (codes[train_indices, index] == UNSEEN_CODE).sum()
        if unseen_count:
            descriptions.append(
                f"{unseen_count:,} of {len(train_indices):,} rows in {column.name!r}"
            )

    if descriptions:
        diagnostics.emit_note(
            "rare_categories",
            f"Categories of fewer than {MIN_SUPPORT_ROWS} rows or entities are not learned: "
            f"{console.format_list(descriptions, MAX_LISTED_NAMES)}.",
            hint,
        )
