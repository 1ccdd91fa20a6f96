"""A sweep over the union of multiple grids, for a study that varies one key at a time."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from end2_lightning.artifacts.job_records import HYDRA_SWEEP_FILE
from end2_lightning.hydra_app.hydra_compat import get_config_loader
from end2_lightning.hydra_app.job import MAX_ENSEMBLE_SIZE_KEY
from end2_lightning.hydra_app.overrides import STUDENT_GROUPS
from end2_lightning.utils.errors import UserError

SIZE_KEY = "ensemble.size"
REPEATS_KEY = "repeats"

#: The value of each key in one job, as text in Hydra's override grammar.
type JobValues = dict[str, str]


@dataclass
class Grid:
    """The Cartesian product of some overrides.

    Attributes:
        values: The values of each key, as text in Hydra's override grammar.
        swept_keys: The keys that were written as a sweep: `a,b`, or `choice(a)` for a single value.
    """

    values: dict[str, list[str]] = field(default_factory=dict)
    swept_keys: set[str] = field(default_factory=set)


class MultiGridSweeper(Sweeper):
    """Launches the jobs of `list_multi_grid_jobs`, in batches of `max_batch_size` if that is set."""

    config: DictConfig

    def __init__(self, **options: object) -> None:
        """Ignore the `options`, which Hydra passes. `sweep` reads them from the sweep's config."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.config = config
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context, task_function, config
        )

    def sweep(self, arguments: list[str]) -> None:
        assert self.launcher
        OmegaConf.save(self.config, Path(self.config.hydra.sweep.dir) / HYDRA_SWEEP_FILE)
        jobs = list_multi_grid_jobs(self.config.hydra.sweeper, arguments)
        batch_size = self.config.hydra.sweeper.max_batch_size
        if batch_size is None:
            batch_size = len(jobs)
        for start in range(0, len(jobs), batch_size):
            for result in self.launcher.launch(jobs[start : start + batch_size], start):
                _ = result.return_value  # raises the job's exception, if any


def list_multi_grid_jobs(sweeper_config: DictConfig, cli_overrides: list[str]) -> list[list[str]]:
    """Return the overrides of each distinct job of a multi-grid sweep.

    Args:
        sweeper_config: `grids` has the values of each grid by key, and `params` those that all grids inherit. A grid or
            a value that is null is omitted.
        cli_overrides: A single value applies to all grids. Multiple values apply to the grids that sweep their key, or
            to all if none does. `_apply_cli_sizes` describes the exception, `ensemble.size`.

    Returns:
        The jobs in the order of the grids. Jobs that differ only in `repeats` are merged, and keep the larger count.
    """
    shared_values = {} if sweeper_config.params is None else dict(sweeper_config.params)
    cli_values = _parse_grid(cli_overrides).values
    cli_sizes = _parse_sizes(cli_values.pop(SIZE_KEY, []))
    if cli_sizes:
        shared_values[SIZE_KEY] = max(cli_sizes)

    grids = []
    for grid_values in sweeper_config.grids.values():
        if grid_values is not None:
            grids.append(_parse_grid(_format_overrides(shared_values | dict(grid_values))))
    if not grids:
        raise UserError("Each of hydra.sweeper.grids is null. Keep one.", code="empty_sweep")
    if cli_sizes:
        grids = _apply_cli_sizes(grids, cli_sizes)
    for key, values in cli_values.items():
        target_grids = [grid for grid in grids if key in grid.swept_keys]
        if len(values) == 1 or not target_grids:
            target_grids = grids
        for grid in target_grids:
            grid.values[key] = values

    jobs: list[JobValues] = []
    for grid in grids:
        for job_values in product(*grid.values.values()):
            jobs.append(dict(zip(grid.values, job_values, strict=True)))
    return _format_jobs(_merge_duplicate_jobs(jobs))


def _format_overrides(values: Mapping[str, object]) -> list[str]:
    return [f"{key}={value}" for key, value in values.items() if value is not None]


def _parse_grid(overrides: list[str]) -> Grid:
    grid = Grid()
    parser = OverridesParser.create(get_config_loader())
    for override in parser.parse_overrides(overrides):
        key = override.get_key_element()
        if override.is_interval_sweep():
            raise UserError(f"{key} lists no values. List them as a,b,c.", code="empty_sweep")
        if override.is_sweep_override():
            grid.values[key] = list(override.sweep_string_iterator())
            grid.swept_keys.add(key)
        else:
            grid.values[key] = [override.get_value_element_as_str()]
    return grid


def _parse_count(key: str, text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise UserError(
            f"{key}={text} is not valid. Expected an integer above 0.", code="invalid_value"
        )
    return int(text)


def _parse_sizes(texts: list[str]) -> list[int]:
    return [_parse_count(SIZE_KEY, text) for text in texts]


def _apply_cli_sizes(grids: list[Grid], cli_sizes: list[int]) -> list[Grid]:
    """Limit the ensemble sizes of `grids` to the largest of `cli_sizes`, and return the grids that remain.

    Multiple `cli_sizes` also replace those of the grid with the most sizes. Another grid that sweeps the size remains
    only if all its sizes are among them.
    """
    longest_grid = max(grids, key=lambda grid: len(grid.values.get(SIZE_KEY, [])))
    remaining_grids = []
    for grid in grids:
        sizes = _parse_sizes(grid.values[SIZE_KEY])
        if len(cli_sizes) > 1 and grid is longest_grid:
            sizes = cli_sizes
        elif len(cli_sizes) > 1 and len(sizes) > 1 and not set(sizes) <= set(cli_sizes):
            continue
        grid.values[SIZE_KEY] = [str(min(size, max(cli_sizes))) for size in sizes]
        remaining_grids.append(grid)
    return remaining_grids


def _merge_duplicate_jobs(jobs: list[JobValues]) -> list[JobValues]:
    jobs_by_identity: dict[Hashable, JobValues] = {}
    for job in jobs:
        identity = _identify_values(job, ignored_groups=[REPEATS_KEY])
        first_job = jobs_by_identity.setdefault(identity, job)
        repeat_count = _parse_count(REPEATS_KEY, job.get(REPEATS_KEY, "1"))
        if repeat_count > int(first_job.get(REPEATS_KEY, "1")):
            first_job[REPEATS_KEY] = str(repeat_count)
    return list(jobs_by_identity.values())


def _format_jobs(jobs: list[JobValues]) -> list[list[str]]:
    """Return the overrides of `jobs`, each with the largest ensemble size among the jobs that share its members.

    A job fills its last batch of members up to that size, so the sweep's largest would train members that no job uses.
    """
    member_ids = [_identify_values(job, [SIZE_KEY, *STUDENT_GROUPS]) for job in jobs]
    max_sizes: dict[Hashable, int] = {}
    for job, member_id in zip(jobs, member_ids, strict=True):
        size = _parse_count(SIZE_KEY, job.get(SIZE_KEY, "1"))
        max_sizes[member_id] = max(size, max_sizes.get(member_id, 0))

    job_overrides = []
    for job, member_id in zip(jobs, member_ids, strict=True):
        size_override = f"+hydra.sweeper.{MAX_ENSEMBLE_SIZE_KEY}={max_sizes[member_id]}"
        job_overrides.append([*_format_overrides(job), size_override])
    return job_overrides


def _identify_values(job: JobValues, ignored_groups: Collection[str]) -> Hashable:
    """Return a key that is equal for jobs that differ only in `ignored_groups`, or by `3` against `3.0`."""
    values = {}
    for key, text in job.items():
        group = key.lstrip("+").partition(".")[0]
        if key not in ignored_groups and group not in ignored_groups:
            values[key] = text.removesuffix(".0")
    return frozenset(values.items())
