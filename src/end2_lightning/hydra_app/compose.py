"""Compose a validated `ExperimentConfig` without starting a Hydra application."""

from pathlib import Path

import hydra

from end2_lightning.config import ExperimentConfig
from end2_lightning.hydra_app import get_config_directory
from end2_lightning.hydra_app.errors import translate_hydra_errors
from end2_lightning.hydra_app.hydra_compat import (
    get_config_loader,
    isolate_hydra_state,
    use_layered_config_loader,
)
from end2_lightning.hydra_app.layers import ConfigLayer
from end2_lightning.hydra_app.overrides import get_override_key, normalize_override
from end2_lightning.hydra_app.schema import register_schema_plugins
from end2_lightning.hydra_app.validation import build_experiment_config


def compose_config(overrides: list[str]) -> ExperimentConfig:
    """Compose and validate the config of one run. This also works inside the caller's Hydra application.

    Args:
        overrides: `KEY=VALUE` strings, as on the command line. The last one of each key applies.

    Returns:
        The validated config, with paths resolved from the current directory.
    """
    overrides_by_key = {}
    for override in overrides:
        overrides_by_key[get_override_key(override)] = normalize_override(override)
    config, _ = compose_with_layers(list(overrides_by_key.values()))
    return config


def compose_with_layers(overrides: list[str]) -> tuple[ExperimentConfig, list[ConfigLayer]]:
    """Return the config for the normalized `overrides`, and the layers that were merged into it."""
    with (
        isolate_hydra_state(),
        translate_hydra_errors(overrides, is_sweep=False),
        use_layered_config_loader(),
    ):
        register_schema_plugins()
        with hydra.initialize_config_dir(str(get_config_directory()), version_base="1.3"):
            composed_config = hydra.compose("config", overrides)
            config = build_experiment_config(composed_config, overrides, str(Path.cwd()))
            return config, get_config_loader().layers
