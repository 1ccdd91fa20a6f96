"""The multilayer perceptron, and its batched form that trains R of them in one step."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from end2_lightning.models.batched import BatchedModels, Weights
from end2_lightning.models.layers import FullPrecisionHead

ACTIVATIONS: dict[str, Callable[..., Tensor]] = {"relu": functional.relu, "silu": functional.silu}
INITIALIZATIONS = ("he", "glorot")


class MLP(nn.Module):
    """A multilayer perceptron. It flattens inputs [B, ...], and maps them to outputs [B, O].

    Each hidden layer is Linear, optional BatchNorm, activation, Dropout.

    Args:
        input_shape: The shape of one input.
        output_size: O.
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        activation: "relu" or "silu".
        batch_norm: Whether each hidden layer has batch norm.
        dropout: The dropout probability after each hidden layer.
        init: The weight initialization, "he" or "glorot".
        input_gain: A factor on the first layer's initial weights. A value above 1 speeds up the learning of fine
            detail in low-dimensional inputs.

    >>> MLP((4,), output_size=3)(torch.randn(5, 4)).shape
    torch.Size([5, 3])
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        output_size: int,
        width: int = 64,
        depth: int = 4,
        activation: str = "relu",
        batch_norm: bool = False,
        dropout: float = 0.0,
        init: str = "he",
        input_gain: float = 1.0,
    ) -> None:
        super().__init__()
        if width < 1 or depth < 1:
            raise ValueError(
                f"width and depth must be at least 1, got width={width} and depth={depth}"
            )
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be {' or '.join(ACTIVATIONS)}, got {activation!r}")
        if init not in INITIALIZATIONS:
            raise ValueError(f"init must be {' or '.join(INITIALIZATIONS)}, got {init!r}")

        self.activation = ACTIVATIONS[activation]
        self.dropout = dropout
        self.hidden = nn.ModuleList()
        self.norms = nn.ModuleList()
        self.dropouts = nn.ModuleList()
        input_size = math.prod(input_shape)
        for _ in range(depth):
            self.hidden.append(nn.Linear(input_size, width))
            if batch_norm:
                self.norms.append(nn.BatchNorm1d(width))
            self.dropouts.append(nn.Dropout(dropout))
            input_size = width
        self.head = FullPrecisionHead(width, output_size)
        self._initialize_weights(init, input_gain)

    def _initialize_weights(self, init: str, input_gain: float) -> None:
        layers = [layer for layer in self.modules() if isinstance(layer, nn.Linear)]
        for layer in layers:
            nn.init.zeros_(layer.bias)
            if init == "glorot":
                nn.init.xavier_uniform_(layer.weight)
            elif layer is not self.head:
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

        first_layer = layers[0]
        if init == "he":
            # With zero biases, all hyperplanes pass through the origin, which slows learning in low dimensions.
            nn.init.uniform_(first_layer.bias, -1, 1)
        first_layer.weight.data *= input_gain

    def forward(self, inputs: Tensor) -> Tensor:
        features = inputs.flatten(1)
        for index, layer in enumerate(self.hidden):
            features = layer(features)  # [B, width]
            if self.norms:
                features = self.norms[index](features)
            features = self.activation(features, inplace=True)
            features = self.dropouts[index](features)
        return self.head(features)


class BatchedLinear(nn.Module):
    """R linear layers as one batched matrix product. It maps [R, B, I] to [R, B, O].

    Args:
        layers: R instances of `nn.Linear` of one shape, whose weights are copied.
    """

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        states = [layer.state_dict() for layer in layers]
        weights = [state["weight"].T for state in states]
        biases = [state["bias"][None] for state in states]
        self.weight = nn.Parameter(torch.stack(weights))  # [R, I, O]
        self.bias = nn.Parameter(torch.stack(biases))  # [R, 1, O]

    def forward(self, features: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, features, self.weight)

    def get_layer_weights(self, model_index: int) -> Weights:
        """Return the state dict of the `nn.Linear` of model `model_index`."""
        return {
            "weight": self.weight[model_index].T,
            "bias": self.bias[model_index, 0],
        }


class BatchedBatchNorm(nn.Module):
    """R batch norms of H features as one batch norm of R · H features. It maps [R, B, H] to [R, B, H].

    Args:
        norms: R instances of `nn.BatchNorm1d` of one shape, whose state is copied.
    """

    def __init__(self, norms: Sequence[nn.Module]) -> None:
        super().__init__()
        self.model_count = len(norms)
        states = [norm.state_dict() for norm in norms]
        joint_state = dict(states[0])
        for name, tensor in states[0].items():
            if tensor.ndim > 0:  # The scalar `num_batches_tracked` is shared.
                joint_state[name] = torch.cat([state[name] for state in states])

        weight = joint_state["weight"]
        self.norm = nn.BatchNorm1d(len(weight), dtype=weight.dtype)
        self.norm.load_state_dict(joint_state)

    def forward(self, features: Tensor) -> Tensor:
        features = features.transpose(0, 1).flatten(1)  # [B, R · H]
        features = self.norm(features)
        features = features.unflatten(1, (self.model_count, -1))  # [B, R, H]
        return features.transpose(0, 1).contiguous()

    def get_layer_weights(self, model_index: int) -> Weights:
        """Return the state dict of the `nn.BatchNorm1d` of model `model_index`."""
        weights = {}
        for name, tensor in self.norm.state_dict().items():
            if tensor.ndim > 0:
                tensor = tensor.chunk(self.model_count)[model_index]
            weights[name] = tensor
        return weights


class BatchedMLP(BatchedModels):
    """R perceptrons that train in one step. It maps inputs [R, B, ...] to outputs [R, B, O].

    Args:
        networks: R instances of `MLP` with the same hyperparameters, whose weights are copied.

    >>> networks = [MLP((4,), output_size=3) for _ in range(2)]
    >>> BatchedMLP(networks)(torch.randn(2, 5, 4)).shape
    torch.Size([2, 5, 3])
    """

    def __init__(self, networks: Sequence[MLP]) -> None:
        super().__init__(len(networks))
        first_network = networks[0]
        self.activation = first_network.activation
        self.dropout = first_network.dropout

        self.hidden = nn.ModuleList()
        for index in range(len(first_network.hidden)):
            self.hidden.append(BatchedLinear([network.hidden[index] for network in networks]))
        self.norms = nn.ModuleList()
        for index in range(len(first_network.norms)):
            self.norms.append(BatchedBatchNorm([network.norms[index] for network in networks]))
        self.head = BatchedLinear([network.head for network in networks])
        self.generators: list[torch.Generator] = []

    def forward(self, inputs: Tensor) -> Tensor:
        features = inputs.flatten(2)
        for index, layer in enumerate(self.hidden):
            features = layer(features)  # [R, B, width]
            if self.norms:
                features = self.norms[index](features)
            features = self.activation(features, inplace=True)
            features = self._apply_dropout(features)
        # As in `FullPrecisionHead`, the last layer ignores autocast.
        with torch.autocast(inputs.device.type, enabled=False):
            return self.head(features.to(self.head.weight.dtype))

    def _apply_dropout(self, features: Tensor) -> Tensor:
        """Apply dropout with one generator per model, so that a model's masks do not depend on the other models."""
        if not self.training or not self.dropout:
            return features
        keep_probability = 1 - self.dropout
        masks = features.new_empty(features.shape)
        for mask, generator in zip(masks, self.generators, strict=True):
            mask.bernoulli_(keep_probability, generator=generator)
        return features * masks.div_(keep_probability)

    def seed_dropout(self, seeds: Sequence[int]) -> None:
        if not self.dropout:
            return
        if not self.generators:  # A CUDA graph refers to these objects, so they are created once.
            self.generators = [torch.Generator(self.head.weight.device) for _ in seeds]
        for generator, seed in zip(self.generators, seeds, strict=True):
            generator.manual_seed(seed)

    @property
    def dropout_generators(self) -> Sequence[torch.Generator]:
        return self.generators

    def get_model_weights(self) -> list[Weights]:
        return [self._extract_weights(model_index) for model_index in range(self.model_count)]

    def _extract_weights(self, model_index: int) -> Weights:
        weights = {}
        for layer_name, layer in self.named_modules():
            if isinstance(layer, BatchedLinear | BatchedBatchNorm):
                for name, tensor in layer.get_layer_weights(model_index).items():
                    weights[f"{layer_name}.{name}"] = tensor.detach()
        return weights
