"""The input kinds of numeric arrays: feature rows [N, F], preprocessed tensors, and the scaling that images share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Generator, Tensor

from end2_lightning.data.input_kind import CorruptedInputs, FeatureRanges, InputKind
from end2_lightning.data.scaling import apply_scaling, fit_scaling
from end2_lightning.data.sources import Source
from end2_lightning.data.synthetic_rows import synthesize_rows

#: A corrupted value lies this many training ranges outside its range.
OUT_OF_RANGE_FACTOR = 10


class ScaledArrayKind(InputKind):
    """Inputs whose last axis holds features or channels, each of which is scaled according to `data.scaling`."""

    def with_fitted_state(
        self, sample: Tensor, scaling: str = "none", group_ids: np.ndarray | None = None
    ) -> Self:
        state = fit_scaling(sample, scaling, group_ids)
        return replace(self, state=state, scaling=scaling)

    def encode(self, raw: Tensor) -> Tensor:
        return apply_scaling(raw, self.state, self.scaling)

    def build_batched_encoder(self, input_kinds: Sequence[Self]) -> Callable[[Tensor], Tensor]:
        """Return an encoder that stacks the states of `input_kinds`, and so scales all models' rows in one step."""
        model_count = len(input_kinds)
        broadcast_axes = [1] * len(self.reader.shape)
        state = {}
        for name in self.state:
            values = [input_kind.state[name] for input_kind in input_kinds]
            state[name] = torch.stack(values).view(model_count, *broadcast_axes, -1)
        batched_kind = replace(self, state=state)

        def encode_inputs(raw: Tensor) -> Tensor:
            return batched_kind(raw.unflatten(0, (model_count, -1)))

        return encode_inputs

    def compute_input_ranges(self, sample: Tensor) -> Tensor:
        features = sample.reshape(-1, sample.shape[-1])
        minimum, maximum = features.aminmax(dim=0)
        encoded_minimum = self(minimum.expand(1, *self.reader.shape))
        encoded_maximum = self(maximum.expand(1, *self.reader.shape))
        return encoded_maximum - encoded_minimum


class RowKind(ScaledArrayKind):
    """Feature rows [N, F]. The OOD detector scores the features themselves, and not the network's embedding."""

    display_name = "rows"
    uses_near_share = True

    @property
    def feature_to_column(self) -> Tensor:
        """The index [F] of the column that each feature comes from."""
        return torch.arange(self.row_size)

    def synthesise(
        self, inputs: Source, count: int, generator: Generator, near_share: float
    ) -> Tensor:
        return synthesize_rows(inputs.sample, count, generator, near_share, self.feature_to_column)

    def corrupted(
        self, sample: Tensor, checks: FeatureRanges, generator: Generator
    ) -> CorruptedInputs:
        features = sample.double()
        feature_to_column = self.feature_to_column

        is_date = torch.isin(checks.numeric_indices, checks.date_indices)
        is_varying = checks.upper_bounds > checks.lower_bounds
        range_indices = (~is_date & is_varying).nonzero()[:, 0]
        if len(range_indices):
            yield (
                "one value far outside its range",
                _insert_outliers(features, checks, range_indices, generator),
            )

        if feature_to_column[-1] > 0 and len(features) > 1:
            yield (
                "columns shuffled independently",
                _shuffle_columns(features, feature_to_column, generator),
            )

        if len(checks.one_hot_indices):
            yield (
                "an unseen category",
                _clear_category(features, checks.one_hot_indices, feature_to_column, generator),
            )


class TensorKind(InputKind):
    """Inputs of any shape that need no encoding, as a user's DataModule yields them."""

    display_name = "tensors"

    def synthesise(
        self, inputs: Source, count: int, generator: Generator, near_share: float
    ) -> Tensor:
        sample = inputs.sample
        feature_to_column = torch.arange(self.row_size)
        features = synthesize_rows(
            sample.flatten(1), count, generator, near_share, feature_to_column
        )
        return features.view(-1, *sample.shape[1:])


def _insert_outliers(
    features: Tensor, ranges: FeatureRanges, range_indices: Tensor, generator: Generator
) -> Tensor:
    """Replace one value in each row of `features` [N, F] by an outlier, alternately above and below its range.

    The value is drawn among the `range_indices`, which index the bounds in `ranges`.
    """
    row_indices = torch.arange(len(features))
    draws = torch.randint(len(range_indices), row_indices.shape, generator=generator)
    selected_ranges = range_indices[draws]
    lower_bounds = ranges.lower_bounds[selected_ranges]
    upper_bounds = ranges.upper_bounds[selected_ranges]
    offsets = OUT_OF_RANGE_FACTOR * (upper_bounds - lower_bounds)
    is_above = row_indices % 2 == 0
    outliers = torch.where(is_above, upper_bounds + offsets, lower_bounds - offsets)
    feature_indices = ranges.numeric_indices[selected_ranges]
    return features.index_put((row_indices, feature_indices), outliers)


def _shuffle_columns(features: Tensor, feature_to_column: Tensor, generator: Generator) -> Tensor:
    """Resample each column of `features` [N, F] independently. The features of one column stay together."""
    row_count = len(features)
    column_count = int(feature_to_column[-1]) + 1
    source_rows = torch.randint(row_count, (row_count, column_count), generator=generator)
    return features.gather(0, source_rows[:, feature_to_column])


def _clear_category(
    features: Tensor, one_hot_indices: Tensor, feature_to_column: Tensor, generator: Generator
) -> Tensor:
    """Zero the one-hot features of one random categorical column in each row of `features` [N, F]."""
    categorical_columns = feature_to_column[one_hot_indices].unique()
    draws = torch.randint(len(categorical_columns), (len(features), 1), generator=generator)
    is_selected = feature_to_column == categorical_columns[draws]
    feature_indices = torch.arange(len(feature_to_column))
    is_one_hot = torch.isin(feature_indices, one_hot_indices)
    return features.masked_fill(is_selected & is_one_hot, 0)
