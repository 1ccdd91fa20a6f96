"""A table of strings, and its plain-text and Markdown formats. `latex.py` has the LaTeX format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from end2_lightning.utils import console


@dataclass(frozen=True)
class ReportTable:
    """A table whose cells are already formatted.

    Attributes:
        name: The stem of the table's file names.
        title: The caption.
        header: The column headings.
        rows: The cells, row by row.
        note: Text that follows the table.
        text_column_count: The number of leading columns that identify a row. The others hold numbers.
        bold_cells: The row index and the column heading of each emphasized cell.
    """

    name: str
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    text_column_count: int = 1
    bold_cells: frozenset[tuple[int, str]] = frozenset()

    def to_text(self) -> str:
        """Return the header and the rows as aligned lines, for a terminal."""
        return console.format_table([self.header, *self.rows], self.text_column_count)

    def to_markdown(self) -> str:
        """Return the title, the table and the note as Markdown."""
        header = [_escape_markdown(heading) for heading in self.header]
        lines = [f"**{self.title}**", "", _format_markdown_row(header)]
        lines.append(_format_markdown_row(self._list_alignments("---", "---:")))
        for row_index, row in enumerate(self.rows):
            cells = []
            for heading, cell in zip(self.header, row, strict=True):
                text = _escape_markdown(cell)
                is_bold = (row_index, heading) in self.bold_cells
                cells.append(f"**{text}**" if is_bold else text)
            lines.append(_format_markdown_row(cells))
        lines += ["", self.note]
        return "\n".join(lines).rstrip() + "\n"

    def _list_alignments(self, text_alignment: str, number_alignment: str) -> list[str]:
        alignments = []
        for index in range(len(self.header)):
            is_text = index < self.text_column_count
            alignments.append(text_alignment if is_text else number_alignment)
        return alignments


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\|*`<\[])", r"\\\1", text)


def _format_markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
