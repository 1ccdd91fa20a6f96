"""SOAP: AdamW in the eigenbasis of each weight matrix's gradient covariances.

A student fits noise-free targets, so conditioning limits it and not overfitting. On tables it reaches AdamW's fidelity
in less than half the steps.

Reference:
    Vyas et al. (2024), "SOAP: Improving and Stabilizing Shampoo using Adam".
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

#: The decay rate of the mean gradient.
MOMENTUM_DECAY = 0.9
#: The decay rate of the squared gradients and of the covariances.
VARIANCE_DECAY = 0.95
EPSILON = 1e-8
#: The steps between eigendecompositions. Before the first such interval ends, each power of two has one.
BASIS_UPDATE_INTERVAL = 32
#: A longer axis is not rotated, because an eigendecomposition takes cubic time.
MAX_ROTATED_SIZE = 256

type ParameterState = dict[str, Any]


class SOAP(Optimizer):
    """Updates each matrix with AdamW in a rotated basis, and each vector with plain AdamW.

    The last two axes of a parameter form a matrix [I, O]. Leading axes index independent matrices, so batched models
    stay independent. With the gradient G, and the eigenvectors U of E[G Gᵀ] and V of E[Gᵀ G]:

        update = U · (Uᵀ E[G] V / √E[(Uᵀ G V)²]) · Vᵀ

    Args:
        parameters: The parameters, or their groups.
        lr: The learning rate.
        weight_decay: The decoupled weight decay.
    """

    def __init__(self, parameters: ParamsT, lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    self._update_parameter(parameter, group["lr"], group["weight_decay"])
        return loss

    def _update_parameter(self, parameter: Tensor, lr: float, weight_decay: float) -> None:
        gradient = parameter.grad
        if gradient is None:
            return
        state = self.state[parameter]
        if not state:
            state.update(_create_state(parameter))
        state["step"] += 1
        step = state["step"]

        # A caller's autocast would round the rotations to 16 bits.
        with torch.autocast(parameter.device.type, enabled=False):
            direction = _compute_direction(state, gradient)
            _update_covariances(state, gradient)
            if step % BASIS_UPDATE_INTERVAL == 0 or step.bit_count() == 1:
                _update_bases(state)

        bias_correction = (1 - VARIANCE_DECAY**step) ** 0.5 / (1 - MOMENTUM_DECAY**step)
        parameter.mul_(1 - lr * weight_decay)
        parameter.sub_(direction, alpha=lr * bias_correction)


def _create_state(parameter: Tensor) -> ParameterState:
    """Return the initial state of `parameter`. It has a covariance and a basis for each side that is rotated."""
    state: ParameterState = {
        "step": 0,
        "momentum": torch.zeros_like(parameter),
        "variance": torch.zeros_like(parameter),
    }
    if parameter.ndim < 2 or 1 in parameter.shape[-2:]:
        return state
    for side, size in zip(("left", "right"), parameter.shape[-2:], strict=True):
        if size <= MAX_ROTATED_SIZE:
            covariance = parameter.new_zeros(*parameter.shape[:-2], size, size)
            state[f"{side}_covariance"] = covariance
            state[f"{side}_basis"] = torch.diag_embed(torch.ones_like(covariance[..., 0]))
    return state


def _compute_direction(state: ParameterState, gradient: Tensor) -> Tensor:
    """Add `gradient` to the moments in `state`, and return the update without its bias correction."""
    rotated_gradient = _rotate_matrix(state, gradient)
    state["momentum"].lerp_(rotated_gradient, 1 - MOMENTUM_DECAY)
    state["variance"].lerp_(rotated_gradient.square(), 1 - VARIANCE_DECAY)
    direction = state["momentum"] / state["variance"].sqrt().add_(EPSILON)
    if "left_basis" in state:
        direction = state["left_basis"] @ direction
    if "right_basis" in state:
        direction = direction @ state["right_basis"].mT
    return direction


def _rotate_matrix(state: ParameterState, matrix: Tensor) -> Tensor:
    """Return Uᵀ · `matrix` · V, for the bases in `state`."""
    if "left_basis" in state:
        matrix = state["left_basis"].mT @ matrix
    if "right_basis" in state:
        matrix = matrix @ state["right_basis"]
    return matrix


def _update_covariances(state: ParameterState, gradient: Tensor) -> None:
    if "left_covariance" in state:
        state["left_covariance"].lerp_(gradient @ gradient.mT, 1 - VARIANCE_DECAY)
    if "right_covariance" in state:
        state["right_covariance"].lerp_(gradient.mT @ gradient, 1 - VARIANCE_DECAY)


def _update_bases(state: ParameterState) -> None:
    """Replace each basis in `state` by the eigenvectors of its covariance, and convert both moments to it."""
    if "left_basis" in state:
        basis = _compute_eigenvectors(state["left_covariance"])
        transition = basis.mT @ state["left_basis"]
        state["momentum"] = transition @ state["momentum"]
        state["variance"] = transition.square() @ state["variance"]
        state["left_basis"] = basis
    if "right_basis" in state:
        basis = _compute_eigenvectors(state["right_covariance"])
        transition = state["right_basis"].mT @ basis
        state["momentum"] = state["momentum"] @ transition
        state["variance"] = state["variance"] @ transition.square()
        state["right_basis"] = basis


def _compute_eigenvectors(covariance: Tensor) -> Tensor:
    """Return the eigenvectors [..., N, N] of `covariance`, as columns.

    The solver must not raise for one model of a batch. It therefore runs in float64 on the CPU, where it converges
    for singular matrices, and a diverged model's covariance is replaced by zeros.
    """
    finite_covariance = covariance.cpu().double().nan_to_num(nan=0, posinf=0, neginf=0)
    eigenvectors = torch.linalg.eigh(finite_covariance).eigenvectors
    return eigenvectors.to(covariance).contiguous()
