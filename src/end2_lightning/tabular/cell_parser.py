"""Convert a cell to text, recognize missing values, and normalize the names of categories."""

import math
import re
from collections.abc import Iterable
from datetime import datetime, time, timedelta
from functools import lru_cache

import numpy as np
import pandas as pd

from end2_lightning.utils.text_normalization import normalize_name

DEFAULT_MISSING_TOKENS = frozenset(
    {
        "",
        "na",
        "n/a",
        "n.a.",
        "#n/a",
        "<na>",
        "nan",
        "nat",
        "null",
        "none",
        "missing",
        "--",
        "?",
        "-",
        "–",
        "—",
        ".",
    }
)
BOOLEAN_ALIASES = {"true": "true", "yes": "true", "false": "false", "no": "false"}
#: A number without thousands separators, currency or unit, such as `-1.5e3`.
PLAIN_NUMBER_PATTERN = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")

_LEADING_ZERO = re.compile("0[0-9]")
_COMMA_DECIMAL = re.compile(r"-?[0-9]+,[0-9]+")
_TRAILING_ZEROS = re.compile(r"^(-?[0-9]+)(?:\.0+|(\.[0-9]*[1-9])0+)$")
_ZERO_DECIMALS = re.compile(r"[.,]0+$")


def format_cell(cell: object) -> str:
    """Return `cell` as it would appear in a text file, stripped. None and NaN become the empty string."""
    if isinstance(cell, str):
        return cell.rstrip("\0").strip()  # fixed-width exports pad with NUL
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return ""
    if isinstance(cell, float | np.floating) and math.isnan(cell):
        return ""
    if isinstance(cell, np.ndarray):
        return str(cell.tolist())
    if isinstance(cell, timedelta | np.timedelta64):
        return str(pd.Timedelta(cell))
    if isinstance(cell, np.datetime64):
        return format_cell(pd.Timestamp(cell))
    if isinstance(cell, datetime):
        is_naive_midnight = cell.tzinfo is None and cell.time() == time()
        if is_naive_midnight:
            return str(cell.date())
    if isinstance(cell, bytes):
        return cell.decode(errors="replace").strip()
    return str(cell).strip()


class MissingValues:
    """The cell contents that denote a missing value.

    Attributes:
        declared: The user's tokens, from `data.missing`, normalized.
        tokens: `declared` and `DEFAULT_MISSING_TOKENS`.
        numbers: The values of the declared tokens that are numbers, such as -999. A code such as `007` is not one.
    """

    def __init__(self, declared: Iterable[object] = ()) -> None:
        self.declared = frozenset(map(normalize_name, declared))
        self.tokens = DEFAULT_MISSING_TOKENS | self.declared
        numbers = []
        for token in self.declared:
            if PLAIN_NUMBER_PATTERN.fullmatch(token) and not _LEADING_ZERO.match(token):
                numbers.append(float(token))
        self.numbers = frozenset(numbers)

    def is_missing(self, text: str, is_case_sensitive: bool = False) -> bool:
        """Return whether `text` denotes a missing value.

        Args:
            text: The result of `format_cell`.
            is_case_sensitive: Whether the column is case-sensitive. A default token such as `None` is then a category.
        """
        token = text.casefold()
        missing_tokens = self.declared if is_case_sensitive else self.tokens
        if token in missing_tokens or not token:
            return True
        if not self.declared:
            return False

        # A declared -999 may have been saved as -999.0.
        if PLAIN_NUMBER_PATTERN.fullmatch(token) and float(token) in self.numbers:
            return True
        return _ZERO_DECIMALS.sub("", token) in self.declared


@lru_cache(maxsize=2**16)
def normalize_category(text: str, decimal: str = "point", is_case_sensitive: bool = False) -> str:
    """Return the canonical name of a category, with single spaces and without trailing zeros in a number.

    Args:
        text: The result of `format_cell`.
        decimal: The decimal mark of `text`, `point` or `comma`.
        is_case_sensitive: If false, the name is case-folded, and `BOOLEAN_ALIASES` apply.

    >>> normalize_category("New  York"), normalize_category("1,50", "comma"), normalize_category("Yes")
    ('new york', '1.5', 'true')
    """
    name = " ".join(text.split())
    if decimal == "comma" and _COMMA_DECIMAL.fullmatch(name):
        name = name.replace(",", ".")
    name = _TRAILING_ZEROS.sub(r"\1\2", name)
    if is_case_sensitive:
        return name
    name = name.casefold()
    return BOOLEAN_ALIASES.get(name, name)
