"""`DirectLoss` and top-k targets against scipy."""

import numpy as np
import pytest
import torch
from helpers import TINY
from scipy import special, stats
from torch.testing import assert_close

from end2_lightning import check_method, load
from end2_lightning.losses.direct import DirectLoss
from end2_lightning.losses.top_k import compute_top_k_loss, pack_top_k_targets, summarize_members

METHODS = [
    DirectLoss(),
    DirectLoss(soft_temperature=3.0),
    DirectLoss(top_k=5),
    DirectLoss(soft_temperature=3.0, top_k=5),
]


def sample_normal(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def compute_ensemble_statistics(teacher):
    """Return the mean [N, K] and the mutual information [N] of the logits `teacher` [N, M, K]."""
    members = special.softmax(teacher.numpy(), -1)
    mean = members.mean(1)
    return mean, stats.entropy(mean, axis=1) - stats.entropy(members, axis=2).mean(1)


@pytest.mark.parametrize("method", METHODS)
def test_direct_loss_passes_check_method(method):
    check_method(method)


def test_direct_loss_matches_formula():
    outputs = sample_normal(6, 5)
    teacher = 2 * sample_normal(6, 7, 4, seed=1)
    mean, knowledge = compute_ensemble_statistics(teacher)
    student_mean = special.softmax(outputs[:, :-1].numpy(), -1)
    student_knowledge = special.expit(outputs[:, -1].numpy()) * stats.entropy(student_mean, axis=1)
    knowledge_error = np.sqrt(student_knowledge + 1e-6) - np.sqrt(knowledge + 1e-6)
    expected = stats.entropy(mean, student_mean, axis=1) + 3 * knowledge_error**2

    method = DirectLoss(knowledge_weight=3)
    np.testing.assert_allclose(method.loss(outputs, method.targets(teacher, 1.0), 1.0), expected)
    np.testing.assert_allclose(method.predict(outputs).knowledge, student_knowledge)


@pytest.mark.parametrize("method", [DirectLoss(), DirectLoss(soft_temperature=3.0, top_k=5)])
def test_direct_loss_is_zero_at_ensemble_prediction(method):
    teacher = 2 * sample_normal(6, 7, 30)
    mean, knowledge = compute_ensemble_statistics(teacher)
    fraction_logit = special.logit(knowledge / stats.entropy(mean, axis=1))
    outputs = torch.from_numpy(np.column_stack([np.log(mean), fraction_logit]))
    losses = method.loss(outputs, method.targets(teacher, 1.0), 1.0)
    np.testing.assert_allclose(losses, 0, atol=1e-12)


@pytest.mark.parametrize("fraction_logit", [-100.0, 100.0])
def test_saturated_fraction_keeps_gradient(fraction_logit):
    method = DirectLoss()
    outputs = torch.tensor([[0.0, 0.0, 0.0, fraction_logit]], requires_grad=True)
    targets = method.targets(2 * sample_normal(1, 7, 3).float(), 1.0)
    method.loss(outputs, targets, 1.0).backward()
    assert outputs.grad[0, -1] * np.sign(fraction_logit) > 0.1


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("scale", [1, 30])
def test_direct_loss_in_float32_matches_float64(method, scale):
    teacher = scale * sample_normal(4, 3, 5000)
    outputs = scale * sample_normal(4, 5001, seed=1)
    targets = method.targets(teacher, 1.0)
    results = []
    for dtype in (torch.float32, torch.float64):
        inputs = outputs.to(dtype).requires_grad_()
        losses = method.loss(inputs, targets.to(dtype), 1.0)
        assert losses.dtype == dtype
        (gradient,) = torch.autograd.grad(losses.sum(), inputs)
        results.append((losses, gradient))
    assert_close(*results, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_summary_has_uncertainties_of_all_classes():
    teacher = 3 * sample_normal(6, 7, 40)
    mean, knowledge = compute_ensemble_statistics(teacher)
    summary = summarize_members(teacher.unbind(1), top_k=5)

    descending_mean = -np.sort(-mean)
    np.testing.assert_array_equal(summary.class_indices, np.argsort(-mean)[:, :5])
    np.testing.assert_allclose(summary.probabilities[:, :5], descending_mean[:, :5])
    np.testing.assert_allclose(summary.probabilities[:, 5], descending_mean[:, 5:].sum(1))
    np.testing.assert_allclose(summary.total, stats.entropy(mean, axis=1))
    np.testing.assert_allclose(summary.knowledge, knowledge)


@pytest.mark.parametrize("top_k", [5, 39, 100])
def test_top_k_loss_equals_kl_of_merged_classes(top_k):
    teacher = 3 * sample_normal(6, 7, 40)
    logits = sample_normal(6, 40, seed=1)
    mean, _ = compute_ensemble_statistics(teacher)
    order = np.argsort(-mean)
    bucket_starts = np.arange(min(top_k + 1, 40))
    merged = []
    for probabilities in (mean, special.softmax(logits.numpy(), -1)):
        ordered = np.take_along_axis(probabilities, order, 1)
        merged.append(np.add.reduceat(ordered, bucket_starts, axis=1))

    targets = pack_top_k_targets(summarize_members(teacher.unbind(1), top_k))
    np.testing.assert_allclose(compute_top_k_loss(logits, targets), stats.entropy(*merged, axis=1))


@pytest.mark.parametrize("method", METHODS)
def test_direct_loss_reads_no_tensor_values(method):
    """A meta tensor has no values, so a host synchronization or a branch on one raises."""
    targets = method.targets(sample_normal(4, 3, 20), 1.0).to("meta")
    outputs = torch.empty(4, 21, device="meta", dtype=torch.float64, requires_grad=True)
    method.loss(outputs, targets, 1.0).sum().backward()
    assert outputs.grad.shape == (4, 21)


def test_direct_student_exports_to_onnx(workspace, tables_only):
    run = workspace.run_command(*TINY, "variant=end2_direct_aux")
    assert run.exit_code == 0, run.stderr
    model = load(run.directory)
    model.export(workspace.directory / "direct.onnx")

    inputs = np.random.default_rng(0).normal(0, 200, (20, 2))
    expected = model.predict(inputs)["knowledge_uncertainty"]
    actual = load(workspace.directory / "direct.onnx").predict(inputs)["knowledge_uncertainty"]
    assert expected.min() > 0
    np.testing.assert_allclose(actual, expected, atol=1e-4)
