"""Update the metric tables of a run for another calibration, and for other misclassification costs."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from end2_lightning.artifacts.predictions import read_predictions
from end2_lightning.artifacts.run_directory import (
    CONTROL,
    DEPLOYMENT_COLUMNS,
    ENSEMBLE,
    FOLDS_FILE,
    MEMBER,
    MODEL_KEY_COLUMNS,
    RESULTS_FILE,
    SHIFT_FILE,
    STUDENT,
    RunDirectory,
    get_model_roles,
    read_table,
    select_saved_model_rows,
    write_table,
)
from end2_lightning.experiment.held_out_outputs import HeldOutRecord
from end2_lightning.metrics.schema import MetricGroup
from end2_lightning.metrics.scorer import ModelScorer
from end2_lightning.metrics.specs import find_metric_spec
from end2_lightning.tasks.base import Task


def write_recalibrated_metrics(
    directory: Path,
    source: RunDirectory,
    task: Task,
    held_out: HeldOutRecord,
    deployment_metrics: Mapping[str, float],
) -> None:
    """Write results.csv, folds.csv and any shift.csv.

    With other costs, the metrics that depend on them are recomputed for the models in predictions.npz. For further
    members, repeats and splits, and for corrupted inputs, they are left empty.

    Args:
        directory: The staging directory.
        source: The run whose tables are updated.
        task: Its task, with the new costs.
        held_out: Supplies the labels.
        deployment_metrics: The saved model's values of `DEPLOYMENT_COLUMNS`.
    """
    tables = {RESULTS_FILE: source.results.copy(), FOLDS_FILE: source.folds.copy()}
    if (source.path / SHIFT_FILE).is_file():
        tables[SHIFT_FILE] = read_table(source.path / SHIFT_FILE)

    results = tables[RESULTS_FILE]
    saved_index = select_saved_model_rows(results, source.record.student).index[0]
    for name in DEPLOYMENT_COLUMNS:
        results.loc[saved_index, name] = deployment_metrics.get(name, np.nan)

    if task.miss_costs != source.record.task.miss_costs:
        for table in tables.values():
            table.loc[:, _list_cost_dependent_columns(table)] = np.nan
        if held_out.outputs.status.has_labels:
            _rescore_models(results, tables[FOLDS_FILE], source, task, held_out)
    for name, table in tables.items():
        write_table(directory / name, table)


def _list_cost_dependent_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns of `table` that depend on the predicted class or on the positive class."""
    columns = []
    for name in table.columns:
        spec = find_metric_spec(name)
        if spec is not None and spec.group == MetricGroup.PER_CLASS:
            columns.append(name)
    return columns


def _rescore_models(
    results: pd.DataFrame,
    folds: pd.DataFrame,
    source: RunDirectory,
    task: Task,
    held_out: HeldOutRecord,
) -> None:
    """Fill the cost-dependent columns of `results` and `folds` in place, for each model with stored predictions."""
    rows_by_split = {"test": held_out.scored_test_rows, "val": held_out.scored_validation_rows}
    weights = {
        name: rows.weights for name, rows in rows_by_split.items() if rows.weights is not None
    }
    scorer = ModelScorer(
        task,
        labels={name: rows.labels for name, rows in rows_by_split.items()},
        bin_count=source.config.evaluation.ece_bin_count,
        constraints=held_out.scored_test_rows.constraints,
        weights=weights,
    )
    result_columns = _list_cost_dependent_columns(results)
    fold_columns = _list_cost_dependent_columns(folds)
    result_keys = results[list(MODEL_KEY_COLUMNS)].fillna(-1)
    fold_keys = folds[list(MODEL_KEY_COLUMNS)].fillna(-1)
    predictions = read_predictions(source.path)

    for model_name, row_index in _find_stored_models(results, source, held_out).items():
        model_predictions = predictions.by_model[model_name]
        if not model_predictions:
            continue
        metrics = scorer.compute_metrics(model_predictions)
        for name in result_columns:
            if name in metrics:
                results.loc[row_index, name] = metrics[name]

        is_model = (fold_keys == result_keys.loc[row_index]).all(axis="columns")
        if is_model.any():
            jackknife_metrics = pd.DataFrame(scorer.compute_jackknife_metrics(model_predictions))
            folds.loc[is_model, fold_columns] = jackknife_metrics.reindex(
                columns=fold_columns
            ).to_numpy()


def _find_stored_models(
    results: pd.DataFrame, source: RunDirectory, held_out: HeldOutRecord
) -> dict[str, int]:
    """Return the index in `results` of each model that predictions.npz may hold, by its name there."""
    roles = get_model_roles(results)
    is_finite_member = (roles == MEMBER) & (results["diverged"] == 0)
    masks = {
        "ensemble": roles == ENSEMBLE,
        "member": is_finite_member,
        "rival": is_finite_member & (results["member"] == held_out.baseline_member_index),
    }
    for role, record in ((STUDENT, source.record.student), (CONTROL, source.record.control)):
        if record is not None:
            masks[role] = (roles == role) & (results["repeat"] == record.saved_repeat)
    # The first match belongs to the first split, which is the one with stored predictions.
    return {name: int(mask.argmax()) for name, mask in masks.items() if mask.any()}
