"""The SOAP optimizer."""

import copy

import numpy as np
import pytest
import torch
from scipy import linalg
from torch.testing import assert_close

from end2_lightning import soap
from end2_lightning.soap import SOAP


def draw_normal(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def apply_gradients(optimizer, parameter, gradients):
    """Run one step of `optimizer` for each of `gradients`, and return the final value of `parameter`."""
    for gradient in gradients:
        parameter.grad = gradient.clone()
        optimizer.step()
    return parameter.detach()


def run_soap(initial_value, gradients):
    parameter = initial_value.clone().requires_grad_()
    return apply_gradients(SOAP([parameter], lr=0.01, weight_decay=0.1), parameter, gradients)


def build_soap(parameter, lr, weight_decay):
    return SOAP([parameter], lr, weight_decay)


def build_adamw(parameter, lr, weight_decay):
    betas = (soap.MOMENTUM_DECAY, soap.VARIANCE_DECAY)
    return torch.optim.AdamW([parameter], lr, betas, soap.EPSILON, weight_decay)


@pytest.mark.parametrize("shape", [(7,), (3, 1, 7), (soap.MAX_ROTATED_SIZE + 1,) * 2])
def test_parameter_without_rotation_follows_adamw(shape):
    initial_value = draw_normal(*shape)
    gradients = draw_normal(10, *shape, seed=1).sign() * draw_normal(10, *shape, seed=2).exp()
    parameter = initial_value.clone().requires_grad_()
    expected = apply_gradients(build_adamw(parameter, 0.01, 0.1), parameter, gradients)
    assert_close(run_soap(initial_value, gradients), expected, rtol=0, atol=1e-6)


def test_second_update_is_adam_in_singular_basis_of_first_gradient():
    gradients = draw_normal(2, 4, 4)
    first_gradient, second_gradient = gradients.numpy()
    left, _, right_transposed = linalg.svd(first_gradient)
    right = right_transposed.T
    rotated_gradient = left.T @ second_gradient @ right
    first_variance = (left**2).T @ first_gradient**2 @ right**2
    mean = (0.9 * left.T @ first_gradient @ right + rotated_gradient) / 1.9
    variance = (0.95 * first_variance + rotated_gradient**2) / 1.95
    expected_update = left @ (mean / np.sqrt(variance)) @ right.T

    parameter = torch.zeros(4, 4, dtype=torch.float64, requires_grad=True)
    optimizer = SOAP([parameter], lr=1, weight_decay=0)
    apply_gradients(optimizer, parameter, gradients[:1]).zero_()
    result = apply_gradients(optimizer, parameter, gradients[1:])
    assert_close(-result.numpy(), expected_update, rtol=0, atol=1e-6)


def test_ill_conditioned_regression_converges_faster_than_with_adamw():
    rotation = torch.linalg.qr(draw_normal(16, 16)).Q
    inputs = draw_normal(200, 16, seed=1) * torch.logspace(0, -2, 16) @ rotation
    targets = inputs @ draw_normal(16, 8, seed=2)

    def minimize_loss(build_optimizer, lr):
        weight = torch.zeros(16, 8, dtype=torch.float64, requires_grad=True)
        optimizer = build_optimizer(weight, lr, 0)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=150)
        for _ in range(150):
            optimizer.zero_grad()
            loss = (inputs @ weight - targets).square().mean()
            loss.backward()
            optimizer.step()
            scheduler.step()
        return loss.item()

    learning_rates = (0.03, 0.1, 0.3, 1)
    adamw_loss = min(minimize_loss(build_adamw, lr) for lr in learning_rates)
    soap_loss = min(minimize_loss(build_soap, lr) for lr in learning_rates)
    assert soap_loss < adamw_loss / 5


def test_diverged_model_does_not_affect_its_batch():
    initial_value = draw_normal(3, 4, 4)
    gradients = draw_normal(40, 3, 4, 4, seed=1)
    gradients[5, 0] = torch.nan
    gradients[5, 1] = torch.inf
    result = run_soap(initial_value, gradients)
    assert result[:2].isnan().all()
    assert_close(result[2], run_soap(initial_value[2], gradients[:, 2]))


def test_update_is_bounded_after_basis_changes():
    # The gradients have rank one and change their direction, so most rotated variances are almost zero.
    gradients = draw_normal(70, 12, 1) * draw_normal(70, 1, 12, seed=1)
    parameter = torch.zeros(12, 12, dtype=torch.float64, requires_grad=True)
    optimizer = SOAP([parameter], lr=1, weight_decay=0)
    for gradient in gradients:
        parameter.data.zero_()
        update = apply_gradients(optimizer, parameter, [gradient])
        assert update.square().mean().sqrt() < 1.5


def test_restored_state_continues_exactly():
    initial_value = draw_normal(2, 5, 3)
    gradients = draw_normal(40, 2, 5, 3, seed=1)
    parameter = initial_value.clone().requires_grad_()
    optimizer = SOAP([parameter], lr=0.01, weight_decay=0.1)
    apply_gradients(optimizer, parameter, gradients[:20])

    restored_optimizer = SOAP([parameter], lr=0.01, weight_decay=0.1)
    restored_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    result = apply_gradients(restored_optimizer, parameter, gradients[20:])
    assert torch.equal(result, run_soap(initial_value, gradients))
