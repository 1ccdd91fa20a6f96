"""Selective prediction: fit a rule that accepts as many rows as possible within a limit on their error rate.

The rule is fitted by Learn-then-Test (Angelopoulos et al., 2021). For each threshold on each risk score, the null
hypothesis is that the error rate of the accepted rows exceeds the limit. The family-wise error rate of all tests is
1 − confidence, so any threshold that passes is valid, and the one that accepts the most rows is selected.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from end2_lightning.deployment.ood_detector import GENERAL_REASONS, NOT_FINITE_REASON
from end2_lightning.deployment.row_scores import compute_log_risk
from end2_lightning.deployment.task_outputs import OutputColumns, decode_prediction
from end2_lightning.tasks.base import Task
from end2_lightning.utils.stored_names import StoredAs

#: The stored names of the risk scores.
CONFIDENCE_SCORE = "confidence"
KNOWLEDGE_SCORE = "knowledge uncertainty"
CONFIDENCE_AND_NOVELTY_SCORE = "confidence and novelty"

#: Confidence is nearly always the best score, so its tests get this fraction of the significance level.
CONFIDENCE_SCORE_BUDGET = 0.8
NOVELTY_WEIGHT = 0.5
MIN_KNOWLEDGE_UNCERTAINTY = 1e-9
#: A row with a higher novelty is unlike all rows that the rule was tested on, and is never accepted.
MAX_ACCEPTED_NOVELTY = 8.0

#: Thresholds are multiples of this, so that none discloses a row's score.
THRESHOLD_STEP = 0.01
THRESHOLD_DECIMALS = 2
MAX_THRESHOLDS = 200
#: The maximum number of thresholds at which a sequence of tests starts.
MAX_SEQUENCE_STARTS = 5
#: The last sequence starts where this fraction of the largest sample size is accepted.
LAST_START_FRACTION = 0.75

#: `estimate_required_rows` multiplies the sample size by `SAMPLE_GROWTH_RATE` until this multiple.
MAX_SAMPLE_MULTIPLIER = 300
SAMPLE_GROWTH_RATE = 1.3
#: Prevents a division by zero where no row is accepted.
MIN_DENOMINATOR = 1e-300
#: The incomplete beta function requires positive parameters.
MIN_BETA_PARAMETER = 1e-9
#: These absorb the rounding errors of an effective sample size, and of a ratio of two sizes.
SAMPLE_SIZE_EPSILON = 1e-6
SIZE_RATIO_EPSILON = 1e-9


def compute_risk_scores(task: Task, output_columns: OutputColumns) -> dict[str, Tensor]:
    """Return each risk score [N] of the `output_columns` of a model of `task`, by name. Lower is safer.

    All scores are infinite for a row with a very high novelty, a non-finite prediction or a failed column check.
    """
    prediction = decode_prediction(task, output_columns)
    reasons = output_columns["ood_reason"]
    novelty = output_columns["novelty"]
    log_risk = compute_log_risk(task, prediction)
    risk_scores = {
        CONFIDENCE_SCORE: log_risk,
        CONFIDENCE_AND_NOVELTY_SCORE: log_risk + NOVELTY_WEIGHT * novelty,
    }
    if prediction.knowledge is not None:
        standardized_knowledge = prediction.knowledge / task.scale**2
        clamped_knowledge = standardized_knowledge.clamp(min=MIN_KNOWLEDGE_UNCERTAINTY)
        risk_scores[KNOWLEDGE_SCORE] = clamped_knowledge.log()

    is_rejected = (novelty > MAX_ACCEPTED_NOVELTY) | (reasons == NOT_FINITE_REASON)
    is_rejected = is_rejected | (reasons >= len(GENERAL_REASONS))
    return {
        name: scores.masked_fill(is_rejected, torch.inf) for name, scores in risk_scores.items()
    }


@dataclass(frozen=True)
class DecisionRule:
    """Accepts the rows whose risk score is below a threshold.

    Attributes:
        max_error: The limit on the error rate of the accepted rows.
        confidence: The probability with which the limit must hold.
        tolerance: The largest absolute error of a correct regression output: one value, or one for each target.
        score_name: The name of the risk score.
        threshold: The exclusive upper bound on that score. If it is None, no row is accepted.
    """

    max_error: Annotated[float, StoredAs("max_error")]
    confidence: Annotated[float, StoredAs("confidence")]
    tolerance: Annotated[float | list[float] | None, StoredAs("tolerance")]
    score_name: Annotated[str, StoredAs("score")] = CONFIDENCE_SCORE
    threshold: Annotated[float | None, StoredAs("threshold")] = None

    def compute_accept_mask(self, task: Task, output_columns: OutputColumns) -> Tensor:
        """Return the column `accept` [N] for the `output_columns` of a model of `task`."""
        return self.apply_threshold(compute_risk_scores(task, output_columns))

    def apply_threshold(self, risk_scores: Mapping[str, Tensor]) -> Tensor:
        """Return the mask [N] of the accepted rows, from `risk_scores` as `compute_risk_scores` returns them."""
        scores = risk_scores[self.score_name]
        threshold = -math.inf if self.threshold is None else self.threshold
        return scores < scores.new_tensor(threshold)


def split_first_errors(errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split "any output is wrong" into terms that can each be averaged over the rows where one output is known.

    The outputs are sorted by their number of unknown labels, and a wrong row is attributed to its first output that is
    known to be wrong. The sum of the terms' means estimates the error rate of fully labeled rows. If an earlier output
    is unknown and a later one is known, a row can count twice, so the estimate is conservative.

    Args:
        errors: [N, L], 1 for a wrong output, 0 for a correct one, and NaN where the label is unknown.

    Returns:
        The terms [N, C], and the errors [N, C] of the same outputs, both with NaN where unknown. The outputs that are
        always known are merged into the first column.

    >>> split_first_errors(np.array([[1, 1], [1, 0], [np.nan, 0]]))[0].tolist()
    [[1.0, 0.0], [0.0, 1.0], [0.0, nan]]
    """
    unknown_counts = np.isnan(errors).sum(0)
    order = np.argsort(unknown_counts, kind="stable")
    incomplete_indices = order[unknown_counts[order] > 0]
    output_errors = errors[:, incomplete_indices]

    is_complete = unknown_counts == 0
    if is_complete.any():
        merged_errors = errors[:, is_complete].max(1)
        output_errors = np.column_stack([merged_errors, output_errors])
    output_errors = output_errors.astype(float)

    is_first_error = np.nancumsum(output_errors, 1) == 1
    return output_errors * is_first_error, output_errors


@dataclass(frozen=True)
class CalibrationSample:
    """The N held-out rows on which a decision rule is fitted.

    Attributes:
        risk_scores: Each risk score [N], by name.
        errors: The result [N, L] of `compute_output_errors`.
        weights: The rows' weights [N].
        group_ids: The rows' groups [N]. Rows of one group are not independent.
        period_ids: The rows' time periods [N]. The limit must hold in each period.
        in_sample: If the predictions come from cross-validation, the same rows with the saved model's predictions.
            The limit must hold for those too.
    """

    risk_scores: Mapping[str, np.ndarray]
    errors: np.ndarray
    weights: np.ndarray
    group_ids: np.ndarray
    period_ids: np.ndarray
    in_sample: CalibrationSample | None = None

    def compute_test_statistics(
        self, score_name: str, thresholds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute the statistics of the accepted rows for P tests: one per period, and those of `in_sample`.

        Args:
            score_name: The name of the risk score.
            thresholds: The thresholds [T] on that score.

        Returns:
            The effective sample sizes [P, T] and the error rates [P, T].
        """
        order = np.argsort(self.risk_scores[score_name])
        sample_sizes = []
        error_rates = []
        for period_id in np.unique(self.period_ids):
            row_indices = order[self.period_ids[order] == period_id]
            period_sizes, period_rates = self._compute_period_statistics(
                score_name, thresholds, row_indices
            )
            sample_sizes.append(period_sizes)
            error_rates.append(period_rates)

        if self.in_sample is not None:
            in_sample_sizes, in_sample_rates = self.in_sample.compute_test_statistics(
                score_name, thresholds
            )
            sample_sizes.extend(in_sample_sizes)
            error_rates.extend(in_sample_rates)
        return np.array(sample_sizes), np.array(error_rates)

    def compute_accepted_fraction(self, score_name: str, threshold: float) -> float:
        """Return the weighted fraction of the rows whose score `score_name` is below `threshold`."""
        is_accepted = self.risk_scores[score_name] < threshold
        return float(np.average(is_accepted, weights=self.weights))

    @cached_property
    def _first_errors(self) -> tuple[np.ndarray, np.ndarray]:
        return split_first_errors(self.errors)

    def _compute_period_statistics(
        self, score_name: str, thresholds: np.ndarray, row_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the sample sizes [T] and the error rates [T] of `row_indices`, which are sorted by their score.

        The sample size is that of the output with the fewest known labels.
        """
        terms, errors = self._first_errors
        statistics = []
        for term, output_errors in zip(terms.T, errors.T, strict=True):
            known_indices = row_indices[~np.isnan(output_errors[row_indices])]
            output_statistics = self._average_accepted_rows(
                score_name, thresholds, known_indices, [term, output_errors]
            )
            statistics.append(output_statistics)

        sample_sizes, term_means, output_error_rates = np.stack(statistics, 1)
        error_rates = np.maximum(term_means.sum(0), output_error_rates.max(0))
        return sample_sizes.min(0), error_rates.clip(max=1)

    def _average_accepted_rows(
        self,
        score_name: str,
        thresholds: np.ndarray,
        row_indices: np.ndarray,
        variables: list[np.ndarray],
    ) -> np.ndarray:
        """Return the sample size and the mean of each of V `variables` [N] below each threshold, [1 + V, T].

        `row_indices` are sorted by their score. The rows of a group are assumed to be perfectly correlated, so the
        sample size is Kish's (Σ w)² / Σ w², over the accepted weights w of the groups.
        """
        weights = self.weights[row_indices]
        weights_by_group = pd.Series(weights).groupby(self.group_ids[row_indices])
        group_weights = weights_by_group.cumsum().to_numpy()
        square_increments = group_weights**2 - (group_weights - weights) ** 2
        weighted_variables = [weights * values[row_indices] for values in variables]

        prefix_sums = np.cumsum([weights, square_increments, *weighted_variables], 1)
        prefix_sums = np.pad(prefix_sums, ((0, 0), (1, 0)))
        accepted_counts = np.searchsorted(self.risk_scores[score_name][row_indices], thresholds)
        weight_sums, square_sums, *variable_sums = prefix_sums[:, accepted_counts]

        sample_sizes = weight_sums**2 / np.maximum(square_sums, MIN_DENOMINATOR)
        means = variable_sums / np.maximum(weight_sums, MIN_DENOMINATOR)
        return np.vstack([sample_sizes, means])


def fit_decision_rule(
    sample: CalibrationSample, unfitted_rule: DecisionRule, sample_multiplier: float = 1.0
) -> DecisionRule:
    """Select the risk score and the threshold that accept the most rows within the error limit.

    Args:
        sample: The held-out rows.
        unfitted_rule: Specifies the error limit and the confidence.
        sample_multiplier: A factor on the sample sizes, to simulate a larger sample.

    Returns:
        A copy of `unfitted_rule` with that score and threshold, or `unfitted_rule` itself if no threshold passes.
    """
    valid_thresholds = {}
    for score_name, scores in sample.risk_scores.items():
        thresholds = _select_thresholds(scores)
        if len(thresholds) == 0:
            continue
        sample_sizes, error_rates = sample.compute_test_statistics(score_name, thresholds)
        budget = _get_significance_budget(score_name, len(sample.risk_scores))
        threshold_index = _find_last_valid_threshold(
            sample_sizes=sample_multiplier * sample_sizes,
            error_rates=error_rates,
            max_error=unfitted_rule.max_error,
            significance_level=budget * (1 - unfitted_rule.confidence),
        )
        if threshold_index is not None:
            valid_thresholds[score_name] = float(thresholds[threshold_index])

    if not valid_thresholds:
        return unfitted_rule
    best_name = max(
        valid_thresholds,
        key=lambda name: sample.compute_accepted_fraction(name, valid_thresholds[name]),
    )
    return replace(unfitted_rule, score_name=best_name, threshold=valid_thresholds[best_name])


def estimate_required_rows(sample: CalibrationSample, unfitted_rule: DecisionRule) -> int | None:
    """Estimate how many rows like `sample` are required to fit `unfitted_rule`, to two significant digits.

    Return None if `MAX_SAMPLE_MULTIPLIER` times as many rows would not suffice.
    """
    multiplier = SAMPLE_GROWTH_RATE
    while multiplier < MAX_SAMPLE_MULTIPLIER:
        rule = fit_decision_rule(sample, unfitted_rule, multiplier)
        if rule.threshold is not None:
            row_count = multiplier * len(sample.errors)
            return round(float(f"{row_count:.2g}"))
        multiplier *= SAMPLE_GROWTH_RATE
    return None


def compute_min_sample_size(max_error: float, significance_level: float) -> int:
    """Return the smallest n with (1 − `max_error`)ⁿ ≤ `significance_level`: n rows without an error pass the test.

    >>> compute_min_sample_size(0.02, 0.05)
    149
    """
    return math.ceil(math.log(significance_level) / math.log1p(-max_error))


def _get_significance_budget(score_name: str, score_count: int) -> float:
    """Return the fraction of the significance level that `score_name` gets among `score_count` scores."""
    if score_count == 1:
        return 1.0
    if score_name == CONFIDENCE_SCORE:
        return CONFIDENCE_SCORE_BUDGET
    return (1 - CONFIDENCE_SCORE_BUDGET) / (score_count - 1)


def _select_thresholds(scores: np.ndarray) -> np.ndarray:
    """Return ascending thresholds [T] for `scores` [N]. The tests are valid only if these ignore the labels."""
    finite_scores = scores[np.isfinite(scores)]
    if len(finite_scores) == 0:
        return finite_scores
    quantiles = np.quantile(finite_scores, np.linspace(0, 1, MAX_THRESHOLDS), method="higher")
    step_counts = np.floor(quantiles / THRESHOLD_STEP) + 1
    return np.unique(np.round(step_counts * THRESHOLD_STEP, THRESHOLD_DECIMALS))


def _find_last_valid_threshold(
    sample_sizes: np.ndarray, error_rates: np.ndarray, max_error: float, significance_level: float
) -> int | None:
    """Return the index of the highest threshold that passes all P binomial tests, or None.

    A single fixed sequence of tests would stop at one confident error. So this uses the fallback procedure (Wiens,
    2003): the significance level is divided among a few starts, and each passed test adds its level to the next.

    Args:
        sample_sizes: The effective sample sizes [P, T].
        error_rates: The error rates [P, T].
        max_error: The limit on the error rate.
        significance_level: The family-wise error rate.
    """
    start_indices = _select_sequence_starts(sample_sizes.min(0), max_error, significance_level)
    if not start_indices:
        return None
    p_values = _compute_binomial_p_values(sample_sizes, error_rates, max_error).max(0)

    last_valid_index = None
    level = 0.0
    for index, p_value in enumerate(p_values):
        level += start_indices.count(index) * significance_level / len(start_indices)
        if level and p_value <= level:
            last_valid_index = index
        else:
            level = 0.0
    return last_valid_index


def _select_sequence_starts(
    sample_sizes: np.ndarray, max_error: float, significance_level: float
) -> list[int]:
    """Return the indices at which test sequences start, spaced geometrically in `sample_sizes` [T].

    There are none if the largest sample would fail even without an error.
    """
    max_size = sample_sizes.max()
    size_ratio = max_size / compute_min_sample_size(max_error, significance_level)
    if size_ratio < 1 - SIZE_RATIO_EPSILON:
        return []
    doubling_count = int(math.log2(max(size_ratio, 1)))
    start_count = min(1 + doubling_count, MAX_SEQUENCE_STARTS)

    first_size = compute_min_sample_size(max_error, significance_level / start_count)
    last_size = max(first_size, LAST_START_FRACTION * max_size)
    start_indices = []
    for size in np.geomspace(first_size, last_size, start_count):
        is_large_enough = sample_sizes >= size - SAMPLE_SIZE_EPSILON
        start_indices.append(int(is_large_enough.argmax()))
    return start_indices


def _compute_binomial_p_values(
    sample_sizes: np.ndarray, error_rates: np.ndarray, max_error: float
) -> np.ndarray:
    """Return P(Binomial(n, `max_error`) ≤ n · r) for the real `sample_sizes` n and the `error_rates` r."""
    correct_counts = sample_sizes * (1 - error_rates)
    error_counts = sample_sizes * error_rates
    clamped_counts = np.maximum(correct_counts, MIN_BETA_PARAMETER)
    p_values = special.betainc(clamped_counts, error_counts + 1, 1 - max_error)
    return np.where(correct_counts > 0, p_values, 1)
