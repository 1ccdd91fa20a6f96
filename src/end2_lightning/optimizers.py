"""Optimizers and learning-rate schedules.

Each built-in optimizer treats every weight or layer separately, so batched models stay independent.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, OneCycleLR, ReduceLROnPlateau

from end2_lightning import registry
from end2_lightning.soap import SOAP
from end2_lightning.utils.errors import UserError, create_invalid_choice_error
from end2_lightning.utils.signatures import get_parameters

OPTIMIZERS = ("adamw", "adam", "muon", "sgd", "soap")
ADAMW_BETAS = (0.9, 0.99)
SGD_MOMENTUM = 0.9
# The learning rate of Muon, as a multiple of `lr`.
MUON_RATE_RATIO = 5
MUON_MOMENTUM = 0.6
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEP_COUNT = 3
# Prevents a division by 0 when a matrix is normalized.
NORM_EPSILON = 1e-7
# The fraction of the one-cycle schedule in which the learning rate rises.
WARMUP_FRACTION = 0.25
DEFAULT_LEARNING_RATE = 1e-3
DEFAULT_WEIGHT_DECAY = 0.01
# A checkpoint stores this string instead of a custom optimizer or schedule, which is not serializable.
CUSTOM_PLACEHOLDER = "<your own>"

#: An optimizer or a schedule: a built-in name, a callable, or a mapping with a `_target_`.
type ComponentSpec = str | Callable[..., Any] | Mapping[str, Any]


def compute_one_cycle_factor(progress: float) -> float:
    """Return the learning-rate factor at `progress`: a cosine rise from 0.04 to 1, and then a cosine decay to 0."""
    if progress < WARMUP_FRACTION:
        angle = math.pi / 2 * progress / WARMUP_FRACTION
        return 0.04 + 0.96 * math.sin(angle) ** 2
    angle = math.pi / 2 * (progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION)
    return math.cos(angle) ** 2


def compute_triangle_factor(progress: float) -> float:
    """Return the learning-rate factor at `progress` of the published, piecewise-linear CIFAR-10 schedule."""
    breakpoints = [0, 1 / 3, 2 / 3, 1]
    factors = [0.1, 1, 0.1, 1e-4]
    return float(np.interp(progress, breakpoints, factors))


# Each schedule maps the completed fraction of training to a factor on the learning rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "one_cycle": compute_one_cycle_factor,
    "triangle": compute_triangle_factor,
    "linear": lambda progress: 1 - progress,
    "constant": lambda progress: 1.0,
}


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` [O, I] towards 1, by Newton–Schulz iteration."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + NORM_EPSILON)
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = matrix @ matrix.T
        polynomial = b * gram + c * gram @ gram
        matrix = a * matrix + polynomial @ matrix
    return matrix


class MuonAdamW(torch.optim.AdamW):
    """Updates convolution filters with Muon, keeping their norm fixed, and all other parameters with AdamW.

    Args:
        parameters: The trainable parameters. `_is_filter` selects the convolution filters.
        lr: The learning rate of AdamW. That of Muon is `MUON_RATE_RATIO` times as large.
        weight_decay: The weight decay of AdamW.

    Reference:
        Jordan et al. (2024), "Muon: An optimizer for hidden layers in neural networks".
    """

    def __init__(self, parameters: list[nn.Parameter], lr: float, weight_decay: float) -> None:
        filters = [parameter for parameter in parameters if _is_filter(parameter)]
        other_parameters = [parameter for parameter in parameters if not _is_filter(parameter)]
        groups = [
            {"params": filters, "lr": MUON_RATE_RATIO * lr},
            *_group_by_rate(other_parameters, lr),
        ]
        super().__init__(groups, lr=lr, betas=ADAMW_BETAS, weight_decay=weight_decay)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        filter_group = self.param_groups[0]
        for weight in filter_group["params"]:
            self._update_filters(weight, filter_group["lr"])
        super().step()
        return loss

    @torch.no_grad()
    def _update_filters(self, weight: Tensor, lr: float | Tensor) -> None:
        """Apply one Muon step with Nesterov momentum, and clear the gradient so that AdamW skips `weight`."""
        gradient = weight.grad
        if gradient is None:
            return
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(weight)
            state["step"] = torch.zeros(())  # AdamW cannot load a state that lacks this key.
        velocity = state["velocity"]
        velocity.mul_(MUON_MOMENTUM).add_(gradient)
        direction = gradient.add(velocity, alpha=MUON_MOMENTUM)
        update = orthogonalize_matrix(direction.flatten(1))

        target_norm = len(weight) ** 0.5
        weight.mul_(target_norm / weight.norm())
        if isinstance(lr, Tensor):  # Inside a CUDA graph, where `alpha` would be a constant.
            weight.sub_(lr * update.view(weight.shape))
        else:
            weight.sub_(update.view(weight.shape), alpha=lr)
        weight.grad = None


def _is_filter(parameter: nn.Parameter) -> bool:
    """Return whether `parameter` has four axes, and no attribute `is_embedding` that is true."""
    return parameter.ndim == 4 and not getattr(parameter, "is_embedding", False)


def _group_by_rate(parameters: list[nn.Parameter], lr: float) -> list[dict[str, Any]]:
    """Return one parameter group for each value of the attribute `rate_factor`, which multiplies `lr`."""
    parameters_by_factor: dict[float, list[nn.Parameter]] = {}
    for parameter in parameters:
        factor = getattr(parameter, "rate_factor", 1.0)
        parameters_by_factor.setdefault(factor, []).append(parameter)
    return [{"params": group, "lr": lr * factor} for factor, group in parameters_by_factor.items()]


def build_named_optimizer(
    parameters: Iterable[nn.Parameter], name: str, lr: float, weight_decay: float, fused: bool
) -> torch.optim.Optimizer:
    """Build a built-in optimizer.

    Args:
        parameters: The network's parameters. Frozen ones are skipped.
        name: One of `OPTIMIZERS`.
        lr: The learning rate. It is multiplied by a parameter's attribute `rate_factor`, if it has one.
        weight_decay: The weight decay.
        fused: Whether Adam and AdamW use their fused kernels. Otherwise torch chooses the implementation.
    """
    trainable_parameters = [parameter for parameter in parameters if parameter.requires_grad]
    if name == "muon":
        return MuonAdamW(trainable_parameters, lr, weight_decay)

    groups = _group_by_rate(trainable_parameters, lr)
    if name == "soap":
        return SOAP(groups, lr, weight_decay)
    if name == "sgd":
        return torch.optim.SGD(
            groups, lr, momentum=SGD_MOMENTUM, nesterov=True, weight_decay=weight_decay
        )
    fused_option = True if fused else None
    if name == "adam":
        return torch.optim.Adam(groups, lr, weight_decay=weight_decay, fused=fused_option)
    return torch.optim.AdamW(groups, lr, ADAMW_BETAS, weight_decay=weight_decay, fused=fused_option)


def get_stored_name(component: ComponentSpec) -> str:
    """Return the hyperparameter that a checkpoint stores for `component`, an optimizer or a schedule."""
    return component if isinstance(component, str) else CUSTOM_PLACEHOLDER


def apply_default_rates(
    optimizer: ComponentSpec, lr: float | None, weight_decay: float | None
) -> tuple[float | None, float | None]:
    """Return `lr` and `weight_decay` with None replaced by the default, unless `optimizer` is a custom one."""
    if isinstance(optimizer, str):
        if lr is None:
            lr = DEFAULT_LEARNING_RATE
        if weight_decay is None:
            weight_decay = DEFAULT_WEIGHT_DECAY
    return lr, weight_decay


class OptimizerFactory:
    """Builds the optimizer and the learning-rate scheduler of a LightningModule.

    Args:
        optimizer: One of `OPTIMIZERS`, or a callable or a `_target_` that takes the parameters.
        schedule: One of `SCHEDULES`, or a callable or a `_target_` that takes the optimizer.
    """

    def __init__(self, optimizer: ComponentSpec, schedule: ComponentSpec) -> None:
        if get_stored_name(optimizer) not in (*OPTIMIZERS, CUSTOM_PLACEHOLDER):
            raise create_invalid_choice_error("optimizer", optimizer, OPTIMIZERS)
        if get_stored_name(schedule) not in (*SCHEDULES, CUSTOM_PLACEHOLDER):
            raise create_invalid_choice_error("schedule", schedule, SCHEDULES)
        self.optimizer = optimizer
        self.schedule = schedule

    def check_is_restored(self) -> None:
        """Raise `UserError` if the optimizer or the schedule is still a checkpoint's `CUSTOM_PLACEHOLDER`."""
        for key, component in (("optimizer", self.optimizer), ("schedule", self.schedule)):
            if component == CUSTOM_PLACEHOLDER:
                raise UserError(
                    f"A custom {key} is not stored in the checkpoint. Pass {key}=… to load_from_checkpoint.",
                    code="missing_checkpoint_argument",
                )

    def build_optimizer(
        self,
        parameters: Iterable[nn.Parameter],
        lr: float | None,
        weight_decay: float | None,
        fused: bool,
    ) -> torch.optim.Optimizer:
        """Build the optimizer. The arguments are those of `build_named_optimizer`.

        For a custom optimizer, `lr` and `weight_decay` may be None, which keeps its defaults, and `fused` is ignored.
        """
        if isinstance(self.optimizer, str):
            assert lr is not None and weight_decay is not None
            return build_named_optimizer(parameters, self.optimizer, lr, weight_decay, fused)
        trainable_parameters = [parameter for parameter in parameters if parameter.requires_grad]
        return call_custom_factory(
            self.optimizer, "optimizer", trainable_parameters, lr=lr, weight_decay=weight_decay
        )

    def build_scheduler(
        self, optimizer: torch.optim.Optimizer, total_steps: float, monitor: str
    ) -> dict[str, Any] | None:
        """Call `build_scheduler_config`, or return None for a built-in schedule if `total_steps` is infinite."""
        if isinstance(self.schedule, str) and total_steps == math.inf:
            return None
        return build_scheduler_config(self.schedule, optimizer, total_steps, monitor)


def call_custom_factory(
    factory: Callable[..., Any] | Mapping[str, Any],
    key: str,
    first_argument: object,
    **optional_arguments: object,
) -> Any:
    """Build a user's optimizer or scheduler.

    Args:
        factory: A callable, or a mapping with a `_target_` and its arguments.
        key: "optimizer" or "schedule", for error messages.
        first_argument: The parameters for an optimizer, or the optimizer for a scheduler.
        **optional_arguments: Each is passed if it is not None, and `factory` has an unbound parameter of its name.
    """
    if isinstance(factory, Mapping):
        constructor = registry.import_target(str(factory.get(registry.TARGET)), key)
        factory = partial(constructor, **registry.get_arguments(factory))

    parameters = get_parameters(factory)
    bound_arguments = getattr(factory, "keywords", {})
    arguments = {}
    for name, value in optional_arguments.items():
        if value is not None and name in parameters and name not in bound_arguments:
            arguments[name] = value
    try:
        return factory(first_argument, **arguments)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The {key} rejected its arguments: {error}.", code="invalid_value"
        ) from error


def build_scheduler_config(
    schedule: ComponentSpec, optimizer: torch.optim.Optimizer, total_steps: float, monitor: str
) -> dict[str, Any]:
    """Build a scheduler, and return it in Lightning's `lr_scheduler` format.

    A custom scheduler steps once per epoch, as is usual in Lightning, unless it takes `total_steps` or is one of
    torch's cyclic schedulers. A custom callable may also return Lightning's format itself.

    Args:
        schedule: One of `SCHEDULES`, or a callable or a `_target_` that takes the optimizer.
        optimizer: The optimizer whose learning rates are scheduled.
        total_steps: The number of optimizer steps, or infinity for an unbounded run.
        monitor: The metric that `ReduceLROnPlateau` monitors.
    """
    if isinstance(schedule, str):
        compute_factor = SCHEDULES[schedule]
        lambda_scheduler = LambdaLR(
            optimizer, lambda step: compute_factor(min(1, step / total_steps))
        )
        return {"scheduler": lambda_scheduler, "interval": "step"}

    finite_total_steps = None if total_steps == math.inf else total_steps
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    scheduler = call_custom_factory(
        schedule, "schedule", optimizer, total_steps=finite_total_steps, max_lr=peak_rates
    )
    if isinstance(scheduler, Mapping):
        return dict(scheduler)

    if isinstance(schedule, Mapping):
        factory = registry.import_target(schedule[registry.TARGET], "schedule")
    else:
        factory = schedule
    config: dict[str, Any] = {"scheduler": scheduler, "interval": "epoch"}
    if "total_steps" in get_parameters(factory) or isinstance(scheduler, OneCycleLR | CyclicLR):
        config["interval"] = "step"
    if isinstance(scheduler, ReduceLROnPlateau):
        config["monitor"] = monitor
    return config
