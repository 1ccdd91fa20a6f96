"""Format a table as LaTeX floats that each fit on a page. They need the packages booktabs and graphicx."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from end2_lightning.reporting.table_format import ReportTable

# pandas' Styler escapes only the first ten of these characters. pdflatex misprints or rejects the others.
LATEX_ESCAPES = str.maketrans(
    {
        "&": r"\&",
        "%": r"\%",
        "$": r"\$",
        "#": r"\#",
        "_": r"\_",
        "{": r"\{",
        "}": r"\}",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": "$<$",
        ">": "$>$",
        "|": "$|$",
        "[": "{[}",
        "–": "--",
        "−": "$-$",
        "±": r"$\pm$",
        "ρ": r"$\rho$",
        "²": "$^2$",
        "₀": "$_0$",
    }
)
FLOAT_TEMPLATE = r"""\begin{table}
\centering
\caption{%s}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
%s}
\end{table}
"""
#: LaTeX fails if too many floats wait for a page, so a table with more has page breaks between its floats.
MAX_PENDING_FLOATS = 10
#: Columns that move to the caption if every row has the same value.
CAPTION_COLUMNS = ("Interval covers",)

# A page of the article class, in characters and lines. The width is that of a table shrunk to a readable size.
PAGE_WIDTH = 110
PAGE_LINE_COUNT = 44
CAPTION_WIDTH = 55
COLUMN_SPACING = 3
#: A column of this width or more wraps its text.
WRAP_WIDTH = 30
#: A column with a longer cell holds sentences, and is twice as wide.
SENTENCE_LENGTH_THRESHOLD = 4 * WRAP_WIDTH
#: Wrapped text needs this many times its length, since lines break between words.
WRAP_OVERHEAD_FACTOR = 1.1
EMS_PER_CHARACTER = 0.5


def format_latex(table: ReportTable) -> str:
    """Return `table` as LaTeX. A wide or long table is split into floats, and each repeats the text columns."""
    table = _move_constant_columns_to_note(table)
    widths = _measure_columns(table)
    frame = _build_escaped_frame(table)

    floats: list[str] = []
    for column_indices in _split_columns(widths, table.text_column_count):
        column_format = ""
        for index in column_indices:
            column_format += _format_column(widths[index], is_text=index < table.text_column_count)
        header_height = _count_lines(table.header, widths, column_indices)
        row_heights = [_count_lines(row, widths, column_indices) for row in table.rows]
        start = 0
        while start < len(table.rows) or not floats:
            caption = f"{table.title}. {table.note}".strip()
            if floats:
                caption = f"{table.title}, continued."
            caption_height = math.ceil(len(caption) / CAPTION_WIDTH)
            body_line_count = PAGE_LINE_COUNT - caption_height - header_height
            stop = start + _count_fitting_rows(row_heights[start:], body_line_count)
            page_frame = frame.iloc[start:stop, column_indices]
            floats.append(_format_float(page_frame, column_format, caption))
            start = stop
    separator = "\\clearpage\n" if len(floats) > MAX_PENDING_FLOATS else ""
    return separator.join(floats)


def _format_float(frame: pd.DataFrame, column_format: str, caption: str) -> str:
    # Styler's table environment does not support \resizebox.
    styler = frame.style.hide(axis="index")
    tabular = styler.to_latex(column_format=column_format, hrules=True)
    return FLOAT_TEMPLATE % (caption.translate(LATEX_ESCAPES), tabular.rstrip())


def _build_escaped_frame(table: ReportTable) -> pd.DataFrame:
    columns = [heading.translate(LATEX_ESCAPES) for heading in table.header]
    rows = []
    for row_index, row in enumerate(table.rows):
        cells = []
        for heading, cell in zip(table.header, row, strict=True):
            text = cell.translate(LATEX_ESCAPES)
            is_bold = (row_index, heading) in table.bold_cells
            cells.append(rf"\textbf{{{text}}}" if is_bold else text)
        rows.append(cells)
    return pd.DataFrame(rows, columns=columns, dtype=object)


def _move_constant_columns_to_note(table: ReportTable) -> ReportTable:
    sentences = []
    remaining_indices = []
    for index, heading in enumerate(table.header):
        values = {row[index] for row in table.rows}
        if heading in CAPTION_COLUMNS and len(table.rows) > 1 and len(values) == 1:
            sentences.append(f"{heading}: {table.rows[0][index]}.")
        else:
            remaining_indices.append(index)
    return replace(
        table,
        header=_select_cells(table.header, remaining_indices),
        rows=[_select_cells(row, remaining_indices) for row in table.rows],
        note=" ".join([*sentences, table.note]),
        text_column_count=sum(index < table.text_column_count for index in remaining_indices),
    )


def _select_cells(row: Sequence[str], column_indices: Sequence[int]) -> list[str]:
    return [row[index] for index in column_indices]


def _measure_columns(table: ReportTable) -> list[int]:
    """Return each column's width in characters. Long text wraps, and a column of sentences is twice as wide."""
    widths = []
    for column in zip(table.header, *table.rows, strict=True):
        max_length = max(len(cell) for cell in column)
        if max_length > SENTENCE_LENGTH_THRESHOLD:
            widths.append(2 * WRAP_WIDTH)
        else:
            widths.append(min(max_length, WRAP_WIDTH))
    return widths


def _format_column(width: int, is_text: bool) -> str:
    if width >= WRAP_WIDTH:
        return f"p{{{EMS_PER_CHARACTER * width:g}em}}"
    return "l" if is_text else "r"


def _split_columns(widths: Sequence[int], text_column_count: int) -> Iterator[list[int]]:
    """Yield the column indices of each float. No split leaves a float with a single numeric column."""
    text_indices = list(range(text_column_count))
    numeric_indices: list[int] = []
    for index in range(text_column_count, len(widths)):
        candidate_indices = [*text_indices, *numeric_indices, index]
        total_width = sum(widths[candidate] + COLUMN_SPACING for candidate in candidate_indices)
        is_last = index == len(widths) - 1
        if total_width > PAGE_WIDTH and len(numeric_indices) > 1 and not is_last:
            yield text_indices + numeric_indices
            numeric_indices = []
        numeric_indices.append(index)
    yield text_indices + numeric_indices


def _count_lines(row: Sequence[str], widths: Sequence[int], column_indices: Sequence[int]) -> int:
    """Estimate the height in lines of the cells of `row` at `column_indices`, wrapped to `widths`."""
    line_count = 1
    for index in column_indices:
        if len(row[index]) > widths[index]:
            cell_line_count = math.ceil(WRAP_OVERHEAD_FACTOR * len(row[index]) / widths[index])
            line_count = max(line_count, cell_line_count)
    return line_count


def _count_fitting_rows(row_heights: Sequence[int], line_count: int) -> int:
    """Return how many of the first rows fit in `line_count` lines. A row that is taller than that counts as fitting."""
    total_height = 0
    for index, height in enumerate(row_heights):
        total_height += height
        if total_height > line_count:
            return max(1, index)
    return len(row_heights)
