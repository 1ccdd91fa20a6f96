"""Translate the exceptions of Hydra and OmegaConf into a one-line `UserError`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import Field, fields, is_dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    GrammarParseError,
    InterpolationResolutionError,
    InterpolationValidationError,
    OmegaConfBaseException,
)

from end2_lightning.config import ExperimentConfig
from end2_lightning.hydra_app.overrides import (
    LIST_KEYS,
    OUTPUT_KEYS,
    STRING_KEYS,
    get_override_key,
    quote_for_shell,
)
from end2_lightning.utils.errors import UserError, create_invalid_choice_error, find_closest_match

#: The extra that installs each of Hydra's launcher plugins.
LAUNCHER_EXTRAS = {"joblib": "joblib", "submitit_slurm": "slurm", "submitit_local": "slurm"}


@contextmanager
def translate_hydra_errors(overrides: list[str], is_sweep: bool) -> Iterator[None]:
    """Re-raise the block's Hydra and OmegaConf exceptions as `UserError`, by their types and attributes.

    Args:
        overrides: The overrides that the message may quote.
        is_sweep: Whether an override may list multiple values.
    """
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise _translate_error(error, overrides, is_sweep) from error


def make_unknown_key_error(key: str) -> UserError:
    """Return the error for a `key` that does not exist. It suggests the most similar keys."""
    valid_keys = [*_collect_fields(ExperimentConfig()), "+experiment", "launcher", *OUTPUT_KEYS]
    suffix_matches = [valid_key for valid_key in valid_keys if valid_key.endswith(f".{key}")]
    suggestion = " or ".join(suffix_matches)
    if not suggestion:
        suggestion = find_closest_match(key, valid_keys)
    return UserError(
        f"{key} is not a setting. Did you mean {suggestion}? `end2 --cfg job` lists them all.",
        code="unknown_setting",
    )


def _translate_error(error: Exception, overrides: list[str], is_sweep: bool) -> UserError:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and name in LAUNCHER_EXTRAS:
            return UserError(
                f"The {name} launcher is not installed. Install end2-lightning[{LAUNCHER_EXTRAS[name]}].",
                code="missing_dependency",
            )
        if error.options:
            key = "+experiment" if group == "experiment" else group
            return create_invalid_choice_error(key, name, error.options)
    if isinstance(error, OverrideParseException):
        return UserError(
            f"{error.override} cannot be parsed. Use KEY=VALUE, and quote a value with special characters: "
            f"{quote_for_shell(error.override)}",
            code="invalid_override",
        )

    cause = _get_cause(error)
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        return _translate_setting_error(cause, overrides)
    if not is_sweep:
        for override in OverridesParser.create().parse_overrides(overrides):
            if override.is_sweep_override():
                return _make_multiple_values_error(str(override.input_line))

    message = str(error).strip()
    if not message:
        message = str(cause)
    reason = message.splitlines()[0].rstrip(".")
    config_sources = " ".join(overrides) if overrides else "the config files"
    return UserError(f"{reason}. Check {config_sources}.", code="invalid_override")


def _get_cause(error: Exception) -> BaseException | None:
    """Return `error` if OmegaConf raised it, and else the exception that Hydra wrapped in it."""
    if isinstance(error, OmegaConfBaseException):
        return error
    if error.__cause__ is not None:
        return error.__cause__
    return error.__context__


def _translate_setting_error(error: OmegaConfBaseException, overrides: list[str]) -> UserError:
    key = str(error.full_key).partition("[")[0]
    override = _find_last_override(key, overrides)
    if isinstance(error, ConfigAttributeError | ConfigKeyError):
        return make_unknown_key_error(get_override_key(override) if override else key)
    if override is None:
        return _make_type_error(key, error.value, error)
    is_interpolation_error = isinstance(error, InterpolationResolutionError | GrammarParseError)
    if is_interpolation_error and not isinstance(error, InterpolationValidationError):
        return UserError(
            f"{override} interpolates an undefined key. For a literal value, quote it: {quote_for_shell(override)}",
            code="undefined_interpolation",
        )
    return _make_type_error(key, override.partition("=")[2], error)


def _find_last_override(key: str, overrides: list[str]) -> str | None:
    """Return the last of `overrides` that sets `key` or a key below it."""
    for override in reversed(overrides):
        override_key = get_override_key(override)
        if override_key == key or override_key.startswith(f"{key}."):
            return override
    return None


def _make_type_error(key: str, value: object, error: Exception) -> UserError:
    field = _collect_fields(ExperimentConfig()).get(key)
    if field is None:
        return make_unknown_key_error(key)
    type_name = getattr(field.type, "__name__", field.type)
    reason = str(error).splitlines()[0]
    return UserError(
        f"{key}={value} is not valid ({reason}). Expected a value of type {type_name}.",
        code="invalid_value",
    )


def _make_multiple_values_error(override: str) -> UserError:
    key = get_override_key(override)
    if key in LIST_KEYS:
        hint = f"Write a list as [a,b], or quote one name: {quote_for_shell(override)}"
    elif key in STRING_KEYS:
        hint = f"Add -m to sweep over them, or quote one name: {quote_for_shell(override)}"
    else:
        hint = "Add -m to sweep over them, or write a list as [a,b]."
    return UserError(f"{override} lists multiple values. {hint}", code="ambiguous_override")


def _collect_fields(section: Any, prefix: str = "") -> dict[str, Field[Any]]:
    """Return the fields of the dataclass `section` and of its nested dataclasses, by dotted key."""
    fields_by_key = {}
    for field in fields(section):
        key = prefix + field.name
        fields_by_key[key] = field
        value = getattr(section, field.name)
        if is_dataclass(value):
            fields_by_key.update(_collect_fields(value, f"{key}."))
    return fields_by_key
