"""The transfer of cross-validation results to the saved model, on simulated scores whose true error is known."""

import numpy as np
import pytest
import torch

from end2_lightning.deployment.selective_prediction import (
    CONFIDENCE_SCORE,
    CalibrationSample,
    DecisionRule,
    fit_decision_rule,
)
from end2_lightning.experiment.fold_transfer import ClassCounts, find_class_mismatches, fit_risk_map

UNFITTED_RULE = DecisionRule(max_error=0.02, confidence=0.95, tolerance=None)


def make_sample(risk, is_wrong, in_sample=None):
    """Return a calibration sample of independent, equally weighted rows from one period."""
    row_count = len(risk)
    return CalibrationSample(
        risk_scores={CONFIDENCE_SCORE: risk},
        errors=is_wrong[:, None],
        weights=np.ones(row_count),
        group_ids=np.arange(row_count),
        period_ids=np.zeros(row_count, int),
        in_sample=in_sample,
    )


@pytest.mark.parametrize("saved_scale", [0.5, 2.0])
def test_threshold_transfers_to_saved_model_with_different_risk_scale(saved_scale):
    generator = np.random.default_rng(0)
    training_risk, risk = torch.from_numpy(generator.random((2, 8000)))
    is_wrong = generator.random(8000) < risk.numpy() / 10
    risk_map = fit_risk_map(training_risk, saved_scale * training_risk)
    transferred = fit_decision_rule(make_sample(risk_map(risk).numpy(), is_wrong), UNFITTED_RULE)
    expected = fit_decision_rule(make_sample(saved_scale * risk.numpy(), is_wrong), UNFITTED_RULE)
    assert transferred.threshold == pytest.approx(expected.threshold)
    # With a threshold below 0.4, the true error rate is at most 2%.
    assert 0.2 < transferred.threshold / saved_scale < 0.4


def test_risk_map_preserves_equal_and_infinite_risks():
    source = torch.tensor([1.0] * 60 + [2.0] * 39 + [torch.inf], dtype=torch.float64)
    mapped = fit_risk_map(source, 3 * source)(source)
    assert mapped.unique().tolist() == pytest.approx([3, 6, np.inf])


def test_threshold_is_valid_for_saved_model_outputs():
    risk = np.linspace(0, 1, 4000)
    saved_sample = make_sample(risk, risk > 0.5)
    fold_sample = make_sample(risk, risk > 0.9, saved_sample)
    rule = fit_decision_rule(fold_sample, UNFITTED_RULE)
    assert rule.threshold == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("labeled", "predicted", "group_count", "is_mismatch"),
    [
        (100, 0, 1000, True),
        (100, 300, 1000, True),
        (100, 30, 1000, False),
        (100, 100, 1000, False),  # the saved model has memorized its training rows
        (0, 0, 1000, False),  # the class has disappeared
        (100, 0, 20, False),  # too few independent groups for significance
    ],
)
def test_find_class_mismatches_requires_significant_difference(
    labeled, predicted, group_count, is_mismatch
):
    fold_counts = ClassCounts(np.array([1800, 200]), np.array([1920, 80]), 2000, 2000)
    saved_counts = ClassCounts(
        labeled=np.array([1000 - labeled, labeled]),
        predicted=np.array([1000 - predicted, predicted]),
        row_count=1000,
        group_count=group_count,
    )
    expected_class_indices = [1] if is_mismatch else []
    assert list(find_class_mismatches(fold_counts, saved_counts)) == expected_class_indices
