"""The description of a table file to read, and the types of its raw rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.text_file import COMPRESSED_SUFFIXES

Cells = Sequence[object]
#: The 1-based number that an editor or a spreadsheet shows for a row, and the row's cells.
NumberedRow = tuple[int, Cells]
#: The 0-based index of a row below the header, its 1-based number, and its cells.
DataRow = tuple[int, int, Cells]


@dataclass(frozen=True)
class TableFile:
    """A table file and the options for reading it.

    Attributes:
        path: The file, or a directory of Parquet files.
        required_columns: The names that the header must contain.
        parse_options: The encoding, and whether there is a header. The tables that are read inherit these options.
        sheet: The sheet of a workbook to read. If it is None, the sheet is chosen by its header.
    """

    path: Path
    required_columns: Sequence[str]
    parse_options: ParseOptions
    sheet: str | None

    @property
    def format_suffix(self) -> str:
        """The lower-case suffix that identifies the format, such as `.csv` for `rows.csv.gz`."""
        name = Path(self.path.name.lower())
        if name.suffix in COMPRESSED_SUFFIXES:
            name = Path(name.stem)
        return name.suffix


def is_blank_cell(cell: object) -> bool:
    """Return whether `cell` is None or consists of whitespace."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None


def is_empty_row(cells: Cells) -> bool:
    """Return whether all `cells` are blank."""
    return all(map(is_blank_cell, cells))
