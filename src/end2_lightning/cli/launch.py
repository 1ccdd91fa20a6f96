"""`end2 [-m] [KEY=VALUE ...]`: start the Hydra application, which calls `run_hydra_job` for each job."""

import gc
import os
import sys
from concurrent.futures import BrokenExecutor
from pathlib import Path

import hydra

from end2_lightning.cli.arguments import (
    build_search_path_overrides,
    find_flag_value,
    split_arguments,
)
from end2_lightning.hydra_app import get_config_directory
from end2_lightning.hydra_app.compose import compose_with_layers
from end2_lightning.hydra_app.errors import translate_hydra_errors
from end2_lightning.hydra_app.hydra_compat import (
    allow_package_plugins,
    disable_help_validation,
    use_layered_config_loader,
)
from end2_lightning.hydra_app.job import run_hydra_job
from end2_lightning.hydra_app.overrides import get_override_key
from end2_lightning.hydra_app.schema import register_schema_plugins
from end2_lightning.sweeps.lifecycle import finish_sweep
from end2_lightning.sweeps.plugins import register_sweep_plugins
from end2_lightning.utils.errors import UserError

#: Hydra allocates many small objects, and each full garbage collection also traverses all of torch's.
GC_THRESHOLD = 100_000


def launch_jobs(arguments: list[str]) -> None:
    """Run one job, or run a sweep and report on it.

    Args:
        arguments: The overrides and Hydra flags of the command line.
    """
    overrides, flags = split_arguments(arguments)
    # Make the modules in the working directory importable, as `python -m` does.
    sys.path.append(str(Path.cwd()))
    gc.set_threshold(GC_THRESHOLD)

    _validate_printed_config(overrides, flags)

    is_worker_killed = False
    try:
        _run_hydra_app(overrides, flags)
    except BrokenExecutor:
        is_worker_killed = True
    finally:
        sweep_error = finish_sweep()

    if is_worker_killed:
        raise _make_worker_killed_error(sweep_error)
    if sweep_error:
        raise sweep_error


def _validate_printed_config(overrides: list[str], flags: list[str]) -> None:
    """Raise `UserError` if `flags` print a job's config that a run would reject. Hydra prints it unvalidated."""
    is_printing = find_flag_value(flags, "--cfg", "-c") in ("job", "all")
    custom_root = find_flag_value(flags, "--config-path", "-cp", "--config-name", "-cn")
    # The jobs of a study have further overrides.
    if is_printing and custom_root is None and not _is_sweep(overrides, flags):
        compose_with_layers(overrides + build_search_path_overrides(flags))


def _run_hydra_app(overrides: list[str], flags: list[str]) -> None:
    register_schema_plugins()
    register_sweep_plugins()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them
    sys.argv[1:] = [*overrides, *flags]  # Hydra's parser needs the overrides to be contiguous
    with (
        translate_hydra_errors(overrides, _is_sweep(overrides, flags)),
        use_layered_config_loader(),
        allow_package_plugins(),
        disable_help_validation(),
    ):
        decorator = hydra.main(str(get_config_directory()), "config", version_base="1.3")
        app = decorator(run_hydra_job)
        app()


def _is_sweep(overrides: list[str], flags: list[str]) -> bool:
    if "-m" in flags or "--multirun" in flags:
        return True
    return any(get_override_key(override) in ("experiment", "hydra.mode") for override in overrides)


def _make_worker_killed_error(sweep_error: UserError | None) -> UserError:
    message = (
        "A worker was killed, which makes joblib stop the others. If memory ran out, lower hydra.launcher.n_jobs. "
        "The same command resumes from the cache."
    )
    if sweep_error:
        message = f"{message} {sweep_error}".rstrip()
    return UserError(message, code="worker_killed")
