"""Parse calendar periods: months, quarters, half years and ISO weeks."""

import re
from datetime import datetime

MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
MONTHS_PER_YEAR = 12
#: The length of a month, a quarter and a half year, by the unit's letter.
MONTHS_PER_UNIT = {"m": 1, "q": 3, "h": 6}
#: A two-digit year below this is in the 2000s, and any other in the 1900s.
TWO_DIGIT_YEAR_PIVOT = 50

_YEAR = r"(?P<year>(?:19|20)[0-9]{2})"
_NUMBERED_UNIT = r"(?P<unit>[mqhw])(?P<number>[0-9]{1,2})"
_MONTH_NAME = r"(?P<month_name>[a-z]{3,9})"
_PATTERNS = [
    re.compile(rf"{_YEAR}[-/_](?P<number>[0-9]{{1,2}})"),  # 2023-04
    re.compile(rf"(?P<number>[0-9]{{1,2}})[-/]{_YEAR}"),  # 04/2023
    re.compile(rf"(?:fy ?)?{_YEAR}[-/_ ]?{_NUMBERED_UNIT}"),  # 2023Q2
    re.compile(rf"{_NUMBERED_UNIT}[-/_ ](?:fy ?)?{_YEAR}"),  # Q2 2023
    re.compile(rf"{_YEAR}[-/_ ]{_MONTH_NAME}"),  # 2023 Apr
    re.compile(rf"{_MONTH_NAME}[-/_ .,]*{_YEAR}"),  # Apr 2023
    re.compile(rf"{_MONTH_NAME}-(?P<year>[0-9]{{2}})"),  # Apr-23
]


def parse_period(text: str) -> datetime | None:
    """Return the first day of the period `text`, or None if `text` is not a valid period.

    >>> [str(parse_period(text).date()) for text in ("2023-04", "Apr 2023", "2023Q2", "2023-W14")]
    ['2023-04-01', '2023-04-01', '2023-04-01', '2023-04-03']
    >>> parse_period("2019-20") is None
    True
    """
    for pattern in _PATTERNS:
        match = pattern.fullmatch(text.lower())
        if match:
            return _get_period_start(match.groupdict())
    return None


def _get_period_start(fields: dict[str, str]) -> datetime | None:
    """Return the first day of the period with these named groups of `_PATTERNS`, or None if it is out of range."""
    year = int(fields["year"])
    if year < TWO_DIGIT_YEAR_PIVOT:
        year += 2000
    elif year < 100:
        year += 1900

    if "month_name" in fields:
        for month, name in enumerate(MONTH_NAMES, 1):
            if name.startswith(fields["month_name"]):
                return datetime(year, month, 1)
        return None

    number = int(fields["number"])
    unit = fields.get("unit", "m")
    try:
        if unit == "w":
            return datetime.fromisocalendar(year, number, 1)
        first_month = (number - 1) * MONTHS_PER_UNIT[unit] + 1
        return datetime(year, first_month, 1)
    except ValueError:
        return None
