"""The interface of an experiment tracker, and the scalars that every tracker logs."""

import math
from typing import Protocol

import pandas as pd

from end2_lightning.artifacts.run_directory import (
    CURVES_FILE,
    KEY_COLUMNS,
    MEMBER,
    ROLES,
    RunDirectory,
    get_model_roles,
)
from end2_lightning.training.epoch_records import CurveWriter, EpochRecord


class Tracker(CurveWriter, Protocol):
    """An experiment tracker. `write` is called after each epoch, and the other methods after the run has finished."""

    def write_cached(self, record: EpochRecord) -> None:
        """Log the `record` of one epoch of models that were loaded from the cache."""

    def finish(self, run: RunDirectory) -> None:
        """Log the results of `run`."""


def average_epoch_values(record: EpochRecord, model_index: int | None = None) -> dict[str, float]:
    """Average the curves of one epoch.

    Args:
        record: The epoch's values for each model.
        model_index: The model whose splits are averaged, or None to average all the models.

    Returns:
        The mean of each curve, by name. NaN values are ignored, and a curve without other values is omitted.
    """
    means = {}
    for name, values in record.values.items():
        selected_values = []
        for index, value in zip(record.model_indices, values, strict=True):
            if model_index in (None, index) and not math.isnan(value):
                selected_values.append(value)
        if selected_values:
            means[name] = sum(selected_values) / len(selected_values)
    return means


def compute_curve_scalars(record: EpochRecord, model_index: int | None = None) -> dict[str, float]:
    """Return `average_epoch_values(record, model_index)` with keys of the form `curve/<role>_<curve>`."""
    means = average_epoch_values(record, model_index)
    return {_get_curve_key(record.role, name): mean for name, mean in means.items()}


def list_curve_keys(run: RunDirectory) -> list[str]:
    """Return the keys that `compute_curve_scalars` gives the curves of the finished `run`."""
    if not (run.path / CURVES_FILE).exists():
        return []
    keys = []
    for role, curves in split_by_role(run.curves).items():
        values = curves.drop(columns=["epoch", "method", "repeat"])
        measured_values = values.dropna(axis="columns", how="all")
        keys += [_get_curve_key(role, name) for name in measured_values]
    return keys


def compute_final_metrics(run: RunDirectory) -> dict[str, float]:
    """Return the mean of each metric of `run` as `<role>/<column>`. `<role>/diverged` is a count of models."""
    metrics: dict[str, float] = {}
    for role, results in split_by_role(run.results).items():
        prefix = _get_role_prefix(role)
        metric_columns = results.drop(columns=list(KEY_COLUMNS))
        for name, mean in metric_columns.mean().dropna().items():
            metrics[f"{prefix}/{name}"] = mean
        metrics[f"{prefix}/diverged"] = int(results["diverged"].sum())
    return metrics


def split_by_role(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the rows of `table` for each role that it contains, in the order of `ROLES`."""
    roles = get_model_roles(table)
    tables = {}
    for role in ROLES:
        has_role = roles == role
        if has_role.any():
            tables[role] = table[has_role]
    return tables


def _get_curve_key(role: str, curve_name: str) -> str:
    return f"curve/{_get_role_prefix(role)}_{curve_name}"


def _get_role_prefix(role: str) -> str:
    return "individual" if role == MEMBER else role
