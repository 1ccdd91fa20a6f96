"""The metrics of predictions against labels, compared with scikit-learn and with their definitions."""

import math

import numpy as np
import pytest
import sklearn.metrics
import torch

from end2_lightning.data.batch import Batch
from end2_lightning.losses import categorical
from end2_lightning.metrics.epoch_metrics import LoaderMetrics
from end2_lightning.metrics.predictive import score_predictions
from end2_lightning.tasks.classification import ClassificationTask

ROW_COUNT = 300
CLASS_COUNT = 4


def build_prediction(probabilities):
    logits = torch.tensor(probabilities, dtype=torch.float64).log()
    return categorical.predict_single(logits)


def compute_loader_metrics(prediction, labels, batch_size=1000):
    """Return the metrics that `LoaderMetrics` accumulates from batches of `batch_size` rows."""
    classes = list(range(prediction.mean.shape[1]))
    accumulator = LoaderMetrics(ClassificationTask(classes), is_distributed=False)
    for start in range(0, len(labels), batch_size):
        row_slice = slice(start, start + batch_size)
        batch = Batch.from_loader_batch((prediction.mean[row_slice], labels[row_slice]))
        accumulator.update(prediction[row_slice], batch, ignore_index=-100)
    return accumulator.compute()


@pytest.fixture
def labeled_prediction():
    """A random prediction, and labels that are sampled from it."""
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(ROW_COUNT, CLASS_COUNT, generator=generator)
    prediction = categorical.predict_single(logits)
    labels = torch.multinomial(prediction.mean, 1, generator=generator)[:, 0]
    return prediction, labels


@pytest.mark.parametrize("batch_size", [7, 1000])
def test_error_nll_and_brier_match_scikit_learn(labeled_prediction, batch_size):
    prediction, labels = labeled_prediction
    metrics = compute_loader_metrics(prediction, labels, batch_size)
    probabilities = prediction.mean.numpy()
    accuracy = sklearn.metrics.accuracy_score(labels, probabilities.argmax(1))
    one_hot_labels = np.eye(CLASS_COUNT)[labels]
    assert metrics["error"] == pytest.approx(1 - accuracy)
    assert metrics["nll"] == pytest.approx(sklearn.metrics.log_loss(labels, probabilities))
    assert metrics["brier"] == pytest.approx(
        sklearn.metrics.mean_squared_error(one_hot_labels, probabilities)
    )


def test_ece_matches_definition(labeled_prediction):
    prediction, labels = labeled_prediction
    metrics = compute_loader_metrics(prediction, labels)
    confidence = prediction.mean.numpy().max(1)
    is_correct = (prediction.mean.argmax(1) == labels).numpy()
    residuals = confidence - is_correct

    bin_sums, _ = np.histogram(confidence, 15, (0, 1), weights=residuals)
    assert metrics["ece"] == pytest.approx(np.abs(bin_sums).sum() / ROW_COUNT)
    adaptive_bin_means = residuals[confidence.argsort()].reshape(15, -1).mean(1)
    assert metrics["ece_adaptive"] == pytest.approx(np.abs(adaptive_bin_means).mean())


def test_ece_puts_full_confidence_in_last_bin():
    prediction = build_prediction([[0.95, 0.05], [1.0, 0.0]])
    metrics = score_predictions(ClassificationTask([0, 1]), 10, prediction, torch.tensor([0, 1]))
    assert metrics["ece"] == pytest.approx(0.475)


def compute_rejection_area(is_wrong):
    """Return the area under the count of remaining errors, as the rows of `is_wrong` are rejected in order."""
    error_count = is_wrong.sum()
    remaining_counts = np.append(error_count, error_count - is_wrong.cumsum())
    return np.trapezoid(remaining_counts)


def test_prr_and_aurc_match_definitions(labeled_prediction):
    prediction, labels = labeled_prediction
    metrics = compute_loader_metrics(prediction, labels)
    least_confident_first = prediction.mean.numpy().max(1).argsort()
    is_wrong = (prediction.mean.argmax(1) != labels).numpy()[least_confident_first]

    random_area = is_wrong.sum() * ROW_COUNT / 2
    model_area = compute_rejection_area(is_wrong)
    oracle_area = compute_rejection_area(np.sort(is_wrong)[::-1])
    expected_prr = (random_area - model_area) / (random_area - oracle_area)
    assert metrics["prr"] == pytest.approx(expected_prr, abs=1e-6)

    risks = [is_wrong[start:].mean() for start in range(ROW_COUNT)]
    assert metrics["aurc"] == pytest.approx(np.mean(risks))


@pytest.mark.parametrize("metric_name", ["aurc", "prr", "ece_adaptive"])
def test_metric_ignores_order_of_equally_confident_rows(metric_name):
    prediction = build_prediction([[0.9, 0.1]] * 4)
    error_last_metrics = compute_loader_metrics(prediction, torch.tensor([0, 0, 0, 1]))
    error_first_metrics = compute_loader_metrics(prediction, torch.tensor([1, 0, 0, 0]))
    assert error_last_metrics[metric_name] == error_first_metrics[metric_name]


def test_prr_is_nan_without_errors():
    prediction = build_prediction([[0.9, 0.1]] * 4)
    metrics = compute_loader_metrics(prediction, torch.zeros(4, dtype=torch.long))
    assert math.isnan(metrics["prr"])
