"""The order in which config files are merged: a user's files override the built-in presets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.default_element import ResultDefault
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, ListConfig, OmegaConf, flag_override

from end2_lightning.hydra_app.overrides import get_override_key
from end2_lightning.hydra_app.presets import format_config_path, select_presets
from end2_lightning.hydra_app.schema import PRESETS_PREFIX, SCHEMA_NAME, is_presets_entry
from end2_lightning.utils.errors import UserError

#: Any other provider of config files is a user's.
BUILT_IN_PROVIDERS = ("main", "hydra", "end2_lightning", "schema")
#: The result of `get_nested_value` for a key that does not exist. None is a valid value.
ABSENT = object()


@dataclass(frozen=True)
class ConfigLayer:
    """The content of one config file, one preset or one command-line override.

    Attributes:
        source_name: The file, the preset or the command line, for messages.
        content: The values that the layer sets.
        is_user_defined: Whether the layer is not built in.
    """

    source_name: str
    content: Any
    is_user_defined: bool


def load_layers(
    defaults: Sequence[ResultDefault],
    load_file: Callable[[ResultDefault], ConfigResult],
    sources: Sequence[ConfigSource],
) -> list[ConfigLayer]:
    """Load the entries of a defaults list.

    Args:
        defaults: Hydra's expanded defaults list.
        load_file: Loads one entry of `defaults` into its package.
        sources: The config sources on the search path.

    Returns:
        The layers in merge order: a later one overrides an earlier one.
    """
    layers: list[ConfigLayer] = []
    logger_layers = []
    debug_layers = []
    for default in defaults:
        config_path = str(default.config_path)
        if is_presets_entry(config_path):
            layers += _load_preset_layers(config_path, sources)
            # The sort is stable, so a user's presets also follow that user's group files.
            layers.sort(key=lambda layer: layer.is_user_defined)
            continue
        layer = _make_file_layer(config_path, load_file(default), sources)
        if config_path.startswith("debug/"):
            debug_layers.append(layer)
            continue
        layers.append(layer)
        if config_path.startswith("logger/"):
            logger_layers.append(layer)
    return [*layers, *_combine_logger_names(logger_layers), *debug_layers]


def _combine_logger_names(logger_layers: Sequence[ConfigLayer]) -> list[ConfigLayer]:
    """Return a layer that lists the names in `logger_layers`, if there are several. A merge would keep the last."""
    names: list[str] = []
    for layer in logger_layers:
        name = get_nested_value(layer.content, "logger.name")
        if name is not ABSENT:
            names += name if isinstance(name, ListConfig) else [str(name)]
    distinct_names = list(dict.fromkeys(names))
    if len(distinct_names) < 2:
        return []
    content = OmegaConf.create({"logger": {"name": distinct_names}})
    return [ConfigLayer("the selected loggers", content, is_user_defined=False)]


def merge_layers(layers: Sequence[ConfigLayer]) -> DictConfig:
    """Merge `layers` into one config, which shares its nodes with them."""
    config = OmegaConf.create()
    with flag_override(config, "no_deepcopy_set_nodes", True):
        config.merge_with(*(layer.content for layer in layers))
    # A structured config keeps its defaults list through the merge.
    for key in ("hydra.sweeper", "hydra.launcher"):
        plugin_config = OmegaConf.select(config, key)
        if plugin_config:
            with flag_override(plugin_config, "struct", False):
                plugin_config.pop("defaults", None)
    return config


def trace_key(
    key: str, layers: Sequence[ConfigLayer], overrides: Sequence[str]
) -> list[ConfigLayer]:
    """Return the `layers` and `overrides` that set `key`, in merge order, each with only that key's value."""
    history = []
    for layer in layers:
        value = get_nested_value(layer.content, key)
        if value is not ABSENT:
            history.append(replace(layer, content=value))
    for override in overrides:
        if get_override_key(override) == key:
            value = override.partition("=")[2]
            history.append(ConfigLayer("the command line", value, is_user_defined=True))
    return history


def get_nested_value(config: object, key: str) -> object:
    """Return the value of a dotted `key` in the nested mappings of `config`, or `ABSENT`."""
    value = config
    for name in key.split("."):
        if not isinstance(value, Mapping):
            return ABSENT
        value = value.get(name, ABSENT)
    return value


def _make_file_layer(
    config_path: str, file: ConfigResult, sources: Sequence[ConfigSource]
) -> ConfigLayer:
    if file.provider == "main":
        _check_not_shadowed(config_path, file.path, sources)
    source_name = "the default"
    if config_path != SCHEMA_NAME:
        source_name = format_config_path(file.path, config_path)
    is_user_defined = file.provider not in BUILT_IN_PROVIDERS
    return ConfigLayer(source_name, file.config, is_user_defined)


def _check_not_shadowed(
    config_path: str, built_in_directory: str, sources: Sequence[ConfigSource]
) -> None:
    """Raise `UserError` if a user's file has the `config_path` of a built-in one. Hydra would ignore the user's."""
    for source in sources:
        is_user_directory = source.scheme() == "file" and source.provider not in BUILT_IN_PROVIDERS
        if not is_user_directory or source.full_path() == built_in_directory:
            continue
        if source.is_config(config_path):
            path = format_config_path(source.full_path(), config_path)
            raise UserError(
                f"{path} has the name of a built-in file. Rename it.", code="shadowed_config"
            )


def _load_preset_layers(entry: str, sources: Sequence[ConfigSource]) -> list[ConfigLayer]:
    """Return the presets for the `entry` of config.yaml that has the form `tuned/data=…;recipe=…;…`."""
    assignments = entry.removeprefix(PRESETS_PREFIX).split(";")
    choices = dict(assignment.split("=", 1) for assignment in assignments)
    file_sources = [
        source for source in sources if source.scheme() in ("file", "pkg") and source.available()
    ]
    layers = []
    for preset in select_presets(file_sources, choices):
        is_user_defined = preset.source.provider not in BUILT_IN_PROVIDERS
        content = OmegaConf.create(preset.content)
        layers.append(ConfigLayer(preset.source_name, content, is_user_defined))
    return layers
