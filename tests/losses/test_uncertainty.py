"""The uncertainty measures of ensembles and of Dirichlets, and the temperature schedule."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import special, stats
from torch.distributions import Dirichlet, kl_divergence
from torch.testing import assert_close

from end2_lightning.config import TemperatureConfig
from end2_lightning.losses import categorical, dirichlet

# Training flushes subnormal numbers to zero in the entire process.
normal_floats = partial(st.floats, allow_subnormal=False)
LOGIT_SHAPES = array_shapes(min_dims=3, max_dims=3, min_side=2, max_side=5)
MEMBER_LOGITS = arrays(np.float64, LOGIT_SHAPES, elements=normal_floats(-100, 100))
LOG_ALPHA_PAIRS = arrays(np.float64, (2, 4), elements=normal_floats(-4, 8))


@given(MEMBER_LOGITS)
def test_ensemble_uncertainties_match_scipy(logits):
    members = special.softmax(logits, -1)
    mean = members.mean(1)
    prediction = categorical.predict_ensemble(torch.from_numpy(logits))
    np.testing.assert_allclose(prediction.mean, mean, atol=1e-12)
    np.testing.assert_allclose(prediction.total, stats.entropy(mean, axis=-1), atol=1e-10)
    np.testing.assert_allclose(prediction.data, stats.entropy(members, axis=-1).mean(1), atol=1e-10)
    assert (prediction.knowledge >= 0).all()
    assert_close(prediction.data + prediction.knowledge, prediction.total)


def test_certain_disagreeing_members_have_only_knowledge_uncertainty():
    probabilities = torch.tensor([[[1.0, 0.0], [0.0, 1.0]]])
    prediction = categorical.predict_ensemble(probabilities.log())
    assert prediction.mean.tolist() == [[0.5, 0.5]]
    assert prediction.total.item() == pytest.approx(math.log(2))
    assert prediction.knowledge.item() == pytest.approx(math.log(2))
    assert prediction.data.item() == pytest.approx(0)


@pytest.mark.parametrize("member_count", [1, 7])
def test_identical_members_have_no_knowledge_uncertainty(member_count):
    generator = torch.Generator().manual_seed(0)
    logits = 10 * torch.randn(500, 1, 4, generator=generator)
    prediction = categorical.predict_ensemble(logits.expand(-1, member_count, -1))
    assert not prediction.knowledge.any()


def test_mutual_informations_sum_to_expected_pairwise_kl():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(6, 4, dtype=torch.float64, generator=generator)
    members = logits.softmax(-1)
    member_pairs = itertools.product(members.numpy(), repeat=2)
    expected = np.mean([stats.entropy(p, q) for p, q in member_pairs])

    mutual_information = categorical.predict_ensemble(logits).knowledge
    reverse_mutual_information = categorical.compute_reverse_mutual_information(members)
    assert (mutual_information + reverse_mutual_information).item() == pytest.approx(expected)


@pytest.mark.parametrize("alpha", [(0.3, 0.5), (1.0, 1.0), (40.0, 2.5)])
def test_dirichlet_data_uncertainty_equals_expected_entropy(alpha):
    expected_entropy = stats.beta(*alpha).expect(lambda p: stats.entropy([p, 1 - p]))
    log_alpha = torch.tensor(alpha, dtype=torch.float64).log()
    prediction = dirichlet.predict_dirichlet(log_alpha)
    assert prediction.data.item() == pytest.approx(expected_entropy, abs=1e-7)
    assert prediction.total.item() == pytest.approx(stats.entropy(alpha))


def test_dirichlet_knowledge_is_accurate_at_large_precision():
    alpha = torch.tensor([2e8, 3e8, 5e8], dtype=torch.float64)
    expected = (3 - 1) / (2 * 1e9)  # (K − 1) / (2α₀)
    prediction = dirichlet.predict_dirichlet(alpha.log())
    assert prediction.knowledge.item() == pytest.approx(expected, rel=1e-3)


@given(LOG_ALPHA_PAIRS)
def test_dirichlet_kl_matches_torch(log_alphas):
    alpha, beta = torch.from_numpy(log_alphas).exp()
    expected = kl_divergence(Dirichlet(alpha), Dirichlet(beta))
    assert_close(dirichlet.compute_dirichlet_kl(alpha, beta), expected)


@given(normal_floats(-1e4, 1e4))
def test_soft_clamp_keeps_gradient_and_small_values(value):
    tensor = torch.tensor(value, dtype=torch.float64, requires_grad=True)
    clamped = dirichlet.soft_clamp(tensor)
    clamped.backward()
    assert abs(clamped) < 30
    assert tensor.grad > 0
    if abs(value) <= 20:
        assert clamped == value


def test_annealed_temperature_falls_linearly_to_one():
    config = TemperatureConfig("annealed", initial=2.5, hold_until=0.4, reach_one_at=0.8)
    temperatures = [config.get_temperature(step, 500) for step in (0, 200, 300, 400, 499)]
    assert temperatures == pytest.approx([2.5, 2.5, 1.75, 1, 1])


def test_constant_temperature_keeps_initial_value():
    assert TemperatureConfig("constant", initial=2.5).get_temperature(499, 500) == 2.5
