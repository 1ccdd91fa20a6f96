"""The OOD detector's per-column checks: out-of-range values, unseen categories and unexpected missing values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Annotated

import torch
from torch import Tensor

from end2_lightning.deployment.feature_layout import FeatureLayout
from end2_lightning.utils.privacy import MIN_SUPPORT_ROWS
from end2_lightning.utils.stored_names import StoredAs

#: The score of an event that never occurred in training. It exceeds any threshold that is fitted on normal rows.
UNSEEN_SCORE = 15.0
#: A value that is one tolerance outside its range scores `RANGE_SCORE_FACTOR` · log 2, which is about −log 0.01.
RANGE_SCORE_FACTOR = 6.6
#: Keeps the range excess finite.
MAX_RANGE_EXCESS = 1e37

#: One of the most extreme training values is an outlier if it lies this many times the other values' range beyond them.
OUTLIER_RANGE_MULTIPLE = 3
#: One more outlier candidate is considered for every `ROWS_PER_OUTLIER` rows, up to `MAX_OUTLIERS`.
ROWS_PER_OUTLIER = 1000
MAX_OUTLIERS = 50
#: With too few rows to average extreme values, a range spans this many standard deviations on each side of the mean.
SMALL_SAMPLE_DEVIATIONS = 2

#: With fewer training rows, all values of a column may have the same sign by chance.
MIN_SIGN_ROWS = 50
#: A value within this fraction of the tolerance from zero has no sign, as it may be a rounding error.
SIGN_EPSILON = 1e-9
#: A feature whose standard deviation is below this fraction of its tolerance is constant.
MIN_RELATIVE_DEVIATION = 1e-6

DAYS_PER_YEAR = 365.0
#: New rows are expected to be later than the training rows, so the range of a date extends this far into the future.
DATE_HORIZON_DAYS = 36_500.0


@dataclass(frozen=True)
class ColumnCheckSummary:
    """The values of N rows from which their highest column score follows, for any factor on the tolerances.

    Attributes:
        range_excess: The largest range excess [N] of any numeric feature.
        has_new_sign: Whether any numeric feature has a sign that it never had in training, [N].
        new_sign_excess: The largest range excess [N] among those features.
        category_scores: The highest score [N] of an unseen category.
    """

    range_excess: Tensor
    has_new_sign: Tensor
    new_sign_excess: Tensor
    category_scores: Tensor

    @staticmethod
    def concatenate(chunks: Sequence[ColumnCheckSummary]) -> ColumnCheckSummary:
        """Return the rows of `chunks` in order."""
        return ColumnCheckSummary(
            range_excess=torch.cat([chunk.range_excess for chunk in chunks]),
            has_new_sign=torch.cat([chunk.has_new_sign for chunk in chunks]),
            new_sign_excess=torch.cat([chunk.new_sign_excess for chunk in chunks]),
            category_scores=torch.cat([chunk.category_scores for chunk in chunks]),
        )

    def compute_max_scores(self, tolerance_factor: float) -> Tensor:
        """Return each row's highest score [N] under checks whose tolerances are multiplied by `tolerance_factor`."""
        range_scores = _score_range_excess(self.range_excess / tolerance_factor)
        sign_scores = _score_range_excess(self.new_sign_excess / tolerance_factor)
        sign_scores = sign_scores + self.has_new_sign.double() * UNSEEN_SCORE
        return torch.stack([range_scores, sign_scores, self.category_scores]).amax(0)


@dataclass(frozen=True)
class ColumnChecks:
    """Scores V numeric features, C categorical columns and M columns that had no missing values in training.

    Attributes:
        numeric_indices: The indices [V] of the features that have a range.
        lower_bounds: The lower bound [V] of each range.
        upper_bounds: The upper bound [V] of each range.
        tolerance: The unit [V] in which the excess over a range is measured.
        one_hot_indices: The indices of the features that indicate a known category, grouped by column.
        one_hot_end_indices: The position [C] in `one_hot_indices` of each column's last feature.
        unseen_category_scores: The score [C] of an unseen category.
        complete_column_indices: The indices [M] in the missing mask of the columns that had no missing values.
        date_indices: The indices [D] of the features that are dates.
        max_dates: The latest training value [D] of each date.
        signs: [V], 1 for a feature that was never negative, −1 for one that was never positive, and otherwise 0.
            It is None if signs are not checked, as in the bundles of earlier releases.
    """

    numeric_indices: Annotated[Tensor, StoredAs("values")]
    lower_bounds: Annotated[Tensor, StoredAs("low")]
    upper_bounds: Annotated[Tensor, StoredAs("high")]
    tolerance: Annotated[Tensor, StoredAs("tolerance")]
    one_hot_indices: Annotated[Tensor, StoredAs("flags")]
    one_hot_end_indices: Annotated[Tensor, StoredAs("flag_ends")]
    unseen_category_scores: Annotated[Tensor, StoredAs("unseen_surprise")]
    complete_column_indices: Annotated[Tensor, StoredAs("gap_columns")]
    date_indices: Annotated[Tensor, StoredAs("dates")]
    max_dates: Annotated[Tensor, StoredAs("latest")]
    signs: Annotated[Tensor | None, StoredAs("signs")] = None

    def __call__(self, features: Tensor, missing_mask: Tensor | None) -> Tensor:
        """Return the scores [N, V + C + M] of `features` [N, F]. Without a `missing_mask`, the last M are omitted."""
        scores = []
        if len(self.numeric_indices):
            scores.append(self.compute_range_scores(features))
        if len(self.one_hot_indices):
            scores.append(self.find_unseen_categories(features) * self.unseen_category_scores)
        if missing_mask is not None and len(self.complete_column_indices):
            is_missing = missing_mask.index_select(1, self.complete_column_indices)
            scores.append(is_missing.double() * UNSEEN_SCORE)
        return torch.cat(scores, 1)

    def compute_range_scores(self, features: Tensor) -> Tensor:
        """Return the scores [N, V] of `features` [N, F]: they grow with log(1 + excess), and with a new sign."""
        scores = _score_range_excess(self.compute_range_excess(features))
        if self.signs is None:
            return scores
        return scores + self._find_new_signs(features, self.signs).double() * UNSEEN_SCORE

    def _find_new_signs(self, features: Tensor, signs: Tensor) -> Tensor:
        signed_values = features.index_select(1, self.numeric_indices) * signs
        return signed_values < -SIGN_EPSILON * self.tolerance

    def summarize(self, features: Tensor) -> ColumnCheckSummary:
        """Reduce the checks of `features` [N, F] to four values for each row. Missing values are not checked."""
        range_excess = self.compute_range_excess(features)
        has_new_sign = torch.zeros_like(range_excess, dtype=torch.bool)
        if self.signs is not None:
            has_new_sign = self._find_new_signs(features, self.signs)
        category_scores = self.find_unseen_categories(features) * self.unseen_category_scores
        return ColumnCheckSummary(
            range_excess=_compute_row_maxima(range_excess),
            has_new_sign=has_new_sign.any(1),
            new_sign_excess=_compute_row_maxima(range_excess * has_new_sign),
            category_scores=_compute_row_maxima(category_scores),
        )

    def compute_range_excess(self, features: Tensor) -> Tensor:
        """Return how far each numeric value of `features` [N, F] lies outside its range, [N, V], in tolerances."""
        values = features.index_select(1, self.numeric_indices)
        excess = torch.maximum(self.lower_bounds - values, values - self.upper_bounds)
        return (excess / self.tolerance).clamp_(0, MAX_RANGE_EXCESS)

    def find_unseen_categories(self, features: Tensor) -> Tensor:
        """Return the mask [N, C] of the categorical columns whose one-hot `features` [N, F] are all zero."""
        is_set = (features != 0).index_select(1, self.one_hot_indices)
        cumulative_counts = is_set.float().cumsum(1)
        end_counts = cumulative_counts.index_select(1, self.one_hot_end_indices)
        start_counts = torch.nn.functional.pad(end_counts, (1, 0))[:, :-1]
        return end_counts == start_counts

    def is_after_training(self, features: Tensor) -> Tensor:
        """Return the mask [N] of the rows of `features` [N, F] that have a date after `max_dates`."""
        dates = features.index_select(1, self.date_indices)
        return (dates > self.max_dates).any(1)


def _score_range_excess(range_excess: Tensor) -> Tensor:
    return RANGE_SCORE_FACTOR * range_excess.log1p()


def _compute_row_maxima(scores: Tensor) -> Tensor:
    """Return the maximum [N] of each row of the non-negative `scores` [N, V], or 0 if V is 0."""
    return torch.nn.functional.pad(scores, (0, 1)).amax(1)


def get_column_reasons(layout: FeatureLayout) -> list[str]:
    """Return the `ood_reason` of each check of `layout`, in the order of `ColumnChecks.__call__`."""
    reasons = [f"{name} is outside its training range" for name in layout.numeric_indices]
    reasons += [
        f"{name} has a category or a gap that training did not have"
        for name in layout.one_hot_indices
    ]
    reasons += [
        f"{name} is empty, and never was in training" for name in layout.complete_column_indices
    ]
    return reasons


def fit_column_checks(
    layout: FeatureLayout, chunks: Iterable[Tensor], row_count: int
) -> ColumnChecks:
    """Fit the column checks to the training rows.

    Args:
        layout: Describes the F features.
        chunks: The training features, in chunks [n, F].
        row_count: The total number of rows in `chunks`.

    Returns:
        Checks in which a tolerance is the width of its range, and an unseen category scores 0. `fit_ood_detector`
        calibrates both on held-out rows.
    """
    numeric_indices = _to_index_tensor(layout.numeric_indices.values())
    date_indices = _to_index_tensor(layout.date_indices)
    numeric_chunks = (chunk[:, numeric_indices].double() for chunk in chunks)
    lower_bounds, upper_bounds, signs = _fit_ranges(numeric_chunks, row_count)
    if layout.uses_hidden_features:
        # The first two features are an input's minimum and maximum, which have a common range.
        lower_bounds[:2] = lower_bounds[:2].amin()
        upper_bounds[:2] = upper_bounds[:2].amax()

    is_date = torch.isin(numeric_indices, date_indices)
    constant_feature_tolerance = upper_bounds.abs().clamp(min=1)
    tolerance = torch.where(
        upper_bounds > lower_bounds, upper_bounds - lower_bounds, constant_feature_tolerance
    )
    tolerance = torch.where(is_date, tolerance.clamp(min=DAYS_PER_YEAR), tolerance)

    one_hot_groups = layout.one_hot_indices.values()
    one_hot_sizes = _to_index_tensor(map(len, one_hot_groups))
    should_check_signs = not layout.uses_hidden_features and row_count >= MIN_SIGN_ROWS
    return ColumnChecks(
        numeric_indices=numeric_indices,
        lower_bounds=lower_bounds,
        upper_bounds=upper_bounds + DATE_HORIZON_DAYS * is_date,
        tolerance=tolerance,
        one_hot_indices=_to_index_tensor(chain.from_iterable(one_hot_groups)),
        one_hot_end_indices=one_hot_sizes.cumsum(0) - 1,
        unseen_category_scores=lower_bounds.new_zeros(len(one_hot_groups)),
        complete_column_indices=_to_index_tensor(layout.complete_column_indices.values()),
        date_indices=date_indices,
        max_dates=upper_bounds[is_date],
        signs=signs.masked_fill(is_date, 0) if should_check_signs else None,
    )


def prepare_distance_features(
    layout: FeatureLayout, checks: ColumnChecks, features: Tensor
) -> tuple[Tensor, Tensor]:
    """Prepare a table's training rows for `fit_prototype_distance`.

    Args:
        layout: Describes the F features.
        checks: The column checks that were fitted on the same rows.
        features: The training features [N, F].

    Returns:
        A copy of `features` with outliers clamped, and the gain [F] of each feature. The gain standardizes numeric
        features, and is 1 for binary ones. It is 0 for dates, as new rows are expected to be later.
    """
    half_ranges = (checks.upper_bounds - checks.lower_bounds) / 2
    numeric_values = features[:, checks.numeric_indices]
    numeric_values = numeric_values.clamp(
        checks.lower_bounds - half_ranges, checks.upper_bounds + half_ranges
    )
    clamped_features = features.clone()
    clamped_features[:, checks.numeric_indices] = numeric_values

    centered_values = numeric_values - numeric_values.mean(0)
    deviations = centered_values.square().mean(0).sqrt()
    is_varying = deviations > MIN_RELATIVE_DEVIATION * checks.tolerance
    gain = features.new_zeros(features.shape[1])
    gain[checks.numeric_indices] = 1 / torch.where(is_varying, deviations, checks.tolerance)
    gain[_to_index_tensor(layout.binary_indices)] = 1
    gain[checks.date_indices] = 0
    return clamped_features, gain


def _to_index_tensor(indices: Iterable[int]) -> Tensor:
    return torch.tensor(list(indices), dtype=torch.long)


def _fit_ranges(chunks: Iterable[Tensor], row_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the lower bounds, the upper bounds and the signs, each [V], of the `row_count` rows in `chunks` [n, V].

    A bound is the mean of the `MIN_SUPPORT_ROWS` most extreme values that are not outliers, so it discloses no row.
    """
    if row_count < 2 * MIN_SUPPORT_ROWS:  # The two means would overlap.
        deviation, mean = torch.std_mean(torch.cat(list(chunks)), 0, correction=0)
        half_width = SMALL_SAMPLE_DEVIATIONS * deviation
        return mean - half_width, mean + half_width, torch.zeros_like(mean)

    candidate_count = min(
        row_count // (2 * MIN_SUPPORT_ROWS),
        MIN_SUPPORT_ROWS - 1 + row_count // ROWS_PER_OUTLIER,
        MAX_OUTLIERS,
    )
    extremes = _collect_extremes(chunks, candidate_count + MIN_SUPPORT_ROWS)

    # The inner bounds [2V, 1] exclude all outlier candidates.
    inner_bounds = extremes[:, candidate_count, None]
    inner_widths = inner_bounds.view(2, -1).sum(0)
    inner_widths = inner_widths.repeat(2).unsqueeze(1)
    has_width = inner_widths > 0
    is_outlier = extremes > inner_bounds + OUTLIER_RANGE_MULTIPLE * inner_widths
    outlier_counts = (is_outlier & has_width).sum(1, keepdim=True)

    averaged_values = extremes.gather(1, outlier_counts + torch.arange(MIN_SUPPORT_ROWS))
    extensions = (averaged_values - inner_bounds).mean(1, keepdim=True)
    # If all but a few rows are equal, the mean would disclose those few. So it is rounded up to a power of 2.
    extensions = torch.where(has_width, extensions, extensions.log2().ceil().exp2())

    negated_lower_bounds, upper_bounds = (inner_bounds + extensions).view(2, -1)
    has_negative, has_positive = (extremes[:, 0] > 0).double().view(2, -1)
    return -negated_lower_bounds, upper_bounds, has_positive - has_negative


def _collect_extremes(chunks: Iterable[Tensor], count: int) -> Tensor:
    """Return the `count` largest values of each negated column and of each column of `chunks` [n, V], [2V, count]."""
    extremes = None
    for chunk in chunks:
        candidates = torch.cat([-chunk.T, chunk.T])
        if extremes is not None:
            candidates = torch.cat([extremes, candidates], 1)
        extremes = candidates.topk(min(count, candidates.shape[1])).values
    assert extremes is not None
    return extremes
