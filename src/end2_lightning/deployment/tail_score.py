"""Convert a raw OOD score to a tail score, so that scores in different units can be added.

The tail score of s approximates −weight · log P(S > s), where S is the score of an in-distribution row.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from end2_lightning.utils.stored_names import StoredAs

#: The quantile levels between which a tail score is interpolated.
QUANTILE_LEVELS = (0.01, 0.3, 0.5, 0.7, 0.85, 0.95)
MEDIAN_INDEX = QUANTILE_LEVELS.index(0.5)
#: The minimum width of a segment, in log score. It bounds the slope where quantiles coincide.
MIN_LOG_WIDTH = 0.02


@dataclass(frozen=True)
class TailScore:
    """An increasing, piecewise linear function of the log score, with Q segments.

    tail_score(s) = Σ_q slopes[q] · clamp(log max(s, floor) − starts[q], 0, widths[q])

    Attributes:
        floor: The scalar below which scores are rounding errors.
        starts: The log score [Q] at which each segment starts.
        widths: The width [Q] of each segment. The last is infinite.
        slopes: The slope [Q] of each segment.
    """

    floor: Annotated[Tensor, StoredAs("floor")]
    starts: Annotated[Tensor, StoredAs("starts")]
    widths: Annotated[Tensor, StoredAs("widths")]
    slopes: Annotated[Tensor, StoredAs("slopes")]

    def __call__(self, scores: Tensor) -> Tensor:
        """Return the tail scores [N] of the raw `scores` [N]."""
        log_scores = torch.maximum(scores, self.floor).log()
        offsets = log_scores.unsqueeze(1) - self.starts
        covered_widths = torch.minimum(offsets.clamp_(min=0), self.widths)
        return (covered_widths * self.slopes).sum(1)


def compute_log_quantiles(scores: Tensor, floor: float) -> Tensor:
    """Return the quantiles [Q] of log `scores` [N] at `QUANTILE_LEVELS`. A non-finite score counts as `floor`."""
    finite_scores = scores.nan_to_num(nan=floor, posinf=floor)
    log_scores = finite_scores.clamp(min=floor).log()
    return log_scores.quantile(scores.new_tensor(QUANTILE_LEVELS))


def fit_tail_score(log_quantiles: Tensor, floor: float, weight: float) -> TailScore:
    """Fit a tail score that increases like −`weight` · log(1 − level) from one quantile to the next.

    Args:
        log_quantiles: The result [Q] of `compute_log_quantiles`.
        floor: The minimum raw score.
        weight: The weight of this score in the novelty.

    Returns:
        The tail score. Beyond the last quantile, it has its mean slope between the median and that quantile.
    """
    levels = log_quantiles.new_tensor(QUANTILE_LEVELS)
    heights = -weight * (1 - levels).log()

    widths = log_quantiles.diff().clamp(min=MIN_LOG_WIDTH)
    start_offsets = torch.cat([widths.new_zeros(1), widths.cumsum(0)])
    starts = log_quantiles[0] + start_offsets
    slopes = heights.diff() / widths

    upper_height = heights[-1] - heights[MEDIAN_INDEX]
    upper_width = starts[-1] - starts[MEDIAN_INDEX]
    last_slope = upper_height / upper_width
    return TailScore(
        floor=widths.new_tensor(floor),
        starts=starts,
        widths=torch.cat([widths, widths.new_tensor([torch.inf])]),
        slopes=torch.cat([slopes, last_slope.unsqueeze(0)]),
    )
