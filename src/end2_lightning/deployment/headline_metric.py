"""The headline metric of each task, by which a verdict compares models."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HeadlineMetric:
    """A metric in which lower is better, and how much worse than its reference a model may be.

    Attributes:
        column: The metric's result column.
        display_name: Its name in a sentence.
        tolerance: The allowed excess over the reference.
        is_tolerance_relative: Whether `tolerance` is a fraction of the reference.
        tolerance_text: The tolerance in a sentence.
    """

    column: str
    display_name: str
    tolerance: float
    is_tolerance_relative: bool
    tolerance_text: str

    def compute_tolerance(self, reference: float) -> float:
        """Return the amount by which a model's metric may exceed `reference`."""
        if self.is_tolerance_relative:
            return self.tolerance * reference
        return self.tolerance


ERROR_METRIC = HeadlineMetric(
    "error", "error", tolerance=0.02, is_tolerance_relative=False, tolerance_text="2 points"
)
RMSE_METRIC = HeadlineMetric(
    "rmse", "RMSE", tolerance=0.1, is_tolerance_relative=True, tolerance_text="10%"
)
SCALED_RMSE_METRIC = HeadlineMetric(
    "scaled_rmse",
    "RMSE in standard deviations",
    tolerance=0.1,
    is_tolerance_relative=True,
    tolerance_text="10%",
)
COST_METRIC = HeadlineMetric(
    "cost", "cost", tolerance=0.1, is_tolerance_relative=True, tolerance_text="10%"
)

#: By task name. A multilabel row is an error if any of its labels is wrong.
HEADLINE_METRICS = {
    "classification": ERROR_METRIC,
    "multilabel": ERROR_METRIC,
    "regression": RMSE_METRIC,
    "multi_regression": SCALED_RMSE_METRIC,
}
