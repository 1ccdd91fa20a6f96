"""The optional interfaces of a network.

A network is any `nn.Module` that maps inputs [B, ...] to outputs [B, O]. It opts into a protocol by defining the
protocol's member, and does not inherit from it.
"""

from collections.abc import Mapping
from typing import Any, Protocol, TypeGuard, runtime_checkable

import numpy as np
from torch import Tensor, nn

from end2_lightning.utils.named_inputs import Inputs
from end2_lightning.utils.signatures import get_parameters

DEFAULT_PREPARATION_ROW_COUNT = 2000


@runtime_checkable
class SupportsDataDependentSettings(Protocol):
    """A network class with constructor arguments that depend on the training data."""

    def infer_settings(
        self, spec: Mapping[str, Any], key: str, input_kind: Any, sample: Inputs, /
    ) -> dict[str, Any]:
        """Return constructor arguments that extend or override `spec`. Define this as a class or static method.

        Args:
            spec: The network's configuration.
            key: The configuration key of `spec`, for error messages.
            input_kind: The `InputKind` that encodes the inputs.
            sample: Raw training inputs [N, ...].
        """


@runtime_checkable
class SupportsPrepare(Protocol):
    """A network whose initialization depends on the training data."""

    def prepare(self, sample: Any, /, **options: Any) -> None:
        """Initialize the network in place, once before training.

        Args:
            sample: Encoded training inputs [N, ...].
            **options: The group IDs [N] of `sample` as `group_ids`, only if the method declares that parameter.
        """


@runtime_checkable
class HasPreparationRows(Protocol):
    """A network whose `prepare` takes `preparation_row_count` rows instead of `DEFAULT_PREPARATION_ROW_COUNT`."""

    preparation_row_count: int


@runtime_checkable
class SupportsPenalty(Protocol):
    """A network that adds a regularization term to the loss."""

    def compute_penalty(self) -> Tensor:
        """Return the scalar regularization term, which the config key `sparsity` weights."""


@runtime_checkable
class HasPrecisionPreference(Protocol):
    """A network that declares whether `trainer.precision=auto` should select bf16 mixed precision."""

    prefers_bf16: bool


def supports_prepare(network: object) -> TypeGuard[SupportsPrepare]:
    """Return whether `network` implements `SupportsPrepare`, directly or through a wrapper.

    `isinstance` ignores `__getattr__`, through which the wrappers of `torch.compile` and PEFT forward a user's method.
    """
    return callable(getattr(network, "prepare", None))


def get_preparation_row_count(network: object) -> int:
    """Return the number of training rows to pass to the `prepare` method of `network`."""
    if isinstance(network, HasPreparationRows):
        return network.preparation_row_count
    return DEFAULT_PREPARATION_ROW_COUNT


def prepare_network(network: SupportsPrepare, sample: Inputs, group_ids: np.ndarray | None) -> None:
    """Call the `prepare` method of `network` with the arguments that it declares.

    Args:
        network: The network to initialize in place.
        sample: Encoded training inputs [N, ...].
        group_ids: The group IDs, of which the first N belong to `sample`, or None if the rows are independent.
    """
    if group_ids is not None and "group_ids" in get_parameters(network.prepare):
        network.prepare(sample, group_ids=group_ids[: len(sample)])
    else:
        network.prepare(sample)


def prefers_bf16(network: nn.Module) -> bool:
    """Return whether `network` declares that it trains faster in bf16 mixed precision."""
    return isinstance(network, HasPrecisionPreference) and network.prefers_bf16


class SupportsLanguageModeling(Protocol):
    """A causal language model with its extra head. `language/model.py` implements and documents it."""

    head: nn.Module | None

    def __call__(self, inputs: Any, /) -> Tensor: ...

    def score(self, input_ids: Any, attention_mask: Any = None, labels: Any = None) -> Any: ...

    def generate(self, input_ids: Tensor, attention_mask: Any = None, **options: Any) -> Any: ...


def is_causal_language_model(network: Any) -> TypeGuard[Any]:
    """Return whether `network` is a decoder-only generative model of Transformers, or a PEFT model around one."""
    if not isinstance(network, nn.Module) or not hasattr(network, "can_generate"):
        return False
    model: Any = network
    return model.can_generate() and not model.config.is_encoder_decoder
