"""Build a network from its config, validate it, measure its size, and batch several of them for training."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from end2_lightning import registry
from end2_lightning.models.batched import BatchedModels, SingleModelAdapter, Weights
from end2_lightning.models.input_encoder import InputEncoder
from end2_lightning.models.mlp import MLP, BatchedMLP
from end2_lightning.models.protocols import SupportsDataDependentSettings
from end2_lightning.models.tabular_mlp import BatchedTabularMLP, TabularMLP
from end2_lightning.utils import limits
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs
from end2_lightning.utils.process_state import use_float32_default

# The constructor parameters that `Architecture` supplies.
SHAPE_PARAMETERS = ("input_shape", "output_size")
# A larger batch of models no longer fits in the CPU cache, and trains no faster.
MAX_BATCHED_MODELS = 50
MAX_BATCHED_PARAMETERS = 2_500_000
# The batched form of each network class that has one. A subclass has none, because it may override `forward`.
BATCHED_CLASSES: dict[type, Callable[[Any], BatchedModels]] = {
    MLP: BatchedMLP,
    TabularMLP: BatchedTabularMLP,
}
# A float32 weight and one copy of it.
MIN_BYTES_PER_PARAMETER = 8
# An error message omits an argument whose value has this many characters or more.
LONG_VALUE_LENGTH = 40


@dataclass(frozen=True)
class Architecture:
    """A factory of networks, each built as `_target_(input_shape, output_size, **arguments)`.

    `models/protocols.py` declares the optional interfaces of a network, such as `prepare(sample)`.

    Attributes:
        spec: The network's `_target_` and its other arguments.
        input_kind: Encodes raw rows as the network's input, and determines `input_shape`.
        output_size: O, the size of the network's outputs [B, O].
    """

    spec: Mapping[str, Any]
    input_kind: InputEncoder
    output_size: int

    @classmethod
    def from_data(
        cls,
        spec: Mapping[str, Any],
        key: str,
        input_kind: InputEncoder,
        sample: Inputs,
        output_size: int,
    ) -> Architecture:
        """Complete `spec` from the training data, and return the validated architecture.

        Args:
            spec: The network's config.
            key: The config key of `spec`, "net" or "student_net", for error messages.
            input_kind: The encoder of the dataset.
            sample: Raw training inputs [N, ...].
            output_size: The number of outputs that the method needs.

        Raises:
            UserError: If `spec` builds no working network for these inputs.
        """
        constructor = registry.import_target(spec[registry.TARGET], key)
        if isinstance(constructor, SupportsDataDependentSettings):
            inferred_arguments = constructor.infer_settings(spec, key, input_kind, sample)
            spec = {**spec, **inferred_arguments}
        architecture = cls(spec, input_kind.adapt_to_network(spec, key), output_size)
        architecture.check_network(key)
        return architecture

    def get_constructor(self, key: str = "net") -> Callable[..., nn.Module]:
        """Import the network's class or function. `key` is the config key for error messages."""
        return registry.import_target(self.spec[registry.TARGET], key)

    def build_network(self, seed: int = 0) -> nn.Module:
        """Build a network whose initial weights depend only on `seed`. The global random state is unchanged."""
        with use_float32_default(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            constructor = self.get_constructor()
            arguments = registry.get_arguments(self.spec)
            input_shape = self.input_kind.input_shape
            if _takes_shapes_by_name(constructor):
                return constructor(
                    input_shape=input_shape, output_size=self.output_size, **arguments
                )
            return constructor(input_shape, self.output_size, **arguments)

    def restore_network(self, weights: Weights) -> nn.Module:
        """Return a network in evaluation mode with the state dict `weights`."""
        network = self.build_network()
        network.load_state_dict(weights)
        return network.eval()

    @cached_property
    def meta_model(self) -> nn.Module:
        """A network for inspection. A built-in one is on the meta device, so its weights take no memory."""
        # This cached property encodes a row, so it must be evaluated on a real device first.
        self.input_kind.input_shape  # noqa: B018
        is_built_in = registry.is_built_in(self.spec[registry.TARGET])
        with torch.device("meta" if is_built_in else "cpu"):
            return self.build_network().eval()

    @property
    def parameter_count(self) -> int:
        """The number of scalar parameters of one network."""
        return sum(parameter.numel() for parameter in self.meta_model.parameters())

    def check_network(self, key: str) -> None:
        """Raise `UserError`, naming the config `key`, unless a network can be built and returns outputs [B, O]."""
        network_name = self.get_constructor(key).__name__
        self._check_signature(key)
        row_count = 2
        try:
            required_bytes = MIN_BYTES_PER_PARAMETER * self.parameter_count
            limits.check_memory(required_bytes, key, f"Reduce its size with the keys under {key}.")
            network = self.build_network().eval()
            outputs = network(self.input_kind.make_dummy_batch(row_count))
            output_shape = tuple(outputs.shape)
        except (ValueError, TypeError, RuntimeError) as error:
            description = " ".join([network_name, *self._format_arguments(key)])
            raise UserError(
                f"{key} ({description}) is not valid for these inputs: {error}.",
                code="invalid_network",
            ) from error

        expected_shape = (row_count, self.output_size)
        if output_shape != expected_shape:
            raise UserError(
                f"{key} ({network_name}) returned shape {output_shape} for {row_count} inputs; "
                f"expected {expected_shape}. Use output_size as the size of its last layer.",
                code="output_shape_mismatch",
            )

    def _format_arguments(self, key: str) -> list[str]:
        """Return the network's short arguments as command-line overrides."""
        overrides = []
        for name, value in registry.get_arguments(self.spec).items():
            if len(str(value)) < LONG_VALUE_LENGTH:
                overrides.append(f"{key}.{name}={value}")
        return overrides

    def _check_signature(self, key: str) -> None:
        """Raise `UserError` unless the constructor takes the input shape, the output size and the other arguments."""
        constructor = self.get_constructor(key)
        arguments = registry.get_arguments(self.spec)
        if _takes_shapes_by_name(constructor):
            registry.check_arguments(constructor, arguments, key, supplied=SHAPE_PARAMETERS)
        elif _takes_shapes_by_position(constructor):
            registry.check_arguments(constructor, arguments, key, supplied=len(SHAPE_PARAMETERS))
        else:
            raise UserError(
                f"{key}.{registry.TARGET}={self.spec[registry.TARGET]} has no parameters input_shape and output_size. "
                "Name a function build_network(input_shape, output_size) that calls it with its own argument names.",
                code="invalid_network",
            )

    def count_multiplications(self, raw_row: Inputs = None) -> int:
        """Count the multiplications in the forward pass of `raw_row` [1, ...], or of a dummy row if it is None.

        The count depends on the row only for text, whose length varies.
        """
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            network = self.build_network().eval()
            if raw_row is None:
                network(self.input_kind.make_dummy_batch(1))
            else:
                network(self.input_kind(raw_row))
        return counter.get_total_flops() // 2  # A multiply-add counts as two operations.

    def count_activations(self) -> int:
        """Count the output values of all linear and convolutional layers for one row."""
        output_sizes = []

        def record_output_size(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
            output_sizes.append(output.numel())

        network = self.build_network().eval()
        for layer in network.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.register_forward_hook(record_output_size)
        with torch.no_grad():
            network(self.input_kind.make_dummy_batch(1))
        return sum(output_sizes)

    def get_max_model_batch_size(self) -> int:
        """Return the maximum number of these networks to train as one `BatchedModels`."""
        if type(self.meta_model) not in BATCHED_CLASSES:
            return 1
        model_count = MAX_BATCHED_PARAMETERS // self.parameter_count
        return max(1, min(MAX_BATCHED_MODELS, model_count))


def _takes_shapes_by_name(constructor: Callable[..., nn.Module]) -> bool:
    """Return whether `constructor` accepts each of `SHAPE_PARAMETERS` as a keyword."""
    keyword_names = set()
    for parameter in registry.list_parameters(constructor):
        if parameter.kind is not Parameter.POSITIONAL_ONLY:
            keyword_names.add(parameter.name)
    return keyword_names.issuperset(SHAPE_PARAMETERS)


def _takes_shapes_by_position(constructor: Callable[..., nn.Module]) -> bool:
    """Return whether the first two parameters of `constructor` are the shapes, possibly under other names.

    A parameter with another name and a default value is taken to be a hyperparameter.
    """
    parameters = registry.list_parameters(constructor)
    for index, expected_name in enumerate(SHAPE_PARAMETERS):
        if index >= len(parameters):
            return False
        parameter = parameters[index]
        if parameter.kind is Parameter.VAR_POSITIONAL:
            return True
        if parameter.kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD):
            return False
        if parameter.name == expected_name:
            continue
        has_default = parameter.default is not Parameter.empty
        if has_default or parameter.name in SHAPE_PARAMETERS:
            return False
    return True


def batch_models(networks: Sequence[nn.Module]) -> BatchedModels:
    """Combine `networks` of one architecture for training. Without a batched form, there must be exactly one."""
    batched_class = BATCHED_CLASSES.get(type(networks[0]))
    if batched_class is not None:
        return batched_class(networks)
    (network,) = networks
    return SingleModelAdapter(network)


def load_initial_weights(network: nn.Module, weights: Weights) -> None:
    """Copy a member's `weights` into the student `network`, whose last layer may have more outputs."""
    # Keys that are not in the student's state dict are kept, because its loading hook may rename them.
    state = dict(weights)
    for name, tensor in network.state_dict().items():
        if name in weights:
            source_region = tuple(slice(size) for size in weights[name].shape)
            tensor[source_region] = weights[name]
            state[name] = tensor
    network.load_state_dict(state)
