"""The regression losses and the Gaussian formulas, against torch.distributions and scipy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from torch.distributions import (
    Categorical,
    Gamma,
    MixtureSameFamily,
    Normal,
    StudentT,
    kl_divergence,
)
from torch.nn import functional
from torch.testing import assert_close

from end2_lightning.losses import gaussian, regression
from end2_lightning.losses.prediction import Prediction
from end2_lightning.metrics.predictive import score_predictions
from end2_lightning.tasks.regression import RegressionTask


def sample_normal(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def make_member_moments(row_count=5, member_count=4, seed=1):
    means = sample_normal(row_count, member_count, seed=seed)
    variances = sample_normal(row_count, member_count, seed=seed + 1).exp()
    return torch.stack([means, variances], -1)


def to_normal(prediction):
    return Normal(prediction.mean[:, 0], prediction.total.sqrt())


@given(
    seed=st.integers(0, 1000), member_count=st.integers(1, 6), offset=st.sampled_from([0.0, 1e6])
)
def test_ensemble_prediction_has_mixture_moments(seed, member_count, offset):
    means, variances = make_member_moments(3, member_count, seed).unbind(-1)
    weights = Categorical(torch.ones(member_count, dtype=torch.float64))
    mixture = MixtureSameFamily(weights, Normal(means, variances.sqrt()))
    prediction = gaussian.predict_ensemble(torch.stack([means + offset, variances], -1))
    assert_close(prediction.mean[:, 0] - offset, mixture.mean)
    assert_close(prediction.total, mixture.variance)
    assert_close(prediction.knowledge, means.var(1, correction=0))


def test_single_member_has_no_knowledge_variance():
    prediction = gaussian.predict_ensemble(torch.tensor([[[1.0, 4.0]]]))
    assert prediction.total.item() == 4
    assert prediction.knowledge.item() == 0


@pytest.mark.parametrize("degrees", [None, 3.01, 7.5, 1e6])
def test_regression_metrics_match_scipy(degrees):
    mean = sample_normal(12)
    scale = sample_normal(12, seed=1).exp()
    targets = 2 * sample_normal(12, seed=2)
    if degrees is None:
        distribution = stats.norm(mean, scale)
        row_degrees = None
    else:
        distribution = stats.t(degrees, mean, scale)
        row_degrees = torch.full((12,), degrees, dtype=torch.float64)
    prediction = Prediction(mean[:, None], torch.tensor(distribution.var()), degrees=row_degrees)
    y = targets.numpy()

    def compute_crps_integrand(distance):
        return distribution.cdf(y - distance) ** 2 + distribution.sf(y + distance) ** 2

    crps, _ = integrate.quad_vec(compute_crps_integrand, 0, np.inf)
    lower, upper = distribution.interval(0.95)
    expected = {
        "rmse": np.sqrt(np.square(y - mean.numpy()).mean()),
        "nll": -distribution.logpdf(y).mean(),
        "crps": crps.mean(),
        "coverage_95": ((lower <= y) & (y <= upper)).mean(),
    }
    assert score_predictions(RegressionTask(), 15, prediction, targets) == pytest.approx(
        expected, rel=1e-6
    )
    np.testing.assert_allclose(
        gaussian.compute_half_width_95(prediction), (upper - lower) / 2, rtol=1e-7
    )


@pytest.mark.parametrize("rule", ["nll", "beta_nll", "mse"])
def test_supervised_loss_matches_formula(rule):
    outputs = sample_normal(5, 2)
    targets = sample_normal(5, 1, seed=1)
    mean = outputs[:, 0]
    standard_deviation = (functional.softplus(outputs[:, 1]) + 1e-6).sqrt()
    nll = -Normal(mean, standard_deviation).log_prob(targets[:, 0])
    expected = {
        "nll": nll,
        "beta_nll": nll * standard_deviation,
        "mse": (mean - targets[:, 0]) ** 2,
    }
    assert_close(
        regression.SupervisedRegressionLoss(rule).loss(outputs, targets, 1.0), expected[rule]
    )


def test_distillation_loss_equals_gaussian_kl():
    method = regression.GaussianDistillationLoss()
    outputs = sample_normal(5, 2)
    teacher = make_member_moments()
    expected = kl_divergence(
        to_normal(gaussian.predict_ensemble(teacher)), to_normal(method.predict(outputs))
    )
    assert_close(method.loss(outputs, method.targets(teacher, 1.0), 1.0), expected)


def test_normal_gamma_loss_and_prediction_match_torch():
    method = regression.NormalGammaNLLLoss()
    outputs = sample_normal(5, 3)
    mean = outputs[:, :1]
    kappa = outputs[:, 2:].exp()
    nu = kappa + 3
    scale = (-outputs[:, 1:2]).exp() / nu

    teacher = make_member_moments()
    precisions = 1 / teacher[..., 1]
    log_likelihood = Gamma(nu / 2, 1 / (2 * scale)).log_prob(precisions)
    log_likelihood += Normal(mean, (kappa * precisions).rsqrt()).log_prob(teacher[..., 0])
    assert_close(method.loss(outputs, method.targets(teacher, 1.0), 1.0), -log_likelihood.mean(1))

    prediction = method.predict(outputs)
    expected_data_variance = 1 / (scale * (nu - 2))
    assert_close(prediction.data, expected_data_variance[:, 0])
    squared_scale = (kappa + 1) / (kappa * nu * scale)
    expected_nll = -StudentT(nu, mean, squared_scale**0.5).log_prob(torch.tensor(1.0))
    assert_close(RegressionTask().compute_nll(prediction, torch.ones(5)), expected_nll[:, 0])


def test_moment_matching_loss_is_zero_only_at_ensemble_moments():
    method = regression.GaussianMomentMatchingLoss()
    teacher = make_member_moments()
    targets = method.targets(teacher, 1.0)
    ensemble = gaussian.predict_ensemble(teacher)
    outputs = torch.stack([ensemble.mean[:, 0], ensemble.data.log(), ensemble.knowledge.log()], 1)
    assert method.loss(outputs, targets, 1.0).max() < 1e-20

    perturbed_outputs = outputs + 0.1 * torch.eye(3)[:, None]
    assert method.loss(perturbed_outputs, targets, 1.0).min() > 1e-6
