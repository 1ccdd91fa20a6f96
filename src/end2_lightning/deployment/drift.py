"""Detect input drift, by comparing histograms of new rows with reference histograms in the bundle.

Each column of a table is monitored. For texts and images, the model's novelty and prediction are monitored instead.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy import special

from end2_lightning.artifacts.drift_reference import (
    CategoryBins,
    ColumnBins,
    DriftReference,
    NumericBins,
)
from end2_lightning.data.input_kind import InputKind
from end2_lightning.deployment.feature_layout import FeatureLayout, build_feature_layout
from end2_lightning.deployment.ood_features import extract_ood_features
from end2_lightning.deployment.task_outputs import OutputColumns
from end2_lightning.utils.named_inputs import Inputs
from end2_lightning.utils.privacy import microaggregate_values, partition_rows

if TYPE_CHECKING:
    from end2_lightning.data.dataset import Labelled

MAX_REFERENCE_ROWS = 5000
#: Less frequent categories of a column are counted in one common bin.
MAX_CATEGORIES = 20
DECILES = np.linspace(0.1, 0.9, 9)

#: The minimum total variation distance of a drifted column from its reference.
MIN_DRIFT_DISTANCE = 0.1
#: The significance level, over all columns and windows together.
SIGNIFICANCE_LEVEL = 0.01
#: A window extends from a start index to the last row. The shortest has `MIN_WINDOW_FRACTION` of the rows.
WINDOW_COUNT = 90
MIN_WINDOW_FRACTION = 0.1
#: A lower bound on a bin's expected count in the χ² statistic, which nearly empty bins would otherwise dominate.
MIN_EXPECTED_COUNT = 3
#: Added to the reference frequencies, so that the KL divergence is finite.
FREQUENCY_SMOOTHING = 1e-3
#: The precision of the stored reference frequencies.
FREQUENCY_DECIMALS = 4
#: A drift is described as a change in the missing rate if that bin has this fraction of the total absolute change.
MIN_MISSING_DELTA_FRACTION = 0.25
#: A drift is described as a shift if the net change of the CDF is this fraction of its total absolute change.
MIN_NET_SHIFT_FRACTION = 0.5

#: The stored name of the monitored prediction.
PREDICTION_COLUMN = "the mix of predictions"


@dataclass(frozen=True)
class DriftResult:
    """The drift of one column.

    Attributes:
        column_name: The column's name in the reference.
        description: How its distribution changed, such as "is higher".
        distance: The total variation distance of the rows from `start_index` on to the reference.
        start_index: The index of the new row at which the drift most probably started.
    """

    column_name: str
    description: str
    distance: float
    start_index: int


def fit_drift_reference(
    input_kind: InputKind, train: Labelled, held_out: Labelled, output_columns: OutputColumns
) -> DriftReference | None:
    """Fit the bins and the frequencies of each monitored column.

    Args:
        input_kind: The model's input kind.
        train: The training rows, which are the reference for a table.
        held_out: The held-out rows, which are the reference for texts and images.
        output_columns: The model's outputs for `held_out`.

    Returns:
        The reference, or None if no column can be monitored.
    """
    layout = build_feature_layout(input_kind)
    if layout.uses_hidden_features:
        return fit_output_drift_reference(held_out, output_columns)

    row_order, _ = train.splitter.split_detector_folds(0)
    dataset = train[row_order[:MAX_REFERENCE_ROWS]]
    features = _extract_monitored_features(input_kind, dataset.inputs[:], output_columns)
    partitions = partition_rows(len(dataset), dataset.privacy_group_ids)
    columns = _fit_column_bins(layout, features, partitions)
    if not columns:
        return None

    missing_mask = None
    if layout.feature_to_column is not None:
        missing_mask = _recover_missing_mask(layout, layout.feature_to_column.numpy(), features)
    return _build_reference(dataset, columns, features, missing_mask)


def fit_output_drift_reference(held_out: Labelled, output_columns: OutputColumns) -> DriftReference:
    """Return the reference of a model of texts or images, from its `output_columns` for the rows `held_out`."""
    features = _extract_monitored_outputs(output_columns)
    partitions = partition_rows(len(held_out), held_out.privacy_group_ids)
    columns: dict[str, ColumnBins] = {
        "novelty": _fit_numeric_bins(features, 0, partitions),
        PREDICTION_COLUMN: _fit_numeric_bins(features, 1, partitions),
    }
    return _build_reference(held_out, columns, features, missing_mask=None)


def _build_reference(
    dataset: Labelled,
    columns: dict[str, ColumnBins],
    features: np.ndarray,
    missing_mask: np.ndarray | None,
) -> DriftReference:
    """Count the `features` [N, F] of `dataset` in the bins of `columns`, and return those as a reference."""
    for column in columns.values():
        bin_indices = _assign_column_bins(column, features, missing_mask)
        counts = np.bincount(bin_indices, minlength=column.bin_count)
        column.frequencies = (counts / len(features)).round(FREQUENCY_DECIMALS).tolist()

    independent_row_count = len(dataset)
    if dataset.constraints:
        independent_row_count = len(np.unique(dataset.constraints.group_ids.numpy()))
    return DriftReference(row_count=independent_row_count, columns=columns)


def assign_drift_bins(
    reference: DriftReference, input_kind: InputKind, inputs: Inputs, output_columns: OutputColumns
) -> np.ndarray:
    """Assign N new rows to the bins of the C columns of `reference`.

    Args:
        reference: The result of `fit_drift_reference`.
        input_kind: The model's input kind.
        inputs: The rows, as the model's reader encodes them.
        output_columns: The model's outputs for `inputs`.

    Returns:
        The uint8 bin indices [N, C].
    """
    raw_inputs, missing_tensor = input_kind.unpack_arrays(inputs)
    features = _extract_monitored_features(input_kind, raw_inputs, output_columns)
    missing_mask = None if missing_tensor is None else missing_tensor.numpy()
    bins_by_column = []
    for column in reference.columns.values():
        bin_indices = _assign_column_bins(column, features, missing_mask)
        bins_by_column.append(bin_indices.astype(np.uint8))
    return np.column_stack(bins_by_column)


def get_source_columns(reference: DriftReference, input_kind: InputKind) -> dict[str, str]:
    """Return the name of the input column behind each histogram of `reference`, for an `input_kind` with columns."""
    layout = build_feature_layout(input_kind)
    assert layout.feature_to_column is not None
    source_columns = {}
    for name, column in reference.columns.items():
        match column:
            case CategoryBins():
                feature_index = column.feature_indices[0]
            case NumericBins():
                feature_index = column.feature_index
        source_columns[name] = layout.column_names[int(layout.feature_to_column[feature_index])]
    return source_columns


def detect_drift(
    reference: DriftReference,
    bin_indices: np.ndarray,
    independent_row_count: int,
    is_chronological: bool,
) -> Iterator[DriftResult]:
    """Test each column for drift, with a two-sample χ² test and a Bonferroni correction.

    Args:
        reference: The result of `fit_drift_reference`.
        bin_indices: The result [N, C] of `assign_drift_bins`.
        independent_row_count: The effective sample size of the N rows.
        is_chronological: Whether the rows are sorted by time. If so, each window of the latest rows is tested too.

    Yields:
        A result for each column that has drifted.
    """
    row_count, column_count = bin_indices.shape
    start_indices = _get_window_starts(row_count)
    segment_indices = np.searchsorted(start_indices, np.arange(row_count), "right") - 1
    tested_window_count = len(start_indices) if is_chronological else 1

    for column_bin_indices, name in zip(bin_indices.T, reference.columns, strict=True):
        column = reference.columns[name]
        reference_frequencies = np.array(column.frequencies)
        shape = (len(start_indices), len(reference_frequencies))
        counts = _count_window_bins(column_bin_indices, segment_indices, shape)
        sample_sizes = counts.sum(1) * independent_row_count / row_count
        frequencies = counts / counts.sum(1, keepdims=True)

        distances = np.abs(frequencies - reference_frequencies).sum(1) / 2
        is_large = distances >= MIN_DRIFT_DISTANCE
        if name != PREDICTION_COLUMN:
            # A sparse column can become constant although few of its values change.
            is_large |= frequencies.max(1) == 1
        p_values = _compute_p_values(
            reference_frequencies, reference.row_count, frequencies, sample_sizes
        )
        is_significant = p_values * tested_window_count * column_count < SIGNIFICANCE_LEVEL
        if not (is_significant & is_large)[:tested_window_count].any():
            continue

        # The most probable change point maximizes the log likelihood ratio of the rows after it.
        smoothed_frequencies = reference_frequencies + FREQUENCY_SMOOTHING
        divergences = special.rel_entr(frequencies, smoothed_frequencies).sum(1)
        window_index = int((sample_sizes * divergences).argmax())
        description = "has changed"
        if name != PREDICTION_COLUMN:
            description = _describe_drift(column, frequencies[window_index] - reference_frequencies)
        yield DriftResult(
            column_name=name,
            description=description,
            distance=float(distances[window_index]),
            start_index=int(start_indices[window_index]),
        )


def _extract_monitored_features(
    input_kind: InputKind, raw_inputs: Inputs, output_columns: OutputColumns
) -> np.ndarray:
    """Return the features [N, F] of a table's `raw_inputs`, or else the novelty and prediction in `output_columns`."""
    if not build_feature_layout(input_kind).uses_hidden_features:
        features, _ = extract_ood_features(input_kind, raw_inputs, None)
        return features.numpy()
    return _extract_monitored_outputs(output_columns)


def _extract_monitored_outputs(output_columns: OutputColumns) -> np.ndarray:
    """Return the novelty and the prediction in `output_columns` as features [N, 2]."""
    novelty = output_columns["novelty"]
    predictions = output_columns["prediction"].double().reshape(len(novelty), -1)
    # The outputs of a multi-output task are summed.
    return torch.stack([novelty, predictions.sum(1)], 1).numpy()


def _fit_column_bins(
    layout: FeatureLayout, features: np.ndarray, partitions: list[np.ndarray]
) -> dict[str, ColumnBins]:
    """Return the bins of each monitored column of `features` [N, F], without frequencies. Dates are not monitored."""
    columns: dict[str, ColumnBins] = {}
    for name, feature_index in layout.numeric_indices.items():
        if feature_index in layout.date_indices:
            continue
        numeric_bins = _fit_numeric_bins(features, feature_index, partitions)
        if layout.feature_to_column is not None:
            numeric_bins.missing_mask_index = int(layout.feature_to_column[feature_index])
        columns[name] = numeric_bins

    for name, feature_indices in layout.one_hot_indices.items():
        category_counts = (features[:, feature_indices] != 0).sum(0)
        most_frequent = np.argsort(-category_counts, kind="stable")[:MAX_CATEGORIES]
        columns[name] = CategoryBins(
            feature_indices=np.array(feature_indices)[most_frequent].tolist()
        )
    return columns


def _fit_numeric_bins(
    features: np.ndarray, feature_index: int, partitions: list[np.ndarray]
) -> NumericBins:
    """Return decile bins of `features[:, feature_index]`. Microaggregation keeps the edges from disclosing a row."""
    values = microaggregate_values(features[:, feature_index], partitions)
    edges = np.quantile(values, DECILES, method="lower")
    return NumericBins(feature_index=feature_index, edges=np.unique(edges).tolist())


def _recover_missing_mask(
    layout: FeatureLayout, feature_to_column: np.ndarray, features: np.ndarray
) -> np.ndarray:
    """Return the mask [N, C] of missing values, from the missing-value indicators among `features` [N, F]."""
    indicator_indices = sorted(
        set(layout.binary_indices).difference(*layout.one_hot_indices.values())
    )
    column_count = feature_to_column[-1] + 1
    missing_mask = np.zeros((len(features), column_count), bool)
    missing_mask[:, feature_to_column[indicator_indices]] = features[:, indicator_indices] != 0
    return missing_mask


def _assign_column_bins(
    column: ColumnBins, features: np.ndarray, missing_mask: np.ndarray | None
) -> np.ndarray:
    """Return the bin index [N] in `column` of each row of `features` [N, F].

    The last bin of a categorical column is for all other categories. A numeric column has a bin for each edge and
    for each interval. Its last bin is for the values in `missing_mask` [N, C], which are imputed in `features`.
    """
    if isinstance(column, CategoryBins):
        is_category = features[:, column.feature_indices] != 0
        fallback = np.ones(len(features), bool)
        return np.column_stack([is_category, fallback]).argmax(1)

    values = features[:, column.feature_index]
    left_indices = np.searchsorted(column.edges, values, "left")
    right_indices = np.searchsorted(column.edges, values, "right")
    bin_indices = left_indices + right_indices  # odd for a value that equals an edge
    if missing_mask is not None and column.missing_mask_index is not None:
        is_missing = missing_mask[:, column.missing_mask_index]
        bin_indices[is_missing] = column.bin_count - 1
    return bin_indices


def _get_window_starts(row_count: int) -> np.ndarray:
    """Return the ascending start indices [W] of the windows of `row_count` rows. The first is 0."""
    max_start = (1 - MIN_WINDOW_FRACTION) * row_count
    starts = np.linspace(0, max_start, WINDOW_COUNT, endpoint=False)
    return np.unique(starts.astype(int))


def _count_window_bins(
    bin_indices: np.ndarray, segment_indices: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Return the histogram of `bin_indices` [N] in each window, with the `shape` [W, B].

    `segment_indices` [N] is the index of the last window that contains each row.
    """
    window_count, bin_count = shape
    flat_indices = segment_indices * bin_count + bin_indices
    flat_counts = np.bincount(flat_indices, minlength=window_count * bin_count)
    segment_counts = flat_counts.reshape(window_count, -1)
    return segment_counts[::-1].cumsum(0)[::-1]


def _compute_p_values(
    reference_frequencies: np.ndarray,
    reference_size: int,
    frequencies: np.ndarray,
    sample_sizes: np.ndarray,
) -> np.ndarray:
    """Return the p-values [W] of Pearson's χ² test that each window has the distribution of the reference.

    Args:
        reference_frequencies: The reference histogram [B].
        reference_size: Its effective sample size.
        frequencies: The windows' histograms [W, B].
        sample_sizes: Their effective sample sizes [W].
    """
    sizes = sample_sizes[:, None]
    total_sizes = reference_size + sizes
    pooled_counts = reference_size * reference_frequencies + sizes * frequencies
    pooled_frequencies = pooled_counts / total_sizes
    effective_sizes = reference_size * sizes / total_sizes

    squared_differences = effective_sizes**2 * (frequencies - reference_frequencies) ** 2
    expected_counts = np.maximum(effective_sizes * pooled_frequencies, MIN_EXPECTED_COUNT)
    statistics = (squared_differences / expected_counts).sum(1)
    degrees_of_freedom = np.maximum((pooled_frequencies > 0).sum(1) - 1, 1)
    return special.chdtrc(degrees_of_freedom, statistics)


def _describe_drift(column: ColumnBins, frequency_delta: np.ndarray) -> str:
    """Describe `frequency_delta` [B], the current minus the reference histogram of `column`."""
    if isinstance(column, CategoryBins):
        if frequency_delta.argmax() == len(frequency_delta) - 1:
            return "has more rare or new categories"
        return "has different category frequencies"

    missing_delta = frequency_delta[-1]
    total_delta = np.abs(frequency_delta).sum()
    has_missing_rate_changed = abs(missing_delta) >= MIN_MISSING_DELTA_FRACTION * total_delta
    if column.missing_mask_index is not None and has_missing_rate_changed:
        return "is empty more often" if missing_delta > 0 else "is empty less often"

    cdf_delta = frequency_delta.cumsum()
    net_shift = cdf_delta.sum()
    if abs(net_shift) < MIN_NET_SHIFT_FRACTION * np.abs(cdf_delta).sum():
        return "is spread differently"
    return "is lower" if net_shift > 0 else "is higher"
