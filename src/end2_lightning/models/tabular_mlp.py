"""A network for tables: a gated piecewise-linear embedding of the numeric features, followed by an MLP.

The bins of the embedding can represent a sharp threshold, as a decision tree can. A sparsity penalty on the gates and
the bins removes the features and the thresholds that fit only noise.

References:
    Gorishniy, Rubachev and Babenko (2022), "On Embeddings for Numerical Features in Tabular Deep Learning".
    Holzmüller, Grinsztajn and Steinwart (2024), "Better by Default: Strong Pre-Tuned MLPs and Boosted Trees on Tabular
    Data".
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from end2_lightning.models.batched import BatchedModels, Weights
from end2_lightning.models.input_encoder import InputEncoder
from end2_lightning.models.mlp import MLP, BatchedMLP
from end2_lightning.utils.named_inputs import Inputs
from end2_lightning.utils.privacy import microaggregate_values, partition_rows

# The budgets that all numeric features share. On a wide table, each gets fewer bins and a smaller embedding.
MAX_TOTAL_BIN_COUNT = 480
MAX_TOTAL_EMBEDDING_SIZE = 96
# The budgets never reduce a feature below these sizes.
MIN_BIN_COUNT = 4
MIN_EMBEDDING_SIZE = 2
# A narrower bin would amplify the rounding error of a scaled value into a step.
MIN_BIN_WIDTH = 1e-5
# Gates learn this many times as fast as other weights, so that they close before noise is fitted.
GATE_RATE = 10.0
# The weight of the bins' penalty relative to that of the gates.
STEP_PENALTY = 0.15
# Keeps the gradient of the group lasso's square root finite at 0.
SQRT_EPSILON = 1e-8

_PARAMETER_NAMES = ("weight", "linear", "gates")
_BUFFER_NAMES = ("starts", "slopes", "means")


class PiecewiseLinearEmbedding(nn.Module):
    """Embeds C of the F input features in D dimensions each. It maps [..., B, F] to [..., B, C · D + F − C].

    For a numeric feature x with Q quantile bins:

        ramp_q(x) = clamp((x − starts_q) · slopes_q, 0, 1)
        embedding(x) = gate · (linear · x + Σ_q weight_q · (ramp_q(x) − means_q))

    Every other feature is only multiplied by its gate. For R batched models, each tensor of `state` has a leading
    axis of size R.

    Args:
        state: The initial parameters and buffers, by attribute name.
        numeric_indices: The indices [C] of the features to embed.
        passthrough_indices: The indices [F − C] of the other features.

    Attributes:
        weight: The change of the embedding across each bin, [C, D, Q].
        linear: The coefficients of the linear term, [C, D, 1].
        gates: The gate parameters g [F, 1], those of the numeric features first. A gate is 1 + `GATE_RATE` · g.
        starts: The lower edge of each bin, [C, Q, 1].
        slopes: The reciprocal of each bin's width, or 0 for an unused bin, [C, Q, 1].
        means: The mean of each ramp over the training rows, [C, Q, 1].
    """

    weight: Tensor
    linear: Tensor
    gates: Tensor
    starts: Tensor
    slopes: Tensor
    means: Tensor
    numeric_indices: Tensor
    passthrough_indices: Tensor

    def __init__(
        self, state: Weights, numeric_indices: Tensor, passthrough_indices: Tensor
    ) -> None:
        super().__init__()
        for name in _PARAMETER_NAMES:
            tensor = state[name]
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=tensor.numel() > 0))
        for parameter in self.parameters():
            # Batched, these can have four axes, by which Muon recognizes convolution filters.
            parameter.is_embedding = True  # type: ignore[attr-defined]
        for name in _BUFFER_NAMES:
            self.register_buffer(name, state[name])
        self.register_buffer("numeric_indices", numeric_indices, persistent=False)
        self.register_buffer("passthrough_indices", passthrough_indices, persistent=False)

    @classmethod
    def from_sizes(
        cls, feature_count: int, numeric_indices: Sequence[int], bin_count: int, embedding_size: int
    ) -> PiecewiseLinearEmbedding:
        """Build an embedding that is initially linear, so that only training adds thresholds.

        Args:
            feature_count: F.
            numeric_indices: The indices of the C features to embed.
            bin_count: Q.
            embedding_size: D.
        """
        numeric_count = len(numeric_indices)
        state = {name: torch.zeros(numeric_count, bin_count, 1) for name in _BUFFER_NAMES}
        state["weight"] = torch.zeros(numeric_count, embedding_size, bin_count)
        state["linear"] = torch.randn(numeric_count, embedding_size, 1) / math.sqrt(embedding_size)
        state["gates"] = torch.zeros(feature_count, 1)

        passthrough_indices = sorted(set(range(feature_count)) - set(numeric_indices))
        return cls(
            state,
            torch.tensor(list(numeric_indices), dtype=torch.long),
            torch.tensor(passthrough_indices, dtype=torch.long),
        )

    def fit_bins(self, sample: Tensor, group_ids: np.ndarray | None) -> None:
        """Set the bin edges to quantiles of microaggregated training values, which reveal no single row.

        Args:
            sample: Encoded training inputs [N, F].
            group_ids: The group ID of each row, or None if the rows are independent.
        """
        bin_count = self.starts.shape[-2]
        partitions = partition_rows(len(sample), group_ids)
        numeric_columns = sample[:, self.numeric_indices].T
        for index, values in enumerate(numeric_columns):
            aggregated_values = microaggregate_values(values.numpy(force=True), partitions)
            edges = _compute_bin_edges(values.new_tensor(aggregated_values), bin_count)
            used_bin_count = len(edges) - 1  # Repeated values merge bins.
            self.starts[index, :used_bin_count, 0] = edges[:-1]
            self.slopes[index, :used_bin_count, 0] = 1 / edges.diff()

            ramps = (values - self.starts[index]) * self.slopes[index]
            self.means[index, :, 0] = ramps.clamp(0, 1).mean(1)

    def forward(self, inputs: Tensor) -> Tensor:
        numeric_count = len(self.numeric_indices)
        gates = self._compute_gates()
        # Move the batch axis last. With a short axis last, each operation is several times slower.
        features = inputs.transpose(-1, -2).contiguous()  # [..., F, B]

        outputs = []
        if numeric_count:
            numeric_features = features.index_select(-2, self.numeric_indices)
            numeric_gates = gates[..., :numeric_count, :, None]
            outputs.append(self._embed_numeric(numeric_features, numeric_gates))
        if len(self.passthrough_indices):
            passthrough_features = features.index_select(-2, self.passthrough_indices)
            outputs.append(passthrough_features * gates[..., numeric_count:, :])
        return torch.cat(outputs, -2).transpose(-1, -2)

    def _embed_numeric(self, features: Tensor, gates: Tensor) -> Tensor:
        """Map numeric `features` [..., C, B] with their `gates` [..., C, 1, 1] to embeddings [..., C · D, B]."""
        values = features.unsqueeze(-2)  # [..., C, 1, B]
        ramps = (values - self.starts).mul_(self.slopes).clamp_(0, 1)  # [..., C, Q, B]
        steps = self.weight * gates
        linear = self.linear * gates
        weighted_means = steps * self.means.transpose(-1, -2)
        mean_embedding = weighted_means.sum(-1, keepdim=True)
        embeddings = steps @ ramps - mean_embedding  # [..., C, D, B]
        embeddings = torch.addcmul(embeddings, linear, values)
        return embeddings.flatten(-3, -2)

    def _compute_gates(self) -> Tensor:
        return 1 + GATE_RATE * self.gates

    def compute_penalty(self) -> Tensor:
        """Return the lasso penalty of the gates plus `STEP_PENALTY` times the group lasso penalty of the bins."""
        squared_step_norms = self.weight.square().sum(-2)
        step_penalty = (squared_step_norms + SQRT_EPSILON).sqrt().sum()
        gate_penalty = self._compute_gates().abs().sum()
        return gate_penalty + STEP_PENALTY * step_penalty


def _compute_bin_edges(sorted_values: Tensor, bin_count: int) -> Tensor:
    """Return quantiles of `sorted_values` [N], or of its distinct values if repeats would merge most of the bins."""
    edges = _compute_distinct_quantiles(sorted_values, bin_count)
    if len(edges) > bin_count / 2:
        return edges
    return _compute_distinct_quantiles(sorted_values.unique(), bin_count)


def _compute_distinct_quantiles(sorted_values: Tensor, bin_count: int) -> Tensor:
    """Return up to `bin_count` + 1 quantiles of `sorted_values` [N] that are more than `MIN_BIN_WIDTH` apart."""
    positions = torch.linspace(0, len(sorted_values) - 1, bin_count + 1)
    edges = sorted_values[positions.round().long()]
    widths = edges.diff(prepend=edges[:1] - 1)
    return edges[widths > MIN_BIN_WIDTH]


class TabularMLP(nn.Module):
    """A `PiecewiseLinearEmbedding` followed by an `MLP`. It maps inputs [B, F] to outputs [B, O].

    Args:
        input_shape: (F,).
        output_size: O.
        width: See `MLP`.
        depth: See `MLP`.
        activation: See `MLP`.
        batch_norm: See `MLP`.
        dropout: See `MLP`.
        init: See `MLP`.
        input_gain: See `MLP`.
        bins: The maximum number of bins per numeric feature.
        embedding: The maximum embedding size per numeric feature.
        numbers: The indices of the numeric features. `infer_settings` finds them in the training data.

    >>> network = TabularMLP((3,), output_size=2, numbers=[0, 2])
    >>> network.prepare(torch.randn(200, 3))
    >>> network(torch.randn(5, 3)).shape
    torch.Size([5, 2])
    """

    #: The number of training rows to pass to `prepare`.
    preparation_row_count = 50_000

    def __init__(
        self,
        input_shape: Sequence[int],
        output_size: int,
        width: int = 128,
        depth: int = 3,
        activation: str = "relu",
        batch_norm: bool = False,
        dropout: float = 0.05,
        init: str = "he",
        input_gain: float = 1.0,
        bins: int = 48,
        embedding: int = 8,
        numbers: Sequence[int] = (),
    ) -> None:
        super().__init__()
        if len(input_shape) != 1:
            raise ValueError(
                f"expected rows of shape (F,), got shape {tuple(input_shape)}; use net=convnet"
            )
        if bins < 1 or embedding < 1:
            raise ValueError(
                f"bins and embedding must be at least 1, got bins={bins} and embedding={embedding}"
            )

        feature_count = input_shape[0]
        numeric_count = len(numbers)
        bin_budget = MAX_TOTAL_BIN_COUNT // max(1, numeric_count)
        bin_count = min(bins, max(MIN_BIN_COUNT, bin_budget))
        embedding_budget = MAX_TOTAL_EMBEDDING_SIZE // max(1, numeric_count)
        embedding_size = min(embedding, max(MIN_EMBEDDING_SIZE, embedding_budget))
        self.embedding = PiecewiseLinearEmbedding.from_sizes(
            feature_count, numbers, bin_count, embedding_size
        )

        embedded_feature_count = numeric_count * embedding_size + feature_count - numeric_count
        self.mlp = MLP(
            (embedded_feature_count,),
            output_size,
            width=width,
            depth=depth,
            activation=activation,
            batch_norm=batch_norm,
            dropout=dropout,
            init=init,
            input_gain=input_gain,
        )

    @staticmethod
    def infer_settings(
        spec: Mapping[str, Any], key: str, input_kind: InputEncoder, sample: Inputs
    ) -> dict[str, Any]:
        """Return `numbers`, the features with more than two distinct values in the raw `sample` [N, F].

        The result is empty if `input_kind` changes the shape of the rows. `spec` and `key` are unused.
        """
        is_matrix = isinstance(sample, Tensor) and sample.ndim == 2
        if not is_matrix or input_kind.input_shape != sample.shape[1:]:
            return {}
        minimum, maximum = sample.aminmax(dim=0)
        is_interior = (sample > minimum) & (sample < maximum)
        numeric_indices = is_interior.any(0).nonzero().flatten()
        return {"numbers": numeric_indices.tolist()}

    @torch.no_grad()
    def prepare(self, sample: Tensor, group_ids: np.ndarray | None = None) -> None:
        """Fit the bins to the encoded training inputs `sample` [N, F], whose rows belong to `group_ids`."""
        self.embedding.fit_bins(sample, group_ids)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.mlp(self.embedding(inputs))

    def compute_penalty(self) -> Tensor:
        """Return the sparsity penalty of the embedding."""
        return self.embedding.compute_penalty()


class BatchedTabularMLP(BatchedModels):
    """R tabular networks that train in one step. It maps inputs [R, B, F] to outputs [R, B, O].

    Args:
        networks: R instances of `TabularMLP` with the same hyperparameters, whose weights are copied.
    """

    def __init__(self, networks: Sequence[TabularMLP]) -> None:
        super().__init__(len(networks))
        states = [network.embedding.state_dict() for network in networks]
        batched_state = {}
        for name in states[0]:
            batched_state[name] = torch.stack([state[name] for state in states])

        first_embedding = networks[0].embedding
        self.embedding = PiecewiseLinearEmbedding(
            batched_state, first_embedding.numeric_indices, first_embedding.passthrough_indices
        )
        self.mlp = BatchedMLP([network.mlp for network in networks])

    def forward(self, inputs: Tensor) -> Tensor:
        return self.mlp(self.embedding(inputs))

    def compute_penalty(self) -> Tensor:
        return self.embedding.compute_penalty()

    def seed_dropout(self, seeds: Sequence[int]) -> None:
        self.mlp.seed_dropout(seeds)

    @property
    def dropout_generators(self) -> Sequence[torch.Generator]:
        return self.mlp.dropout_generators

    def get_model_weights(self) -> list[Weights]:
        embedding_state = self.embedding.state_dict()
        model_weights = []
        for model_index, mlp_weights in enumerate(self.mlp.get_model_weights()):
            weights = {}
            for name, tensor in embedding_state.items():
                weights[f"embedding.{name}"] = tensor[model_index]
            for name, tensor in mlp_weights.items():
                weights[f"mlp.{name}"] = tensor
            model_weights.append(weights)
        return model_weights
