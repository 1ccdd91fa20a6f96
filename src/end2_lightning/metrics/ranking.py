"""Metrics that depend only on how scores [N] rank the rows. Tied scores count half, so the row order is irrelevant.

`weights` is None, [N], or [..., N] for one result per weighting. A weight of 0 excludes a row, so a jackknife sorts the
scores once for all its subsets. The functions use NumPy, which sorts several times faster than torch.
"""

import numpy as np
import torch
from torch import Tensor

#: The true positive rate at which `RocCurve.compute_fpr_at_95_tpr` reads the curve.
TARGET_TRUE_POSITIVE_RATE = 0.95


class RocCurve:
    """The weight of the positive and of the negative rows at or above each of G thresholds, from the highest down.

    The scores below that of every positive row count as one threshold, so they need not be sorted.

    Args:
        scores: The scores [N]. A higher score predicts a positive row.
        is_positive: The mask [N] of the positive rows.
        weights: The rows' weights [..., N].

    Attributes:
        true_positives: The cumulative weights TP [..., G] of the positive rows.
        false_positives: The cumulative weights FP [..., G] of the negative rows.
    """

    def __init__(self, scores: Tensor, is_positive: Tensor, weights: Tensor | None = None) -> None:
        values = _to_array(scores)
        positive_mask = is_positive.numpy(force=True)
        row_weights = _to_weight_array(weights, len(values))

        is_low = values < values.min(initial=np.inf, where=positive_mask)
        high_indices = np.flatnonzero(~is_low)
        order, run_ends = _sort_descending(values[high_indices])
        sorted_indices = high_indices[order]
        sorted_weights = row_weights.take(sorted_indices, -1)
        sorted_mask = positive_mask[sorted_indices]

        threshold_ends = np.append(run_ends, run_ends[-1])
        self.true_positives = _sum_prefixes(sorted_weights * sorted_mask).take(threshold_ends, -1)
        self.false_positives = _sum_prefixes(sorted_weights * ~sorted_mask).take(threshold_ends, -1)
        self.false_positives[..., -1] += row_weights @ is_low.astype(np.float64)

    def compute_auroc(self) -> Tensor:
        """Return AUROC = P(s⁺ > s⁻) + P(s⁺ = s⁻) / 2, [...], for the scores of a positive and a negative row.

        It is NaN without positive or without negative rows.
        """
        heights = self.true_positives - np.diff(self.true_positives, prepend=0) / 2
        widths = np.diff(self.false_positives, prepend=0)
        total_area = self.true_positives[..., -1] * self.false_positives[..., -1]
        return torch.from_numpy(_divide_or_default(np.vecdot(heights, widths), total_area))

    def compute_average_precision(self) -> Tensor:
        """Return AP = Σ_g (recall_g − recall_{g−1}) · precision_g, [...]. It is NaN without positive rows."""
        predicted_positives = self.true_positives + self.false_positives
        precision = _divide_or_default(self.true_positives, predicted_positives, default=0.0)
        area = np.vecdot(precision, np.diff(self.true_positives, prepend=0))
        return torch.from_numpy(_divide_or_default(area, self.true_positives[..., -1]))

    def compute_fpr_at_95_tpr(self) -> Tensor:
        """Return FPR95 = min {FPR_g : TPR_g ≥ 0.95}, [...]. It is NaN without positive or without negative rows."""
        true_positive_rates = _divide_or_default(self.true_positives, self.true_positives[..., -1:])
        is_reached = true_positive_rates >= TARGET_TRUE_POSITIVE_RATE
        false_positives = np.where(is_reached, self.false_positives, np.inf).min(-1)
        rate = _divide_or_default(false_positives, self.false_positives[..., -1])
        return torch.from_numpy(np.where(is_reached[..., -1], rate, np.nan))


def compute_auroc(scores: Tensor, is_positive: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the area [...] under the ROC curve of `scores` [N] for the rows `is_positive` [N], under `weights`."""
    return RocCurve(scores, is_positive, weights).compute_auroc()


def compute_spearman(first: Tensor, second: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the rank correlation [...] of the scores `first` [N] and `second` [N], under `weights`.

    ρ = Σ w r s / √(Σ w r² · Σ w s²), where r and s are the centered ranks. It is NaN if either score is constant.
    """
    row_weights = _to_weight_array(weights, len(first))
    first_ranks = _compute_centered_ranks(first, row_weights)
    second_ranks = _compute_centered_ranks(second, row_weights)

    weighted_first_ranks = row_weights * first_ranks
    first_variance = np.vecdot(weighted_first_ranks, first_ranks)
    second_variance = np.vecdot(row_weights * second_ranks, second_ranks)
    covariance = np.vecdot(weighted_first_ranks, second_ranks)
    correlation = _divide_or_default(covariance, np.sqrt(first_variance * second_variance))
    return torch.from_numpy(correlation)


def sum_calibration_bins(
    confidence: Tensor,
    is_correct: Tensor,
    bin_count: int,
    adaptive: bool = False,
    weights: Tensor | None = None,
) -> Tensor:
    """Sum the rows in each confidence bin. Bins are half-open, [low, high), except that the last is closed.

    Args:
        confidence: The probability [N] of the predicted class.
        is_correct: Whether the prediction is correct, [N].
        bin_count: The number of bins.
        adaptive: Whether the bins have equal row counts, as far as tied values allow, instead of equal widths.
        weights: The rows' weights w, [..., N].

    Returns:
        Σ w, Σ w · confidence and Σ w · is_correct of each bin, [3, ..., bin_count].
    """
    values = _to_array(confidence)
    order = values.argsort()
    sorted_values = values[order]
    sorted_weights = _to_weight_array(weights, len(values)).take(order, -1)
    sorted_correct = _to_array(is_correct)[order]

    if adaptive:
        edges = _compute_adaptive_edges(sorted_values, sorted_weights, bin_count)
    else:
        edge_shape = (*sorted_weights.shape[:-1], bin_count - 1)
        edges = np.broadcast_to(np.arange(1, bin_count) / bin_count, edge_shape)

    summands = np.stack(
        [sorted_weights, sorted_weights * sorted_values, sorted_weights * sorted_correct]
    )
    prefix_sums = _sum_prefixes(summands)
    edge_positions = sorted_values.searchsorted(edges)
    sums_below_edges = np.take_along_axis(prefix_sums, edge_positions[None], -1)
    bin_sums = np.diff(sums_below_edges, prepend=0, append=prefix_sums[..., -1:])
    return torch.from_numpy(bin_sums)


def compute_calibration_bins(
    confidence: Tensor,
    is_correct: Tensor,
    bin_count: int,
    adaptive: bool = False,
    weights: Tensor | None = None,
) -> Tensor:
    """Compute the points of a reliability diagram.

    Args:
        confidence: The probability [N] of the predicted class.
        is_correct: Whether the prediction is correct, [N].
        bin_count: The number of bins.
        adaptive: Whether the bins have equal row counts instead of equal widths.
        weights: The rows' weights [N].

    Returns:
        The fraction of the rows, the mean confidence and the accuracy of each of the B non-empty bins, [3, B].
    """
    sums = sum_calibration_bins(confidence, is_correct, bin_count, adaptive, weights)
    sums = sums[:, sums[0] > 0]
    bin_weights = sums[0]
    row_fractions = sums[:1] / bin_weights.sum()
    means = sums[1:] / bin_weights
    return torch.cat([row_fractions, means])


def compute_risk_coverage_curve(
    confidence: Tensor, losses: Tensor, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Compute the coverage and the risk of the 1, 2, … N most confident rows.

    Args:
        confidence: The scores [N] that rank the rows. Tied rows each get their mean weight and mean weighted loss.
        losses: The rows' losses [N].
        weights: The rows' weights [..., N].

    Returns:
        The coverage [..., N], which is the retained fraction of the weight, and the risk [..., N], which is the
        weighted mean loss of the retained rows. The risk is 0 where the coverage is 0.
    """
    order, run_ends = _sort_descending(_to_array(confidence))
    run_lengths = np.diff(run_ends, prepend=0)
    run_starts = run_ends - run_lengths

    def sum_over_runs(values: np.ndarray) -> np.ndarray:
        """Replace each of the sorted `values` [..., N] with the sum over its run of tied rows."""
        return np.add.reduceat(values, run_starts, -1).repeat(run_lengths, -1)

    sorted_weights = _to_weight_array(weights, len(order)).take(order, -1)
    weighted_losses = sorted_weights * _to_array(losses)[order]
    is_included = (sorted_weights > 0).astype(np.float64)
    run_fractions = _divide_or_default(is_included, sum_over_runs(is_included), default=0.0)

    retained_weights = (run_fractions * sum_over_runs(sorted_weights)).cumsum(-1)
    retained_losses = (run_fractions * sum_over_runs(weighted_losses)).cumsum(-1)
    coverage = _divide_or_default(retained_weights, retained_weights[..., -1:])
    risk = _divide_or_default(retained_losses, retained_weights, default=0.0)
    return torch.from_numpy(coverage), torch.from_numpy(risk)


def _to_array(values: Tensor) -> np.ndarray:
    return values.double().numpy(force=True)


def _to_weight_array(weights: Tensor | None, row_count: int) -> np.ndarray:
    return np.ones(row_count) if weights is None else _to_array(weights)


def _divide_or_default(
    numerator: np.ndarray, denominator: np.ndarray, default: float = np.nan
) -> np.ndarray:
    """Return `numerator / denominator`, and `default` where `denominator` is 0."""
    shape = np.broadcast_shapes(np.shape(numerator), np.shape(denominator))
    return np.divide(numerator, denominator, out=np.full(shape, default), where=denominator != 0)


def _sort_descending(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the descending order [N] of `values`, and the exclusive end [G] of each run of equal values."""
    order = values.argsort()[::-1]
    sorted_values = values[order]
    run_starts = np.flatnonzero(sorted_values[1:] != sorted_values[:-1]) + 1
    return order, np.append(run_starts, len(values))


def _sum_prefixes(values: np.ndarray) -> np.ndarray:
    """Return the sums [..., N + 1] of the first 0, 1, … N of `values` [..., N]."""
    return np.cumulative_sum(values, axis=-1, include_initial=True)


def _compute_centered_ranks(scores: Tensor, weights: np.ndarray) -> np.ndarray:
    """Return twice the descending ranks [..., N] of `scores`, with mean 0. Tied scores get the mean of their ranks."""
    order, run_ends = _sort_descending(_to_array(scores))
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order))

    run_lengths = np.diff(run_ends, prepend=0)
    row_run_starts = np.repeat(run_ends - run_lengths, run_lengths)[positions]
    row_run_ends = np.repeat(run_ends, run_lengths)[positions]

    prefix_sums = _sum_prefixes(weights.take(order, -1))
    doubled_ranks = prefix_sums.take(row_run_starts, -1) + prefix_sums.take(row_run_ends, -1)
    return doubled_ranks - prefix_sums[..., -1:]


def _compute_adaptive_edges(
    sorted_values: np.ndarray, sorted_weights: np.ndarray, bin_count: int
) -> np.ndarray:
    """Return the edges [..., bin_count − 1] that split the `sorted_values` [N] of positive weight into equal counts."""
    row_counts = (sorted_weights > 0).cumsum(-1)
    edge_ranks = np.arange(1, bin_count) * row_counts[..., -1:] // bin_count
    # Unlike NumPy's, torch's `searchsorted` accepts batches.
    edge_positions = torch.searchsorted(
        torch.from_numpy(row_counts), torch.from_numpy(edge_ranks), right=True
    )
    return sorted_values.take(edge_positions.numpy(), mode="clip")
