"""Find regression targets that are outliers, or sentinels for a missing value such as -9999."""

import re

import numpy as np

from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError

#: An outlier is more than this many times as far from the median as the farthest inlier.
MIN_DISTANCE_RATIO = 20
#: The jump in log distance must also exceed this multiple of the tail's mean excess, which a Pareto tail rarely does.
MIN_JUMP_IN_TAIL_MEANS = 9
#: The tail has at least this many rows, and at least one in `TAIL_DIVISOR` of them.
MIN_TAIL_ROW_COUNT = 20
TAIL_DIVISOR = 20
MAX_OUTLIER_FRACTION = 0.05
#: Outliers may have this many distinct values, or one for every `ROWS_PER_DISTINCT_OUTLIER` rows. More are a real
#: second mode, such as a few large insurance claims among small ones.
MAX_DISTINCT_OUTLIER_COUNT = 5
ROWS_PER_DISTINCT_OUTLIER = 1000
#: Matches the significant digits of a sentinel: nines, or the largest 32-bit integer.
SENTINEL_DIGITS_PATTERN = re.compile(r"9{3,}8?|2147483647")
#: An unexplained target this many times as far from the median as every inlier is also a sentinel.
SENTINEL_DISTANCE_RATIO = 1000


def select_inlier_targets(
    targets: np.ndarray, raw_dataset: RawDataset, keep_outliers: bool
) -> np.ndarray:
    """Return a mask [N] of the targets to train on, which excludes sentinels.

    Args:
        targets: The targets [N] of `raw_dataset`.
        raw_dataset: The rows whose inputs may explain an outlier.
        keep_outliers: Whether to keep all targets, and only warn.

    Raises:
        UserError: If an outlier is not a sentinel, and no input explains it.
    """
    if keep_outliers:
        warn_about_outlier_targets(targets, raw_dataset)
        return np.ones(len(targets), bool)

    is_sentinel, is_unexplained = _classify_outliers(targets, raw_dataset)
    if is_unexplained.any():
        message = _describe_outliers(targets, is_unexplained, raw_dataset)
        raise UserError(
            f"{message} No input explains that. If they are real, add data.keep_wild_targets=true. "
            "If not, correct or remove those rows.",
            code="outlier_target",
        )
    if is_sentinel.any():
        diagnostics.emit_warning(
            "wild_targets",
            _describe_outliers(targets, is_sentinel, raw_dataset),
            "Such rows are excluded; to keep them, add data.keep_wild_targets=true.",
        )
    return ~is_sentinel


def warn_about_outlier_targets(targets: np.ndarray, raw_dataset: RawDataset) -> None:
    """Warn about the sentinels and the unexplained outliers among the `targets` [N] of `raw_dataset`."""
    is_sentinel, is_unexplained = _classify_outliers(targets, raw_dataset)
    is_reported = is_sentinel | is_unexplained
    if is_reported.any():
        diagnostics.emit_warning(
            "wild_targets",
            _describe_outliers(targets, is_reported, raw_dataset),
            "Such rows are kept, and can outweigh all the others. If they are errors, correct or remove them.",
        )


def find_outlier_targets(targets: np.ndarray) -> np.ndarray:
    """Return a mask [N] of the `targets` [N] beyond a jump in distance from the median that the tail cannot explain."""
    distances = np.abs(targets - np.median(targets))
    # Zero distances are excluded, so that a target that is mostly 0 is tested on its other values.
    positive_distances = distances[distances > 0]
    descending_distances = np.sort(positive_distances)[::-1]
    log_distances = np.log(descending_distances)

    max_outlier_count = max(2, int(MAX_OUTLIER_FRACTION * len(targets)))
    max_outlier_count = min(max_outlier_count, len(log_distances) - MIN_TAIL_ROW_COUNT // 2)
    max_outlier_count = max(max_outlier_count, 0)
    max_distinct_count = max(MAX_DISTINCT_OUTLIER_COUNT, len(targets) // ROWS_PER_DISTINCT_OUTLIER)
    tail_length = max(MIN_TAIL_ROW_COUNT, len(log_distances) // TAIL_DIVISOR)

    jumps = -np.diff(log_distances)[:max_outlier_count]
    large_jump_indices = np.flatnonzero(jumps > np.log(MIN_DISTANCE_RATIO))
    for index in large_jump_indices[::-1]:
        outlier_count = index + 1
        distinct_count = len(np.unique(log_distances[:outlier_count]))
        tail = log_distances[outlier_count : outlier_count + tail_length]
        mean_excess = (tail - tail[-1]).mean()
        is_significant_jump = jumps[index] > MIN_JUMP_IN_TAIL_MEANS * mean_excess
        if distinct_count <= max_distinct_count and is_significant_jump:
            log_threshold = log_distances[index] - jumps[index] / 2
            return distances > np.exp(log_threshold)
    return np.zeros(len(targets), bool)


def _classify_outliers(
    targets: np.ndarray, raw_dataset: RawDataset
) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks [N] of the sentinels in `targets`, and of the other outliers that no input explains."""
    is_outlier = find_outlier_targets(targets)
    is_sentinel = is_outlier.copy()
    is_sentinel[is_outlier] = [_has_sentinel_digits(target) for target in targets[is_outlier]]

    is_tested = ~is_sentinel
    is_other_outlier = is_outlier & is_tested
    if is_other_outlier.any():
        is_explained = raw_dataset.is_predictable_from_inputs(
            is_other_outlier[is_tested], is_tested
        )
        if is_explained:
            return is_sentinel, np.zeros_like(is_outlier)

    distances = np.abs(targets - np.median(targets))
    max_inlier_distance = distances[~is_outlier].max()
    is_sentinel |= distances > SENTINEL_DISTANCE_RATIO * max_inlier_distance
    return is_sentinel, is_outlier & ~is_sentinel


def _has_sentinel_digits(target: float) -> bool:
    text = f"{abs(target):.15g}"
    significant_digits = text.replace(".", "").rstrip("0")
    return SENTINEL_DIGITS_PATTERN.fullmatch(significant_digits) is not None


def _describe_outliers(targets: np.ndarray, mask: np.ndarray, raw_dataset: RawDataset) -> str:
    """Return a message that lists the `targets` where `mask` [N] is true, with their row numbers."""
    row_numbers = raw_dataset.labels.index[mask]
    items = []
    for target, row_number in zip(targets[mask], row_numbers, strict=True):
        items.append(f"{target:.10g} in row {row_number}")

    outliers = console.format_count(len(items), "outlier target")
    inliers = targets[~find_outlier_targets(targets)]
    return (
        f"{raw_dataset.labels_source_name} has {outliers}: {console.format_list(items)}. "
        f"The others range from {inliers.min():.6g} to {inliers.max():.6g}."
    )
