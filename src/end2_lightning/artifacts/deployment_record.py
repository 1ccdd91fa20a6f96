"""The `deployment` entry of run.json: the measurements of the saved model."""

from typing import Annotated

from pydantic import Field

from end2_lightning.artifacts.result_record import Number, ResultRecord


class ClassCoverage(ResultRecord):
    """The fraction of one class's `row_count` rows whose prediction set or interval contains the label."""

    coverage: float
    row_count: Annotated[int, Field(alias="rows")]


class RuleRecord(ResultRecord):
    """The stored form of a selective prediction rule. Without a `threshold`, it accepts no row."""

    max_error: float
    confidence: float
    tolerance: Number | list[Number] | None
    score: str
    threshold: float | None


class AcceptanceMetrics(ResultRecord):
    """The result of a selective prediction rule on labeled rows. The stored keys are also result columns.

    Attributes:
        accepted_fraction: The weighted fraction of the rows that the rule accepts.
        error_rate: The error rate of the accepted rows, or None if it cannot be measured.
        error_rate_lower_bound: The lower end of the 95% interval of that rate, or None if no row is accepted.
    """

    accepted_fraction: Annotated[float, Field(alias="accepted_share")]
    error_rate: Annotated[Number | None, Field(alias="accepted_error")] = None
    error_rate_lower_bound: Annotated[Number | None, Field(alias="least_error")] = None


class DecisionOption(ResultRecord):
    """The rule that was fitted for one value of `decision.max_error`, and its result on the test rows."""

    rule: RuleRecord
    test_metrics: Annotated[AcceptanceMetrics, Field(alias="tested")]


class DecisionSummary(ResultRecord):
    """The result of fitting selective prediction. It has only defaults if no rule could be fitted.

    Attributes:
        row_count: The number of held-out rows that the rules were fitted on.
        has_periods: Whether each rule had to pass in several time periods.
        options: One rule for each reported value of `decision.max_error`.
        rule: The saved rule, or None without `decision.max_error`.
        test_metrics: The result of the saved rule on the test rows.
    """

    row_count: Annotated[int, Field(alias="rows")] = 0
    has_periods: Annotated[bool, Field(alias="periods")] = False
    options: list[DecisionOption] = Field(default_factory=list)
    rule: RuleRecord | None = None
    test_metrics: Annotated[AcceptanceMetrics | None, Field(alias="tested")] = None


class ServingCost(ResultRecord):
    """The size and the latency of one model.

    Attributes:
        byte_count: The size of the weights, or 0 if it is unknown.
        seconds_by_batch_size: The duration of one call, from raw inputs to predictions.
        extrapolated_from: The members or rows that were timed, such as "5 of 20 members", if not all were.
    """

    byte_count: Annotated[int, Field(alias="bytes")]
    seconds_by_batch_size: Annotated[dict[int, float], Field(alias="seconds")]
    extrapolated_from: Annotated[str | None, Field(alias="scaled")] = None


class DeploymentRecord(ResultRecord):
    """The measurements of the saved model. A field keeps its default if it was not measured.

    Attributes:
        false_alarm_rate: The fraction of the test rows that are flagged as OOD.
        stress_detection_rates: The fraction of corrupted rows that are flagged, by the corruption's description.
        temperature: The fitted temperature.
        tempered_metrics: The test metrics at that temperature, by result column.
        coverage: The fraction of the test rows whose prediction set or interval contains the label.
        coverage_by_class: The same fraction, by class name.
        decision: The selective prediction rules.
        serving_costs: The costs of `ensemble` and of the saved model, by method name.
    """

    false_alarm_rate: Annotated[float | None, Field(alias="false_alarms")] = None
    stress_detection_rates: Annotated[dict[str, float], Field(alias="stress")] = Field(
        default_factory=dict
    )
    temperature: float | None = None
    tempered_metrics: Annotated[dict[str, float], Field(alias="tempered")] = Field(
        default_factory=dict
    )
    coverage: float | None = None
    coverage_by_class: dict[str, ClassCoverage] = Field(default_factory=dict)
    decision: DecisionSummary = Field(default_factory=DecisionSummary)
    serving_costs: Annotated[dict[str, ServingCost], Field(alias="serving")] = Field(
        default_factory=dict
    )

    @property
    def is_empty(self) -> bool:
        """Whether nothing was measured, because the run saved no model."""
        return not self.model_fields_set
