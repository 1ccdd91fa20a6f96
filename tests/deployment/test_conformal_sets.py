"""Conformal prediction sets, on two Gaussian classes with their Bayes-optimal classifier."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import raises_user_error
from torch import nn
from untrained_models import build_untrained_bundle, deploy_bundle

from end2_lightning import Labelled
from end2_lightning.serving.torch_predictor import Predictor


def build_linear_network(input_shape, output_size):
    return nn.Linear(input_shape[0], output_size)


def deploy_bayes_classifier(separation, rare_fraction, row_count=6000, by_class=False):
    """Return the deployment at 90% coverage and its test outputs. The class means are `separation` apart."""
    generator = torch.Generator().manual_seed(0)
    is_rare = torch.rand(3 * row_count, generator=generator) < rare_fraction
    labels = is_rare.long()
    inputs = torch.randn(3 * row_count, 1, generator=generator) + separation * labels[:, None]
    dataset = Labelled(inputs, labels)

    # The log odds of the rare class are `separation * x + bias`.
    bias = np.log(rare_fraction / (1 - rare_fraction)) - separation**2 / 2
    weights = {
        "weight": torch.tensor([[0.0], [separation]]),
        "bias": torch.tensor([0, bias]).float(),
    }
    network_spec = {"_target_": f"{__name__}.build_linear_network"}
    bundle = build_untrained_bundle(inputs, network_spec=network_spec, scaling="none")
    bundle = replace(bundle, network_weights=[weights, weights])

    train = dataset[:500]
    validation = dataset[row_count : 2 * row_count]
    test = dataset[2 * row_count :]
    deployment = deploy_bundle(bundle, train, validation, test, coverage=0.9, by_class=by_class)
    return deployment, Predictor(deployment.bundle).predict(test.inputs)


def test_prediction_set_always_contains_prediction():
    deployment, outputs = deploy_bayes_classifier(separation=8, rare_fraction=0.5)
    assert (outputs["prediction_set"] == outputs["prediction"]).all()
    assert deployment.record.coverage > 0.99
    assert deployment.findings == []


def test_marginal_calibration_warns_of_undercovered_rare_class():
    deployment, _ = deploy_bayes_classifier(separation=1, rare_fraction=0.05)
    assert deployment.record.coverage_by_class["rare"].coverage < 0.1
    finding = deployment.findings[0]
    assert finding.code == "classes_undercovered"
    assert "'rare'" in finding.sentence
    assert "by_class=true" in finding.next_step


def test_per_class_calibration_covers_rare_class():
    deployment, _ = deploy_bayes_classifier(separation=1, rare_fraction=0.05, by_class=True)
    coverage_by_class = deployment.record.coverage_by_class
    assert coverage_by_class["rare"].coverage == pytest.approx(0.9, abs=0.05)
    # The common class is nearly always the prediction, which every set contains.
    assert coverage_by_class["common"].coverage >= 0.9
    assert deployment.findings == []


def test_class_with_too_few_rows_is_in_every_set():
    deployment, outputs = deploy_bayes_classifier(
        separation=1, rare_fraction=0.01, row_count=300, by_class=True
    )
    assert outputs["prediction_set"].str.contains("rare").all()
    finding = deployment.findings[0]
    assert finding.code == "class_in_every_set"
    assert "'rare'" in finding.sentence


def test_by_class_raises_without_coverage(workspace):
    with raises_user_error("missing_setting", match=r"calibration\.coverage"):
        workspace.prepare_experiment("calibration.by_class=true")


def test_by_class_raises_for_regression(workspace):
    with raises_user_error("unsupported_setting", match=r"calibration\.by_class.*regression"):
        workspace.prepare_experiment(
            "data=cubic", "calibration.by_class=true", "calibration.coverage=0.9"
        )
