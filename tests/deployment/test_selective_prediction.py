"""Fitting a decision rule, on simulated rows whose true error rate is known."""

import numpy as np
import pytest
from scipy import stats

from end2_lightning.deployment.selective_prediction import (
    CONFIDENCE_SCORE,
    KNOWLEDGE_SCORE,
    CalibrationSample,
    DecisionRule,
    estimate_required_rows,
    fit_decision_rule,
)

SIMULATION_COUNT = 200
MAX_ERROR = 0.02
UNFITTED_RULE = DecisionRule(max_error=MAX_ERROR, confidence=0.95, tolerance=None)


def build_sample(
    risks, is_wrong, group_ids=None, weights=None, period_ids=None, knowledge_risks=None
):
    """Return a sample with the confidence score `risks`. By default, rows are independent and in one period."""
    row_count = len(risks)
    if group_ids is None:
        group_ids = np.arange(row_count)
    if weights is None:
        weights = np.ones(row_count)
    if period_ids is None:
        period_ids = np.zeros(row_count, int)
    risk_scores = {CONFIDENCE_SCORE: risks}
    if knowledge_risks is not None:
        risk_scores[KNOWLEDGE_SCORE] = knowledge_risks
    return CalibrationSample(risk_scores, is_wrong[:, None], weights, group_ids, period_ids)


def simulate_groups(generator, group_count, group_size):
    """Return each row's risk, error and group ID. If `group_size` is None, the sizes are geometric.

    A group has a uniform risk r, and is wrong with probability r / 10.
    """
    group_risks = generator.random(group_count)
    if group_size is None:
        group_size = generator.geometric(0.5, group_count)
    group_ids = np.arange(group_count).repeat(group_size)
    is_group_wrong = generator.random(group_count) < group_risks / 10
    return group_risks[group_ids], is_group_wrong[group_ids], group_ids


def compute_true_error_rate(rule):
    """Return the expected error rate of the rows of `simulate_groups` that `rule` accepts."""
    if rule.threshold is None:
        return 0
    # The mean of r / 10 for r uniform on [0, threshold].
    return min(rule.threshold, 1) / 20


@pytest.mark.parametrize(("group_size", "confidence"), [(1, 0.95), (1, 0.7), (None, 0.95)])
def test_error_limit_holds_with_requested_confidence(group_size, confidence):
    generator = np.random.default_rng(0)
    unfitted_rule = DecisionRule(max_error=MAX_ERROR, confidence=confidence, tolerance=None)
    error_rates = []
    for _ in range(SIMULATION_COUNT):
        risks, is_wrong, group_ids = simulate_groups(generator, 8000, group_size)
        rule = fit_decision_rule(build_sample(risks, is_wrong, group_ids), unfitted_rule)
        error_rates.append(compute_true_error_rate(rule))
    assert np.mean(np.array(error_rates) > MAX_ERROR) <= 1 - confidence
    assert np.count_nonzero(error_rates) > SIMULATION_COUNT / 2


def test_error_limit_is_violated_if_groups_are_ignored():
    generator = np.random.default_rng(0)
    violations = []
    for _ in range(50):
        risks, is_wrong, _ = simulate_groups(generator, 300, group_size=30)
        rule = fit_decision_rule(build_sample(risks, is_wrong), UNFITTED_RULE)
        violations.append(compute_true_error_rate(rule) > MAX_ERROR)
    assert np.mean(violations) > 0.1


@pytest.mark.parametrize(
    ("row_count", "error_count"), [(148, 0), (149, 0), (230, 1), (240, 1), (290, 2)]
)
def test_single_threshold_matches_binomial_test(row_count, error_count):
    is_wrong = np.arange(row_count) < error_count
    rule = fit_decision_rule(build_sample(np.zeros(row_count), is_wrong), UNFITTED_RULE)
    p_value = stats.binom.cdf(error_count, row_count, MAX_ERROR)
    assert (rule.threshold is not None) == (p_value <= 0.05)


def test_single_confident_error_does_not_stop_search():
    risks = np.linspace(0, 1, 3000)
    is_wrong = np.arange(3000) == 3
    rule = fit_decision_rule(build_sample(risks, is_wrong), UNFITTED_RULE)
    assert rule.threshold > 1


def test_fit_selects_score_that_accepts_most_rows():
    random_risks, informative_risks = np.random.default_rng(0).random((2, 4000))
    is_wrong = informative_risks > 0.7
    sample = build_sample(random_risks, is_wrong, knowledge_risks=informative_risks)
    rule = fit_decision_rule(sample, UNFITTED_RULE)
    assert rule.score_name == KNOWLEDGE_SCORE
    assert rule.threshold == pytest.approx(0.7, abs=0.02)


def test_error_limit_applies_per_period_and_by_weight():
    row_indices = np.arange(6000)
    risks = np.zeros(6000)
    is_late = row_indices >= 5000
    is_wrong = is_late & (row_indices % 20 == 0)

    pooled_sample = build_sample(risks, is_wrong)
    assert fit_decision_rule(pooled_sample, UNFITTED_RULE).threshold
    period_sample = build_sample(risks, is_wrong, period_ids=is_late)
    assert fit_decision_rule(period_sample, UNFITTED_RULE).threshold is None
    weighted_sample = build_sample(risks, is_wrong, weights=1 + 9.0 * is_late)
    assert fit_decision_rule(weighted_sample, UNFITTED_RULE).threshold is None


def build_constant_risk_sample(row_count, error_interval):
    """Return a sample of `row_count` rows with equal risks, in which every `error_interval`-th row is wrong."""
    is_wrong = np.arange(row_count) % error_interval == 0
    return build_sample(np.zeros(row_count), is_wrong)


def test_estimated_row_count_suffices():
    small_sample = build_constant_risk_sample(200, error_interval=100)
    assert fit_decision_rule(small_sample, UNFITTED_RULE).threshold is None

    required_count = estimate_required_rows(small_sample, UNFITTED_RULE)
    assert 200 < required_count < 1500
    large_sample = build_constant_risk_sample(round(required_count, -2), error_interval=100)
    assert fit_decision_rule(large_sample, UNFITTED_RULE).threshold


def test_estimated_row_count_is_none_above_error_limit():
    sample = build_constant_risk_sample(200, error_interval=10)
    assert estimate_required_rows(sample, UNFITTED_RULE) is None
