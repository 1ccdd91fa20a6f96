"""Search hyperparameters with Optuna's ask-and-tell interface. Optuna is optional, so it is imported on use."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from end2_lightning.artifacts.job_records import HYDRA_SWEEP_FILE, SEARCH_RESULT_FILE
from end2_lightning.utils.errors import UserError

if TYPE_CHECKING:
    from optuna import Study
    from optuna.distributions import BaseDistribution


class OptunaSweeper(Sweeper):
    """The sweeper of `hydra/sweeper=optuna`.

    Args:
        sampler: An Optuna sampler, or a partial `GridSampler` that lacks its search space.
        direction: `minimize` or `maximize`.
        n_trials: The number of trials. A grid search ends earlier if it has fewer points.
        n_jobs: The number of trials that are drawn and launched together.
        storage: The URL of Optuna's database, or None to keep the study in memory.
        study_name: The name of the study in `storage`.
        params: Overrides by key, which those of the command line replace.
    """

    config: DictConfig

    def __init__(
        self,
        sampler: Any,
        direction: Literal["minimize", "maximize"],
        n_trials: int,
        n_jobs: int,
        storage: str | None,
        study_name: str | None,
        params: Mapping[str, str] | None,
    ) -> None:
        self.sampler = sampler
        self.direction = direction
        self.trial_count = n_trials
        self.batch_size = n_jobs
        self.storage = storage
        self.study_name = study_name
        self.params = {} if params is None else params

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.config = config
        self.parser = OverridesParser.create(hydra_context.config_loader)
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context, task_function, config
        )

    def sweep(self, arguments: list[str]) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        output_directory = Path(self.config.hydra.sweep.dir)
        OmegaConf.save(self.config, output_directory / HYDRA_SWEEP_FILE)

        overrides = parse_overrides(self.parser, self.params, arguments)
        swept_overrides = {}
        fixed_overrides = []
        for key, override in overrides.items():
            if override.is_sweep_override():
                swept_overrides[key] = override
            else:
                fixed_overrides.append(f"{key}={override.get_value_element_as_str()}")
        distributions = {
            key: build_distribution(override) for key, override in swept_overrides.items()
        }

        sampler = self.sampler
        trial_count = self.trial_count
        if isinstance(sampler, partial):
            grid = {key: list_values(override) for key, override in swept_overrides.items()}
            sampler = sampler(grid)
            grid_size = math.prod(len(values) for values in grid.values())
            trial_count = min(trial_count, grid_size)
        study = optuna.create_study(
            study_name=self.study_name,
            storage=self.storage,
            sampler=sampler,
            direction=self.direction,
            load_if_exists=True,
        )
        for first_index in range(0, trial_count, self.batch_size):
            job_indices = range(first_index, min(first_index + self.batch_size, trial_count))
            self._run_trials(study, distributions, fixed_overrides, job_indices)

        result = {
            "name": "optuna",
            "best_params": study.best_params,
            "best_value": study.best_value,
        }
        OmegaConf.save(OmegaConf.create(result), output_directory / SEARCH_RESULT_FILE)

    def _run_trials(
        self,
        study: Study,
        distributions: dict[str, BaseDistribution],
        fixed_overrides: list[str],
        job_indices: range,
    ) -> None:
        """Draw one trial for each of `job_indices`, launch them together, and report their objectives to `study`."""
        assert self.launcher
        trials = [study.ask(distributions) for _ in job_indices]
        job_overrides = []
        for trial in trials:
            sampled_overrides = [f"{key}={value}" for key, value in trial.params.items()]
            job_overrides.append(sampled_overrides + fixed_overrides)
        results = self.launcher.launch(job_overrides, initial_job_idx=job_indices.start)
        for trial, result in zip(trials, results, strict=True):
            objective = result.return_value
            try:
                study.tell(trial, objective)
            except RuntimeError:
                # At its last point a GridSampler calls `study.stop`, which raises outside `study.optimize`.
                if not isinstance(self.sampler, partial):
                    raise


def parse_overrides(
    parser: OverridesParser, params: Mapping[str, str], arguments: list[str]
) -> dict[str, Override]:
    """Return the overrides of a sweep by key. One in `arguments` replaces that of the same key in `params`."""
    config_arguments = [f"{key}={values}" for key, values in params.items()]
    overrides = parser.parse_overrides(config_arguments + arguments)
    return {override.get_key_element(): override for override in overrides}


def list_values(override: Override) -> list[Any]:
    """Return the numbers of a `range`, or the values of a list with non-numbers as their text in `override`."""
    if override.is_interval_sweep():
        raise UserError(
            f"{override.input_line} is an interval, and hydra/sweeper/sampler=grid needs discrete values. "
            "List them as a,b,c, or use hydra/sweeper/sampler=tpe.",
            code="invalid_value",
        )
    if override.is_range_sweep():
        return sorted(cast(list[float], list(override.sweep_iterator())))
    values = []
    for value, text in zip(
        override.sweep_iterator(), override.sweep_string_iterator(), strict=True
    ):
        is_number = isinstance(value, int | float)
        values.append(value if is_number else text)
    return values


def build_distribution(override: Override) -> BaseDistribution:
    """Convert the `interval`, the `range` or the list in `override` to an Optuna distribution of the same values."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    sweep: Any = override.value()
    if isinstance(sweep, IntervalSweep):
        is_log_scale = "log" in sweep.tags
        if isinstance(sweep.start, int) and isinstance(sweep.end, int):
            return IntDistribution(sweep.start, sweep.end, log=is_log_scale)
        return FloatDistribution(cast(float, sweep.start), cast(float, sweep.end), log=is_log_scale)
    values = list_values(override)
    if not override.is_range_sweep():
        return CategoricalDistribution(values)
    if isinstance(values[0], int):
        return IntDistribution(values[0], values[-1], step=abs(sweep.step))
    return FloatDistribution(values[0], values[-1], step=abs(sweep.step))
