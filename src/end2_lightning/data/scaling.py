"""Fit and apply the scaling of each feature or channel that `data.scaling` selects."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from end2_lightning.utils.privacy import MIN_SUPPORT_ROWS, microaggregate_values, partition_rows

# With `quantile` scaling, inputs approach this many robust deviations and never exceed it.
QUANTILE_BOUND = 3.0
# The interquartile range of a standard normal distribution.
NORMAL_IQR = 1.349
# Large enough to saturate `QUANTILE_BOUND`, and small enough that its square does not overflow float32.
MAX_DEVIATION = 1e9
# A feature whose scale is at most this fraction of its shift is constant up to rounding error.
MIN_RELATIVE_SCALE = 1e-12
VALUES_PER_CHUNK = 2**20


def fit_scaling(
    inputs: Tensor, scaling: str, group_ids: np.ndarray | None = None
) -> dict[str, Tensor]:
    """Fit the state of `apply_scaling`.

    Extremes and quantiles are computed from microaggregated values, so that the state reveals no single row.
    Inputs with too few rows for that are standardized instead.

    Args:
        inputs: The training inputs [N, ..., F].
        scaling: `standardise` for mean 0 and variance 1, `range` for about −1 to 1, `quantile` for the median and the
            interquartile range, which outliers do not affect, or `none`.
        group_ids: The privacy group [N] or [N, K] of each row.

    Returns:
        The tensors `shift` and `scale`, each [F].
    """
    feature_count = inputs.shape[-1]
    if scaling == "none":
        shift = torch.zeros(feature_count, dtype=torch.float64)
        scale = torch.ones(feature_count, dtype=torch.float64)
    elif scaling == "standardise" or len(inputs) < 2 * MIN_SUPPORT_ROWS:
        shift, scale = _compute_mean_and_std(inputs)
    elif scaling == "range":
        shift, scale = _fit_range_scaling(inputs, group_ids)
    else:
        shift, scale = _fit_quantile_scaling(inputs, group_ids)

    is_varying = scale > MIN_RELATIVE_SCALE * shift.abs()
    scale = torch.where(is_varying, scale, 1)
    dtype = torch.promote_types(inputs.dtype, torch.float32)
    return {"shift": shift.to(dtype).contiguous(), "scale": scale.to(dtype)}


def apply_scaling(inputs: Tensor, state: Mapping[str, Tensor], scaling: str) -> Tensor:
    """Return z = (inputs − shift) / scale in float32.

    Args:
        inputs: [..., F].
        state: The result of `fit_scaling`.
        scaling: With `quantile`, z is also squashed to z / √(1 + (z / QUANTILE_BOUND)²), which preserves its order.
    """
    shift = state["shift"]
    values = inputs.to(shift.dtype, copy=True)
    values = values.sub_(shift).div_(state["scale"]).float()
    if scaling != "quantile":
        return values
    values = values.clamp_(-MAX_DEVIATION, MAX_DEVIATION)
    squares = values * values
    factors = squares.mul_(QUANTILE_BOUND**-2).add_(1).rsqrt_()
    return values * factors


def _compute_mean_and_std(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation [F] of `inputs` [..., F]. Chunks avoid a full float64 copy."""
    feature_count = inputs.shape[-1]
    features = inputs.reshape(-1, feature_count)
    chunks = features.split(max(1, VALUES_PER_CHUNK // feature_count))
    sums = [chunk.double().sum(0) for chunk in chunks]
    mean = torch.stack(sums).sum(0) / len(features)
    squared_deviations = [(chunk - mean).square().sum(0) for chunk in chunks]
    variance = torch.stack(squared_deviations).sum(0) / len(features)
    return mean, variance.sqrt()


def _fit_range_scaling(inputs: Tensor, group_ids: np.ndarray | None) -> tuple[Tensor, Tensor]:
    """Return the center and the half-width [F] of the microaggregated range of `inputs` [N, ..., F]."""
    partitions = partition_rows(len(inputs), group_ids)
    values_by_row = inputs.reshape(len(inputs), -1, inputs.shape[-1])
    row_minima, row_maxima = values_by_row.aminmax(dim=1)
    minima = [microaggregate_values(column, partitions)[0] for column in row_minima.T.numpy()]
    maxima = [microaggregate_values(column, partitions)[-1] for column in row_maxima.T.numpy()]
    lower_bounds = torch.tensor(minima)
    upper_bounds = torch.tensor(maxima)
    centers = (upper_bounds + lower_bounds) / 2
    half_widths = (upper_bounds - lower_bounds) / 2
    # A few values far outside the microaggregated range must not reach the network unscaled.
    _, std = _compute_mean_and_std(inputs)
    return centers, torch.maximum(half_widths, std)


def _fit_quantile_scaling(inputs: Tensor, group_ids: np.ndarray | None) -> tuple[Tensor, Tensor]:
    """Return the median and the robust deviation [F] of the microaggregated `inputs` [N, ..., F]."""
    partitions = partition_rows(len(inputs), group_ids)
    statistics = []
    for column in np.moveaxis(inputs.numpy(), -1, 0):
        sorted_values = microaggregate_values(column, partitions)
        statistics.append(_compute_median_and_deviation(sorted_values))
    statistics_by_feature = torch.from_numpy(np.array(statistics))  # [F, 2]
    medians, deviations = statistics_by_feature.T
    return medians, deviations


def _compute_median_and_deviation(sorted_values: np.ndarray) -> tuple[float, float]:
    """Return the median of one feature's `sorted_values` [N], and their interquartile range divided by `NORMAL_IQR`.

    The deviation is at least the median distance of the values that differ from the median. That keeps it positive
    for a sparse or binary feature, whose interquartile range is 0.
    """
    last_index = len(sorted_values) - 1
    lower_quartile = sorted_values[round(0.25 * last_index)]
    median = sorted_values[round(0.5 * last_index)]
    upper_quartile = sorted_values[round(0.75 * last_index)]
    deviation = (upper_quartile - lower_quartile) / NORMAL_IQR

    distances = np.abs(sorted_values[sorted_values != median] - median)
    min_deviation = float(np.median(distances)) if len(distances) else 1.0
    return median, max(deviation, min_deviation)
