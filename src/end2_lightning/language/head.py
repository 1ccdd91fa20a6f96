"""The extra head, which gives a stock language model the one output that its knowledge uncertainty needs."""

import torch
from torch import Tensor, nn

HEAD_WIDTH = 256
#: The sigmoid of this initial output is 0.02, a typical fraction for adapters on one base model.
INITIAL_OUTPUT = -4.0
#: The statistics of the hidden states are frozen after this many training tokens.
MAX_STATISTICS_TOKENS = 4096
#: The factor on the learning rate. Unlike the rest of a student, the head starts untrained.
RATE_FACTOR = 3.0
VARIANCE_EPSILON = 1e-5


class ExtraHead(nn.Module):
    """Maps the last hidden states [n, H] to one output [n, 1], through one hidden layer.

    A few features of a pretrained model are a hundred times as large as the others. Each feature is therefore
    standardized, with its statistics over the first training tokens.

    Args:
        hidden_size: H.
    """

    token_count: Tensor
    mean: Tensor
    mean_square: Tensor

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.hidden_layer = nn.Linear(hidden_size, HEAD_WIDTH)
        self.output_layer = nn.Linear(HEAD_WIDTH, 1)
        nn.init.zeros_(self.output_layer.weight)
        nn.init.constant_(self.output_layer.bias, INITIAL_OUTPUT)
        for weight in self.parameters():
            weight.rate_factor = RATE_FACTOR  # type: ignore[attr-defined]
        self.register_buffer("token_count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(hidden_size))
        self.register_buffer("mean_square", torch.ones(hidden_size))

    def forward(self, hidden_states: Tensor) -> Tensor:
        hidden_states = hidden_states.to(self.mean.dtype)
        variance = (self.mean_square - self.mean.square()).clamp(min=0)
        features = (hidden_states - self.mean) / (variance + VARIANCE_EPSILON).sqrt()
        return self.output_layer(nn.functional.gelu(self.hidden_layer(features)))

    @torch.no_grad()
    def update_statistics(self, hidden_states: Tensor) -> None:
        """Add the training tokens `hidden_states` [n, H] to the statistics, unless those are frozen."""
        if len(hidden_states) < 2 or self.token_count >= MAX_STATISTICS_TOKENS:
            return
        hidden_states = hidden_states.to(self.mean.dtype)
        self.token_count += len(hidden_states)
        weight = len(hidden_states) / int(self.token_count)
        self.mean.lerp_(hidden_states.mean(0), weight)
        self.mean_square.lerp_(hidden_states.square().mean(0), weight)
