"""Averaging and resampling with sample weights. `None` in place of the weights means uniform weights."""

import torch
from torch import Tensor


def get_weights_or_ones(weights: Tensor | None, row_count: int) -> Tensor:
    """Return `weights` [N], or `row_count` ones in float64 if it is None."""
    if weights is None:
        return torch.ones(row_count, dtype=torch.float64)
    return weights


def compute_weighted_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    """Return the mean of `values` [N] under the float64 `weights` [N], as a float64 scalar."""
    if weights is None:
        return values.double().mean()
    return values.double() @ weights / weights.sum()


def resample_indices(weights: Tensor, sample_count: int, generator: torch.Generator) -> Tensor:
    """Draw row indices by systematic resampling, so that each row's count is within 1 of its expected count.

    >>> resample_indices(torch.tensor([1.0, 3.0]), 4, torch.Generator()).tolist()
    [0, 1, 1, 1]

    Args:
        weights: The unnormalized probability [N] of each row.
        sample_count: The number of draws.
        generator: The source of the one random offset.

    Returns:
        Sorted row indices [sample_count].
    """
    cumulative_weights = weights.double().cumsum(0)
    total_weight = cumulative_weights[-1]
    offset = torch.rand(1, generator=generator, dtype=torch.float64)
    positions = (torch.arange(sample_count) + offset) * total_weight / sample_count
    indices = torch.searchsorted(cumulative_weights, positions, right=True)
    return indices.clamp(max=len(weights) - 1)
