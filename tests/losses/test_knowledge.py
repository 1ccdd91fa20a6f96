"""The float32 losses against float64, and the estimates from a sample of members against the entire ensemble."""

import itertools

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.testing import assert_close

from end2_lightning.losses import knowledge
from end2_lightning.losses.categorical import DistillationLoss, SupervisedLoss, predict_ensemble
from end2_lightning.losses.direct import DirectLoss
from end2_lightning.losses.dirichlet import DirichletNLLLoss, MomentMatchingLoss


def draw_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def draw_member_logits(row_count, member_count, class_count):
    shared_logits = 2 * draw_normal(row_count, 1, class_count, seed=1)
    return shared_logits + draw_normal(row_count, member_count, class_count, seed=2)


def compute_gradient(compute_loss, outputs, targets):
    outputs = outputs.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(compute_loss(outputs, targets, 1.0).sum(), outputs)
    return gradient


@pytest.mark.parametrize("class_count", [2, 10, 1000])
def test_float32_dirichlet_knowledge_matches_scipy(class_count):
    scales = torch.linspace(0, 8, 500)[:, None]
    log_mean = (scales * draw_normal(500, class_count)).log_softmax(-1)
    log_precision = 6 + 5 * draw_normal(500, seed=1).clamp(-2, 2)
    alpha = (log_mean + log_precision[:, None]).exp().numpy()
    mean = log_mean.exp().numpy()
    precision = alpha.sum(-1, keepdims=True)
    data = (mean * (special.digamma(precision + 1) - special.digamma(alpha + 1))).sum(-1)
    expected = stats.entropy(mean, axis=-1) - data

    actual = knowledge.compute_dirichlet_knowledge(log_mean.float(), log_precision.float())

    assert actual.dtype == torch.float32
    floor = knowledge.KNOWLEDGE_FLOOR
    np.testing.assert_allclose((actual + floor).sqrt(), np.sqrt(expected + floor), atol=5e-4)


@pytest.mark.parametrize("class_count", [3, 1000])
@pytest.mark.parametrize(
    "method",
    [
        SupervisedLoss(),
        DistillationLoss(),
        MomentMatchingLoss(soft_temperature=3.0),
        DirectLoss(soft_temperature=3.0),
    ],
    ids=lambda method: type(method).__name__,
)
def test_float32_loss_and_gradient_match_float64(method, class_count):
    supervision = draw_member_logits(200, 5, class_count)
    if not method.uses_teacher:
        supervision = supervision[:, 0].softmax(-1)
    targets = method.targets(supervision, 1.0)
    outputs = 4 * draw_normal(200, method.output_size(class_count))
    outputs[:, -1] += 4

    loss = method.loss(outputs.float(), targets.float(), 1.0)
    gradient = compute_gradient(method.loss, outputs.float(), targets.float())

    assert method.supports_float32
    assert loss.dtype == torch.float32
    assert_close(loss.double(), method.loss(outputs, targets, 1.0), rtol=1e-4, atol=1e-4)
    expected_gradient = compute_gradient(method.loss, outputs, targets)
    assert_close(gradient.double(), expected_gradient, rtol=1e-3, atol=2e-4)


def test_subclass_inherits_neither_float32_nor_sampling():
    class CustomLoss(MomentMatchingLoss):
        pass

    assert CustomLoss().min_dtype == torch.float64
    assert not CustomLoss.supports_sampling


def average_over_samples(compute_value, logits, sample_size):
    """Return the mean of `compute_value` over every sample of the members in `logits` [N, M, K]."""
    samples = itertools.combinations(range(logits.shape[1]), sample_size)
    values = [compute_value(logits[:, list(sample)]) for sample in samples]
    return torch.stack(values).mean(0)


def test_jackknife_removes_most_of_sample_bias():
    logits = draw_member_logits(100, 12, 5)
    expected = predict_ensemble(logits).knowledge.mean()

    def estimate_knowledge(sample):
        return knowledge.estimate_ensemble_knowledge(sample.softmax(-1), member_count=12)

    corrected = average_over_samples(estimate_knowledge, logits, 4).mean()
    plain = average_over_samples(
        lambda sample: predict_ensemble(sample).knowledge, logits, 4
    ).mean()

    assert plain < 0.85 * expected
    assert corrected.item() == pytest.approx(expected.item(), rel=0.02)


@pytest.mark.parametrize("member_count", [1, 4])
def test_sample_of_all_members_gives_exact_knowledge(member_count):
    logits = draw_member_logits(50, member_count, 5)
    actual = knowledge.estimate_ensemble_knowledge(logits.softmax(-1), member_count)
    assert_close(actual, predict_ensemble(logits).knowledge)


@pytest.mark.parametrize("method", [DistillationLoss(), DirichletNLLLoss(soft_temperature=2.0)])
def test_sampled_gradient_is_unbiased(method):
    logits = draw_member_logits(20, 6, 4)
    outputs = draw_normal(20, 4)

    def compute_sampled_gradient(sample):
        targets = method.sampled_targets(sample, 1.0, member_count=6)
        return compute_gradient(method.sampled_loss, outputs, targets)

    expected = compute_gradient(method.loss, outputs, method.targets(logits, 1.0))
    assert_close(average_over_samples(compute_sampled_gradient, logits, 2), expected)


@pytest.mark.parametrize("method_class", [MomentMatchingLoss, DirectLoss])
def test_sampled_gradient_is_linear_in_targets(method_class):
    method = method_class(soft_temperature=2.0)
    logits = draw_member_logits(50, 6, 4)
    outputs = draw_normal(50, 5) * torch.tensor([1, 1, 1, 1, 12])
    first_targets = method.sampled_targets(logits[:, :3], 1.0, member_count=6)
    second_targets = method.sampled_targets(logits[:, 3:], 1.0, member_count=6)

    first = compute_gradient(method.sampled_loss, outputs, first_targets)
    second = compute_gradient(method.sampled_loss, outputs, second_targets)
    middle = compute_gradient(method.sampled_loss, outputs, (first_targets + second_targets) / 2)

    assert_close(middle, (first + second) / 2)


@pytest.mark.parametrize(("method_class", "start"), [(MomentMatchingLoss, 25), (DirectLoss, -25)])
def test_sampled_loss_recovers_ensemble_from_zero_knowledge(method_class, start):
    method = method_class()
    logits = draw_member_logits(20, 6, 4)
    targets = method.sampled_targets(logits, 1.0, member_count=6)
    outputs = torch.zeros(20, 5, dtype=torch.float64)
    outputs[:, -1] = start
    optimizer = torch.optim.Rprop([outputs.requires_grad_()], lr=0.1, step_sizes=(1e-6, 1))
    for _ in range(200):
        optimizer.zero_grad()
        method.sampled_loss(outputs, targets, 1.0).sum().backward()
        optimizer.step()

    actual = method.predict(outputs.detach())
    expected = predict_ensemble(logits)
    assert_close(actual.mean, expected.mean, rtol=0, atol=1e-3)
    assert_close(actual.knowledge, expected.knowledge, rtol=0, atol=1e-3)
