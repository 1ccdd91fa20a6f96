"""The lines of an ablation as plain numbers, which a W&B run logs and the dashboard plots."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from end2_lightning.reporting.arms import Arm
from end2_lightning.reporting.tables import format_arm_label

#: The prefix of every key that a sweep's summary run logs.
SWEEP_PREFIX = "sweep/"


@dataclass(frozen=True)
class AblationChart:
    """One metric against one swept number.

    Attributes:
        axis: The result column on the x axis.
        metric: The result column on the y axis.
        lines: For each line's W&B key, the mean of `metric` at each value of `axis`.
    """

    axis: str
    metric: str
    lines: dict[str, dict[float, float]]

    @property
    def x_key(self) -> str:
        """The W&B key of the x axis."""
        return SWEEP_PREFIX + _sanitize_name(self.axis)


def build_ablation_charts(
    arms: Sequence[Arm], axis: str, metrics: Sequence[str]
) -> list[AblationChart]:
    """Return a chart against the numeric column `axis` for each of the `metrics` that `arms` have measured."""
    series = _group_into_series(arms, axis)
    charts = []
    for metric in metrics:
        lines = {}
        for label, arms_by_value in series.items():
            means = {value: arm.get_mean(metric) for value, arm in arms_by_value.items()}
            points = {value: mean for value, mean in means.items() if math.isfinite(mean)}
            if points:
                chart_name = _sanitize_name(f"{metric}_by_{axis}")
                lines[f"{SWEEP_PREFIX}{chart_name}/{_sanitize_name(label)}"] = points
        if lines:
            charts.append(AblationChart(axis, metric, lines))
    return charts


def iterate_chart_steps(charts: Sequence[AblationChart]) -> Iterator[dict[str, float]]:
    """Yield the W&B steps of `charts`: one for each value of each axis, in ascending order."""
    steps: dict[tuple[str, float], dict[str, float]] = {}
    for chart in charts:
        for key, points in chart.lines.items():
            for value, mean in points.items():
                step = steps.setdefault((chart.x_key, value), {chart.x_key: value})
                step[key] = mean
    for position in sorted(steps):
        yield steps[position]


def _group_into_series(arms: Sequence[Arm], axis: str) -> dict[str, dict[float, Arm]]:
    """Return the arms that differ only in `axis`, by label and value. A teacher that ignores `axis` is constant."""
    series: dict[str, dict[float, Arm]] = {}
    for arm in arms:
        if axis in arm.axis_values:
            arms_by_value = series.setdefault(format_arm_label(arm, axis), {})
            arms_by_value[float(arm.axis_values[axis])] = arm
    series = {label: members for label, members in series.items() if len(members) > 1}

    values: set[float] = set()
    teacher_ids: set[str] = set()
    for arms_by_value in series.values():
        values.update(arms_by_value)
        teacher_ids.update(*(arm.teacher_ids for arm in arms_by_value.values()))
    constant_series = {}
    for arm in arms:
        if axis not in arm.axis_values and not teacher_ids.isdisjoint(arm.teacher_ids):
            constant_series[format_arm_label(arm)] = dict.fromkeys(values, arm)
    return constant_series | series


def _sanitize_name(text: str) -> str:
    """Return `text` without the characters that W&B interprets, such as the dot of a nested key.

    >>> _sanitize_name("individual (members), model.lr=0.1")
    'individual_members_model_lr_0_1'
    """
    return re.sub(r"[^\w-]+", "_", text).strip("_")
