"""The typed content of comparison.json, which `end2 compare` writes."""

from typing import Annotated

from pydantic import Field

from end2_lightning.artifacts.evaluation_record import DriftRecord
from end2_lightning.artifacts.result_record import ResultRecord, StoredFinding


class MetricComparisonRecord(ResultRecord):
    """One metric of both models.

    Attributes:
        metric: The metric's result column.
        new: The value of the new model.
        baseline: The value of the baseline.
        difference: `new` minus `baseline`.
        margin: The half width of the paired interval of `difference`.
        outcome: `better`, `worse` or `no clear difference`.
        is_criterion: Whether the metric can decide the comparison.
    """

    metric: str
    new: float
    baseline: float
    difference: float
    margin: float
    outcome: str
    is_criterion: bool


class ComparisonRecord(ResultRecord):
    """The content of comparison.json.

    Attributes:
        format_version: The version of the file format.
        run_path: The new model.
        baseline_path: The model that it is compared with.
        input_path: The file of labeled rows.
        row_count: The number of rows that were compared.
        block_count: The number of independent groups or periods among them.
        outcome: `better`, `worse`, `mixed` or `no clear difference`.
        headline: The outcome and its reason, as a sentence.
        metrics: The criteria, followed by the other metrics.
        findings: The findings on the models and on how the file was read.
        drifts: The columns that have drifted since the baseline was trained.
    """

    format_version: Annotated[int, Field(alias="format")]
    run_path: Annotated[str, Field(alias="run")]
    baseline_path: Annotated[str, Field(alias="baseline")]
    input_path: Annotated[str, Field(alias="input")]
    row_count: Annotated[int, Field(alias="rows")]
    block_count: Annotated[int, Field(alias="blocks")]
    outcome: str
    headline: str
    metrics: list[MetricComparisonRecord]
    findings: list[StoredFinding]
    drifts: Annotated[list[DriftRecord], Field(alias="moves")]
