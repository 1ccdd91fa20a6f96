"""The options for parsing a table's cells, and the errors that tell the user which option to set."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from zoneinfo import ZoneInfo

from end2_lightning.tabular.cell_parser import MissingValues
from end2_lightning.tabular.number_parser import DECIMAL_MARKS, parse_number
from end2_lightning.tabular.serial_dates import TYPICAL_SERIAL_DATE_RANGE
from end2_lightning.utils.errors import UserError, create_invalid_choice_error, find_closest_match

#: The keys that `predict` and `evaluate` accept for parsing new rows.
PARSE_OPTION_KEYS = ("decimal", "day_first", "missing", "sheet", "timezone", "header", "encoding")


@dataclass(frozen=True)
class ParseOptions:
    """How to parse one table. The user's options take precedence over those of the training file.

    Attributes:
        decimal: The user's decimal mark, `point` or `comma`.
        day_first: The user's choice of whether a date such as `01/02/2024` starts with the day.
        missing: Additional tokens that denote a missing value.
        training_day_first: The date order of the training file, if it was determined.
        training_decimal: The decimal mark of the training file, keyed by its separator, if it was determined.
        key_prefix: The prefix of these options in messages: `data.` in training, and empty in prediction.
        timezone: The user's time zone for naive times.
        header: The user's choice of whether the file has a header row.
        training_header: Whether the training file had a header row.
        layouts: The candidate column names of a file without a header. The file's column count selects one list.
        encoding: The user's text encoding.
        training_encoding: The value of `data.encoding` in training.
        declared_roles: The key under `data` that lists a column, such as `numeric`, by normalized column name.
    """

    decimal: str | None = None
    day_first: bool | None = None
    missing: list[str] = field(default_factory=list)
    training_day_first: bool | None = None
    training_decimal: dict[str, str] = field(default_factory=dict)
    key_prefix: str = "data."
    timezone: str | None = None
    header: bool | None = None
    training_header: bool = True
    layouts: list[list[str]] = field(default_factory=list)
    encoding: str | None = None
    training_encoding: str | None = None
    declared_roles: dict[str, str] = field(default_factory=dict)

    @cached_property
    def missing_values(self) -> MissingValues:
        """The default missing-value tokens, and those in `missing`."""
        return MissingValues(self.missing)

    @cached_property
    def zone(self) -> ZoneInfo | None:
        """The time zone that `timezone` names, if it is set."""
        if not self.timezone:
            return None
        try:
            return ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError) as error:
            raise UserError(
                f"{self.key_prefix}timezone={self.timezone} is not a time zone. "
                "Use an IANA name such as Europe/Zurich or UTC.",
                code="invalid_value",
            ) from error

    def build_invalid_cell_error(self, column_type: str, location: str, text: str) -> UserError:
        """Return the error for the cell `text` at `location`, which is not a valid value of `column_type`."""
        point_value, comma_value = parse_number(text)
        min_serial, max_serial = TYPICAL_SERIAL_DATE_RANGE
        if column_type == "date" and min_serial < point_value < max_serial:
            return UserError(
                f"{location} is not a date, and looks like a spreadsheet's serial number for one. "
                "Format the column as dates and save it again, or write dates as 2024-12-31.",
                code="invalid_cell",
            )

        is_number = not math.isnan(point_value) or not math.isnan(comma_value)
        if column_type == "number" and is_number:
            return UserError(
                f"{location} is not a number with the same decimal mark. Correct it, or set {self.key_prefix}decimal.",
                code="invalid_cell",
            )

        hint = f"Correct it, or list it in {self.key_prefix}missing"
        is_training = bool(self.key_prefix)
        if is_training:
            hint += ", or list the column in data.categorical or data.drop"
        if is_training and column_type == "number":
            hint += ". To read every such cell as a missing value, list the column in data.numeric"
        return UserError(f"{location} is not a {column_type}. {hint}.", code="invalid_cell")

    def build_decimal_error(self, location: str) -> UserError:
        """Return the error for the number at `location`, whose decimal mark is ambiguous."""
        return UserError(
            f"{location} could have a decimal mark or a thousands separator. "
            f"Set {self.key_prefix}decimal=point or {self.key_prefix}decimal=comma.",
            code="ambiguous_number",
        )

    def build_date_order_error(self, location: str) -> UserError:
        """Return the error for the date at `location`, whose order of day and month is ambiguous."""
        return UserError(
            f"{location} could start with the day or with the month. "
            f"Set {self.key_prefix}day_first=true or {self.key_prefix}day_first=false, or write dates as 2024-12-31.",
            code="ambiguous_date",
        )

    def build_timezone_error(self, location: str, has_timezone: bool) -> UserError:
        """Return the error for the time at `location`, which does not match its column's `has_timezone`."""
        if has_timezone:
            mismatch = "has no time zone, but the training times have one"
        else:
            mismatch = "has a time zone, but the training times have none"
        return UserError(
            f"{location} {mismatch}. Use one format, or set the zone of the times that have none, "
            f"as in {self.key_prefix}timezone=Europe/Zurich.",
            code="timezone_mismatch",
        )


def build_parse_options(**options: Any) -> tuple[ParseOptions, str | None]:
    """Validate the user's `options` for new rows, whose keys must be in `PARSE_OPTION_KEYS`.

    Returns:
        The parse options, and the name of the workbook sheet to read, if it is set.
    """
    for key in options:
        if key not in PARSE_OPTION_KEYS:
            closest_key = find_closest_match(key, PARSE_OPTION_KEYS)
            raise UserError(
                f"{key} is not a setting for reading rows. Did you mean {closest_key}?",
                code="unknown_setting",
            )

    decimal = options.get("decimal")
    if decimal is not None and decimal not in DECIMAL_MARKS:
        raise create_invalid_choice_error("decimal", decimal, DECIMAL_MARKS)
    for key in ("day_first", "header"):
        if options.get(key) not in (None, True, False):
            raise UserError(
                f"{key}={options[key]!r} is not valid; expected True or False.",
                code="invalid_value",
            )

    sheet = options.pop("sheet", None)
    missing_tokens = _to_token_list(options.pop("missing", None))
    return ParseOptions(missing=missing_tokens, key_prefix="", **options), sheet


def _to_token_list(missing: object) -> list[str]:
    """Return the option `missing`, which is None, one value or a collection, as a list of strings."""
    if missing is None:
        return []
    if isinstance(missing, list | tuple | set):
        return [str(token) for token in missing]
    return [str(missing)]
