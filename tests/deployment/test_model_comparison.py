"""The paired test of `end2 compare`, on simulated predictions."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.metrics import roc_auc_score

from end2_lightning.deployment.evaluation_result import ScoredPredictions
from end2_lightning.deployment.model_comparison import (
    BETTER,
    MAX_FALSE_ALARM_RATE,
    MIXED,
    NO_CLEAR_DIFFERENCE,
    WORSE,
    ComparedModel,
    compare_models,
)
from end2_lightning.deployment.selective_prediction import DecisionRule
from end2_lightning.losses import categorical
from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.regression import RegressionTask

TASK = ClassificationTask(["common", "rare"])
COST_TASK = ClassificationTask(["common", "rare"], miss_costs=[1.0, 8.0])


def build_classifier(logits, labels, task=TASK, block_ids=None, limit=None, min_confidence=0.0):
    """Return a model with the log odds `logits` [N]. With a `limit`, it accepts rows above `min_confidence`."""
    prediction = categorical.predict_single(torch.tensor(np.column_stack([0 * logits, logits])))
    columns = {
        "prediction": task.get_point_prediction(prediction),
        "probabilities": prediction.mean,
        "total_uncertainty": prediction.total,
        "accept": prediction.mean.amax(1) > min_confidence,
    }
    rule = None if limit is None else DecisionRule(limit, 0.95, None)
    return ComparedModel(ScoredPredictions(prediction, labels, task, block_ids), columns, rule)


def draw_rows(generator, row_count, mean=-2.0, deviation=2.0):
    """Return true log odds [N], and labels [N] that are drawn from them."""
    logits = generator.normal(mean, deviation, row_count)
    labels = (generator.random(row_count) < special.expit(logits)).astype(np.int64)
    return logits, labels


def simulate_worse_rate(trial_count, group_size=1, pair_by_group=True, extra_noise=0.0, **options):
    """Return how often a model is judged worse than one whose errors have the same distribution, or `extra_noise` less.

    The rows of a group share their label and each model's error.
    """
    generator = np.random.default_rng(0)
    group_ids = np.repeat(np.arange(600 // group_size), group_size)
    block_ids = group_ids if pair_by_group and group_size > 1 else None
    worse_count = 0
    for _ in range(trial_count):
        logits, labels = draw_rows(generator, 600 // group_size)
        models = []
        for noise in (1 + extra_noise, 1):
            noisy_logits = logits + generator.normal(0, noise, len(logits))
            models.append(
                build_classifier(
                    noisy_logits[group_ids], labels[group_ids], block_ids=block_ids, **options
                )
            )
        worse_count += compare_models(*models, tolerance=0).outcome == WORSE
    return worse_count / trial_count


@pytest.mark.parametrize(
    "options",
    [{}, {"task": COST_TASK, "limit": 0.1, "min_confidence": 0.9}, {"group_size": 10}],
    ids=["error and ranking", "costs and limit", "groups"],
)
def test_false_alarm_rate_is_within_bound(options):
    trial_count = 200
    false_alarm_count = round(trial_count * simulate_worse_rate(trial_count, **options))
    result = stats.binomtest(false_alarm_count, trial_count, MAX_FALSE_ALARM_RATE, "greater")
    assert result.pvalue > 0.05


def test_ignoring_groups_would_raise_false_alarms():
    assert simulate_worse_rate(60, group_size=10, pair_by_group=False) > 0.15


def test_noisier_model_is_judged_worse():
    assert simulate_worse_rate(30, extra_noise=2) > 0.9


def test_rmse_difference_matches_bootstrap():
    generator = np.random.default_rng(0)
    labels = generator.normal(size=2000)
    shared_errors = generator.normal(size=2000)
    errors = [shared_errors + generator.normal(0, noise, 2000) for noise in (0.6, 0.3)]
    models = []
    for model_errors in errors:
        means = torch.tensor(labels + model_errors)
        prediction = Prediction(means[:, None], torch.ones_like(means))
        scored = ScoredPredictions(prediction, labels, RegressionTask())
        models.append(ComparedModel(scored, {"prediction": means}))

    def compute_rmse_difference(new, baseline, axis):
        return np.sqrt(np.mean(new**2, axis)) - np.sqrt(np.mean(baseline**2, axis))

    expected = stats.bootstrap(
        errors, compute_rmse_difference, paired=True, n_resamples=999, method="basic", rng=generator
    ).confidence_interval
    comparison = compare_models(*models)
    difference = comparison.metrics[0].difference
    assert [difference.lower_bound, difference.upper_bound] == pytest.approx(expected, abs=0.004)
    assert comparison.outcome == WORSE
    assert compare_models(*models, tolerance=0.2).outcome == NO_CLEAR_DIFFERENCE
    assert compare_models(*reversed(models)).outcome == BETTER


def test_ranking_decides_if_neither_model_predicts_rare_class():
    generator = np.random.default_rng(0)
    logits, labels = draw_rows(generator, 3000, mean=-4, deviation=1)
    informed = build_classifier(logits - 3, labels)
    uninformed = build_classifier(generator.permutation(logits) - 3, labels)

    comparison = compare_models(uninformed, informed)

    (metric,) = comparison.deciding_metrics
    assert comparison.outcome == WORSE
    assert metric.baseline_value == pytest.approx(roc_auc_score(labels, logits))


def test_lower_error_with_worse_ranking_is_mixed():
    generator = np.random.default_rng(0)
    logits, labels = draw_rows(generator, 5000)
    noisy = build_classifier(logits + generator.normal(0, 1, 5000), labels)
    biased = build_classifier(logits + 3, labels)
    assert compare_models(noisy, biased).outcome == MIXED


def test_costs_judge_each_model_by_its_own_decisions():
    logits, labels = draw_rows(np.random.default_rng(0), 3000)
    with_costs = build_classifier(logits, labels, COST_TASK)
    without_costs = ComparedModel(
        with_costs.scored, build_classifier(logits, labels).output_columns
    )

    comparison = compare_models(without_costs, with_costs)

    expected_cost = np.mean(((logits > 0) != labels) * np.where(labels == 1, 8, 1))
    assert comparison.outcome == WORSE
    assert comparison.metrics[0].new_value == pytest.approx(expected_cost)


@pytest.mark.parametrize(
    ("new_rule", "baseline_rule", "expected_outcome", "expected_metrics"),
    [
        ((0.05, 0.98), (0.05, 0.9), WORSE, ["accepted_share"]),
        ((0.05, 0.9), (0.05, 0.98), BETTER, ["accepted_share"]),
        ((0.05, 0.5), (0.05, 0.9), WORSE, ["accepted_error"]),
        ((0.05, 0.9), (0.05, 0.5), BETTER, ["accepted_error"]),
        ((0.05, 0.5), (0.05, 1.0), WORSE, ["accepted_error"]),
        ((0.045, 0.98), (0.05, 0.9), NO_CLEAR_DIFFERENCE, []),
    ],
    ids=[
        "fewer",
        "more",
        "new breaks",
        "baseline breaks",
        "baseline accepts none",
        "stricter limit",
    ],
)
def test_error_limit_decides_before_accepted_fraction(
    new_rule, baseline_rule, expected_outcome, expected_metrics
):
    logits, labels = draw_rows(np.random.default_rng(0), 5000)
    models = []
    for limit, min_confidence in (new_rule, baseline_rule):
        models.append(build_classifier(logits, labels, limit=limit, min_confidence=min_confidence))

    comparison = compare_models(*models)

    assert comparison.outcome == expected_outcome
    assert [metric.metric for metric in comparison.deciding_metrics] == expected_metrics


@pytest.mark.parametrize(
    ("new_rule", "baseline_rule"),
    [((0.05, 1.0), (0.05, 0.5)), ((0.05, 0.999), (0.2, 0.5))],
    ids=["new accepts nothing", "baseline keeps its higher limit"],
)
def test_deferring_rows_does_not_promote_less_accurate_model(new_rule, baseline_rule):
    generator = np.random.default_rng(0)
    logits, labels = draw_rows(generator, 5000)
    noisy_logits = logits + generator.normal(0, 3, 5000)
    models = []
    for model_logits, rule in ((noisy_logits, new_rule), (logits, baseline_rule)):
        limit, min_confidence = rule
        models.append(
            build_classifier(model_logits, labels, limit=limit, min_confidence=min_confidence)
        )

    assert compare_models(*models).outcome == WORSE


@pytest.mark.parametrize(
    ("baseline_noise", "baseline_limit", "min_confidence", "expected_outcome"),
    [
        (0, None, 0.5, WORSE),
        (3, None, 0.5, WORSE),
        (3, 0.4, 0.5, WORSE),
        (0, 0.03, 0.5, WORSE),
        (3, 0.03, 0.5, BETTER),
        (3, 0.02, 0.5, BETTER),
        (0, 0.03, 0.9999, WORSE),
    ],
    ids=[
        "equal baseline has no limit",
        "worse baseline has no limit",
        "worse baseline keeps its higher limit",
        "equal baseline breaks the same limit",
        "worse baseline breaks the same limit",
        "worse baseline breaks a lower limit",
        "lower error only by deferring",
    ],
)
def test_model_that_breaks_its_limit_passes_only_if_better_than_baseline_that_breaks_it(
    baseline_noise, baseline_limit, min_confidence, expected_outcome
):
    generator = np.random.default_rng(0)
    logits, labels = draw_rows(generator, 20_000, mean=0, deviation=1)
    logits = 4 * logits
    baseline_logits = logits + generator.normal(0, baseline_noise, len(logits))
    new = build_classifier(logits, labels, limit=0.03, min_confidence=min_confidence)
    baseline = build_classifier(baseline_logits, labels, limit=baseline_limit)

    is_accepted = new.output_columns["accept"].numpy()
    assert ((logits > 0) != labels)[is_accepted].mean() > 0.06
    assert compare_models(new, baseline).outcome == expected_outcome
