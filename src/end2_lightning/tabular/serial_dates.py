"""Recognize a column of spreadsheet serial dates (days since 1899-12-30) by its name and its values."""

import re

import numpy as np

#: The serial dates of the years 1900 to 2099.
SERIAL_DATE_RANGE = (1, 73_050)
#: The serial dates of the years 1954 to 2064.
TYPICAL_SERIAL_DATE_RANGE = (20_000, 60_000)
#: The serial date of 1970-01-01.
UNIX_EPOCH_SERIAL = 25_569

# The lookbehinds exclude names such as `sales_to_date` and `candidate`.
_DATE_NAME = re.compile(
    r"(?<!to)(?<!to[ _])(?<!up)(?<!candi)(?<!man)date(?![a-z])|^date|^day$|ed[ _](at|on)$"
    r"|(?<![a-z])(datum|fecha|dob|birthday|timestamp)"
)
# The event must be the last word. `recorded_rpm`, `cases_reported` and `odometer_start` are amounts.
_EVENT_NAME = re.compile(
    r"((?<!s[ _])(open|clos|creat|updat|modifi|start|finish|complet|join|hir|regist[a-z]*|sign|enroll|issu|order|shipp"
    r"|deliver|admitt|discharg|visit|submitt|resolv|record|report|cancell?|expir)ed"
    r"|(?<![a-z])(ended|since|until|born|birth|expiry|expires|deadline|signup|dt)"
    r"|^(start|end|begin|due|when))([ _]?(day|time))?$"
)
_AMOUNT_NAME = re.compile(
    r"salar|income|wage|pay|price|cost|amount|amt|sales|revenue|spend|budget|balance|value|total|votes|population|mile"
    r"|weight|units|quantity|qty|zip|post|code|number|unnamed|index|gehalt|preis|[$€£¥]"
    r"|(?<![a-z])(id|no|nr|row|count|km|kg|usd|eur|column \d+)(?![a-z])"
)


def has_date_name_and_serials(name: str, numbers: np.ndarray) -> bool:
    """Return whether the lower-case `name` denotes a date, and `numbers` [n] are valid, mostly typical serial dates."""
    if not _DATE_NAME.search(name):
        return False
    if not _is_in_range(numbers, SERIAL_DATE_RANGE).all():
        return False
    typical_count = _is_in_range(numbers, TYPICAL_SERIAL_DATE_RANGE).sum()
    return bool(2 * typical_count > len(numbers))


def are_likely_serials(name: str, numbers: np.ndarray, has_formatted_dates: bool) -> bool:
    """Return whether a column contains serial dates although its name does not denote a date.

    Args:
        name: The column's name, in lower case.
        numbers: The column's numeric cells [n].
        has_formatted_dates: Whether the column also has formatted dates, as when only some cells had a date format.
    """
    if not len(numbers):
        return False
    if not _is_in_range(numbers, TYPICAL_SERIAL_DATE_RANGE).all():
        return False
    if has_formatted_dates:
        return True
    return bool(_EVENT_NAME.search(name)) and not _AMOUNT_NAME.search(name)


def _is_in_range(numbers: np.ndarray, bounds: tuple[int, int]) -> np.ndarray:
    lower_bound, upper_bound = bounds
    return (lower_bound <= numbers) & (numbers <= upper_bound)
