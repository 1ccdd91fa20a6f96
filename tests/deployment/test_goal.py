"""The cost, the accepted error and the ranking of a rare class, against scikit-learn and by simulation."""

import numpy as np
import pytest
import torch
from scipy import special
from sklearn.metrics import confusion_matrix, roc_auc_score

from end2_lightning.artifacts.deployment_record import AcceptanceMetrics
from end2_lightning.artifacts.run_record import BaselineRecord
from end2_lightning.deployment import goal
from end2_lightning.deployment.evaluation_result import ScoredPredictions, score_baseline
from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.multilabel import MultilabelTask


def create_model(task, probabilities, labels, weights=None):
    prediction = Prediction(torch.tensor(probabilities), torch.ones(len(labels)))
    return ScoredPredictions(prediction, labels, task, weights=weights)


def simulate_rare_class(seed, row_count=600, signal_scale=1.0, miss_costs=()):
    """Return a calibrated model of a class with about a tenth of the rows. It is noise if `signal_scale` is 0."""
    generator = np.random.default_rng(seed)
    signal = generator.normal(size=row_count)
    is_positive = generator.random(row_count) < special.expit(signal_scale * signal - 2.5)
    probabilities = special.expit(signal - 2.5)
    task = ClassificationTask(["no", "yes"], miss_costs=list(miss_costs))
    return create_model(task, np.stack([1 - probabilities, probabilities], 1), is_positive * 1)


def test_cost_matches_weighted_confusion_matrix():
    generator = np.random.default_rng(0)
    costs = np.array([1, 7, 0.5])
    probabilities = generator.dirichlet(np.ones(3), 300)
    labels = generator.integers(3, size=300)
    weights = generator.random(300)
    task = ClassificationTask(["a", "b", "c"], miss_costs=costs.tolist())

    losses = goal.compute_goal_losses(create_model(task, probabilities, labels, weights))

    counts = confusion_matrix(labels, (probabilities * costs).argmax(1), sample_weight=weights)
    miss_counts = counts.sum(1) - counts.diagonal()
    assert losses.score == pytest.approx(miss_counts @ costs / weights.sum())


def test_multilabel_cost_averages_each_label_over_its_labeled_rows():
    task = MultilabelTask(["a", "b"], miss_costs=[10.0, 1.0])
    probabilities = np.array([[0.01, 0.9], [0.2, 0.9], [0.01, 0.1], [0.01, 0.1]])
    labels = np.array([[1, 0], [0, 1], [0, np.nan], [0, np.nan]])
    losses = goal.compute_goal_losses(create_model(task, probabilities, labels))
    assert losses.score == pytest.approx((10 + 1) / 4 + 1 / 2)


@pytest.mark.parametrize("miss_cost", [2, 50])
def test_baseline_with_costs_is_cheapest_constant(miss_cost):
    model = simulate_rare_class(0, miss_costs=[1, miss_cost])
    baseline = score_baseline(model, BaselineRecord(probabilities=[0.999, 0.001]))
    positive_rate = model.labels.mean()
    expected_cost = min(miss_cost * positive_rate, 1 - positive_rate)
    assert goal.compute_goal_losses(baseline).score == pytest.approx(expected_cost)


def test_cost_interval_allows_for_an_unobserved_expensive_miss():
    task = ClassificationTask(["no", "yes"], miss_costs=[1, 200])
    labels = (np.arange(300) < 3) * 1
    model = create_model(task, np.eye(2)[labels], labels)
    difference = goal.estimate_goal_difference(model, score_baseline(model, None))
    assert difference.mean < 0 < difference.upper_bound


def test_auroc_matches_scikit_learn_with_ties_and_weights():
    model = simulate_rare_class(0)
    probabilities = model.prediction.mean.numpy().round(2)
    weights = np.random.default_rng(1).random(len(model.labels))
    model = create_model(model.task, probabilities, model.labels, weights)
    auroc = goal.estimate_auroc(goal.compute_ranking_losses(model, 1))
    expected = roc_auc_score(model.labels, probabilities[:, 1], sample_weight=weights)
    assert auroc.mean == pytest.approx(expected)


def test_auroc_margin_matches_spread_over_samples():
    models = [simulate_rare_class(seed) for seed in range(200)]
    estimates = [goal.estimate_auroc(goal.compute_ranking_losses(model, 1)) for model in models]
    spread = np.std([estimate.mean for estimate in estimates])
    mean_margin = np.mean([estimate.margin for estimate in estimates])
    assert mean_margin == pytest.approx(1.96 * spread, rel=0.15)


def test_find_ranked_class_detects_signal_and_rarely_noise():
    assert goal.find_ranked_class(simulate_rare_class(0)).name == "yes"
    noise_models = [simulate_rare_class(seed, 150, signal_scale=0) for seed in range(200)]
    detection_count = sum(goal.find_ranked_class(model) is not None for model in noise_models)
    assert detection_count <= 10


def test_find_ranked_class_finds_the_only_informative_one_of_many_classes():
    generator = np.random.default_rng(0)
    labels = np.concatenate([np.repeat(np.arange(1, 200), 10), np.zeros(100, int)])
    scores = generator.random((len(labels), 200))
    weights = 1 + generator.random(len(labels))
    task = ClassificationTask([f"class {index}" for index in range(200)])
    assert goal.find_ranked_class(create_model(task, scores, labels, weights)) is None

    scores[labels == 150, 150] += 0.7
    ranked_class = goal.find_ranked_class(create_model(task, scores, labels, weights))
    expected_auroc = roc_auc_score(labels == 150, scores[:, 150], sample_weight=weights)
    assert ranked_class.name == "class 150"
    assert ranked_class.auroc.mean == pytest.approx(expected_auroc)


def test_find_ranked_class_counts_only_labeled_rows():
    task = MultilabelTask(["a"])
    labels = np.full((1000, 1), np.nan)
    labels[:15, 0] = [0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 0, 0, 1, 0]
    scores = np.linspace(0, 1, 1000)[:, None]
    assert goal.find_ranked_class(create_model(task, scores, labels)) is None

    labels[:15, 0] = np.arange(15) >= 10
    assert goal.find_ranked_class(create_model(task, scores, labels)).name == "a"


def test_accepted_error_without_errors_has_positive_margin():
    metrics = AcceptanceMetrics(accepted_fraction=0.1, error_rate=0, error_rate_lower_bound=0)
    assert goal.estimate_accepted_error(metrics, 300).upper_bound == pytest.approx(0.1135, abs=1e-3)
    assert goal.estimate_accepted_error(AcceptanceMetrics(accepted_fraction=0), 300) is None
