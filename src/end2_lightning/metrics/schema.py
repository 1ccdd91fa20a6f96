"""The record types that describe a metric. `definitions.py` has one record for each metric."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

    from end2_lightning.metrics.confidence_intervals import Estimate
    from end2_lightning.metrics.inputs import (
        DistilledPredictions,
        LabeledPredictions,
        MaskedPredictions,
    )
    from end2_lightning.metrics.ranking import RocCurve

#: The text of a missing value.
MISSING_TEXT = "–"
#: The magnitudes at which numbers switch to scientific notation, to no decimals, and to one decimal.
SCIENTIFIC_NOTATION_THRESHOLD = 1e6
NO_DECIMALS_THRESHOLD = 1000
ONE_DECIMAL_THRESHOLD = 100
ALL_TASKS = ("classification", "regression", "multilabel", "multi_regression")


@dataclass(frozen=True)
class MetricFormat:
    """How reports label and print a metric.

    Attributes:
        label: The column header.
        description: The description in the report's glossary.
        factor: The multiplier for display, such as 100 for a percentage.
        digits: The number of decimals.
        has_units: Whether the metric is in the targets' units, so that it may have any magnitude.
        limits: The minimum and maximum of the metric, before `factor` is applied.
        suffix: The text after a value in a sentence.
        difference_suffix: The text after a difference in a sentence.
    """

    label: str
    description: str = ""
    factor: float = 1
    digits: int = 3
    has_units: bool = False
    limits: tuple[float, float] = (0, math.inf)
    suffix: str = ""
    difference_suffix: str = ""

    def format_number(self, value: float, sign: str = "", adjacent_value: float = 0) -> str:
        """Format `value` with the format option `sign`. It has fewer decimals if it or `adjacent_value` is large."""
        if math.isnan(value):
            return MISSING_TEXT
        magnitude = abs(value * self.factor)
        max_magnitude = magnitude
        if magnitude >= 1:
            max_magnitude = max(magnitude, abs(adjacent_value * self.factor))
        is_tiny = self.has_units and 0 < magnitude < 0.1 ** (self.digits - 1)

        if magnitude >= SCIENTIFIC_NOTATION_THRESHOLD or is_tiny:
            format_spec = ".3g"
        elif max_magnitude >= NO_DECIMALS_THRESHOLD:
            format_spec = ",.0f"
        elif max_magnitude > ONE_DECIMAL_THRESHOLD:
            format_spec = ".1f"
        else:
            format_spec = f".{self.digits}f"
        return f"{value * self.factor:{sign}{format_spec}}"

    def get_display_interval(
        self, estimate: Estimate, limits: tuple[float, float] | None = None
    ) -> tuple[float, float, float]:
        """Return the scaled lower bound, mean and upper bound of `estimate`, with the bounds clipped to `limits`."""
        if limits is None:
            limits = self.limits
        lower_bound, upper_bound = np.clip([estimate.lower_bound, estimate.upper_bound], *limits)
        return self.factor * lower_bound, self.factor * estimate.mean, self.factor * upper_bound

    def format_estimate(self, estimate: Estimate, sign: str = "") -> str:
        """Format the mean of `estimate` with the format option `sign`, and its margin if it has one."""
        mean_text = self.format_number(estimate.mean, sign)
        if math.isnan(estimate.margin):
            return mean_text
        margin_text = self.format_number(estimate.margin, adjacent_value=estimate.mean)
        return f"{mean_text} ± {margin_text}"

    def format_with_unit(self, value: float) -> str:
        """Format `value` for a sentence."""
        return self.format_number(value) + self.suffix

    def format_difference(self, difference: Estimate) -> str:
        """Format `difference` for a sentence.

        >>> from end2_lightning.metrics.confidence_intervals import Estimate
        >>> build_percentage_format("Error", "").format_difference(Estimate(0.004, 0.0021))
        '+0.40 ± 0.21 points'
        """
        return self.format_estimate(difference, "+") + self.difference_suffix


def build_percentage_format(label: str, description: str, digits: int = 2) -> MetricFormat:
    """Return the format, with `label` and `description`, of a fraction as a percentage with `digits` decimals."""
    return MetricFormat(
        f"{label} %",
        description,
        factor=100,
        digits=digits,
        limits=(0, 1),
        suffix="%",
        difference_suffix=" points",
    )


class MetricGroup(Enum):
    """The report table that shows a metric."""

    PREDICTIVE = auto()
    PER_CLASS = auto()
    OOD_DETECTION = auto()
    #: Measured only for a classifier that was trained on the labels.
    OOD_BASELINE = auto()
    #: Measured only for the saved model, from its `is_ood`, `novelty` and `accept` outputs.
    DEPLOYMENT = auto()
    FIDELITY = auto()
    UNCERTAINTY = auto()


@dataclass(frozen=True, kw_only=True)
class MetricSpec:
    """One metric. Each subclass adds the function that computes it, for S subsets of the rows at once.

    Attributes:
        name: The column of results.csv, which gates and objectives refer to.
        format: The display format, or None if reports omit the metric.
        group: The report table that shows it.
        higher_is_better: The direction of gates and objectives.
        tasks: The names of the tasks for which it is computed.
        is_headline: Whether summaries show it. The first such metric of a task is that task's primary metric.
    """

    name: str
    format: MetricFormat | None
    group: MetricGroup
    higher_is_better: bool
    tasks: tuple[str, ...] = ALL_TASKS
    is_headline: bool = False

    def get_column_names(self) -> list[str]:
        """Return the metric's columns in results.csv, without their `val_` counterparts."""
        return [self.name]

    def get_formats(self) -> dict[str, MetricFormat]:
        """Return the format of each column that reports show."""
        if self.format is None:
            return {}
        return {self.name: self.format}

    def supports_task(self, task_name: str) -> bool:
        """Return whether a run of the task `task_name` reports this metric."""
        return task_name in self.tasks


@dataclass(frozen=True, kw_only=True)
class PredictiveMetric(MetricSpec):
    """A metric of predictions against labels.

    Attributes:
        compute: Returns the values [S].
        macro_averaged_tasks: The multi-output tasks, not among `tasks`, that report its mean over their outputs.
    """

    compute: Callable[[LabeledPredictions], Tensor]
    group: MetricGroup = MetricGroup.PREDICTIVE
    macro_averaged_tasks: tuple[str, ...] = ()

    def supports_task(self, task_name: str) -> bool:
        return task_name in self.tasks or task_name in self.macro_averaged_tasks


@dataclass(frozen=True, kw_only=True)
class DetectionMetric(MetricSpec):
    """A metric of how well an uncertainty separates OOD rows, the positive class, from in-domain rows.

    Attributes:
        compute: Returns the values [S].
        uncertainty_type: The uncertainty that ranks the rows: `total` or `knowledge`.
    """

    compute: Callable[[RocCurve], Tensor]
    uncertainty_type: str
    group: MetricGroup = MetricGroup.OOD_DETECTION


@dataclass(frozen=True, kw_only=True)
class FidelityMetric(MetricSpec):
    """A metric of a student against its teacher, on pooled, in-domain (`<name>_in`) and OOD (`<name>_out`) rows.

    Attributes:
        compute: Returns the values [S], or None if the student lacks the required uncertainty.
        in_domain_format: The format of `<name>_in`, if reports show it.
        ood_format: The format of `<name>_out`, if reports show it.
    """

    compute: Callable[[DistilledPredictions], Tensor | None]
    group: MetricGroup = MetricGroup.FIDELITY
    in_domain_format: MetricFormat | None = None
    ood_format: MetricFormat | None = None

    def get_column_names(self) -> list[str]:
        return [self.name, f"{self.name}_in", f"{self.name}_out"]

    def get_formats(self) -> dict[str, MetricFormat]:
        formats = super().get_formats()
        if self.in_domain_format is not None:
            formats[f"{self.name}_in"] = self.in_domain_format
        if self.ood_format is not None:
            formats[f"{self.name}_out"] = self.ood_format
        return formats


@dataclass(frozen=True, kw_only=True)
class UncertaintyMetric(MetricSpec):
    """A statistic of a model that has both data and knowledge uncertainty. `compute` returns the values [S]."""

    compute: Callable[[MaskedPredictions], Tensor]
    group: MetricGroup = MetricGroup.UNCERTAINTY
