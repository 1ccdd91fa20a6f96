"""Reduce a text model's token states to one embedding, as sentence-transformers does.

Each pooling function maps `states` [B, T, E] and a float attention `mask` [B, T, 1] to embeddings [B, E].
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def pool_first_token(states: Tensor, mask: Tensor) -> Tensor:
    """Return the `states` of the first token, which is the CLS token."""
    return states[:, 0]


def pool_last_token(states: Tensor, mask: Tensor) -> Tensor:
    """Return the `states` of the last token that `mask` selects."""
    is_last = mask.cumsum(1) == mask.sum(1, keepdim=True)
    return pool_mean(states, mask * is_last)


def pool_max(states: Tensor, mask: Tensor) -> Tensor:
    """Return the maximum of `states` over the tokens that `mask` selects."""
    return states.masked_fill(mask == 0, -torch.inf).amax(1)


def pool_mean(states: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `states` over the tokens, weighted by `mask`."""
    return (states * mask).sum(1) / mask.sum(1)


def pool_sqrt_length_mean(states: Tensor, mask: Tensor) -> Tensor:
    """Return the sum of `states` over the tokens that `mask` selects, divided by the square root of their number."""
    return (states * mask).sum(1) / mask.sum(1).sqrt()


def pool_position_weighted_mean(states: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `states`, in which each token that `mask` selects is weighted by its 1-based position."""
    return pool_mean(states, mask * mask.cumsum(1))


#: The pooling functions, by their mode names in sentence-transformers.
POOLING_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": pool_first_token,
    "max": pool_max,
    "mean": pool_mean,
    "mean_sqrt_len_tokens": pool_sqrt_length_mean,
    "weightedmean": pool_position_weighted_mean,
    "lasttoken": pool_last_token,
}


class Normalize(nn.Module):
    """Scales embeddings [B, E] to unit L2 norm, in float32."""

    def forward(self, embeddings: Tensor) -> Tensor:
        return functional.normalize(embeddings.float(), dim=1)


def build_post_pooling_layer(layer_config: Mapping[str, Any]) -> nn.Module:
    """Build the `Normalize` or `Dense` module of sentence-transformers that `layer_config` describes."""
    if layer_config["kind"] == "Normalize":
        return Normalize()

    activation_path = layer_config.get("activation_function", "Tanh")
    _, _, activation_name = activation_path.rpartition(".")
    activation_class: type[nn.Module] = nn.Identity
    if activation_name != "Identity":
        activation_class = getattr(nn.modules.activation, activation_name)

    linear = nn.Linear(
        layer_config["in_features"],
        layer_config["out_features"],
        bias=layer_config.get("bias", True),
    )
    return nn.Sequential(linear, activation_class())
