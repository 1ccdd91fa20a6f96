"""Extract a network's hidden features: the input of the linear layer that runs last."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from end2_lightning.models.layers import extract_logits
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs


class FeatureTap(nn.Identity):
    """Marks the hidden features of a network that has no `nn.Linear`, such as a recorded graph."""


@dataclass
class _LayerCall:
    """The most recent call of a hooked layer. `features` is its first positional argument, if it had one."""

    layer_name: str | None = None
    features: Tensor | None = None


# A hook cannot return a value to the network's caller. Each `forward_with_features` call therefore provides its own
# record for the duration of the call, so that threads share a network without a lock.
_active_call: ContextVar[_LayerCall | None] = ContextVar("active_call", default=None)


def register_feature_hook(network: nn.Module, layer_name: str) -> None:
    """Make `forward_with_features` return the input of the submodule `layer_name` of `network`."""
    layer = network.get_submodule(layer_name)
    layer.register_forward_pre_hook(_record_features)


def _record_features(_layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    call = _active_call.get()
    if call is not None:
        call.features = arguments[0]


def forward_with_features(network: nn.Module, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
    """Run `network` once. This function is thread-safe, and `torch.export` can trace it.

    Args:
        network: Any network.
        inputs: Encoded inputs [N, ...].

    Returns:
        The outputs [N, O], and the input [N, E] of the layer that was passed to `register_feature_hook`. The latter
        is None if no layer was.
    """
    call = _LayerCall()
    token = _active_call.set(call)
    try:
        outputs = network(inputs)
    finally:
        _active_call.reset(token)
    return outputs, call.features


@contextmanager
def _record_last_linear_call(network: nn.Module) -> Iterator[_LayerCall]:
    """Yield a record that each linear layer of `network` overwrites when it runs. This is not thread-safe."""
    call = _LayerCall()
    layer_names: dict[nn.Module, str] = {}

    def record_call(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        call.layer_name = layer_names[layer]
        call.features = arguments[0] if arguments else None

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Linear | FeatureTap):
                layer_names[layer] = name
                hooks.enter_context(layer.register_forward_pre_hook(record_call))
        yield call


@torch.no_grad()
def find_feature_layer(network: nn.Module, inputs: Inputs) -> str | None:
    """Find the linear layer of `network` that runs last.

    Args:
        network: Any network.
        inputs: Encoded inputs [N, ...].

    Returns:
        The layer's name, or None if there is no such layer or its input does not have shape [N, E].
    """
    with _record_last_linear_call(network) as call:
        network(inputs)
    if call.features is None:
        return None
    if call.features.ndim != 2 or len(call.features) != len(inputs):
        return None
    return call.layer_name


@torch.no_grad()
def compute_features_and_outputs(network: nn.Module, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Run a network that has no feature hook, for a method that is fitted on hidden features.

    Args:
        network: A network that ends with a linear layer.
        inputs: Encoded inputs [N, ...].

    Returns:
        The input [N, E] of the last linear layer and the network's outputs [N, O], both in float64.

    Raises:
        UserError: If the outputs do not come from a linear layer.
    """
    with _record_last_linear_call(network) as call:
        outputs = extract_logits(network(inputs))
    if call.features is None or call.features.shape[:-1] != outputs.shape[:-1]:
        raise UserError(
            f"The method needs the hidden features of {type(network).__name__}. Make its last layer an nn.Linear.",
            code="invalid_network",
        )
    return call.features.double(), outputs.double()
