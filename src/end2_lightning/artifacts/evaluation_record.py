"""The typed content of evaluation.json, which `end2 evaluate` writes."""

from typing import Annotated

from pydantic import Field

from end2_lightning.artifacts.result_record import ResultRecord, StoredFinding


class VerdictRecord(ResultRecord):
    """The decision, the sentences that explain it, and the warnings."""

    decision: str
    sentences: list[str]
    warnings: list[str]


class DriftRecord(ResultRecord):
    """One column whose distribution has drifted, described for a reader.

    Attributes:
        column_name: The name of the column.
        description: How it has changed, such as "is higher".
        onset: When the change began, such as "about row 1,200".
        distance_percent: The total variation distance from the training rows, in whole percent.
        importance: The column's fraction of the model's permutation importance, if its run measured that.
    """

    column_name: Annotated[str, Field(alias="what")]
    description: Annotated[str, Field(alias="how")]
    onset: Annotated[str, Field(alias="since")]
    distance_percent: Annotated[str, Field(alias="percent")]
    importance: float | None = None


class EvaluationRecord(ResultRecord):
    """The content of evaluation.json.

    Attributes:
        format_version: The version of the file format.
        run_path: The run or the bundle that was evaluated.
        input_path: The file of new rows.
        ood_path: The file of OOD rows, if one was given.
        verdict: The decision on the model.
        notices: The messages about how the files were read.
        findings: The findings of those messages, and then those of the verdict.
        drifts: The columns that have drifted, in descending order of importance and then of distance.
    """

    format_version: Annotated[int, Field(alias="format")]
    run_path: Annotated[str, Field(alias="run")]
    input_path: Annotated[str, Field(alias="input")]
    ood_path: Annotated[str | None, Field(alias="ood")]
    verdict: VerdictRecord
    notices: list[str]
    findings: list[StoredFinding]
    drifts: Annotated[list[DriftRecord], Field(alias="moves")]
