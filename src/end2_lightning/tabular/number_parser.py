"""Parse cells as numbers, under both decimal marks, as `1,234` alone does not show which of them applies."""

import itertools
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any, SupportsFloat, TypeGuard

import numpy as np
import pandas as pd

from end2_lightning.tabular.cell_parser import PLAIN_NUMBER_PATTERN, format_cell
from end2_lightning.utils.text_normalization import FULL_WIDTH_TO_ASCII

#: In the order of the values that `parse_number` returns.
DECIMAL_MARKS = ("point", "comma")
ONE_SECOND = pd.Timedelta(seconds=1)

_NUMBER_TYPES = (int, float, np.integer, np.floating, Decimal)
#: A lookup table, by byte, of the characters of plain numbers and the line feed between them.
_IS_PLAIN_CHARACTER = np.isin(np.arange(256), list(b"0123456789.eE+-\n"))
_COMMA_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}(?:,[0-9]{3})+(?:\.[0-9]*)?")
_POINT_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")
_SWAP_DECIMAL_MARKS = str.maketrans(".,", ",.")
#: Currency signs, the percent sign, and spaces or apostrophes between thousands.
_FORMATTING = re.compile(
    r"^[$€£¥]\s*|\s*[$€£¥%]$|(?<=^-)[$€£¥]|(?<=[0-9])[ \u00a0\u202f'’](?=[0-9]{3})"
)
#: `(5)` and `5-` both mean -5.
_ACCOUNTING_NEGATIVE = re.compile(r"^[$€£¥]?\s*\(([^-+()]+)\)$|^([^-+()]+)-$")
#: A duration as Python, pandas or ISO 8601 formats it, such as `2 days, 0:01:30`.
_DURATION = re.compile(
    r"(?:-?[0-9]+ days?,? \+?)?[0-9]+:[0-5][0-9]:[0-5][0-9](?:\.[0-9]+)?|-?[0-9]+ days?|-?P[0-9]+DT.+S"
)


def parse_number(cell: object) -> tuple[float, float]:
    """Return the value of `cell` with a decimal point, and its value with a decimal comma.

    A value is NaN if `cell` is not a finite number under that mark. A duration is converted to seconds.

    >>> parse_number("1,234"), parse_number("$1,234.50"), parse_number("0:01:30")
    ((1234.0, 1.234), (1234.5, nan), (90.0, 90.0))
    """
    if not isinstance(cell, str) and _is_typed_number(cell):
        # float() overflows on a huge integer, but not on its digits.
        value = _to_finite_float(str(cell) if isinstance(cell, int) else cell)
        return value, value

    text = format_cell(cell)
    if not text.isascii():
        text = text.translate(FULL_WIDTH_TO_ASCII)

    if PLAIN_NUMBER_PATTERN.fullmatch(text):
        value = _to_finite_float(text)
        if "." not in text:
            return value, value
        if _POINT_THOUSANDS.fullmatch(text):
            return value, float(text.replace(".", ""))
        return value, math.nan

    if _DURATION.fullmatch(text):
        with suppress(ValueError, OverflowError):
            seconds = pd.Timedelta(text) / ONE_SECOND
            return seconds, seconds

    return _parse_formatted_number(text)


def parse_numbers(cells: list[Any]) -> np.ndarray:
    """Return the result [N, 2] of `parse_number` for each of `cells`. Plain numbers take a vectorized path."""
    try:
        numbers = _parse_plain_numbers(cells)
    except (TypeError, ValueError):  # a cell is not a string, or is one such as 2024-12-31
        numbers = np.full((len(cells), 2), np.nan)

    is_parsed = np.isfinite(numbers[:, 0])
    remaining_indices = np.flatnonzero(~is_parsed).tolist()
    if remaining_indices:
        remaining_numbers = (parse_number(cells[index]) for index in remaining_indices)
        numbers[remaining_indices] = np.fromiter(remaining_numbers, (float, 2))
    return numbers


def _parse_plain_numbers(texts: list[str]) -> np.ndarray:
    """Return the values [N, 2] of the `texts` that are unambiguous plain numbers, and NaN for the others.

    pandas does not report which numbers are ambiguous, and a call of Arrow for each column is too slow on wide tables.
    """
    joined_text = "\n".join(texts) + "\n"
    characters = np.frombuffer(joined_text.encode(), np.uint8)
    end_offsets = np.flatnonzero(characters == ord("\n"))
    point_offsets = np.flatnonzero(characters == ord("."))
    if len(end_offsets) != len(texts):
        raise ValueError("a cell contains a line feed")

    # A plain text is not empty, and has only plain characters.
    text_lengths = np.diff(end_offsets, prepend=-1) - 1
    is_plain = text_lengths > 0
    invalid_offsets = np.flatnonzero(~_IS_PLAIN_CHARACTER[characters])
    is_plain[end_offsets.searchsorted(invalid_offsets)] = False

    plain_texts = itertools.compress(texts, is_plain.tolist())
    plain_values = np.fromiter(map(float, plain_texts), float)
    numbers = np.full((len(texts), 2), np.nan)
    numbers[is_plain] = plain_values[:, None]

    # A text with a point has no value under a decimal comma, unless the point may separate thousands.
    point_rows = end_offsets.searchsorted(point_offsets)
    numbers[point_rows, 1] = np.nan
    has_three_decimals = end_offsets[point_rows] - point_offsets == len(".234")
    has_integer_digits = np.abs(numbers[point_rows, 0]) >= 1
    ambiguous_rows = point_rows[has_three_decimals & has_integer_digits]
    numbers[ambiguous_rows] = np.nan
    return numbers


def _parse_formatted_number(text: str) -> tuple[float, float]:
    """Parse a `text` that may have thousands separators, a currency or percent sign, or an accounting negative."""
    text = text.replace("−", "-")
    text = _ACCOUNTING_NEGATIVE.sub(r"-\1\2", text)
    divisor = 100 if text.endswith("%") else 1
    digits = _FORMATTING.sub("", text)
    point_value = _parse_with_decimal_point(digits)
    comma_value = _parse_with_decimal_point(digits.translate(_SWAP_DECIMAL_MARKS))
    return point_value / divisor, comma_value / divisor


def _parse_with_decimal_point(text: str) -> float:
    if PLAIN_NUMBER_PATTERN.fullmatch(text) or _COMMA_THOUSANDS.fullmatch(text):
        return _to_finite_float(text.replace(",", ""))
    return math.nan


def _is_typed_number(cell: object) -> TypeGuard[SupportsFloat]:
    if not isinstance(cell, _NUMBER_TYPES):
        return False
    return not isinstance(cell, bool | np.timedelta64)


def _to_finite_float(number: str | SupportsFloat) -> float:
    """Return `number` as a float, or NaN if it is infinite."""
    value = float(number)
    return value if math.isfinite(value) else math.nan
