"""Split the arguments of the command line into overrides and Hydra's flags."""

import re
import zipfile
from itertools import pairwise
from pathlib import Path

from end2_lightning.hydra_app.overrides import get_override_key, normalize_override, quote_string
from end2_lightning.utils.errors import UserError

#: The flags of Hydra that take a value. Any other `--key=value` is an override, as `wandb agent` passes them.
HYDRA_VALUE_FLAGS = (
    "cfg",
    "package",
    "config-path",
    "config-name",
    "config-dir",
    "experimental-rerun",
    "info",
)
EXPERIMENT_PREFIX = "+experiment="


def split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the overrides among `arguments`, in Hydra's grammar, and the remaining flags with their values."""
    overrides = []
    flags = []
    for raw_argument in arguments:
        argument = _convert_wandb_argument(raw_argument)
        if _is_override(argument):
            overrides.append(normalize_override(argument))
        else:
            flags.append(argument)
    _check_single_experiment(overrides)
    if _needs_default_convnet(overrides):
        overrides.append("net=convnet")
    return overrides, flags


def find_flag_value(flags: list[str], *flag_names: str) -> str | None:
    """Return the value in `flags` of the flag with one of the `flag_names`, or None."""
    tokens = []
    for flag in flags:
        tokens += flag.split("=", 1)
    for name, value in pairwise(tokens):
        if name in flag_names:
            return value
    return None


def build_search_path_overrides(flags: list[str]) -> list[str]:
    """Return the override that is equivalent to the `--config-dir` in `flags`, if there is one."""
    config_directory = find_flag_value(flags, "--config-dir", "-cd")
    if not config_directory:
        return []
    search_path = quote_string(str(Path(config_directory).absolute()))
    return [f"hydra.searchpath=[{search_path}]"]


def _convert_wandb_argument(argument: str) -> str:
    """Convert `--key=value`, in which `wandb agent` writes null as None, to `key=value`."""
    key, separator, value = argument.removeprefix("--").partition("=")
    if not argument.startswith("--") or not separator or key in HYDRA_VALUE_FLAGS:
        return argument
    if value == "None":
        return f"{key}=null"
    return f"{key}={value}"


def _is_override(argument: str) -> bool:
    if argument.startswith("-"):
        return False
    is_deletion = re.fullmatch(r"~[\w.]+", argument) is not None
    return "=" in argument or is_deletion


def _check_single_experiment(overrides: list[str]) -> None:
    experiment_names = []
    for override in overrides:
        if override.startswith(EXPERIMENT_PREFIX):
            experiment_names += override.removeprefix(EXPERIMENT_PREFIX).split(",")
    if len(experiment_names) > 1:
        raise UserError(
            f"+experiment takes one study, because each is a separate sweep. Run {experiment_names[0]} first.",
            code="multiple_experiments",
        )


def _needs_default_convnet(overrides: list[str]) -> bool:
    """Return whether `data=arrays` names images, and no override chooses a network.

    The presets depend on the network and are selected before the data is loaded, so this reads the file's header.
    """
    values = {}
    for override in overrides:
        value = override.partition("=")[2]
        values[get_override_key(override)] = value.strip("'\"")
    unescaped_path = values.get("data.path", "").replace("\\${", "${")
    path = Path(unescaped_path).expanduser()
    if values.get("data") != "arrays" or "net" in values or "net._target_" in values:
        return False
    if not path.is_file() or not zipfile.is_zipfile(path):
        return False

    from end2_lightning.data.numpy_files import read_array_shapes

    shapes = read_array_shapes(path)
    input_shape = shapes.get("x_train", shapes.get("x", ()))
    return len(input_shape) > 2
