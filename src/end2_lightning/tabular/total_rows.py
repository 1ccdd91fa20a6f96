"""Detect and drop the total and subtotal rows that a spreadsheet adds to a table."""

import re
from dataclasses import replace

import numpy as np

from end2_lightning.tabular.table import Table, Target
from end2_lightning.utils import console, diagnostics

MAX_FOOTER_ROWS = 3
#: Subtotals are nested at most this deep.
MAX_TOTAL_LEVELS = 4
#: A sum of fewer non-zero terms could match by chance.
MIN_SUM_TERMS = 10
SUM_RELATIVE_TOLERANCE = 1e-4

_KEYWORD = r"(grand |sub[ -]?|sous-)?tota(l|ls|al|le|ux)|sum|(gesamt|zwischen)?summe|gesamt|average|mean|[合小总][计計]"
#: A cell that starts or ends with a keyword, such as `Subtotal for March` or `North total`.
_TOTAL_PHRASE = re.compile(rf"({_KEYWORD})\b.{{0,30}}|.{{1,30}}\b({_KEYWORD}):?", re.IGNORECASE)
#: A cell that is only a keyword, such as `Total:`.
_TOTAL_KEYWORD = re.compile(rf"({_KEYWORD}):?", re.IGNORECASE)


def drop_total_rows(table: Table, target: Target) -> Table:
    """Return `table` without its total rows, and report them. The column `target` is not searched for keywords.

    A keyword alone is not sufficient, as `Total` may be a category. Rows with a keyword must either sum the other
    rows, or occur only in the footer. A last row that sums the others needs no keyword.
    """
    is_total = _find_total_rows(table, target)
    if not is_total.any():
        return table

    row_count = console.format_count(int(is_total.sum()), "row")
    row_numbers = [str(number) for number in table.cells.index[is_total]]
    diagnostics.emit_note(
        "total_rows",
        f"Left out {row_count} of totals in {table.source_name}: row {console.format_list(row_numbers)}.",
    )
    return replace(
        table, cells=table.cells[~is_total], data_row_indices=table.data_row_indices[~is_total]
    )


def _find_total_rows(table: Table, target: Target) -> np.ndarray:
    """Return whether each row [N] of `table` is a total."""
    is_total = np.zeros(len(table), bool)
    has_phrase_in_any_column = np.zeros(len(table), bool)
    for name in table.cells.columns.drop(table.resolve_target(target)):
        has_phrase = _match_rows(_TOTAL_PHRASE, table, name)
        is_keyword = _match_rows(_TOTAL_KEYWORD, table, name)
        has_phrase_in_any_column |= has_phrase

        is_footer_only = not has_phrase[:-MAX_FOOTER_ROWS].any()
        if is_footer_only and len(table) > MIN_SUM_TERMS:
            is_total |= is_keyword
        for is_candidate in (has_phrase, is_keyword):
            if _has_sum_column(table, is_candidate, ~is_candidate):
                is_total |= is_candidate

    # Subtotals and their grand total may have their keywords in different columns.
    row_indices = np.arange(len(table))
    is_last_row = row_indices == row_indices[-1]
    for is_candidate in (has_phrase_in_any_column, is_last_row):
        is_term = ~(is_candidate | is_total)
        if _has_sum_column(table, is_candidate, is_term):
            is_total |= is_candidate
    return is_total


def _match_rows(pattern: re.Pattern[str], table: Table, name: str) -> np.ndarray:
    """Return whether each row [N] has a non-numeric cell that matches `pattern` in the column `name`."""
    cells = table.parse_column(name)
    if cells.typed_numbers is not None or cells.has_typed_dates:
        return np.zeros(len(table), bool)

    is_match = np.zeros(len(cells.distinct_cells), bool)
    is_non_numeric = np.isnan(cells.parsed_numbers).all(1)
    for index in np.flatnonzero(is_non_numeric):
        is_match[index] = bool(pattern.fullmatch(cells.texts[index]))
    return is_match[cells.distinct_indices]


def _has_sum_column(table: Table, is_candidate: np.ndarray, is_term: np.ndarray) -> bool:
    """Return whether, in some column, the rows `is_candidate` [N] are the totals of the rows `is_term` [N].

    The rows below the last subtotal may be missing from every total.
    """
    if not 0 < is_candidate.sum() <= is_term.sum():
        return False
    last_candidate_index = np.flatnonzero(is_candidate)[-1]
    is_term_above = is_term & (np.arange(len(table)) < last_candidate_index)

    for name in table.cells:
        for values in _list_numeric_interpretations(table, name):
            numbers = np.nan_to_num(values)
            totals = numbers[is_candidate]
            if _matches_sum(totals, numbers[is_term]):
                return True
            if _matches_sum(totals, numbers[is_term_above]):
                return True
    return False


def _list_numeric_interpretations(table: Table, name: str) -> list[np.ndarray]:
    """Return the values [N] of the column `name` under each decimal mark, or only once if they are typed."""
    cells = table.parse_column(name)
    if cells.typed_numbers is not None:
        return [cells.typed_numbers]
    return list(cells.parsed_numbers[cells.distinct_indices].T)


def _matches_sum(totals: np.ndarray, terms: np.ndarray) -> bool:
    """Return whether the sum of `totals` is a multiple of the sum of `terms`: one for each level of subtotals."""
    if np.count_nonzero(terms) < MIN_SUM_TERMS:
        return False
    if np.abs(totals).max() <= np.abs(terms).max():
        return False
    max_level_count = min(MAX_TOTAL_LEVELS, len(totals))
    expected_sums = np.arange(1, max_level_count + 1) * terms.sum()
    is_close = np.isclose(totals.sum(), expected_sums, rtol=SUM_RELATIVE_TOLERANCE, atol=0)
    return bool(is_close.any())
