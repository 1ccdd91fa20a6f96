"""The `callbacks` config: a `_target_` and its arguments for each Lightning callback, by name.

This is separate from callbacks.py, so that a fully cached run does not import Lightning.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from end2_lightning import registry
from end2_lightning.cache.keys import ResolvedSpec, resolve_spec
from end2_lightning.utils.errors import UserError

EARLY_STOPPING = "callback/early_stopping"
# The Lightning callbacks that never change the trained weights.
READ_ONLY_CALLBACKS = (
    "DeviceStatsMonitor",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "RichModelSummary",
    "RichProgressBar",
    "TQDMProgressBar",
    "ThroughputMonitor",
)


@dataclass(frozen=True)
class CallbackSpecs:
    """Builds the user's callbacks, and determines their effect on model batching and on cache keys.

    Attributes:
        specs: The `_target_` and the arguments of each callback, by name.
    """

    specs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> CallbackSpecs:
        """Validate the `callbacks` section in `config` by building each callback. A value of None disables one."""
        specs = {name: spec for name, spec in config.items() if spec is not None}
        for name, spec in specs.items():
            key = f"callbacks.{name}"
            if not isinstance(spec, Mapping) or registry.TARGET not in spec:
                raise UserError(
                    f"{key} names no class. Add {key}.{registry.TARGET}=pytorch_lightning.callbacks.NAME.",
                    code="missing_setting",
                )
            constructor = registry.import_target(spec[registry.TARGET], key)
            registry.check_arguments(constructor, registry.get_arguments(spec), key)
        callback_specs = cls(specs)
        callback_specs.build_callbacks()
        return callback_specs

    def build_callbacks(self) -> list[Any]:
        """Return new instances of the callbacks. They have state, so each fit needs its own."""
        callbacks = {}
        for name, spec in self.specs.items():
            callbacks[name] = registry.instantiate_spec(spec, f"callbacks.{name}")
        for name, callback in callbacks.items():
            callback_class = registry.import_target("pytorch_lightning.Callback", "callbacks")
            if not isinstance(callback, callback_class):
                raise UserError(
                    f"callbacks.{name} is not a callback. Subclass pytorch_lightning.Callback.",
                    code="invalid_plugin",
                )
        return list(callbacks.values())

    def find_validation_monitors(self) -> list[str]:
        """Return the names of the callbacks that stop training, or select weights, by a validation metric."""
        names = []
        for name, callback in zip(self.specs, self.build_callbacks(), strict=True):
            monitor = str(getattr(callback, "monitor", None))
            if _is_early_stopping(self.specs[name]) or monitor.startswith("val"):
                names.append(name)
        return names

    @property
    def allows_model_batching(self) -> bool:
        """Whether models may train together. A callback such as Lightning's `EarlyStopping` would couple them."""
        return all(_is_early_stopping(spec) for spec in self._get_mutating_specs())

    @property
    def has_early_stopping(self) -> bool:
        """Whether one of the callbacks is `PerModelEarlyStopping`."""
        return any(_is_early_stopping(spec) for spec in self._get_mutating_specs())

    def get_key_components(self) -> list[ResolvedSpec]:
        """Return the specs that belong in a model's cache key. Read-only callbacks are omitted."""
        return [resolve_spec(spec) for spec in self._get_mutating_specs()]

    def _get_mutating_specs(self) -> list[Mapping[str, Any]]:
        """Return the specs of the callbacks that may change the trained weights."""
        return [spec for spec in self.specs.values() if not _is_read_only(spec)]


def _is_early_stopping(spec: Mapping[str, Any]) -> bool:
    return registry.get_registered_name(spec[registry.TARGET]) == EARLY_STOPPING


def _is_read_only(spec: Mapping[str, Any]) -> bool:
    target = spec[registry.TARGET]
    class_name = target.rpartition(".")[2]
    return target.startswith("pytorch_lightning.") and class_name in READ_ONLY_CALLBACKS
