"""Test whether a metric, or a difference between two arms, lies in a range. `claims.py` states the ranges."""

import math
from dataclasses import dataclass

import numpy as np

from end2_lightning.metrics.confidence_intervals import (
    SEEDS,
    SPLITS,
    TEACHERS,
    TEST_ROWS,
    Estimate,
    compute_t_margin,
)
from end2_lightning.metrics.specs import METRIC_FORMATS
from end2_lightning.reporting.arms import (
    Arm,
    compute_mean_difference,
    compute_paired_samples,
    estimate_difference,
)

SUPPORTED = "supported"
CONTRADICTED = "contradicted"
NEGLIGIBLE = "negligible effect"
UNDECIDED = "undecided"


@dataclass(frozen=True)
class CombinedEstimate(Estimate):
    """An estimate whose interval covers all the available variance sources.

    Attributes:
        missing_sources: The variance sources that had too few samples to be covered.
    """

    missing_sources: frozenset[str] = frozenset()


def compute_combined_estimate(arm: Arm, other: Arm | None, metric: str) -> CombinedEstimate:
    """Estimate a paired difference, with an interval over both the trained models and the test rows.

    The teachers, or else the seeds, give one t interval, and the jackknife folds of the test set give another. Their
    margins are added in quadrature (Banerjee, 1961):

        margin = sqrt(model_margin² + test_margin²)

    Its coverage is at least 95% whichever variance is larger. That of Welch's interval is not: if two teachers agree
    by chance, it uses the test set's degrees of freedom.

    Args:
        arm: The minuend.
        other: The subtrahend, or None to estimate the mean of `arm`.
        metric: A column of the results.
    """
    split_estimate = estimate_difference(arm, other, metric)
    # The test rows, the teacher and the seeds all vary between splits.
    if split_estimate.variance_source == SPLITS:
        return CombinedEstimate(split_estimate.mean, split_estimate.margin, SPLITS)

    samples_by_source = {}
    missing_sources = set()
    for variance_source in (TEST_ROWS, TEACHERS, SEEDS):
        samples = compute_paired_samples(arm, other, metric, variance_source)
        if len(samples) > 1:
            samples_by_source[variance_source] = samples
        else:
            missing_sources.add(variance_source)

    mean = compute_mean_difference(arm, other, metric)
    if TEACHERS in samples_by_source:  # the students' seeds vary between teachers
        samples_by_source.pop(SEEDS, None)
        missing_sources.discard(SEEDS)
        mean = float(np.mean(samples_by_source[TEACHERS]))

    margins = [compute_t_margin(samples) for samples in samples_by_source.values()]
    margin = math.hypot(*margins) if margins else math.nan
    return CombinedEstimate(mean, margin, ", ".join(samples_by_source), frozenset(missing_sources))


def compute_fixed_teacher_estimate(arm: Arm, other: Arm, metric: str) -> CombinedEstimate:
    """Estimate `metric` of `arm`, over its multiple teachers, minus that of `other`, whose only teacher is fixed.

    The teachers of `arm`, the seeds of `other` and the paired test rows each give a margin. They add in quadrature.
    """
    teacher_samples = compute_paired_samples(arm, None, metric, TEACHERS)
    samples_by_source = {
        TEST_ROWS: compute_paired_samples(arm, other, metric, TEST_ROWS),
        TEACHERS: teacher_samples,
        SEEDS: compute_paired_samples(other, None, metric, SEEDS),
    }
    missing_sources = [source for source, samples in samples_by_source.items() if len(samples) < 2]
    margins = [compute_t_margin(samples) for samples in samples_by_source.values()]
    mean = math.nan
    if teacher_samples:
        mean = float(np.mean(teacher_samples)) - other.get_mean(metric)
    if missing_sources:
        return CombinedEstimate(mean, missing_sources=frozenset(missing_sources))
    return CombinedEstimate(mean, math.hypot(*margins), f"{TEST_ROWS}, {TEACHERS}")


@dataclass(frozen=True)
class Hypothesis:
    """One condition of a claim: an estimated quantity lies in an open range.

    Attributes:
        description: The quantity, as a phrase that follows the metric's label.
        metric: A column of the results.
        estimate: The measured quantity.
        minimum: The lower end of the range.
        maximum: The upper end of the range.
        required_sources: The variance sources that the interval must cover for a decision.
        min_effect: For a range that ends at 0, the smallest difference that is not negligible.
    """

    description: str
    metric: str
    estimate: CombinedEstimate
    minimum: float = -math.inf
    maximum: float = math.inf
    required_sources: tuple[str, ...] = (TEST_ROWS, SEEDS)
    min_effect: float = 0

    @property
    def missing_sources(self) -> list[str]:
        """The required variance sources that the interval does not cover."""
        return [
            source for source in self.required_sources if source in self.estimate.missing_sources
        ]

    @property
    def verdict(self) -> str:
        """`SUPPORTED` if the interval is inside the range, and `CONTRADICTED` if it is outside.

        Otherwise it is `NEGLIGIBLE` if the interval reaches less than `min_effect` into the range, and else
        `UNDECIDED`. Without that outcome, no amount of data could decide a difference that is truly zero.
        """
        if self.missing_sources:
            return UNDECIDED
        lower_bound = self.estimate.lower_bound
        upper_bound = self.estimate.upper_bound
        if self.minimum < lower_bound and upper_bound < self.maximum:
            return SUPPORTED
        if upper_bound < self.minimum or lower_bound > self.maximum:
            return CONTRADICTED
        reach = min(upper_bound - self.minimum, self.maximum - lower_bound)
        return NEGLIGIBLE if reach < self.min_effect else UNDECIDED

    @property
    def quantity(self) -> str:
        """The metric's label, followed by `description`."""
        return f"{METRIC_FORMATS[self.metric].label} {self.description}"

    @property
    def range_text(self) -> str:
        """The range, in display units."""
        factor = METRIC_FORMATS[self.metric].factor
        limits = []
        if math.isfinite(self.minimum):
            limits.append(f"above {self.minimum * factor:g}")
        if math.isfinite(self.maximum):
            limits.append(f"below {self.maximum * factor:g}")
        return ", ".join(limits)


def combine_verdicts(hypotheses: list[Hypothesis]) -> str:
    """Return the least favorable verdict of the `hypotheses`. One that fails outweighs one that is undecided."""
    verdicts = [hypothesis.verdict for hypothesis in hypotheses]
    return min(verdicts, key=[CONTRADICTED, NEGLIGIBLE, UNDECIDED, SUPPORTED].index)
