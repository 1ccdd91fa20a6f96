"""Synthesize auxiliary rows from the training rows, both far from the data and near it.

A synthesizer takes `sample_batch`, which returns a new random batch of training inputs as floats, and returns a batch
of the same shape. The near rows follow MUNGE (Buciluă, Caruana and Niculescu-Mizil, 2006), as a student learns best
from realistic inputs.

In the shapes, N counts training rows, n synthetic rows, F features, and C the columns that the features come from.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

from end2_lightning.data.scaling import apply_scaling, fit_scaling

BatchSampler = Callable[[], Tensor]
Synthesizer = Callable[[BatchSampler, Generator], Tensor]

ROWS_PER_DRAW = 500
VALUES_PER_CHUNK = 2**20
NEIGHBOR_COUNT = 10
# The maximum contribution of the second row when two random rows are mixed.
MAX_MIX_FRACTION = 0.5
# Neighbors are searched among a sample of the rows, which is sized to keep the search within these limits.
MAX_PAIRS = 2e8
MAX_MULTIPLICATIONS = 2e10
MIN_CANDIDATES = 100
DISTANCES_PER_CHUNK = 2**21
# A column with more distinct values is continuous, and may be interpolated between two rows.
MAX_DISCRETE_VALUES = 20
# The distinct values of a feature are counted in this many rows.
CARDINALITY_SAMPLE_ROWS = 2000


def draw_uniform(like: Tensor, low: float, high: float, generator: Generator) -> Tensor:
    """Draw a number between `low` and `high` from `generator` for each row of `like`, shaped to broadcast with it."""
    broadcast_axes = [1] * (like.ndim - 1)
    uniforms = torch.rand(len(like), *broadcast_axes, generator=generator)
    return low + (high - low) * uniforms


def mix_inputs(sample_batch: BatchSampler, generator: Generator) -> Tensor:
    """Interpolate each row of a batch from `sample_batch` up to halfway towards another row, as in mixup."""
    first = sample_batch()
    weights = draw_uniform(first, 0, MAX_MIX_FRACTION, generator)
    second = sample_batch()
    return first + weights * (second - first)


def swap_cells(
    sample_batch: BatchSampler, generator: Generator, feature_to_column: Tensor | None = None
) -> Tensor:
    """Replace up to about half of the columns of each row by those of another row.

    Args:
        sample_batch: Returns a random batch [B, F].
        generator: The source of randomness.
        feature_to_column: The column [F] of each feature. By default each feature is a column.
    """
    first = sample_batch()
    if feature_to_column is None:
        feature_to_column = torch.arange(first.shape[1])
    column_count = int(feature_to_column.max()) + 1
    uniforms = torch.rand(len(first), column_count, generator=generator)
    swap_rates = draw_uniform(first, 0, MAX_MIX_FRACTION, generator)
    # At least one column is swapped and at least one is not, or the result would be a training row.
    is_swapped = uniforms <= torch.maximum(swap_rates, uniforms.amin(-1, keepdim=True))
    is_swapped &= uniforms < uniforms.amax(-1, keepdim=True)
    second = sample_batch()
    return torch.where(is_swapped[:, feature_to_column], second, first)


def add_noise(
    sample_batch: BatchSampler, generator: Generator, strength: tuple[float, float] = (0, 1.5)
) -> Tensor:
    """Add Gaussian noise to a batch from `sample_batch`. `strength` is its range, in feature standard deviations."""
    inputs = sample_batch()
    noise_std = draw_uniform(inputs, *strength, generator) * inputs.std(0)
    noise = torch.randn(inputs.shape, generator=generator)
    return inputs + noise_std * noise


def synthesize_interleaved(
    synthesizers: Sequence[Synthesizer], inputs: Tensor, count: int, generator: Generator
) -> Tensor:
    """Return synthetic inputs that cycle through the synthesizers, so that every prefix has rows of each.

    Args:
        synthesizers: The functions that make the rows.
        inputs: The training inputs [N, ...]. Integers are treated as pixels, and the results are rounded to match.
        count: The number of rows to return.
        generator: The source of randomness.
    """
    dtype = torch.promote_types(inputs.dtype, torch.float32)

    def sample_batch() -> Tensor:
        indices = torch.randint(len(inputs), (ROWS_PER_DRAW,), generator=generator)
        return inputs[indices].to(dtype)

    chunk_count = math.ceil(count / (ROWS_PER_DRAW * len(synthesizers)))
    chunks = []
    for _ in range(chunk_count):
        batches = [synthesize(sample_batch, generator) for synthesize in synthesizers]
        chunk = torch.stack(batches, 1).flatten(0, 1)
        if not inputs.is_floating_point():
            chunk = chunk.round().clamp(0, 255).to(inputs.dtype)
        chunks.append(chunk)
    return torch.cat(chunks)[:count]


def synthesize_rows(
    features: Tensor,
    count: int,
    generator: Generator,
    near_fraction: float = 0.0,
    feature_to_column: Tensor | None = None,
) -> Tensor:
    """Return synthetic rows [count, F].

    Args:
        features: The training rows [N, F].
        count: The number of rows to return.
        generator: The source of randomness.
        near_fraction: The fraction of rows that mix neighbors. The others mix random rows, or add noise.
        feature_to_column: The column [F] of each feature. By default each feature is a column.
    """
    swap_columns = partial(swap_cells, feature_to_column=feature_to_column)
    synthesizers: list[Synthesizer] = [mix_inputs, swap_columns, add_noise]
    near_count = round(near_fraction * count)
    if near_count == 0:
        return synthesize_interleaved(synthesizers, features, count, generator)

    chunks = [swap_with_neighbors(features, near_count, generator, feature_to_column)]
    if near_count < count:
        chunks.append(synthesize_interleaved(synthesizers, features, count - near_count, generator))
    permutation = torch.randperm(count, generator=generator)
    return torch.cat(chunks)[permutation]


def find_nearest_neighbors(features: Tensor, generator: Generator) -> Tensor:
    """Return approximate k-NN indices [N, k] for `features` [N, F], excluding self-matches.

    The candidates are a sample of the rows, drawn from `generator`.
    """
    row_count = len(features)
    scaling_state = fit_scaling(features, "quantile")
    points = apply_scaling(features, scaling_state, "quantile")
    candidate_limit = int(min(MAX_PAIRS / row_count, MAX_MULTIPLICATIONS / features.numel()))
    candidate_count = max(candidate_limit, MIN_CANDIDATES)
    candidate_indices = torch.randperm(row_count, generator=generator)[:candidate_count]
    candidates = points[candidate_indices]
    squared_norms = candidates.square().sum(1)
    neighbor_count = min(NEIGHBOR_COUNT, len(candidates) - 1)

    chunk_size = max(1, DISTANCES_PER_CHUNK // len(candidates))
    chunks = []
    for row_indices in torch.arange(row_count).split(chunk_size):
        # The squared distance without the query's own squared norm, which does not change the ranking.
        distances = torch.addmm(squared_norms, points[row_indices], candidates.T, alpha=-2)
        distances.masked_fill_(row_indices[:, None] == candidate_indices, torch.inf)
        nearest = distances.topk(neighbor_count, largest=False, sorted=False)
        chunks.append(candidate_indices[nearest.indices])
    return torch.cat(chunks)


def draw_swaps(
    neighbor_indices: Tensor, column_count: int, count: int, generator: Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw pairs of neighboring rows, and the weights with which to mix them.

    Args:
        neighbor_indices: The result [N, k] of `find_nearest_neighbors`.
        column_count: The number C of columns.
        count: The number n of pairs.
        generator: The source of randomness.

    Returns:
        The row indices [n], the index [n] of one neighbor of each, and the neighbor's weight [n, C] in each column.
        The weights are 0 or 1 in every other pair, and uniform between those in the rest.
    """
    row_count, neighbor_count = neighbor_indices.shape
    row_indices = torch.randint(row_count, (count,), generator=generator)
    neighbor_positions = torch.randint(neighbor_count, (count,), generator=generator)
    partner_indices = neighbor_indices[row_indices, neighbor_positions]
    weights = torch.rand(count, column_count, generator=generator, dtype=torch.float32)
    weights[::2].round_()
    return row_indices, partner_indices, weights


def swap_with_neighbors(
    features: Tensor, count: int, generator: Generator, feature_to_column: Tensor | None = None
) -> Tensor:
    """Return rows [count, F] that each mix a training row with a neighbor. Discrete columns are never interpolated.

    Args:
        features: The training rows [N, F].
        count: The number of rows to return.
        generator: The source of randomness.
        feature_to_column: The column [F] of each feature. By default each feature is a column.
    """
    feature_count = features.shape[1]
    if feature_to_column is None:
        feature_to_column = torch.arange(feature_count)
    column_count = int(feature_to_column.max()) + 1
    neighbor_indices = find_nearest_neighbors(features, generator)
    row_indices, partner_indices, column_weights = draw_swaps(
        neighbor_indices, column_count, count, generator
    )
    is_continuous = _find_continuous_features(features, feature_to_column)

    chunk_size = max(1, VALUES_PER_CHUNK // feature_count)
    chunks = []
    for pair_indices in torch.arange(count).split(chunk_size):
        weights = column_weights[pair_indices][:, feature_to_column]
        first = features[row_indices[pair_indices]]
        second = features[partner_indices[pair_indices]]
        swapped = torch.where(weights > 0.5, second, first)
        interpolated = (first + weights * (second - first)).to(features.dtype)
        is_interpolated = is_continuous & (weights > 0) & (weights < 1)
        chunks.append(torch.where(is_interpolated, interpolated, swapped))
    return torch.cat(chunks)


def _find_continuous_features(features: Tensor, feature_to_column: Tensor) -> Tensor:
    """Return the mask [F] of the `features` [N, F] that may be interpolated."""
    sorted_values = features[:CARDINALITY_SAMPLE_ROWS].sort(0).values
    change_counts = (sorted_values.diff(dim=0) != 0).sum(0)
    has_many_values = change_counts >= MAX_DISCRETE_VALUES
    # The features of a column that has several, such as one-hot codes, must stay consistent.
    is_only_feature = feature_to_column.bincount()[feature_to_column] == 1
    return has_many_values & is_only_feature & features.is_floating_point()


def synthesize_frame(
    frame: pd.DataFrame,
    categorical_columns: list[str],
    features: Tensor,
    count: int,
    generator: Generator,
    near_fraction: float,
) -> pd.DataFrame:
    """Return synthetic rows with the columns of a user's DataFrame, for members that read those columns.

    Args:
        frame: The N training rows.
        categorical_columns: Columns that are discrete even if they hold many numbers.
        features: The same rows as the student's features [N, F], in which neighbors are searched.
        count: The number of rows to return.
        generator: The source of randomness.
        near_fraction: The fraction of rows that mix neighbors. They come first.
    """
    continuous_columns = []
    for name in frame.select_dtypes("number", exclude="timedelta"):
        if frame[name].nunique() > MAX_DISCRETE_VALUES and name not in categorical_columns:
            continuous_columns.append(name)

    near_count = round(near_fraction * count)
    frames = []
    if near_count:
        frames.append(
            _synthesize_near_frame(frame, continuous_columns, features, near_count, generator)
        )
    if near_count < count:
        frames.append(
            _synthesize_far_frame(frame, continuous_columns, count - near_count, generator)
        )
    return pd.concat(frames, ignore_index=True)


def _synthesize_near_frame(
    frame: pd.DataFrame,
    continuous_columns: list[str],
    features: Tensor,
    count: int,
    generator: Generator,
) -> pd.DataFrame:
    """Apply the method of `swap_with_neighbors` to the columns of `frame`."""
    neighbor_indices = find_nearest_neighbors(features, generator)
    swaps = draw_swaps(neighbor_indices, frame.shape[1], count, generator)
    row_indices, partner_indices, column_weights = (tensor.numpy() for tensor in swaps)

    columns = {}
    for (name, column), weights in zip(frame.items(), column_weights.T, strict=True):
        source_indices = np.where(weights > 0.5, partner_indices, row_indices)
        swapped = column.iloc[source_indices].reset_index(drop=True)
        if name not in continuous_columns:
            columns[name] = swapped
            continue
        values = column.to_numpy(float, na_value=np.nan)
        first = values[row_indices]
        interpolated = first + weights * (values[partner_indices] - first)
        is_interpolated = (weights % 1 > 0) & ~np.isnan(interpolated)
        swapped_values = swapped.to_numpy(float, na_value=np.nan)
        columns[name] = np.where(is_interpolated, interpolated, swapped_values)
    return pd.DataFrame(columns)


def _synthesize_far_frame(
    frame: pd.DataFrame, continuous_columns: list[str], count: int, generator: Generator
) -> pd.DataFrame:
    """Apply `synthesize_rows` to `frame`. Discrete columns are encoded as ordinals, and decoded to existing values."""
    discrete_columns = frame.columns.drop(continuous_columns)
    continuous_values = frame[continuous_columns]
    encoded = frame.copy()
    encoded[continuous_columns] = continuous_values.astype(float).fillna(continuous_values.median())
    for name in discrete_columns:
        codes, _ = pd.factorize(frame[name], use_na_sentinel=False)
        encoded[name] = codes

    training_features = torch.tensor(encoded.to_numpy(float))
    features = synthesize_rows(training_features, count, generator)
    synthetic = pd.DataFrame(features.numpy(), columns=frame.columns)
    for name in discrete_columns:
        levels = frame[name].drop_duplicates()
        codes = synthetic[name].round().clip(0, len(levels) - 1).astype(int)
        synthetic[name] = levels.iloc[codes].set_axis(synthetic.index)
    return synthetic
