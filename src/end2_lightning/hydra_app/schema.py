"""Hydra plugins for the two entries of config.yaml that are not files: the schema, and the presets' placeholder."""

from copy import deepcopy
from functools import cache

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf

from end2_lightning.config import ExperimentConfig, LoggerConfig

URL_SCHEME = "end2"
SCHEMA_NAME = "end2_schema"
PRESETS_PREFIX = "tuned/"
#: These sections accept any key without a `+`. The components that they configure validate them.
OPEN_SECTIONS = ("net", "student_net", "teacher", "callbacks", "trainer", "gate", "model.options")


@cache
def get_schema() -> DictConfig:
    """Return `ExperimentConfig` as a structured config. All callers share it, so modify only a copy."""
    schema = OmegaConf.structured(ExperimentConfig)
    _clear_readonly_flags(schema)
    return schema


def is_presets_entry(config_path: str) -> bool:
    """Return whether `config_path` is the entry `tuned/data=…;recipe=…;…` of the defaults list."""
    return config_path.startswith(f"{PRESETS_PREFIX}data=")


def register_schema_plugins() -> None:
    """Register the plugins of this module. Call it before Hydra starts."""
    Plugins.instance().register(SchemaConfigSource)
    Plugins.instance().register(SchemaSearchPathPlugin)


class SchemaConfigSource(ConfigSource):
    """The config source of `end2_schema` and `tuned/data=…;recipe=…;…`."""

    @staticmethod
    def scheme() -> str:
        return URL_SCHEME

    def load_config(self, config_path: str) -> ConfigResult:
        # `layers.load_layers` replaces the empty config with the presets.
        config = _build_default_config() if config_path == SCHEMA_NAME else OmegaConf.create()
        return ConfigResult(self.provider, self.full_path(), config, header={"package": "_global_"})

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return False

    def is_config(self, config_path: str) -> bool:
        return config_path == SCHEMA_NAME or is_presets_entry(config_path)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return []


class SchemaSearchPathPlugin(SearchPathPlugin):
    """Appends `SchemaConfigSource` to Hydra's search path."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("end2_lightning", f"{URL_SCHEME}://")


def _build_default_config() -> DictConfig:
    """Return a copy of the schema, with `OPEN_SECTIONS` opened and the defaults of W&B's environment variables."""
    config = deepcopy(get_schema())
    for key in OPEN_SECTIONS:
        OmegaConf.set_struct(OmegaConf.select(config, key), False)
    logger = LoggerConfig.from_environment()
    config.logger.project = logger.project
    config.logger.entity = logger.entity
    return config


def _clear_readonly_flags(config: DictConfig) -> None:
    """Clear the flag that OmegaConf sets on each frozen dataclass, and that would reject every override."""
    OmegaConf.set_readonly(config, None)
    for _, section in config.items_ex(resolve=False):
        if isinstance(section, DictConfig):
            _clear_readonly_flags(section)
