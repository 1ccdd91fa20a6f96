"""Every use of the internals of Hydra, OmegaConf and argparse. Each docstring explains why no public API suffices.

pyproject.toml pins the minor versions of Hydra and OmegaConf. tests/hydra_app/ tests these patches.
"""

import argparse
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, cast
from unittest.mock import patch

from hydra._internal import hydra as hydra_module
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.core_plugins import basic_sweeper
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer

from end2_lightning.hydra_app.layers import ConfigLayer, load_layers, merge_layers

#: The singletons that hold the state of one Hydra application.
APPLICATION_SINGLETONS = (GlobalHydra, HydraConfig, JobRuntime, VersionBase, ConfigStore)
#: The entries of the config store that Hydra itself needs.
HYDRA_STORE_ENTRIES = ("hydra", "_dummy_empty_config_.yaml")


class LayeredConfigLoader(ConfigLoaderImpl):
    """Hydra's config loader, with the merge order of `layers.py`.

    Hydra merges in the order of the defaults list, and has no hook to reorder the files or to report which of them set
    a key.

    Attributes:
        layers: The layers of the most recently composed config, with their content as plain dicts.
    """

    layers: list[ConfigLayer]

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        load_file = partial(self._load_single_config, repo=repo)
        layers = load_layers(defaults, load_file, repo.get_sources())
        # The merge shares its nodes with the layers, so they are copied first.
        self.layers = [
            replace(layer, content=OmegaConf.to_container(layer.content)) for layer in layers
        ]
        return merge_layers(layers)


def use_layered_config_loader() -> AbstractContextManager[object]:
    """Make a Hydra application that starts inside the block use `LayeredConfigLoader`.

    The loader is not a plugin type, and Hydra constructs it by name. Launchers pickle it for their workers.
    """
    return patch.object(hydra_module, "ConfigLoaderImpl", LayeredConfigLoader)


def get_config_loader() -> LayeredConfigLoader:
    """Return the running application's config loader. Hydra passes it to plugins, but not to callbacks or callers."""
    return cast(LayeredConfigLoader, GlobalHydra.instance().config_loader())


class GridSweeper(Sweeper):
    """The default sweeper: Hydra's `BasicSweeper`, without the validation that composes every job a second time.

    `BasicSweeper` has no option to disable that validation. It cannot be subclassed, because plugin discovery executes
    its module again, after which its constructor rejects the subclasses of the first definition.

    Args:
        max_batch_size: The number of jobs that are launched together, or None for all.
        params: Overrides by key, which those of the command line replace.
    """

    def __init__(
        self, max_batch_size: int | None = None, params: dict[str, str] | None = None
    ) -> None:
        self._basic_sweeper = basic_sweeper.BasicSweeper(max_batch_size, params)

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._basic_sweeper.setup(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> None:
        # `sweeps.validation` has already composed a sample of the jobs.
        with patch.object(self._basic_sweeper, "validate_batch_is_legal"):
            self._basic_sweeper.sweep(arguments)


def allow_package_plugins() -> AbstractContextManager[object]:
    """Let Hydra instantiate a registered sweeper or launcher from any package.

    `Plugins.register` accepts any class, but Hydra then refuses a `_target_` outside the `hydra_plugins` namespace.
    A module in that namespace would be imported by every Hydra application in the environment.
    """
    return patch.object(Plugins, "is_in_toplevel_plugins_module", return_value=True)


def disable_help_validation() -> AbstractContextManager[object]:
    """Let Hydra 1.3 build its parser on Python 3.14, whose argparse rejects the lazy help of `--shell-completion`.

    `hydra.main` builds the parser itself, and argparse has no option to skip the check.
    """
    return patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None, create=True)


@contextmanager
def isolate_hydra_state() -> Iterator[None]:
    """Reset Hydra as if no application had started, and restore the caller's application, if any, afterwards.

    The compose API refuses to start inside an application, and leaves its version base and resolvers behind.
    `GlobalHydra.clear` would destroy the caller's application, and `Singleton.set_state` rescans all plugins.
    """
    Plugins.instance()  # plugin discovery fills the config store, and must happen only once
    original_instances = Singleton._instances
    original_resolvers = BaseContainer._resolvers

    isolated_instances: dict[type, Any] = {ConfigStore: _copy_config_store()}
    for singleton_class, instance in original_instances.items():
        if singleton_class not in APPLICATION_SINGLETONS:
            isolated_instances[singleton_class] = deepcopy(instance)

    Singleton._instances = isolated_instances
    BaseContainer._resolvers = dict(original_resolvers)
    try:
        yield
    finally:
        Singleton._instances = original_instances
        BaseContainer._resolvers = original_resolvers


def _copy_config_store() -> ConfigStore:
    """Copy only Hydra's entries. Hydra would apply a caller's schema named `config` to this package's config.yaml."""
    store = copy(ConfigStore.instance())
    store.repo = {name: entry for name, entry in store.repo.items() if name in HYDRA_STORE_ENTRIES}
    return store
