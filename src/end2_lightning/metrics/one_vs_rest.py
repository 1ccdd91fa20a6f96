"""The one-versus-rest AUROC and average precision of many classes at once. They equal those of `RocCurve`.

Only the scores of a class's own n rows are sorted, and serve as its thresholds. Every other row is then located among
them by binary search. Shapes use N for rows, S for weightings of the rows, and C for classes.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from end2_lightning.utils.chunks import iterate_class_groups


class CurveAreas(NamedTuple):
    """The areas [S, C] under the ROC curves and under the precision-recall curves. An undefined area is NaN."""

    aurocs: Tensor
    average_precisions: Tensor


def compute_one_vs_rest_areas(
    probabilities: Tensor, labels: Tensor, class_indices: Tensor, weights: Tensor
) -> CurveAreas:
    """Measure how well the probability of each class ranks its rows above all others.

    Args:
        probabilities: The predicted probabilities [N, K].
        labels: The class indices [N].
        class_indices: The classes [C] to score.
        weights: The weightings [S, N], in float64.

    Returns:
        The areas, on the CPU.
    """
    probabilities = probabilities.detach().cpu()
    labels = labels.cpu()
    class_indices = class_indices.cpu()
    row_weights = weights.cpu().T.contiguous()

    row_count, class_count = probabilities.shape
    aurocs = row_weights.new_full((len(weights), class_count), torch.nan)
    average_precisions = aurocs.clone()
    scored_rows = torch.isin(labels, class_indices).nonzero()[:, 0]
    for group in iterate_class_groups(labels[scored_rows], values_per_class=row_count):
        scores = probabilities.index_select(1, group.class_indices).T.contiguous()
        areas = _compute_group_areas(scores, scored_rows[group.row_indices], row_weights)
        aurocs[:, group.class_indices] = areas.aurocs
        average_precisions[:, group.class_indices] = areas.average_precisions
    return CurveAreas(aurocs[:, class_indices], average_precisions[:, class_indices])


def _compute_group_areas(scores: Tensor, positive_rows: Tensor, row_weights: Tensor) -> CurveAreas:
    """Compute the areas of C classes that have n rows each.

    With the weight w_j of the positive row at threshold j, and the total weights P and Q of the positive and negative
    rows:

        AUROC = Σ_j w_j · (Q − FP_j + tied_j / 2) / (P · Q)
        AP = Σ_j w_j · TP_j / (TP_j + FP_j) / P

    Args:
        scores: The scores [C, N] of all rows for each class.
        positive_rows: The indices [C, n] of each class's rows.
        row_weights: The weightings [N, S].
    """
    thresholds, order = scores.gather(1, positive_rows).sort(1)
    positive_weights = row_weights[positive_rows.gather(1, order)]  # [C, n, S]
    is_negative = torch.ones_like(scores, dtype=torch.bool).scatter_(1, positive_rows, False)

    # A row is in the bin of the last threshold that it reaches, or in bin −1 if it reaches none.
    bins = torch.searchsorted(thresholds, scores, right=True).sub_(1)
    is_binned = is_negative & (bins >= 0)
    is_tied = is_negative & (thresholds.gather(1, bins.clamp(min=0)) == scores)
    bin_count = thresholds.shape[1]
    false_positives = _sum_suffixes(_sum_by_bin(is_binned, bins, bin_count, row_weights))
    tied_weights = _sum_by_bin(is_tied, bins, bin_count, row_weights)

    # Equal thresholds share their values.
    class_positions = torch.arange(len(scores))[:, None]
    first_equal_bins = torch.searchsorted(thresholds, thresholds)
    last_equal_bins = bins.gather(1, positive_rows).gather(1, order)
    true_positives = _sum_suffixes(positive_weights)[class_positions, first_equal_bins]
    tied_weights = tied_weights[class_positions, last_equal_bins]

    positive_total = positive_weights.sum(1)
    negative_total = is_negative.to(row_weights.dtype) @ row_weights
    lower_negatives = negative_total[:, None] - false_positives + tied_weights / 2
    aurocs = (positive_weights * lower_negatives).sum(1) / (positive_total * negative_total)
    precisions = (true_positives / (true_positives + false_positives)).nan_to_num(0)
    average_precisions = (positive_weights * precisions).sum(1) / positive_total
    return CurveAreas(aurocs.T, average_precisions.T)


def _sum_by_bin(mask: Tensor, bins: Tensor, bin_count: int, row_weights: Tensor) -> Tensor:
    """Sum the `row_weights` [N, S] of the entries in `mask` [C, N] by their `bins` [C, N], to [C, bin_count, S]."""
    class_count, row_count = mask.shape
    entry_indices = np.flatnonzero(mask.numpy())
    class_positions, row_indices = np.divmod(entry_indices, row_count)
    flat_bins = class_positions * bin_count + bins.numpy().take(entry_indices)
    # A sparse product needs no temporary [entries, S].
    indicator = sparse.coo_array(
        (np.ones(len(flat_bins)), (flat_bins, row_indices)),
        shape=(class_count * bin_count, row_count),
    )
    sums = np.reshape(indicator @ row_weights.numpy(), (class_count, bin_count, -1))
    return torch.from_numpy(sums)


def _sum_suffixes(values: Tensor) -> Tensor:
    """Return the sum of `values` [C, n, S] from each index of the second axis to its end."""
    return values.flip(1).cumsum(1).flip(1)
