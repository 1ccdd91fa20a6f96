"""The objective: the validation metric that a job returns to its sweeper."""

import math

from end2_lightning.artifacts.job_records import JobRecord
from end2_lightning.artifacts.run_directory import METRIC_COLUMNS, RESULT_COLUMNS, RunDirectory
from end2_lightning.config import ExperimentConfig
from end2_lightning.metrics.schema import ALL_TASKS
from end2_lightning.metrics.specs import find_metric_spec, is_higher_better
from end2_lightning.utils.errors import UserError, find_closest_match

OBJECTIVES = [f"val_{name}" for name in METRIC_COLUMNS]


def check_objective(config: ExperimentConfig) -> None:
    """Raise `UserError` unless `config.objective` is a validation metric of the task."""
    objective = config.objective
    if objective not in OBJECTIVES:
        problem = "is not a result column"
        if objective in RESULT_COLUMNS:
            problem = "is not measured on validation rows"
        suggestion = find_closest_match(f"val_{objective.removeprefix('val_')}", OBJECTIVES)
        raise UserError(
            f"objective={objective} {problem}. Did you mean objective={suggestion}?",
            code="invalid_objective",
        )

    spec = find_metric_spec(objective)
    assert spec is not None
    task_names = [task_name for task_name in ALL_TASKS if spec.supports_task(task_name)]
    if config.data.task not in task_names:
        raise UserError(
            f"objective={objective} is measured only for {' and '.join(task_names)}. Use objective=val_nll.",
            code="invalid_objective",
        )


def compute_objective(config: ExperimentConfig, run: RunDirectory) -> float | None:
    """Return the mean `config.objective` of the students of `run`, or that of the ensemble if there are none.

    The result is None if a model diverged, or if the metric was not measured.
    """
    results = run.results
    if config.model._target_:
        is_selected = (results["method"] == config.model.name) & results["repeat"].notna()
    else:
        is_selected = results["method"] == "ensemble"
    selected_results = results[is_selected]
    if selected_results["diverged"].any():
        return None
    value = float(selected_results[config.objective].mean(skipna=False))
    return value if math.isfinite(value) else None


def get_sweeper_value(record: JobRecord, objective: str) -> float:
    """Return `record.objective`, or the worst value of the metric `objective`. Optuna rejects NaN, but not infinity."""
    if record.objective is not None:
        return record.objective
    return -math.inf if is_higher_better(objective) else math.inf
