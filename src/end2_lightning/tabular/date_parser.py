"""Parse cells as dates and times, and convert those to days since 1970-01-01."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pandas as pd

from end2_lightning.tabular.periods import MONTHS_PER_YEAR, TWO_DIGIT_YEAR_PIVOT, parse_period

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ONE_MICROSECOND = timedelta(microseconds=1)
_MICROSECONDS_PER_DAY = 86_400e6

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
#: A date such as `01/02/2024`, which may start with the day or with the month.
_YEAR_LAST_DATE = re.compile(
    r"(?P<first>[0-9]{1,2})(?P<separator>[/.-])(?P<second>[0-9]{1,2})[/.-](?P<year>[0-9]{4}|[0-9]{2})"
    r"(?P<time>(?:,? |T).*)?",
    re.IGNORECASE,
)
#: A date that starts with the year, or names the month.
_UNAMBIGUOUS_DATE = re.compile(
    r"(?:[0-9]{4}[/.-][0-9]{1,2}[/.-][0-9]{1,2}"
    rf"|[0-9]{{1,2}}[ .-]+{_MONTH}[ .,-]+[0-9]{{2,4}}"
    rf"|{_MONTH}\.? [0-9]{{1,2}},? [0-9]{{4}})(?:[ T,].*)?",
    re.IGNORECASE,
)
_TWO_DIGIT_YEAR = re.compile(
    r"^(?P<prefix>[0-9]{1,2}[ .-]+[A-Za-z]+[ .,-]+)(?P<year>[0-9]{2})(?![0-9])"
)


def has_date_format(text: str) -> bool:
    """Return whether `text` is formatted like a date. It need not be a valid one."""
    return bool(_UNAMBIGUOUS_DATE.fullmatch(text) or _YEAR_LAST_DATE.fullmatch(text))


def detect_date_order(text: str) -> str | None:
    """Return which component comes first in the date `text`.

    Returns:
        `day` or `month` if only that order is valid. If both are, `dotted` for a date with dots, and otherwise
        `either`. None if the order does not affect the result.

    >>> [detect_date_order(text) for text in ("13/02/2024", "01.02.2024", "01/02/2024", "2024-02-01")]
    ['day', 'dotted', 'either', None]
    """
    match = _YEAR_LAST_DATE.fullmatch(text)
    if match is None:
        return None
    first = int(match["first"])
    second = int(match["second"])
    if first == second or min(first, second) > MONTHS_PER_YEAR:
        return None
    if first > MONTHS_PER_YEAR:
        return "day"
    if second > MONTHS_PER_YEAR:
        return "month"
    if match["separator"] == ".":
        return "dotted"
    return "either"


def parse_datetime(text: str, day_first: bool) -> datetime | None:
    """Parse a date, a time or a calendar period.

    pandas silently swaps a day and a month that are out of range, and its century for a two-digit year depends on the
    current date. Both are therefore resolved before pandas is called.

    Args:
        text: The result of `format_cell`.
        day_first: Whether a date such as `01/02/2024` starts with the day.

    Returns:
        The time, with a time zone if `text` has one. None if `text` is not a valid date.
    """
    match = _YEAR_LAST_DATE.fullmatch(text)
    if match:
        if day_first:
            day, month = match.group("first", "second")
        else:
            month, day = match.group("first", "second")
        if int(month) > MONTHS_PER_YEAR:
            return None
        text = f"{_expand_year(match['year'])}-{month:0>2}-{day:0>2}"
        if match["time"]:
            text += match["time"].lstrip(",")
    elif _UNAMBIGUOUS_DATE.fullmatch(text):
        text = _TWO_DIGIT_YEAR.sub(_expand_matched_year, text)
    else:
        return parse_period(text)

    # `fromisoformat` would read the 30 of the time 10.30 as a fraction of a second.
    if ":" in text or "." not in text:
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    with suppress(ValueError, OverflowError):
        return pd.Timestamp(text).to_pydatetime(warn=False)
    return None


def _expand_year(year: str) -> str:
    """Return `year` with four digits if it has two."""
    if len(year) > 2:
        return year
    century = "20" if int(year) < TWO_DIGIT_YEAR_PIVOT else "19"
    return century + year


def _expand_matched_year(match: re.Match[str]) -> str:
    return match["prefix"] + _expand_year(match["year"])


def to_epoch_days(timestamp: datetime, has_timezone: bool | None, zone: ZoneInfo | None) -> float:
    """Return `timestamp` as days since 1970-01-01, or NaN if it is out of range.

    Args:
        timestamp: A naive or timezone-aware time.
        has_timezone: Whether the column is timezone-aware. If so, days are counted in UTC, and otherwise in local time.
        zone: The time zone of naive times. It converts a `timestamp` that does not match `has_timezone`.
    """
    if zone is not None:
        is_naive = timestamp.tzinfo is None
        if has_timezone and is_naive:
            timestamp = timestamp.replace(tzinfo=zone)
        elif has_timezone is False and not is_naive:
            try:
                timestamp = timestamp.astimezone(zone).replace(tzinfo=None)
            except OverflowError:
                return math.nan

    if timestamp.tzinfo is None:
        timestamp = timestamp.replace(tzinfo=UTC)
    microseconds = (timestamp - _EPOCH) // _ONE_MICROSECOND
    return microseconds / _MICROSECONDS_PER_DAY
