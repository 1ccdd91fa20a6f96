"""Scores that are computed for many classes at once, against their definitions for one class."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn import metrics

from end2_lightning.deployment.calibration import (
    _compute_class_quantiles,
    compute_conformal_quantile,
)
from end2_lightning.deployment.row_scores import list_class_entries
from end2_lightning.metrics import feature_density
from end2_lightning.metrics.one_vs_rest import compute_one_vs_rest_areas
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.utils import chunks

CLASS_COUNT = 12
ROW_COUNT = 90


@pytest.fixture(autouse=True, params=[200, chunks.MAX_CHUNK_VALUES])
def chunk_size(request, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_CHUNK_VALUES", request.param)


@pytest.fixture
def labels():
    """Shuffled labels with one large class, several of equal size, one of a single row, and a last without rows."""
    row_counts = [40, 1, 5, 5, 5, 5, 5, 6, 6, 6, 6]
    sorted_labels = np.repeat(np.arange(CLASS_COUNT - 1), row_counts)
    return torch.from_numpy(np.random.default_rng(0).permutation(sorted_labels))


@pytest.mark.parametrize("decimals", [1, 12])
def test_one_vs_rest_areas_match_scikit_learn(labels, decimals):
    generator = np.random.default_rng(1)
    scores = generator.random((ROW_COUNT, CLASS_COUNT)).round(decimals)
    weights = np.stack([np.ones(ROW_COUNT), generator.random(ROW_COUNT)])
    weights[1, labels == 1] = 0
    weights[1, ::7] = 0

    areas = compute_one_vs_rest_areas(
        torch.from_numpy(scores), labels, torch.arange(CLASS_COUNT), torch.from_numpy(weights)
    )

    for subset, class_index in np.ndindex(2, CLASS_COUNT):
        arguments = (labels == class_index, scores[:, class_index])
        expected = [np.nan, np.nan]
        if weights[subset, labels == class_index].any():
            expected = [
                metrics.roc_auc_score(*arguments, sample_weight=weights[subset]),
                metrics.average_precision_score(*arguments, sample_weight=weights[subset]),
            ]
        np.testing.assert_allclose([area[subset, class_index] for area in areas], expected)


def test_feature_density_matches_scipy(labels):
    feature_count = 8
    generator = np.random.default_rng(2)
    reference = 100 + generator.normal(size=(ROW_COUNT, feature_count)) + labels.numpy()[:, None]
    reference[:, 0] = 0  # a dead unit
    features = reference[:30] + 0.1 * generator.normal(size=(30, feature_count))

    class_rows = [reference[labels == label] for label in labels.unique()]
    scatters = [len(rows) * np.cov(rows.T, bias=True) for rows in class_rows]
    pooled = sum(scatters) / ROW_COUNT
    jitter = feature_density.JITTER * reference.var(0).mean() * np.eye(feature_count)
    terms = []
    for rows, scatter in zip(class_rows, scatters, strict=True):
        covariance = (scatter + feature_count * pooled) / (len(rows) + feature_count) + jitter
        log_density = stats.multivariate_normal(rows.mean(0), covariance).logpdf(features)
        terms.append(log_density + np.log(len(rows) / ROW_COUNT))

    actual = feature_density.compute_negative_log_density(
        torch.from_numpy(features), torch.from_numpy(reference), labels
    )
    np.testing.assert_allclose(actual, -special.logsumexp(terms, axis=0), rtol=1e-6)


def test_class_quantiles_equal_quantile_of_each_class(labels):
    generator = np.random.default_rng(3)
    scores = torch.from_numpy(generator.random(ROW_COUNT))
    weights = torch.from_numpy(generator.uniform(0.5, 2, ROW_COUNT))
    entries = list_class_entries(ClassificationTask(list(range(CLASS_COUNT))), labels)

    actual = _compute_class_quantiles(scores, entries, 0.7, weights, CLASS_COUNT)

    masks = [labels == class_index for class_index in range(CLASS_COUNT)]
    expected = [compute_conformal_quantile(scores[mask], 0.7, weights[mask]) for mask in masks]
    assert actual.tolist() == expected
    assert actual.isinf().nonzero()[:, 0].tolist() == [1, CLASS_COUNT - 1]
