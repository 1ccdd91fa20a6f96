"""Group result rows into experiment arms, and compare arms with 95% confidence intervals."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from end2_lightning.artifacts.run_directory import CONTROL, MEMBER, STUDENT, get_model_roles
from end2_lightning.metrics.confidence_intervals import (
    SEEDS,
    SPLITS,
    TEACHERS,
    TEST_ROWS,
    Estimate,
    compute_standard_error,
    compute_t_margin,
)


@dataclass(frozen=True, eq=False)
class Arm:
    """The results of one method at one point of a sweep: a student's repeats, or a teacher's members.

    Attributes:
        method: The method's name.
        axis_values: The value of each swept column that applies to the arm.
        results: The arm's rows of results.csv, one per model.
        folds: The arm's rows of folds.csv. Each has the metrics with one jackknife fold of the test set omitted.
        family: The method family of a student, such as `end2`.
        teacher_ids: The IDs of the arm's ensembles.
        student_method: For a control, its student's method, if the sweep's methods have different controls.
        display_names: The user's names for methods and variants, from `report.names`.
    """

    method: str
    axis_values: Mapping[str, Any]
    results: pd.DataFrame
    folds: pd.DataFrame
    family: str | None = None
    teacher_ids: frozenset[str] = frozenset()
    student_method: str = ""
    display_names: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def role(self) -> str:
        """One of `run_directory.ROLES`."""
        roles = get_model_roles(self.results)
        return str(roles.iloc[0])

    @property
    def is_student(self) -> bool:
        return self.role == STUDENT

    @property
    def has_repeats(self) -> bool:
        """Whether the arm's models are repeats with different seeds, as students and controls are."""
        return self.role in (STUDENT, CONTROL)

    @cached_property
    def name(self) -> str:
        """The arm's name in tables, without its axis values."""
        if self.role == MEMBER:
            return "individual (members)"
        if self.student_method:
            return f"{self.method} of {self.student_method}"
        return self.method

    def drop_diverged(self) -> Arm:
        """Return a copy of the arm without its diverged models."""
        is_converged = self.results["diverged"] == 0
        results = self.results[is_converged]
        folds = self.folds
        if self.has_repeats:
            is_converged_fold = folds["repeat"].isin(results["repeat"])
            folds = folds[is_converged_fold]
        return replace(self, results=results, folds=folds)

    def get_first_value(self, column: str) -> Any:
        """Return `column` of the first model. Use it for columns that are constant in the arm."""
        return self.results[column].iloc[0]

    def get_mean(self, metric: str) -> float:
        """Return the mean of `metric` over the arm's models, or NaN if it was not measured."""
        return self._column_means[metric]

    def compute_samples(self, metric: str, variance_source: str) -> dict[Hashable, float]:
        """Return independent samples of a metric.

        Args:
            metric: A column of `results`.
            variance_source: What varies between samples: `SPLITS`, `TEACHERS`, `SEEDS` or `TEST_ROWS`.

        Returns:
            The samples by key. Those of two arms are paired if their keys are equal.
        """
        if variance_source == TEST_ROWS:
            return self._compute_pseudo_values(metric)
        sample_keys = self._sample_keys[variance_source]
        return _average_by_key(sample_keys, self.results[metric])

    def _compute_pseudo_values(self, metric: str) -> dict[Hashable, float]:
        """Return the jackknife's pseudo-values by fold, centered on the arm's mean of `metric`."""
        fold_values = _average_by_key(self.folds["fold"], self.folds[metric])
        fold_count = len(fold_values)
        fold_mean = sum(fold_values.values()) / max(1, fold_count)
        pseudo_values = {}
        for fold, value in fold_values.items():
            deviation = (fold_count - 1) * (fold_mean - value)
            pseudo_values[fold] = self.get_mean(metric) + deviation
        return pseudo_values

    @cached_property
    def _column_means(self) -> dict[str, float]:
        return self.results.mean(numeric_only=True).to_dict()

    @cached_property
    def _sample_keys(self) -> dict[str, list[Hashable]]:
        """For each variance source, the key of the sample to which each model belongs."""
        if self.has_repeats:
            model_indices = self.results["repeat"].fillna(0)
            seeds = self.results.get("seed", model_indices)
        else:
            model_indices = self.results["member"].fillna(0)
            seeds = model_indices
        return {
            SPLITS: list(self.results["split"].fillna(0)),
            TEACHERS: list(self.results["ensemble_seed"]),
            SEEDS: list(zip(seeds, model_indices, strict=True)),
        }


def compute_paired_samples(
    arm: Arm, other: Arm | None, metric: str, variance_source: str
) -> list[float]:
    """Return independent samples of the difference between two arms.

    Args:
        arm: The minuend.
        other: The subtrahend, or None for samples of `arm` itself.
        metric: A column of the results.
        variance_source: What varies between samples. With `SEEDS`, a teacher and the mean of its members are fixed.

    Returns:
        One difference for each sample key that both arms have.
    """
    samples = arm.compute_samples(metric, variance_source)
    if other is None:
        return list(samples.values())

    if variance_source == SEEDS and not other.has_repeats:
        other_samples = dict.fromkeys(samples, other.get_mean(metric))
    else:
        other_samples = other.compute_samples(metric, variance_source)
    paired_keys = [key for key in samples if key in other_samples]
    return [samples[key] - other_samples[key] for key in paired_keys]


def compute_mean_difference(arm: Arm, other: Arm | None, metric: str) -> float:
    """Return the mean `metric` of `arm`, minus that of `other` unless it is None."""
    if other is None:
        return arm.get_mean(metric)
    return arm.get_mean(metric) - other.get_mean(metric)


def estimate_difference(arm: Arm, other: Arm | None, metric: str) -> Estimate:
    """Estimate `metric` of `arm` minus that of `other`, with a paired 95% t interval.

    The interval is over the first of splits, teachers, seeds and test rows that has two or more samples.
    """
    mean = compute_mean_difference(arm, other, metric)
    if math.isnan(mean):
        return Estimate(mean)
    for variance_source in (SPLITS, TEACHERS, SEEDS, TEST_ROWS):
        samples = compute_paired_samples(arm, other, metric, variance_source)
        if len(samples) > 1:
            sample_mean = float(np.mean(samples))
            return Estimate(sample_mean, compute_t_margin(samples), variance_source)
    return Estimate(mean)


def estimate_mean(arm: Arm, metric: str) -> Estimate:
    """Estimate `metric` of `arm`. Over multiple splits the margin is one standard error, as in the literature."""
    estimate = estimate_difference(arm, None, metric)
    if estimate.variance_source != SPLITS:
        return estimate
    samples = compute_paired_samples(arm, None, metric, SPLITS)
    standard_error = compute_standard_error(samples)
    return Estimate(estimate.mean, standard_error, "splits: one standard error")


def estimate_ratio(arm: Arm, teacher: Arm, metric: str) -> Estimate:
    """Estimate `metric` of `arm` divided by that of `teacher`, by scaling the interval of their difference."""
    denominator = teacher.get_mean(metric)
    if denominator == 0:
        denominator = math.nan
    if arm is teacher:
        return Estimate(denominator / denominator)  # 1, or NaN if the ratio is undefined
    difference = estimate_difference(arm, teacher, metric)
    relative_difference = difference.scale_by(1 / denominator)
    return replace(relative_difference, mean=1 + relative_difference.mean)


def _average_by_key(keys: Iterable[Hashable], values: pd.Series) -> dict[Hashable, float]:
    """Return the mean of the `values` of each key, ignoring NaN."""
    groups: dict[Hashable, list[float]] = {}
    for key, value in zip(keys, values.tolist(), strict=True):
        if not math.isnan(value):
            groups.setdefault(key, []).append(value)
    return {key: sum(group) / len(group) for key, group in groups.items()}
