"""Parse the `KEY=VALUE` options of the commands that do not start Hydra."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from end2_lightning.config import ReportConfig
from end2_lightning.utils.errors import UserError, create_invalid_choice_error, find_closest_match

PATH_KEYS = ("run", "baseline", "input", "output", "ood", "paths.cache")
BOOLEAN_KEYS = ("trust", "header", "day_first")
#: The minimum and the maximum of each integer option.
INTEGER_RANGES = {"port": (0, 65_535), "max_rows": (1, 100_000_000), "threads": (1, 1024)}
REPORT_KEYS = tuple(f"report.{field.name}" for field in fields(ReportConfig))


def parse_options(
    command: str, arguments: Sequence[str], required: Mapping[str, str], optional: Sequence[str]
) -> dict[str, Any]:
    """Parse the arguments of a command.

    Args:
        command: The command's name, for error messages.
        arguments: `KEY=VALUE` strings.
        required: The required keys, each with an example value for the error message.
        optional: The other valid keys.

    Returns:
        The parsed value of each key in `arguments`. An empty required key, `input` or `ood` counts as absent.
    """
    valid_keys = [*required, *optional]
    options = {}
    for argument in arguments:
        key, separator, text = argument.lstrip("+").partition("=")
        if not separator:
            raise UserError(
                f"{command} takes KEY=VALUE. Did you mean {valid_keys[0]}={argument}?",
                code="invalid_override",
            )
        if key not in valid_keys:
            raise UserError(
                f"{key} is not a setting of {command}. Did you mean {find_closest_match(key, valid_keys)}?",
                code="unknown_setting",
            )
        if text or key not in (*required, "input", "ood"):
            options[key] = _parse_value(key, text)
    for key, example in required.items():
        if key not in options:
            raise UserError(f"{command} needs {key}. Add {key}={example}.", code="missing_setting")
    return options


def find_output_path(arguments: Sequence[str]) -> Path | None:
    """Return the `output` that `parse_options` would read from `arguments`, even if another argument is invalid."""
    for argument in reversed(arguments):
        key, _, text = argument.lstrip("+").partition("=")
        if key == "output" and text:
            return Path(text).expanduser()
    return None


def _parse_value(key: str, text: str) -> object:
    """Convert `text` to the type that `key` has in every command."""
    if key in PATH_KEYS:
        return Path(text).expanduser()
    if key in BOOLEAN_KEYS:
        return _parse_boolean(key, text)
    if key == "report.columns":
        from end2_lightning.metrics.specs import validate_report_columns

        names = [item.strip() for item in _parse_list(text)]
        return validate_report_columns([name for name in names if name])
    if key == "report.names":
        return _parse_display_names(key, text)
    if key in INTEGER_RANGES:
        return _parse_integer(key, text)
    if key in ("older_than", "max_body_mb") or key in REPORT_KEYS:
        return _parse_positive_number(key, text)
    if key == "tolerance":
        return _parse_fraction(key, text)
    if key == "missing" or (key == "target" and text.startswith("[")):
        return _parse_list(text)
    return text


def _parse_boolean(key: str, text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise create_invalid_choice_error(key, text, ("true", "false"))
    return text.lower() == "true"


def _parse_list(text: str) -> list[str]:
    return [item for item in text.strip("[]").split(",") if item]


def _parse_display_names(key: str, text: str) -> dict[str, str]:
    display_names = {}
    for item in text.strip("{}").split(","):
        method, separator, display_name = item.partition(":")
        if not separator:
            raise UserError(
                f"{key}={text} is not valid. Expected methods and display names, as in {{mine:Ours}}.",
                code="invalid_value",
            )
        display_names[method.strip()] = display_name.strip(" '\"")
    return display_names


def _parse_integer(key: str, text: str) -> int:
    minimum, maximum = INTEGER_RANGES[key]
    with suppress(ValueError):
        number = int(text)
        if minimum <= number <= maximum:
            return number
    raise UserError(
        f"{key}={text} is not valid. Expected an integer from {minimum:,} to {maximum:,}.",
        code="invalid_value",
    )


def _parse_fraction(key: str, text: str) -> float:
    with suppress(ValueError):
        number = float(text)
        if 0 <= number < 1:
            return number
    raise UserError(
        f"{key}={text} is not valid. Expected a fraction from 0 to below 1.", code="invalid_value"
    )


def _parse_positive_number(key: str, text: str) -> float:
    with suppress(ValueError):
        number = float(text)
        if 0 < number < math.inf:
            return number
    raise UserError(f"{key}={text} is not valid. Expected a number above 0.", code="invalid_value")
