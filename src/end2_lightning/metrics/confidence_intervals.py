"""95% confidence intervals for means, fractions and paired differences over the test rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import stdtrit  # Importing scipy.stats would slow down every start.

#: The values of `Estimate.variance_source`.
SPLITS = "splits"
TEACHERS = "teachers and seeds"
SEEDS = "seeds"
TEST_ROWS = "test rows"

#: The quantile at the upper bound of a two-sided 95% interval.
UPPER_QUANTILE = 0.975
#: The 97.5% quantile of the standard normal distribution.
NORMAL_QUANTILE_975 = 1.959964


@dataclass(frozen=True)
class Estimate:
    """A point estimate with a symmetric interval.

    Attributes:
        mean: The point estimate.
        margin: The half width of the interval, or NaN if there is none.
        variance_source: The randomness that the interval accounts for, such as `SEEDS`.
    """

    mean: float
    margin: float = math.nan
    variance_source: str = ""

    @property
    def lower_bound(self) -> float:
        return self.mean - self.margin

    @property
    def upper_bound(self) -> float:
        return self.mean + self.margin

    def subtract_independent(self, other: Estimate) -> Estimate:
        """Return this estimate minus the independent estimate `other`. Their margins add in quadrature."""
        margin = math.hypot(self.margin, other.margin)
        return replace(self, mean=self.mean - other.mean, margin=margin)

    def scale_by(self, factor: float) -> Estimate:
        """Return this estimate multiplied by `factor`."""
        return replace(self, mean=self.mean * factor, margin=self.margin * abs(factor))


def compute_standard_error(values: Sequence[float] | np.ndarray) -> float:
    """Return the standard error s / √N of the mean of `values` [N], or NaN if N < 2 or a value is not finite."""
    if len(values) < 2 or not np.isfinite(values).all():
        return math.nan
    return float(np.std(values, ddof=1) / math.sqrt(len(values)))


def compute_t_margin(values: Sequence[float] | np.ndarray) -> float:
    """Return the half width t(0.975, N − 1) · s / √N of Student's interval for the mean of independent `values` [N]."""
    t_quantile = float(stdtrit(len(values) - 1, UPPER_QUANTILE))
    return t_quantile * compute_standard_error(values)


def compute_wilson_interval(fraction: float, row_count: int) -> tuple[float, float]:
    """Return the bounds of Wilson's 95% interval for a `fraction` p of `row_count` n rows.

    bounds = (p + z² / 2n ± z · √(p (1 − p) / n + (z / 2n)²)) / (1 + z² / n)

    >>> [round(bound, 2) for bound in compute_wilson_interval(0.1, 30)]
    [0.03, 0.26]
    """
    z = NORMAL_QUANTILE_975
    center = fraction + z**2 / (2 * row_count)
    variance = fraction * (1 - fraction) / row_count
    half_width = z * math.sqrt(variance + (z / (2 * row_count)) ** 2)
    denominator = 1 + z**2 / row_count

    lower_bound = (center - half_width) / denominator
    upper_bound = (center + half_width) / denominator
    return max(0.0, lower_bound), min(1.0, upper_bound)


@dataclass(frozen=True)
class RowLosses:
    """One model's losses on N rows, whose score is their weighted mean.

    Attributes:
        values: The losses [N].
        block_ids: The blocks [N] of dependent rows, such as a customer's or a week's, or None if they are independent.
        weights: The rows' weights [N], or None for equal weights.
    """

    values: np.ndarray
    block_ids: np.ndarray | None = None
    weights: np.ndarray | None = None

    def __getitem__(self, row_mask: np.ndarray) -> Self:
        block_ids = None if self.block_ids is None else self.block_ids[row_mask]
        weights = None if self.weights is None else self.weights[row_mask]
        return replace(self, values=self.values[row_mask], block_ids=block_ids, weights=weights)

    @property
    def score(self) -> float:
        return float(np.average(self.values, weights=self.weights))

    @property
    def estimate(self) -> Estimate:
        """The score, with the larger of its margins for independent rows and for blocks."""
        influences = self._compute_influences()
        margin = max(self._compute_margin(influences), self._compute_block_margin(influences))
        return Estimate(self.score, margin, TEST_ROWS)

    def estimate_difference(self, other: RowLosses) -> Estimate:
        """Return this score minus that of `other` on the same rows, with a paired interval."""
        differences = self._compute_influences() - other._compute_influences()
        margin = max(
            self._compute_paired_margin(differences), self._compute_block_margin(differences)
        )
        return Estimate(self.score - other.score, margin, TEST_ROWS)

    def _compute_influences(self) -> np.ndarray:
        """Return values [N] whose unweighted mean has the variance of `score`, to first order (the delta method)."""
        if self.weights is None:
            return self.values
        mean = np.average(self.values, weights=self.weights)
        return mean + (self.values - mean) * self.weights / self.weights.mean()

    def _compute_margin(self, influences: np.ndarray) -> float:
        return compute_t_margin(influences)

    def _compute_paired_margin(self, differences: np.ndarray) -> float:
        return compute_t_margin(differences)

    def _compute_block_margin(self, values: np.ndarray) -> float:
        """Return the cluster-robust margin (Liang and Zeger, 1986) of the mean of `values` [N], or 0 without blocks."""
        if self.block_ids is None:
            return 0.0
        residuals = pd.Series(values - values.mean())
        block_sums = residuals.groupby(self.block_ids).sum().to_numpy()
        return compute_t_margin(block_sums * len(block_sums) / len(values))


class SquaredErrors(RowLosses):
    """Squared errors, whose score is the square root of their weighted mean."""

    @property
    def score(self) -> float:
        return math.sqrt(super().score)

    def _compute_influences(self) -> np.ndarray:
        score = self.score
        denominator = 2 * score if score else 1
        return super()._compute_influences() / denominator


class ZeroOneLosses(RowLosses):
    """Losses of 0 or 1. Pseudo-observations keep an interval from having zero width on a small sample."""

    def _compute_margin(self, influences: np.ndarray) -> float:
        # Add one correct and one wrong row (Agresti and Caffo, 2000).
        return compute_t_margin(np.append(influences, [0, 1]))

    def _compute_paired_margin(self, differences: np.ndarray) -> float:
        # For each model, add one row on which only that model is wrong (Bonett and Price, 2012).
        differences = np.append(differences, [1, -1])
        return NORMAL_QUANTILE_975 * differences.std() / math.sqrt(len(differences))


@dataclass(frozen=True)
class CostLosses(ZeroOneLosses):
    """Misclassification costs. The pseudo-observations cost `max_cost`, as a sample may lack a rare, expensive miss."""

    max_cost: float = 1.0

    def _compute_margin(self, influences: np.ndarray) -> float:
        return self.max_cost * super()._compute_margin(influences / self.max_cost)

    def _compute_paired_margin(self, differences: np.ndarray) -> float:
        return self.max_cost * super()._compute_paired_margin(differences / self.max_cost)


#: The class of the row losses, by result column.
ROW_LOSS_TYPES = {
    "error": ZeroOneLosses,
    "rmse": SquaredErrors,
    "scaled_rmse": SquaredErrors,
    "nll": RowLosses,
}
