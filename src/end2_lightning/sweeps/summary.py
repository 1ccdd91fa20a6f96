"""Describe in one sentence what an ablation shows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from end2_lightning.artifacts.run_directory import ENSEMBLE
from end2_lightning.deployment.headline_metric import HEADLINE_METRICS
from end2_lightning.metrics.specs import METRIC_FORMATS
from end2_lightning.reporting.arms import Arm, estimate_mean
from end2_lightning.reporting.tables import format_value
from end2_lightning.sweeps.aggregation import Sweep
from end2_lightning.sweeps.claims import EQUIVALENCE_MARGINS
from end2_lightning.sweeps.figures import group_into_series

AXIS_SYMBOLS = {"ensemble_size": "M", "temperature": "T₀"}
#: A study that reports these metrics is about the ensemble's uncertainty, and not about its student.
UNCERTAINTY_METRIC_NAMES = {
    "data_uncertainty": "data uncertainty",
    "knowledge_uncertainty": "knowledge uncertainty",
}
OOD_METRIC_NAMES = {"ood_auroc_knowledge": "OOD AUROC by knowledge uncertainty"}


@dataclass(frozen=True)
class Point:
    """The `mean` of a metric at one `setting`, such as `M = 20`."""

    setting: str
    mean: float


def describe_ablation(sweep: Sweep, axis: str) -> str:
    """Return a sentence on how the main metrics of the main method of `sweep` depend on `axis`, or an empty string."""
    headline_metric = HEADLINE_METRICS[sweep.task_name]
    metric_names = {headline_metric.column: headline_metric.display_name} | OOD_METRIC_NAMES
    main_method = "end2_matched"
    if set(UNCERTAINTY_METRIC_NAMES) <= set(sweep.report_config.columns):
        metric_names = UNCERTAINTY_METRIC_NAMES
        main_method = ENSEMBLE

    series = group_into_series([arm for arm in sweep.arms if axis in arm.axis_values], axis)
    label = max(series, key=lambda label: _rank_series(series[label], main_method))
    clauses = []
    for metric, name in metric_names.items():
        points = _list_points(series[label], axis, metric)
        if len(points) > 1:
            clauses.append(f"the {name} {_describe_points(points, metric)}")
    if not clauses:
        return ""
    return f"For {label}, {'; '.join(clauses)}."


def _rank_series(arms: Sequence[Arm], main_method: str) -> tuple[bool, ...]:
    """Return a key that prefers a series with multiple points: of `main_method`, of EnD², or else of an ensemble."""
    arm = arms[0]
    return len(arms) > 1, arm.method == main_method, arm.family == "end2", arm.role == ENSEMBLE


def _list_points(arms: Sequence[Arm], axis: str, metric: str) -> list[Point]:
    symbol = AXIS_SYMBOLS.get(axis, axis)
    points = []
    for arm in arms:
        mean = estimate_mean(arm, metric).mean
        if not math.isnan(mean):
            points.append(Point(f"{symbol} = {format_value(arm.axis_values[axis])}", mean))
    return points


def _describe_points(points: Sequence[Point], metric: str) -> str:
    """Return a predicate on the course of `points`. It names where they level off, if `metric` has a margin."""
    format_mean = METRIC_FORMATS[metric].format_with_unit
    margin = EQUIVALENCE_MARGINS.get(metric, 0)
    means = [point.mean for point in points]
    if max(means) - min(means) <= margin:
        return f"stays between {format_mean(min(means))} and {format_mean(max(means))}"

    first_point = points[0]
    last_point = points[-1]
    text = (
        f"goes from {format_mean(first_point.mean)} at {first_point.setting} "
        f"to {format_mean(last_point.mean)} at {last_point.setting}"
    )
    level_index = len(points) - 1
    while level_index > 0 and abs(means[level_index - 1] - last_point.mean) <= margin:
        level_index -= 1
    if 0 < level_index < len(points) - 1:
        text += f", and levels off at {points[level_index].setting}"
    return text
