"""Convert a composed config into a validated `ExperimentConfig`.

OmegaConf checks the keys and their types against the schema. This module normalizes the values that have multiple
forms, and checks the constraints that `config.py` declares and those between keys.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import Field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from end2_lightning.artifacts.manifest import INPUT_PATH_KEYS
from end2_lightning.config import MAX_TAG_LENGTH, MULTI_TARGET_TASKS, ExperimentConfig
from end2_lightning.hydra_app.overrides import DIRECTORY_KEYS, LIST_KEYS, get_override_key
from end2_lightning.hydra_app.schema import get_schema
from end2_lightning.metrics.specs import validate_report_columns
from end2_lightning.registry import TARGET, import_target
from end2_lightning.training.trainer_options import check_trainer_options
from end2_lightning.utils.errors import UserError, create_invalid_choice_error

#: Each takes a built-in name, an import path, or a `_target_` with its arguments.
COMPONENT_KEYS = ("ensemble.optimizer", "ensemble.schedule", "model.optimizer", "model.schedule")
GPU_RECIPES = ("gpu", "gpu_large")
#: Each takes a row count, or a fraction of the rows.
SIZE_KEYS = ("auxiliary.size", "data.validation_size", "data.test_size")
NUMBER_PATTERN = r"[\d]*\.?\d+(?:e[+-]?\d+)?"
#: One `name: cost` item of a dict on the command line. The name may be quoted.
COST_ITEM_PATTERN = rf"""\s*+('[^']*'|"[^"]*"|[^,]+?)\s*:\s*({NUMBER_PATTERN})\s*(?:,|(?=\}}$))"""


def build_experiment_config(
    composed_config: DictConfig, overrides: list[str], working_directory: str
) -> ExperimentConfig:
    """Validate a job's config. Call it inside `translate_hydra_errors`, since it also raises OmegaConf's exceptions.

    Args:
        composed_config: The composed config, without its `hydra` section.
        overrides: The job's command-line overrides. They take precedence over values that the config files imply.
        working_directory: The directory from which relative paths are resolved.

    Returns:
        The config, with absolute paths and normalized values.
    """
    # Hydra accepts an unknown key with a `+`, such as +model.widht=3. Merging into the schema again rejects it.
    # Interpolations are resolved only after that merge, because resolving twice would look up an escaped ${x}.
    unresolved_config = OmegaConf.to_container(
        composed_config, resolve=False, throw_on_missing=True
    )
    typed_config = OmegaConf.merge(get_schema(), unresolved_config)
    OmegaConf.copy_cache(composed_config, typed_config)  # ${now:…} keeps its value

    config = validate_section(OmegaConf.to_object(typed_config), working_directory)
    config = _drop_overridden_network_options(config, overrides)
    config = _resolve_task(config, overrides)
    _check_cross_key_constraints(config)
    return config


def list_input_paths(config: DictConfig, working_directory: str) -> list[Path]:
    """Return the absolute paths of the inputs in `config`, which are relative to `working_directory`."""
    input_paths = []
    for key in INPUT_PATH_KEYS:
        value = OmegaConf.select(config, key)
        if not value:
            continue
        paths = value if OmegaConf.is_list(value) else [value]
        input_paths += [make_absolute_path(path, working_directory) for path in paths]
    return input_paths


def make_absolute_path(path: object, working_directory: str) -> Path:
    """Resolve `path` from the command's `working_directory`. A worker process may start in another directory."""
    return Path(working_directory, Path(str(path)).expanduser())


def parse_miss_costs(value: object) -> dict[str, float]:
    """Return `decision.miss_cost` by class name, from a dict or from its command-line form.

    >>> parse_miss_costs("{>50K:10, 'a, b': 2.5}")
    {'>50K': 10.0, 'a, b': 2.5}
    """
    error = UserError(
        f"decision.miss_cost={value} is not valid. Expected classes and costs above 0, as in {{fraud:10}}.",
        code="invalid_value",
    )
    if isinstance(value, dict):
        items = list(value.items())
    elif isinstance(value, str) and re.fullmatch(rf"\{{({COST_ITEM_PATTERN})*\}}", value):
        matches = re.findall(COST_ITEM_PATTERN, value.removeprefix("{"))
        items = [(name.strip("'\""), cost) for name, cost in matches]
    else:
        raise error
    for _, cost in items:
        if not re.fullmatch(NUMBER_PATTERN, str(cost)) or not 0 < float(cost) < math.inf:
            raise error
    return {str(name): float(cost) for name, cost in items}


def validate_section(section: Any, working_directory: str, prefix: str = "") -> Any:
    """Return a copy of the dataclass `section` in which every value is validated and normalized."""
    values = {}
    for field in fields(section):
        key = prefix + field.name
        value = getattr(section, field.name)
        if is_dataclass(value):
            values[field.name] = validate_section(value, working_directory, f"{key}.")
        else:
            values[field.name] = _validate_value(key, field, value, working_directory)
    return replace(section, **values)


def _validate_value(key: str, field: Field[Any], value: Any, working_directory: str) -> Any:
    """Return the normalized `value` of `key`: a path is absolute, and a single name of `LIST_KEYS` is a list."""
    if key == "logger.tags":
        return _normalize_tags(value)
    if key == "logger.name":
        for name in _ensure_list(value):
            _check_field_constraints(key, name, field.metadata)
        return value
    if key in LIST_KEYS:
        return [str(name) for name in _ensure_list(value)]
    if key == "report.columns":
        return validate_report_columns(value)
    if key == "decision.miss_cost":
        return parse_miss_costs(value) if value else {}
    if value is None:
        return None

    if key in INPUT_PATH_KEYS and isinstance(value, list):
        return [str(make_absolute_path(path, working_directory)) for path in value]
    if key in DIRECTORY_KEYS or (key in INPUT_PATH_KEYS and value):
        return str(make_absolute_path(value, working_directory))
    if key == "teacher" and "paths" in value:
        paths = [path for path in _ensure_list(value["paths"]) if path]
        absolute_paths = [str(make_absolute_path(path, working_directory)) for path in paths]
        return value | {"paths": absolute_paths}
    if key in ("data.target", "data.text"):
        return _normalize_column_names(value)
    if key in COMPONENT_KEYS and (isinstance(value, dict) or "." in str(value)):
        return _normalize_component(key, value)

    if key == "decision.tolerance":
        _check_tolerance(key, value)
    else:
        _check_field_constraints(key, value, field.metadata)
    return value


def _ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _normalize_tags(value: Any) -> list[str]:
    """Return `logger.tags` as a list of strings that W&B accepts."""
    tags = [] if value is None else [str(tag) for tag in _ensure_list(value)]
    for tag in tags:
        if not 1 <= len(tag) <= MAX_TAG_LENGTH:
            raise UserError(
                f"logger.tags contains a tag of {len(tag)} characters; expected 1 to {MAX_TAG_LENGTH}.",
                code="invalid_value",
            )
    return tags


def _normalize_column_names(value: Any) -> str | list[str] | None:
    """Return multiple column names as a list, one as a string, and none as None."""
    names = [str(name) for name in _ensure_list(value)]
    if not names:
        return None
    return names[0] if len(names) == 1 else names


def _normalize_component(key: str, value: Any) -> dict[str, Any]:
    """Return an import path or a dict as a dict with a `_target_`, which must be importable."""
    spec = value if isinstance(value, dict) else {TARGET: value}
    import_target(str(spec.get(TARGET)), key)
    return spec


def _check_tolerance(key: str, value: Any) -> None:
    """Raise `UserError` unless `value` is a positive number, or a non-empty list of them."""
    tolerances = value if isinstance(value, list) and value else [value]
    for tolerance in tolerances:
        _check_positive(key, tolerance)


def _check_field_constraints(key: str, value: Any, metadata: Mapping[str, Any]) -> None:
    """Check `value` against the choices, the sign or the range in the `metadata` of its field."""
    if "choices" in metadata and value not in metadata["choices"]:
        raise create_invalid_choice_error(key, value, metadata["choices"])
    if "positive" in metadata:
        _check_positive(key, value)
    if "range" in metadata:
        _check_range(key, value, *metadata["range"])
    if key in SIZE_KEYS and isinstance(value, float) and value > 1:
        raise UserError(
            f"{key}={value} is not valid. Expected a count, such as {key}={round(value)}, or a fraction up to 1.0.",
            code="invalid_value",
        )


def _check_positive(key: str, value: Any) -> None:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise UserError(
            f"{key}={value} is not valid. Expected a number above 0.", code="invalid_value"
        )


def _check_range(key: str, value: float, minimum: float, maximum: float) -> None:
    if minimum <= value <= maximum and value != math.inf:
        return
    expected_range = f"from {minimum} to {maximum}"
    if maximum == math.inf:
        expected_range = f"of at least {minimum}"
    raise UserError(
        f"{key}={value} is not valid. Expected a number {expected_range}.", code="invalid_value"
    )


def _drop_overridden_network_options(
    config: ExperimentConfig, overrides: list[str]
) -> ExperimentConfig:
    """Drop the config files' options of `net` and `student_net` that `overrides` contradict.

    If an override sets a `_target_`, the files' options belong to another class. An override of `net.X` also takes
    precedence over a recipe's `student_net.X`, but not over the model name that `student_net=small` sets.
    """
    override_keys = {get_override_key(override) for override in overrides}
    has_custom_net = f"net.{TARGET}" in override_keys
    has_custom_class = has_custom_net or f"student_net.{TARGET}" in override_keys

    net = config.net
    if has_custom_net:
        net = {name: value for name, value in net.items() if f"net.{name}" in override_keys}

    student_net = {}
    for name, value in config.student_net.items():
        is_explicit = (
            f"student_net.{name}" in override_keys
            or (name == TARGET and "student_net" in override_keys)
            or (name == "name" and "student_net=small" in overrides)
        )
        is_contradicted = has_custom_class or f"net.{name}" in override_keys
        if is_explicit or not is_contradicted:
            student_net[name] = value
    return replace(config, net=net, student_net=student_net)


def _resolve_task(config: ExperimentConfig, overrides: list[str]) -> ExperimentConfig:
    """Select the multi-target task for multiple targets. An explicit `data.task` implies `data.plain_classes`."""
    override_keys = {get_override_key(override) for override in overrides}
    data = config.data
    if isinstance(data.target, list):
        data = replace(data, task=MULTI_TARGET_TASKS.get(data.task, data.task))
    if "data.task" in override_keys and "data.plain_classes" not in override_keys:
        data = replace(data, plain_classes=True)
    return replace(config, data=data)


def _check_cross_key_constraints(config: ExperimentConfig) -> None:
    if TARGET not in config.net:
        raise UserError(
            f"net has no {TARGET}. Choose net=mlp, or name a class with net.{TARGET}=package.Class.",
            code="missing_setting",
        )
    uses_lora = "lora" in (config.net[TARGET], config.student_net.get(TARGET))
    if uses_lora != config.data.is_language:
        raise UserError(
            "data=language and net=lora work only together. Choose both, or neither.",
            code="conflicting_settings",
        )
    if config.recipe == "paper" and not config.recipe_source:
        hint = "net=vgg16, or recipe=fast" if config.data.name == "cifar10" else "recipe=fast"
        raise UserError(
            f"recipe=paper has no settings for data={config.data.name} with this net. Use {hint}.",
            code="unsupported_recipe",
        )
    if config.recipe in GPU_RECIPES and not config.recipe_source:
        raise UserError(
            f"recipe={config.recipe} has no settings for data={config.data.name}. Use data=cifar10, data=cifar100 "
            "or recipe=fast.",
            code="unsupported_recipe",
        )
    if config.auxiliary.source == "file" and not config.auxiliary.path:
        raise UserError(
            "auxiliary=file needs a file. Add auxiliary.path=FILE.npz.", code="missing_setting"
        )
    temperature = config.temperature
    if temperature.hold_until > temperature.reach_one_at:
        raise UserError(
            f"temperature.hold_until={temperature.hold_until} comes after temperature.reach_one_at. "
            f"Expected at most {temperature.reach_one_at}.",
            code="invalid_value",
        )
    check_trainer_options(config.trainer)


def _resolve_conditional(
    keys: str, expected: str | None, if_true: Any, if_false: Any, *, _root_: DictConfig
) -> Any:
    """Resolve `${end2_if:…}` to `if_true` if `expected` is the only non-null value of `keys`, which `+` joins.

    With None as `expected`, all of `keys` must be null.
    """
    values = {OmegaConf.select(_root_, key) for key in keys.split("+")}
    values.discard(None)
    expected_values = set() if expected is None else {expected}
    return if_true if values == expected_values else if_false


# Registered on import, because a sweep's workers resolve their own configs.
OmegaConf.register_new_resolver("end2_if", _resolve_conditional, replace=True)
