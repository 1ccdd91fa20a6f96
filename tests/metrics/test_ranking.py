"""Rank-based metrics against scikit-learn and SciPy."""

import numpy as np
import pytest
import sklearn.metrics
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from end2_lightning.losses.prediction import Prediction, concatenate_predictions
from end2_lightning.metrics.ranking import RocCurve, compute_auroc, compute_spearman
from end2_lightning.metrics.scorer import ModelScorer
from end2_lightning.tasks.classification import ClassificationTask

# There are few distinct values, so equal scores are common. A sigmoid would round the largest two to the same value.
SCORE_VALUES = [-3.0, 0.0, 1e-12, 0.5, 0.7, 98.0, 99.0]
SCORE_LISTS = st.lists(st.sampled_from(SCORE_VALUES), min_size=3, max_size=30)


def concatenate_scores(in_domain_scores, ood_scores):
    scores = np.array(in_domain_scores + ood_scores)
    is_ood = np.arange(len(scores)) >= len(in_domain_scores)
    return scores, is_ood


def build_prediction(uncertainties, batch_size):
    """Return a prediction with the total `uncertainties`, concatenated from batches of `batch_size`."""
    predictions = []
    for batch in torch.tensor(uncertainties, dtype=torch.float64).split(batch_size):
        predictions.append(Prediction(torch.ones(len(batch), 1), batch))
    return concatenate_predictions(predictions)


def compute_scorer_auroc(in_domain_scores, ood_scores, batch_size):
    predictions = {
        "test": build_prediction(in_domain_scores, batch_size),
        "ood": build_prediction(ood_scores, batch_size),
    }
    scorer = ModelScorer(ClassificationTask(), labels={}, bin_count=15)
    return scorer.compute_metrics(predictions)["ood_auroc_total"]


@given(SCORE_LISTS, SCORE_LISTS)
def test_detection_metrics_match_scikit_learn(in_domain_scores, ood_scores):
    scores, is_ood = concatenate_scores(in_domain_scores, ood_scores)
    score_tensor = torch.from_numpy(scores)
    is_ood_tensor = torch.from_numpy(is_ood)
    curve = RocCurve(score_tensor, is_ood_tensor)

    expected_auroc = sklearn.metrics.roc_auc_score(is_ood, scores)
    assert compute_auroc(score_tensor, is_ood_tensor).item() == pytest.approx(
        expected_auroc, abs=1e-6
    )

    expected_precision = sklearn.metrics.average_precision_score(is_ood, scores)
    assert curve.compute_average_precision().item() == pytest.approx(expected_precision, abs=1e-6)

    false_positive_rates, true_positive_rates, _ = sklearn.metrics.roc_curve(
        is_ood, scores, drop_intermediate=False
    )
    expected_rate = false_positive_rates[true_positive_rates >= 0.95][0]
    assert curve.compute_fpr_at_95_tpr().item() == pytest.approx(expected_rate, abs=1e-6)


@pytest.mark.filterwarnings("ignore:An input array is constant")
@given(SCORE_LISTS, st.randoms())
def test_spearman_matches_scipy(scores, generator):
    shuffled_scores = generator.sample(scores, len(scores))
    actual = compute_spearman(torch.tensor(scores), torch.tensor(shuffled_scores)).item()
    expected = stats.spearmanr(scores, shuffled_scores).statistic
    assert actual == pytest.approx(expected, nan_ok=True, abs=1e-9)


@given(SCORE_LISTS, SCORE_LISTS)
def test_scorer_auroc_matches_scikit_learn(in_domain_scores, ood_scores):
    scores, is_ood = concatenate_scores(in_domain_scores, ood_scores)
    expected = sklearn.metrics.roc_auc_score(is_ood, scores)
    assert compute_scorer_auroc(in_domain_scores, ood_scores, batch_size=4) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("batch_size", [1, 2])
def test_scorer_auroc_preserves_order_of_large_scores(batch_size):
    assert compute_scorer_auroc([97.0, 98.0], [99.0, 100.0], batch_size) == 1
