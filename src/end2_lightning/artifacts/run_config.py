"""A typed view of the config values in run.json that verdicts and reports read.

The classes of `config` cannot serve, because the configs of earlier releases have other keys.
"""

from typing import Annotated, Any

from pydantic import Field

from end2_lightning.artifacts.result_record import Number, ResultRecord


class DataSection(ResultRecord):
    """The `data` section. `target` is one column or a list of columns, as the user specified it."""

    name: str
    task: str
    path: str | None = None
    target: Any = None
    weight_column: Annotated[str | None, Field(alias="weight")] = None
    label_noise: float = 0.0


class ModelSection(ResultRecord):
    """The `model` section."""

    name: str


class EnsembleSection(ResultRecord):
    """The `ensemble` section."""

    size: int


class TemperatureSection(ResultRecord):
    """The `temperature` section."""

    initial: float


class EvaluationSection(ResultRecord):
    """The `evaluation` section."""

    ece_bin_count: Annotated[int, Field(alias="ece_bins")]
    has_labels: Annotated[bool, Field(alias="labels")]


class CalibrationSection(ResultRecord):
    """The `calibration` section."""

    coverage: float | None
    false_alarm_rate: float


class DecisionSection(ResultRecord):
    """The `decision` section."""

    tolerance: Number | list[Number] | None = None


class RunConfig(ResultRecord):
    """The config of a finished run of any release."""

    data: DataSection
    model: ModelSection
    ensemble: EnsembleSection
    temperature: TemperatureSection
    evaluation: EvaluationSection
    calibration: CalibrationSection
    decision: DecisionSection = Field(default_factory=DecisionSection)
    variant: str | None
    recipe: str
    recipe_source: str | None
