"""The classification losses against their formulas, and `check_method`."""

import numpy as np
import pytest
import torch
from helpers import raises_user_error
from scipy import special, stats
from torch.distributions import Dirichlet, kl_divergence
from torch.nn import functional
from torch.testing import assert_close

from end2_lightning import check_method
from end2_lightning.losses import categorical, regression
from end2_lightning.losses.categorical import DistillationLoss, SupervisedLoss
from end2_lightning.losses.dirichlet import (
    DirichletNLLLoss,
    MomentMatchingLoss,
    PriorNetworkLoss,
    ProxyDirichletLoss,
)

METHODS = [
    SupervisedLoss(),
    SupervisedLoss("brier"),
    DistillationLoss(),
    DirichletNLLLoss(),
    ProxyDirichletLoss(),
    MomentMatchingLoss(),
    PriorNetworkLoss(),
]
REGRESSION_METHODS = [
    *map(regression.SupervisedRegressionLoss, regression.SCORING_RULES),
    regression.GaussianDistillationLoss(),
    regression.NormalGammaNLLLoss(),
    regression.GaussianMomentMatchingLoss(),
]
# The members' probabilities [M, K] for one row.
EXTREME_ENSEMBLES = {
    "zeros": [[1.0, 0, 0], [0, 1.0, 0]],
    "tiny": [[1.0, 1e-39, 1e-39], [1.0, 1e-39, 1e-39]],
    "identical": [[0.2, 0.3, 0.5]] * 3,
    "single_member": [[0.2, 0.3, 0.5]],
}


def get_class_name(method):
    return type(method).__name__


def sample_normal(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def compute_loss(method, outputs, teacher, temperature=1.0):
    targets = method.targets(teacher, temperature)
    return method.loss(outputs, targets, temperature)


def test_supervised_nll_equals_cross_entropy():
    outputs = sample_normal(5, 3)
    labels = torch.tensor([0, 1, 2, 0, 1])
    one_hot = functional.one_hot(labels).double()
    expected = functional.cross_entropy(outputs, labels, reduction="none")
    assert_close(compute_loss(SupervisedLoss(), outputs, one_hot), expected)


def test_supervised_brier_equals_mean_squared_error():
    outputs = sample_normal(5, 3)
    one_hot = functional.one_hot(torch.tensor([0, 1, 2, 0, 1])).double()
    expected = functional.mse_loss(outputs.softmax(1), one_hot)
    assert_close(compute_loss(SupervisedLoss("brier"), outputs, one_hot).mean(), expected)


@pytest.mark.parametrize("temperature", [1.0, 2.5])
def test_distillation_loss_equals_scaled_kl(temperature):
    outputs = sample_normal(5, 3)
    teacher = 3 * sample_normal(5, 7, 3, seed=1)
    teacher_mean = special.softmax(teacher.numpy() / temperature, -1).mean(1)
    student_mean = special.softmax(outputs.numpy() / temperature, -1)
    expected = temperature**2 * stats.entropy(teacher_mean, student_mean, axis=1)
    np.testing.assert_allclose(
        compute_loss(DistillationLoss(), outputs, teacher, temperature), expected
    )


@pytest.mark.parametrize("temperature", [1.0, 2.5])
def test_dirichlet_nll_loss_matches_scipy(temperature):
    outputs = sample_normal(5, 3)
    teacher = 2 * sample_normal(5, 7, 3, seed=1)
    probabilities = special.softmax(teacher.numpy() / temperature, -1)
    smoothed_probabilities = 0.999 * (probabilities - 1 / 3) + 1 / 3
    alphas = np.exp(outputs.numpy() / temperature)
    expected = []
    for alpha, members in zip(alphas, smoothed_probabilities, strict=True):
        log_likelihood = stats.dirichlet(alpha).logpdf(members.T).mean()
        expected.append(-(temperature**2) * log_likelihood)
    actual = compute_loss(DirichletNLLLoss(), outputs, teacher, temperature)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_proxy_loss_equals_reverse_kl():
    outputs = sample_normal(5, 3)
    teacher = sample_normal(5, 7, 3, seed=1)
    members = 0.999 * (teacher.softmax(-1) - 1 / 3) + 1 / 3
    mean = members.mean(1)
    log_ratios = mean.log() - members.log().mean(1)
    precision = (3 - 1) / (2 * (mean * log_ratios).sum(1))
    proxy = Dirichlet(mean * precision[:, None] + 1)
    expected = kl_divergence(Dirichlet(outputs.exp() + 1), proxy) / precision
    assert_close(
        compute_loss(ProxyDirichletLoss(), outputs, teacher), expected, rtol=1e-5, atol=1e-6
    )


def test_proxy_prediction_offset_is_optional():
    outputs = sample_normal(5, 3)
    assert_close(ProxyDirichletLoss().predict(outputs).concentration, outputs.exp() + 1)
    assert_close(
        ProxyDirichletLoss(predict_with_offset=False).predict(outputs).concentration, outputs.exp()
    )


def test_moment_matching_loss_matches_formula():
    outputs = sample_normal(5, 4)
    student_mean = special.softmax(outputs[:, :3].numpy(), 1)
    precision = outputs[:, 3:].exp().numpy()
    alpha = student_mean * precision
    digamma_differences = special.digamma(alpha + 1) - special.digamma(precision + 1)
    expected_entropy = -(student_mean * digamma_differences).sum(1)
    student_knowledge = stats.entropy(student_mean, axis=1) - expected_entropy

    teacher = sample_normal(5, 7, 3, seed=1)
    members = special.softmax(teacher.numpy(), -1)
    teacher_mean = members.mean(1)
    teacher_knowledge = stats.entropy(teacher_mean, axis=1) - stats.entropy(members, axis=2).mean(1)

    knowledge_error = np.sqrt(student_knowledge + 1e-6) - np.sqrt(teacher_knowledge + 1e-6)
    expected = stats.entropy(teacher_mean, student_mean, axis=1) + 3 * knowledge_error**2
    actual = compute_loss(MomentMatchingLoss(knowledge_weight=3), outputs, teacher)
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize("log_precision", [0, 25], ids=["flat", "overshot"])
def test_moment_matching_optimum_has_ensemble_uncertainties(log_precision):
    method = MomentMatchingLoss()
    teacher = 2 * sample_normal(6, 10, 3)
    outputs = torch.zeros(6, 4, dtype=torch.float64)
    outputs[:, -1] = log_precision
    optimizer = torch.optim.Adam([outputs.requires_grad_()], lr=0.1)
    for _ in range(700):
        optimizer.zero_grad()
        compute_loss(method, outputs, teacher).sum().backward()
        optimizer.step()

    actual = method.predict(outputs.detach()).get_uncertainties()
    expected = categorical.predict_ensemble(teacher).get_uncertainties()
    assert_close(actual, expected, atol=1e-3, rtol=0)


def test_prior_network_loss_targets_sharp_or_flat_dirichlet():
    outputs = sample_normal(2, 3)
    labels = torch.tensor([[0.0, 1, 0], [0, 0, 0]], dtype=torch.float64)
    target_alpha = torch.tensor([[1.0, 101, 1], [1, 1, 1]], dtype=torch.float64)
    expected = kl_divergence(Dirichlet(outputs.exp()), Dirichlet(target_alpha)) / 100
    assert_close(compute_loss(PriorNetworkLoss(), outputs, labels), expected)


@pytest.mark.parametrize("method_class", [DirichletNLLLoss, ProxyDirichletLoss, MomentMatchingLoss])
def test_soft_temperature_adds_distillation_loss(method_class):
    plain_method = method_class()
    soft_method = method_class(soft_temperature=3)
    check_method(soft_method)

    outputs = sample_normal(5, plain_method.output_size(3))
    teacher = sample_normal(5, 7, 3, seed=1)
    soft_loss = compute_loss(soft_method, outputs, teacher)
    added_loss = soft_loss - compute_loss(plain_method, outputs, teacher)
    assert_close(
        added_loss, compute_loss(DistillationLoss(), outputs[:, :3], teacher, temperature=3.0)
    )


@pytest.mark.parametrize("method", METHODS, ids=get_class_name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ensemble_name", EXTREME_ENSEMBLES)
def test_loss_is_finite_for_extreme_inputs(method, dtype, ensemble_name):
    extreme_values = [torch.tensor([-100.0, 100.0])] * method.output_size(3)
    outputs = torch.cartesian_prod(*extreme_values).to(dtype).requires_grad_()
    probabilities = torch.tensor(EXTREME_ENSEMBLES[ensemble_name], dtype=torch.float64)
    teacher = probabilities.log().expand(len(outputs), -1, -1)
    if not method.uses_teacher:
        labels = teacher[:, 0, :-1].argmax(-1)  # As in a real batch, one class may be absent.
        teacher = functional.one_hot(labels, 3).double()

    losses = compute_loss(method, outputs.double(), teacher)
    losses.mean().backward()
    assert losses.isfinite().all()
    assert outputs.grad.isfinite().all()
    assert method.predict(outputs.detach()).is_finite()


@pytest.mark.parametrize("method", [*METHODS, *REGRESSION_METHODS], ids=get_class_name)
def test_built_in_method_satisfies_contract(method):
    check_method(method)
    prediction = method.predict(sample_normal(2, method.output_size(3)))
    has_only_total = method.family in ("individual", "end")
    assert (prediction.knowledge is None) == has_only_total


class ReducedLoss(DistillationLoss):
    def loss(self, outputs, targets, temperature):
        return super().loss(outputs, targets, temperature).mean()


class RowMixingLoss(DistillationLoss):
    def loss(self, outputs, targets, temperature):
        return super().loss(outputs, targets, temperature).cumsum(1).flip(1)


class RowMixingTargets(DistillationLoss):
    def targets(self, teacher, temperature):
        return teacher.mean(1).softmax(0)


class OverflowingLoss(DistillationLoss):
    def loss(self, outputs, targets, temperature):
        return (10 * outputs).exp().sum(-1)


class RandomPrediction(DistillationLoss):
    def predict(self, outputs):
        return super().predict(outputs + torch.randn_like(outputs))


class IndexDependentPrediction(DistillationLoss):
    def predict(self, outputs):
        return super().predict(outputs + sample_normal(*outputs.shape))


class MisshapenTargets(DistillationLoss):
    def targets(self, teacher, temperature):
        return teacher.flatten(1)[:, 1:2].repeat(1, 7)


@pytest.mark.parametrize(
    ("method_class", "rule"),
    [
        (ReducedLoss, "one value for each example"),
        (RowMixingLoss, "on no others"),
        (RowMixingTargets, "other rows"),
        (OverflowingLoss, "finite"),
        (RandomPrediction, "deterministic"),
        (IndexDependentPrediction, "index in the batch"),
        (MisshapenTargets, "fails on outputs"),
    ],
)
def test_check_method_names_violated_rule(method_class, rule):
    with raises_user_error("method_contract_violation", rule):
        check_method(method_class())


class HeadPerMemberLoss(DistillationLoss):
    """Head m learns member m, so the ensemble must have exactly `head_count` members."""

    def __init__(self, head_count):
        self.head_count = head_count

    def split_heads(self, tensor):
        return tensor.unflatten(-1, (self.head_count, -1))

    def output_size(self, classes):
        return self.head_count * classes

    def targets(self, teacher, temperature):
        return teacher.softmax(-1).flatten(1)

    def loss(self, outputs, targets, temperature):
        log_probabilities = self.split_heads(outputs).log_softmax(-1)
        head_targets = self.split_heads(targets)
        return categorical.compute_categorical_kl(head_targets, log_probabilities).mean(-1)

    def predict(self, outputs):
        return categorical.predict_ensemble(self.split_heads(outputs))


class RowMixingHeadLoss(HeadPerMemberLoss):
    def loss(self, outputs, targets, temperature):
        return super().loss(outputs, targets, temperature).flip(1)


@pytest.mark.parametrize("head_count", [2, 4, 5, 8, 100])
def test_check_method_uses_supported_ensemble_size(head_count):
    check_method(HeadPerMemberLoss(head_count))
    with raises_user_error("method_contract_violation", "on no others"):
        check_method(RowMixingHeadLoss(head_count))
