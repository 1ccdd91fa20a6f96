"""Transfer cross-validation results from the folds' models to the saved model, and verify that they apply to it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from end2_lightning.data.dataset import Labelled
from end2_lightning.deployment.row_scores import list_class_entries
from end2_lightning.deployment.selective_prediction import KNOWLEDGE_SCORE, compute_risk_scores
from end2_lightning.deployment.task_outputs import OutputColumns
from end2_lightning.tasks.base import Task

QUANTILE_LEVELS = np.linspace(0.005, 0.995, 100)
#: A class's predicted count differs if it is off by this factor, at this significance level over all classes.
MAX_COUNT_RATIO = 2
SIGNIFICANCE_LEVEL = 0.01
#: The incomplete beta function requires positive parameters.
MIN_BETA_PARAMETER = 1e-9


@dataclass(frozen=True)
class RiskMap:
    """An increasing function from one model's risk score to another's: it adds `offsets` [Q] at the `knots` [Q]."""

    knots: np.ndarray
    offsets: np.ndarray

    def __call__(self, risk: Tensor) -> Tensor:
        return risk + torch.from_numpy(np.interp(risk.numpy(), self.knots, self.offsets))


def fit_risk_map(source_risk: Tensor, target_risk: Tensor) -> RiskMap:
    """Match the quantiles of `source_risk` [N] to those of `target_risk` [N], which scores the same rows."""
    is_finite = source_risk.isfinite() & target_risk.isfinite()
    if not is_finite.any():
        return RiskMap(np.zeros(1), np.zeros(1))
    knots = np.quantile(source_risk[is_finite].numpy(), QUANTILE_LEVELS)
    targets = np.quantile(target_risk[is_finite].numpy(), QUANTILE_LEVELS)
    # Tied scores map to their middle rank.
    offsets = pd.Series(targets - knots).groupby(knots).median()
    return RiskMap(offsets.index.to_numpy(), offsets.to_numpy())


def fit_risk_maps(
    task: Task, fold_outputs: OutputColumns, saved_outputs: OutputColumns
) -> dict[str, RiskMap]:
    """Return a map for each risk score, from the scale of `fold_outputs` to that of `saved_outputs`.

    The saved model trains on more rows and for more steps, so one threshold would accept different fractions of the
    rows under the two. The outputs are for rows that both were trained on, so neither has an advantage. Knowledge
    uncertainty gets no map: a fold's teacher has too few members to rank rows as the saved model's does.
    """
    fold_risks = compute_risk_scores(task, fold_outputs)
    saved_risks = compute_risk_scores(task, saved_outputs)
    return {
        name: fit_risk_map(risk, saved_risks[name])
        for name, risk in fold_risks.items()
        if name != KNOWLEDGE_SCORE
    }


@dataclass(frozen=True)
class ClassCounts:
    """The frequencies of K classes in a set of rows.

    Attributes:
        labeled: The number [K] of rows with each class as their label.
        predicted: The number [K] of rows with each class as their prediction.
        row_count: The number of rows.
        group_count: The number of independent groups among them.
    """

    labeled: np.ndarray
    predicted: np.ndarray
    row_count: int
    group_count: int


def count_classes(task: Task, dataset: Labelled, predictions: Tensor) -> ClassCounts:
    """Count the classes among the labels of `dataset` and among the `task`'s `predictions`, [N] or [N, L]."""
    class_count = len(task.classes)
    labeled = list_class_entries(task, dataset.labels).count_rows(class_count)
    predicted = list_class_entries(task, predictions).count_rows(class_count)
    group_count = len(dataset)
    if dataset.constraints is not None:
        group_count = len(dataset.constraints.group_ids.unique())
    return ClassCounts(labeled.numpy(), predicted.numpy(), len(dataset), group_count)


def find_class_mismatches(folds: ClassCounts, saved: ClassCounts) -> Iterator[int]:
    """Yield the index of each class that the saved model predicts clearly more or less often than the folds do.

    `saved` may count other rows than `folds`, and rows that the saved model was trained on. So any count is consistent
    that lies between the folds' rate per row, their rate per label, and the labels' own count.
    """
    row_scaled_counts = folds.predicted * saved.row_count / folds.row_count
    label_scaled_counts = folds.predicted * saved.labeled / np.maximum(folds.labeled, 1)
    bounds = np.stack([row_scaled_counts, label_scaled_counts, saved.labeled])
    expected = saved.predicted.clip(bounds.min(0), bounds.max(0))
    sorted_counts = np.sort([saved.predicted, expected], 0)
    # Rows of one group are not independent, so the counts are scaled to the number of groups.
    smaller, larger = sorted_counts * saved.group_count / saved.row_count
    # The sign test: the probability of at most `smaller` successes in `smaller + larger` fair trials.
    p_values = special.betainc(np.maximum(larger, MIN_BETA_PARAMETER), smaller + 1, 0.5)
    is_significant = p_values * len(p_values) < SIGNIFICANCE_LEVEL  # the Bonferroni correction
    is_mismatch = is_significant & (larger > MAX_COUNT_RATIO * smaller)
    yield from np.flatnonzero(is_mismatch).tolist()


def describe_class_mismatch(
    task: Task, folds: ClassCounts, saved: ClassCounts, rows_name: str
) -> str | None:
    """Return a clause on the first class that `find_class_mismatches` yields, or None if there is none.

    Args:
        task: Names the classes.
        folds: The counts of the folds' models.
        saved: The counts of the saved model.
        rows_name: A noun phrase for the rows of `saved`, such as "test rows".
    """
    index = next(find_class_mismatches(folds, saved), None)
    if index is None:
        return None
    saved_rate = f"{saved.predicted[index]:,} of {saved.row_count:,}"
    fold_rate = f"{folds.predicted[index]:,} of {folds.row_count:,}"
    return (
        f"predicts {task.classes[index]!r:.40} on {saved_rate} {rows_name}, "
        f"where the folds' models predict it on {fold_rate}"
    )
