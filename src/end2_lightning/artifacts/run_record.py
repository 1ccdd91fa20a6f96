"""The typed content of run.json."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from end2_lightning.artifacts.deployment_record import DeploymentRecord
from end2_lightning.artifacts.result_record import Number, ResultRecord, StoredFinding
from end2_lightning.utils.diagnostics import Finding, Severity


class RowCounts(ResultRecord):
    """The number of rows in each split."""

    train: int
    auxiliary: int
    test: int
    validation: Annotated[int, Field(alias="val")] = 0
    validation_ood: Annotated[int, Field(alias="val_ood")] = 0
    ood: int = 0


class HoldoutRecord(ResultRecord):
    """How the test rows of a user's data were chosen.

    Attributes:
        description: The test rows as a noun phrase. It is None for a benchmark.
        group_column: The column of the entities that were held out.
        other_group_columns: Further columns of entities.
        time_column: The column by which later rows were held out.
        fold_count: The number of cross-validation folds behind the test metrics, or 0 for a test split.
        fold_member_count: The number of members in each fold's ensemble.
        random_split_score: The headline metric of the single-model baseline on a random split.
        drift_ratio: The loss ratio of the run's finding `drift`, if it has one. Earlier releases did not record it.
    """

    description: Annotated[str | None, Field(alias="rows")] = None
    group_column: Annotated[str | None, Field(alias="group")] = None
    other_group_columns: Annotated[list[str], Field(alias="other_groups")] = Field(
        default_factory=list
    )
    time_column: Annotated[str | None, Field(alias="time")] = None
    fold_count: Annotated[int, Field(alias="folds")] = 0
    fold_member_count: Annotated[int | None, Field(alias="fold_members")] = None
    random_split_score: Annotated[float | None, Field(alias="random_split")] = None
    drift_ratio: Annotated[float | None, Field(alias="drift_ratio")] = None


class BaselineRecord(ResultRecord):
    """The constant prediction that is fitted on the labels alone.

    Attributes:
        probabilities: The probability [K] of each class or label. It is empty for regression.
        mean: The mean of the target, or of each of several targets.
        variance: The variance of the target, or of each of several targets.
    """

    probabilities: list[float] = Field(default_factory=list)
    mean: float | list[float] = Field(default_factory=list)
    variance: float | list[float] = Field(default_factory=list)


class TaskRecord(ResultRecord):
    """The fitted parameters of the task that the metrics depend on.

    Attributes:
        miss_costs: The cost of missing each class. It is empty if the costs are equal.
        positive_class: The index of the positive one of two classes.
        target_scalings: The shift, the scale and the offset of each of several targets.
    """

    miss_costs: Annotated[list[Number], Field(alias="costs")] = Field(default_factory=list)
    positive_class: Annotated[int, Field(alias="positive")] = 1
    target_scalings: Annotated[list[list[Number]], Field(alias="scalings")] = Field(
        default_factory=list
    )


class TeacherRecord(ResultRecord):
    """The identity, the size and the timings of the ensemble.

    Attributes:
        id: A digest of the ensembles of all splits.
        member_key: A digest that ensembles of different sizes share if their members are the same.
        description: The members as a noun phrase. The first release did not record it.
        parameter_count: The number of parameters of one member, or None if the members differ or are not networks.
        labeling_seconds: The time that one member took to compute its outputs for the transfer set.
        inference_seconds: The time that one member took for the test rows.
    """

    id: str
    member_key: str
    description: str | None = None
    parameter_count: Annotated[int | None, Field(alias="parameters")]
    labeling_seconds: Annotated[Number, Field(alias="labelling_seconds")]
    inference_seconds: Number | None


class StudentRecord(ResultRecord):
    """The identity, the size and the timing of the student, or of its control.

    Attributes:
        id: The cache key of its networks.
        family: The family of its method, such as `end2`.
        parameter_count: The number of parameters of one network.
        inference_seconds: The time for the test rows, or None if no repeat has finite outputs.
        saved_repeat: The index of the repeat that was saved, or None if no repeat has finite outputs.
    """

    id: str
    family: str
    parameter_count: Annotated[int, Field(alias="parameters")]
    inference_seconds: Number | None
    saved_repeat: int | None


class HardwareRecord(ResultRecord):
    """The machine that the run used."""

    cpu_name: Annotated[str, Field(alias="cpu")]
    gpu_name: Annotated[str | None, Field(alias="gpu")] = None
    thread_count: Annotated[int, Field(alias="threads")]
    process_count: Annotated[int, Field(alias="processes")]

    @property
    def device_name(self) -> str:
        """The name of the GPU, or that of the CPU if the run used no GPU."""
        return self.gpu_name if self.gpu_name else self.cpu_name


class RunRecord(ResultRecord):
    """The content of run.json. A field with a default may be missing from the file of an earlier release.

    Attributes:
        format_version: The version of the file format.
        settings: Every config value that can change the results, as nested JSON. `RunConfig` is a typed view of it.
        findings: The findings from loading the data and from training.
        notices: The messages of the findings that do not count in the verdict.
        warnings: The messages of the findings that do.
        row_counts: The sizes of the first split.
        auxiliary_set: The name of the auxiliary data.
        holdout: How the test rows were chosen.
        single_model_description: The single-model baseline as a noun phrase, if the teacher has such a member.
        baseline: The constant prediction, fitted on the training rows.
        task: The fitted parameters of the task.
        teacher: The ensemble.
        student: The student, or None if the run trained only the ensemble.
        control: The student's network trained on the labels, if the run has one.
        deployment: The measurements of the saved model.
        versions: The version of each package.
        hardware: The machine.
        source_run: If `end2 calibrate` wrote this run, the directory of the run that it read.
    """

    format_version: Annotated[int, Field(alias="format")]
    settings: dict[str, Any]
    findings: list[StoredFinding]
    notices: list[str] = Field(default_factory=list)
    warnings: list[str]
    row_counts: Annotated[RowCounts, Field(alias="rows")]
    auxiliary_set: str | None
    holdout: Annotated[HoldoutRecord, Field(alias="held_out")]
    single_model_description: Annotated[str | None, Field(alias="rival")]
    baseline: BaselineRecord | None = None
    task: TaskRecord
    teacher: TeacherRecord
    student: StudentRecord | None
    control: StudentRecord | None = None
    deployment: DeploymentRecord
    versions: dict[str, str]
    hardware: HardwareRecord
    source_run: str | None = None


def list_notices(findings: Sequence[Finding]) -> list[str]:
    """Return the messages of those `findings` that do not count in the verdict."""
    return [str(finding) for finding in findings if finding.severity < Severity.CARE]


def list_warnings(findings: Sequence[Finding]) -> list[str]:
    """Return the messages of those `findings` that count in the verdict."""
    return [str(finding) for finding in findings if finding.severity >= Severity.CARE]
