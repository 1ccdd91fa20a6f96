"""Validate a sweep before any job starts, so that a typo fails once and keeps the directory's previous report."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from end2_lightning.artifacts.manifest import check_run_directory, check_sweep_directory
from end2_lightning.hydra_app.errors import make_unknown_key_error, translate_hydra_errors
from end2_lightning.hydra_app.hydra_compat import get_config_loader
from end2_lightning.hydra_app.layers import ABSENT
from end2_lightning.hydra_app.objective import check_objective
from end2_lightning.hydra_app.schema import OPEN_SECTIONS
from end2_lightning.hydra_app.validation import build_experiment_config, list_input_paths
from end2_lightning.metrics.specs import is_higher_better
from end2_lightning.sweeps.multi_grid import list_multi_grid_jobs
from end2_lightning.sweeps.optuna_sweeper import build_distribution, list_values, parse_overrides
from end2_lightning.training.trainer_options import check_jobs_per_device
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.extras import require_extra

GRID_SWEEPERS = ("grid", "basic")

#: For each key of a sweep, one `KEY=VALUE` override per value. A key with an interval has none.
type SweepAxes = dict[str, list[str]]


@dataclass(frozen=True)
class SweepSummary:
    """The properties of a valid sweep that are known before it starts.

    Attributes:
        job_count: The number of jobs, or 0 if the sweeper does not state it.
        max_ensemble_size: The largest `ensemble.size` among the sweep's overrides, or 0.
        objective: The objective of a search, or None for a grid.
    """

    job_count: int
    max_ensemble_size: int
    objective: str | None


def validate_sweep(
    config: DictConfig, cli_overrides: list[str], output_directory: Path
) -> SweepSummary:
    """Raise `UserError` if the sweep cannot start, or if a sample of its jobs cannot be composed.

    Args:
        config: The sweep's config, with its `hydra` section.
        cli_overrides: The overrides of the command line.
        output_directory: The absolute `hydra.sweep.dir`.

    Returns:
        The summary of the sweep.
    """
    sweeper_name = config.hydra.runtime.choices["hydra/sweeper"]
    is_search = sweeper_name not in GRID_SWEEPERS
    if sweeper_name == "optuna":
        _check_optuna_config(config.hydra.sweeper, cli_overrides)
    if config.hydra.runtime.choices["hydra/launcher"] == "ray":
        require_extra("ray", "launcher=ray", "ray")
    if "grids" in config.hydra.sweeper:
        if sweeper_name != "grid":
            raise UserError(
                f"hydra/sweeper={sweeper_name} cannot run the multiple grids of this study. Omit it.",
                code="unsupported_setting",
            )
        return _validate_multi_grid(config, cli_overrides, output_directory)

    axes = _list_axes(config.hydra.sweeper, cli_overrides)
    trial_count = config.hydra.sweeper.get("n_trials", 0)
    job_count = trial_count if is_search else _count_grid_jobs(axes)

    fixed_overrides = [override for override in cli_overrides if _is_fixed(override, axes)]
    input_paths: set[Path] = set()
    for job_overrides in _sample_jobs(axes):
        with translate_hydra_errors(job_overrides + fixed_overrides, is_sweep=True):
            job_config = _compose_job(config, job_overrides)
            input_paths.update(list_input_paths(job_config, config.hydra.runtime.cwd))
            check_jobs_per_device(job_config.trainer, config.hydra.launcher._target_)

    objective = None
    if is_search:
        _check_search(job_config, job_overrides, axes)
        objective = job_config.objective
    _check_output_directories(output_directory, job_count, input_paths)
    return SweepSummary(
        job_count, _find_max_ensemble_size(axes.get("ensemble.size", [])), objective
    )


def _validate_multi_grid(
    config: DictConfig, cli_overrides: list[str], output_directory: Path
) -> SweepSummary:
    jobs = list_multi_grid_jobs(config.hydra.sweeper, cli_overrides)
    input_paths: set[Path] = set()
    for job_overrides in _skip_similar_jobs(jobs):
        with translate_hydra_errors(job_overrides, is_sweep=True):
            job_config = _compose_job(config, job_overrides)
            input_paths.update(list_input_paths(job_config, config.hydra.runtime.cwd))
    _check_output_directories(output_directory, len(jobs), input_paths)
    return SweepSummary(len(jobs), _find_max_ensemble_size(chain.from_iterable(jobs)), None)


def _parse_sweep_overrides(
    sweeper_config: DictConfig, cli_overrides: list[str]
) -> dict[str, Override]:
    params = sweeper_config.get("params")
    if params is None:
        params = {}
    parser = OverridesParser.create(get_config_loader())
    return parse_overrides(parser, params, cli_overrides)


def _list_axes(sweeper_config: DictConfig, cli_overrides: list[str]) -> SweepAxes:
    axes = {}
    for key, override in _parse_sweep_overrides(sweeper_config, cli_overrides).items():
        if not override.is_sweep_override():
            values = [override.get_value_element_as_str()]
        elif override.is_discrete_sweep():
            values = list(override.sweep_string_iterator())
        else:
            values = []
        axes[key] = [f"{key}={value}" for value in values]
    return axes


def _is_fixed(override: str, axes: SweepAxes) -> bool:
    key = override.partition("=")[0]
    return len(axes.get(key, [])) == 1


def _count_grid_jobs(axes: SweepAxes) -> int:
    job_count = 1
    for key, overrides in axes.items():
        if not overrides:
            raise UserError(
                f"{key} lists no values. List them as a,b,c, or search with hydra/sweeper=optuna.",
                code="empty_sweep",
            )
        job_count *= len(overrides)
    return job_count


def _find_max_ensemble_size(overrides: Iterable[str]) -> int:
    values = [override.removeprefix("ensemble.size=") for override in overrides]
    sizes = [int(value) for value in values if value.isdecimal()]
    return max(sizes, default=0)


def _sample_jobs(axes: SweepAxes) -> Iterator[list[str]]:
    """Return the overrides of the jobs of a grid that need validation. Intervals are omitted."""
    sampled_axes = []
    for overrides in axes.values():
        overrides_by_pattern = {_mask_number(override): override for override in overrides}
        if overrides_by_pattern:
            sampled_axes.append(list(overrides_by_pattern.values()))
    return _skip_similar_jobs(product(*sampled_axes))


def _skip_similar_jobs(jobs: Iterable[Sequence[str]]) -> Iterator[list[str]]:
    """Yield the overrides of the first of the `jobs`, and of each job with a value that no earlier one had."""
    seen_patterns: set[str] = set()
    for index, job_overrides in enumerate(jobs):
        patterns = {_mask_number(override) for override in job_overrides}
        if index == 0 or not patterns <= seen_patterns:
            seen_patterns |= patterns
            yield list(job_overrides)


def _mask_number(override: str) -> str:
    """Return a text that is equal for all integer values of the key of `override`, and one for all decimals."""
    return re.sub(r"=\d+(\.?)\d*$", r"=0\1", override)


def _compose_job(config: DictConfig, job_overrides: list[str]) -> DictConfig:
    job_config = get_config_loader().load_sweep_config(config, job_overrides)
    job_config.hydra.job.id = "0"
    job_config.hydra.job.num = 0
    HydraConfig.instance().set_config(job_config)  # as a launcher does, so that ${hydra:…} resolves
    # Resolving raises for a ${x} in a column name, which would fail every job.
    OmegaConf.to_container(job_config.data, resolve=True)
    return job_config


def _check_output_directories(
    output_directory: Path, job_count: int, input_paths: set[Path]
) -> None:
    """Raise `UserError` if the sweep or one of its jobs would overwrite a user's files."""
    check_sweep_directory(output_directory, input_paths)
    index_limit = job_count if job_count else math.inf
    for path in output_directory.glob("[0-9]*"):
        if path.name.isdecimal() and int(path.name) < index_limit:
            check_run_directory(path, input_paths)


def _check_optuna_config(sweeper_config: DictConfig, cli_overrides: list[str]) -> None:
    """Raise `UserError` if Optuna is missing, or if it would reject `sweeper_config` or the search space."""
    require_extra("optuna", "hydra/sweeper=optuna", "optuna")
    for key in ("n_trials", "n_jobs"):
        value = sweeper_config[key]
        if not isinstance(value, int) or value < 1:
            raise UserError(
                f"hydra.sweeper.{key}={value} is not valid. Expected an integer above 0.",
                code="invalid_value",
            )
    for override in _parse_sweep_overrides(sweeper_config, cli_overrides).values():
        if not override.is_sweep_override():
            continue
        if sweeper_config.sampler.get("_partial_"):
            list_values(override)  # the grid sampler needs discrete values
        try:
            build_distribution(override)
        except (ValueError, IndexError) as error:
            raise UserError(
                f"{override.input_line} is not a valid search space ({error}). Correct its bounds.",
                code="invalid_value",
            ) from error


def _check_search(job_config: DictConfig, job_overrides: list[str], axes: SweepAxes) -> None:
    """Raise `UserError` if every trial of a search would fail, or if it would optimize in the wrong direction."""
    _check_interval_keys(job_config, axes)
    task_keys = [str(key) for key in job_config if key != "hydra"]
    task_config = OmegaConf.masked_copy(job_config, task_keys)
    config = build_experiment_config(task_config, job_overrides, job_config.hydra.runtime.cwd)
    check_objective(config)
    if config.data.validation_size == 0 and not config.data.validation:
        raise UserError(
            f"A search by objective={config.objective} needs validation rows. Add data.validation_size=0.1.",
            code="missing_validation_rows",
        )
    direction = job_config.hydra.sweeper.get("direction")
    # Other sweeper plugins declare the direction as an enum.
    direction_name = getattr(direction, "name", direction)
    expected_direction = "maximize" if is_higher_better(config.objective) else "minimize"
    if direction is not None and direction_name != expected_direction:
        raise UserError(
            f"A search by objective={config.objective} needs hydra.sweeper.direction={expected_direction}.",
            code="invalid_search_direction",
        )


def _check_interval_keys(job_config: DictConfig, axes: SweepAxes) -> None:
    """Raise `UserError` for an interval of an unknown key. The sampled jobs omit intervals."""
    open_prefixes = tuple(f"{section}." for section in OPEN_SECTIONS)
    for axis_key, overrides in axes.items():
        key = axis_key.lstrip("+")
        if overrides or key.startswith(open_prefixes):
            continue
        if OmegaConf.select(job_config, key, default=ABSENT) is ABSENT:
            raise make_unknown_key_error(key)
