"""The input of a verdict: the test predictions of the saved model, and of the models that it is compared with."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch

from end2_lightning.artifacts.deployment_record import DeploymentRecord
from end2_lightning.artifacts.predictions import RunPredictions, read_predictions
from end2_lightning.artifacts.run_directory import (
    MEMBER,
    RunDirectory,
    get_model_roles,
    select_saved_model_rows,
)
from end2_lightning.artifacts.run_record import BaselineRecord, HoldoutRecord
from end2_lightning.deployment.baseline_prediction import fit_fallback_baseline, predict_baseline
from end2_lightning.deployment.constant_baseline import fit_constant_baseline
from end2_lightning.deployment.headline_metric import HEADLINE_METRICS, HeadlineMetric
from end2_lightning.deployment.row_scores import (
    compute_output_errors,
    list_class_entries,
)
from end2_lightning.losses.prediction import Prediction
from end2_lightning.metrics.confidence_intervals import ROW_LOSS_TYPES, Estimate, RowLosses
from end2_lightning.metrics.specs import METRIC_FORMATS, get_predictive_metric_names
from end2_lightning.tasks.base import Task, get_task_class
from end2_lightning.utils.stored_names import StoredAs

#: The keys of `EvaluationResult.comparison_models`, which are also the models' names in verdicts.
TEACHER = "teacher"
ONE_MEMBER = "one member"
CONTROL = "control"
SINGLE_MODEL = "single-model baseline"
CHARACTER_SVM = "character SVM"
BASELINE = "baseline"
#: The name of each comparison model in predictions.npz.
STORED_MODEL_NAMES = {
    TEACHER: "ensemble",
    ONE_MEMBER: "member",
    CONTROL: "control",
    SINGLE_MODEL: "rival",
    CHARACTER_SVM: "svm",
}
#: With fewer test rows, the decision is never to ship.
MIN_TEST_ROWS = 100


@dataclass(frozen=True)
class ScoredPredictions:
    """One model's prediction for N labeled rows.

    In the methods, `metric_name` is "nll" or the column of the headline metric, which is the default.

    Attributes:
        prediction: The prediction.
        labels: The labels, [N] or [N, L].
        task: The task, which defines the losses.
        block_ids: The blocks [N] of dependent rows, or None if the rows are independent.
        weights: The rows' weights [N], or None for equal weights.
    """

    prediction: Prediction
    labels: np.ndarray
    task: Task
    block_ids: np.ndarray | None = None
    weights: np.ndarray | None = None

    @property
    def headline_metric(self) -> HeadlineMetric:
        return HEADLINE_METRICS[self.task.name]

    @property
    def row_weights(self) -> torch.Tensor | None:
        """`weights` as a tensor."""
        return None if self.weights is None else torch.tensor(self.weights)

    def get_losses(self, metric_name: str = "") -> RowLosses:
        """Return the loss of each row under the metric `metric_name`."""
        column = self._resolve_metric_name(metric_name)
        loss_type = ROW_LOSS_TYPES[column]
        return loss_type(self._loss_values[column], self.block_ids, self.weights)

    def estimate_difference(self, other: ScoredPredictions, metric_name: str = "") -> Estimate:
        """Estimate this model's metric `metric_name` minus that of `other`, which predicted the same rows."""
        return self.get_losses(metric_name).estimate_difference(other.get_losses(metric_name))

    def format_score(self, metric_name: str = "") -> str:
        """Format the value of the metric `metric_name` for a sentence."""
        column = self._resolve_metric_name(metric_name)
        return METRIC_FORMATS[column].format_with_unit(self.get_losses(column).score)

    def _resolve_metric_name(self, metric_name: str) -> str:
        if metric_name:
            return metric_name
        return self.headline_metric.column

    @cached_property
    def _loss_values(self) -> dict[str, np.ndarray]:
        labels = torch.tensor(self.labels)
        errors = self.task.compute_sample_errors(self.prediction.map(torch.Tensor.double), labels)
        nlls = self.task.compute_nll(self.prediction, labels).double()
        return {self.headline_metric.column: errors.numpy(), "nll": nlls.numpy()}


@dataclass(frozen=True)
class ReferenceMetrics:
    """A model's test results in its own run. The bundle stores them for comparison with new rows.

    Attributes:
        row_count: The number of test rows.
        metrics: The metrics by result column.
        margin: The half width of the 95% interval of the headline metric, if it has one.
        baseline: The JSON form of the constant baseline's `BaselineRecord`.
        is_in_sample: Whether the teacher was trained on the test rows.
        rejection_message: The verdict's headline, if the decision was not to ship.
        target_columns: The value of `data.target`.
        group_column: The column whose groups were kept together in the split.
        time_column: The column by which the split was ordered.
        ece_bin_count: The number of calibration bins.
        weight_column: The column of the rows' weights.
        other_group_columns: Further columns that identify groups.
    """

    row_count: Annotated[int, StoredAs("rows")]
    metrics: Annotated[dict[str, float], StoredAs("metrics")]
    margin: Annotated[float | None, StoredAs("margin")]
    baseline: Annotated[dict[str, Any], StoredAs("baseline")]
    is_in_sample: Annotated[bool, StoredAs("is_in_sample")]
    rejection_message: Annotated[str | None, StoredAs("fault")]
    target_columns: Annotated[str | list[str] | None, StoredAs("target")]
    group_column: Annotated[str | None, StoredAs("group")]
    time_column: Annotated[str | None, StoredAs("time")]
    ece_bin_count: Annotated[int, StoredAs("ece_bins")]
    weight_column: Annotated[str | None, StoredAs("weight")] = None
    other_group_columns: Annotated[Sequence[str], StoredAs("other_groups")] = ()

    def get_metric(self, name: str) -> float:
        """Return the metric `name`, or NaN if it was not measured."""
        return self.metrics.get(name, math.nan)


class ClassRecall(NamedTuple):
    """The weighted `recall` of a class, and its `row_count`."""

    recall: float
    row_count: int


@dataclass(frozen=True)
class EvaluationResult:
    """All measurements of one model on N rows.

    Attributes:
        model_name: The model's noun in messages, such as "student".
        task: The fitted task.
        model: The model's predictions.
        comparison_models: Other models' predictions for the same rows, by `TEACHER`, `CONTROL` and so on.
        metrics: The model's row of results.csv.
        deployment: The results of calibration, OOD detection and selective prediction.
        ood_row_count: The number of OOD test rows.
        false_alarm_rate: The value of `calibration.false_alarm_rate`.
        target_coverage: The value of `calibration.coverage`.
        is_in_sample: Whether the teacher was trained on the run's test rows.
        member_scores: The headline metric of each member of the teacher.
        has_labels: Whether the rows have true labels.
        are_new_rows: Whether the rows come from `end2 evaluate`, and not from the run's test split.
        holdout: Describes how the test rows were selected.
        period_ids: For a split by time, the period [N] of each row.
        single_model_description: Describes the single-model baseline.
        reference_metrics: For new rows, the model's results in its own run.
        ood_predictions: The predictions for a run's OOD rows, by model name.
    """

    model_name: str
    task: Task
    model: ScoredPredictions
    comparison_models: Mapping[str, ScoredPredictions]
    metrics: Mapping[str, float]
    deployment: DeploymentRecord
    ood_row_count: int
    false_alarm_rate: float
    target_coverage: float | None
    is_in_sample: bool
    member_scores: list[float] = field(default_factory=list)
    has_labels: bool = True
    are_new_rows: bool = False
    holdout: HoldoutRecord = field(default_factory=HoldoutRecord)
    period_ids: np.ndarray | None = None
    single_model_description: str | None = None
    reference_metrics: ReferenceMetrics | None = None
    ood_predictions: Mapping[str, Prediction] = field(default_factory=dict)

    @property
    def class_names(self) -> list[str]:
        return [str(label) for label in self.task.classes]

    @property
    def headline_metric(self) -> HeadlineMetric:
        return self.model.headline_metric

    @property
    def row_count(self) -> int:
        return len(self.model.labels)

    @property
    def has_enough_rows(self) -> bool:
        return self.row_count >= MIN_TEST_ROWS

    @property
    def has_goal(self) -> bool:
        """Whether the user set `decision.miss_cost` or `decision.max_error`, and there are labels to measure it."""
        has_limit = self.deployment.decision.rule is not None
        return self.has_labels and (has_limit or bool(self.task.miss_costs))

    @property
    def rows_description(self) -> str:
        """The noun phrase for the evaluated rows in messages."""
        return "new rows" if self.are_new_rows else "test rows"

    def get_metric(self, name: str) -> float:
        """Return the metric `name`, or NaN if it was not measured."""
        if name in self.metrics:
            return self.metrics[name]
        deployment_metrics = {
            "false_alarms": self.deployment.false_alarm_rate,
            "coverage": self.deployment.coverage,
        }
        value = deployment_metrics.get(name)
        return math.nan if value is None else value

    def compute_recalls(self, model: ScoredPredictions) -> dict[str, ClassRecall]:
        """Return the recall of `model` for each class or label that has rows, by name. It is empty for regression."""
        if "recall" not in get_predictive_metric_names(self.task.name):
            return {}
        class_count = len(self.task.classes)
        labels = torch.tensor(model.labels)
        entries = list_class_entries(self.task, labels)
        errors = compute_output_errors(self.task, model.prediction, labels, tolerance=None)
        assert errors is not None
        is_found = errors.expand(-1, class_count)[entries] == 0
        values = entries.average_by_class(is_found, model.row_weights, class_count).tolist()
        row_counts = entries.count_rows(class_count).tolist()

        recalls = {}
        for name, recall, row_count in zip(self.class_names, values, row_counts, strict=True):
            if row_count:
                recalls[name] = ClassRecall(recall, row_count)
        return recalls


def restore_task(run: RunDirectory, classes: list[str]) -> Task:
    """Return the task of `run` with its `classes`, and with the fitted parameters that the metrics depend on."""
    record = run.record.task
    task_class = get_task_class(run.config.data.task)
    return task_class(
        classes=classes,
        miss_costs=record.miss_costs,
        positive_class=record.positive_class,
        target_scalings=record.target_scalings,
    )


def get_baseline(run: RunDirectory, predictions: RunPredictions) -> BaselineRecord:
    """Return the baseline of `run`. The first release recorded none, so it is fitted on the labels in `predictions`."""
    if run.record.baseline is not None:
        return run.record.baseline
    labels = predictions.validation_labels
    if len(np.unique(labels)) <= 1:
        labels = predictions.test_labels
    return fit_fallback_baseline(restore_task(run, predictions.classes), labels)


def score_baseline(model: ScoredPredictions, baseline: BaselineRecord | None) -> ScoredPredictions:
    """Return the constant baseline's predictions for the rows of `model`.

    Args:
        model: Supplies the task and the labeled rows.
        baseline: The fit on the training rows. If it is None, or the task has costs, the baseline is fitted on the rows
            of `model`. With costs it is therefore the cheapest constant decision for those rows.
    """
    task = model.task
    if task.miss_costs:
        baseline = fit_constant_baseline(task, torch.tensor(model.labels), model.row_weights)
    elif baseline is None:
        baseline = fit_fallback_baseline(task, model.labels)
    return replace(model, prediction=predict_baseline(task, baseline, len(model.labels)))


def load_evaluation_result(run: RunDirectory) -> EvaluationResult | None:
    """Load the results of the saved model of `run`, which is that of its first split.

    Return None if every student diverged.
    """
    record = run.record
    predictions = read_predictions(run.path)
    model_name = "ensemble" if record.student is None else "student"
    prediction = predictions.get_prediction(model_name)
    if prediction is None:
        return None

    task = restore_task(run, predictions.classes)
    temperature = 1.0 if record.deployment.temperature is None else record.deployment.temperature
    model = ScoredPredictions(
        prediction=task.apply_temperature(prediction, temperature),
        labels=predictions.test_labels,
        task=task,
        block_ids=predictions.test_block_ids,
        weights=predictions.test_weights,
    )

    split_indices = run.results["split"].fillna(0)
    results = run.results[split_indices == split_indices.iloc[0]]
    saved_rows = select_saved_model_rows(results, record.student)
    member_rows = results[get_model_roles(results) == MEMBER]
    return EvaluationResult(
        model_name=model_name,
        task=task,
        model=model,
        comparison_models=_load_comparison_models(run, predictions, model),
        metrics=saved_rows.mean(numeric_only=True).dropna().to_dict(),
        deployment=record.deployment,
        ood_row_count=record.row_counts.ood,
        false_alarm_rate=run.config.calibration.false_alarm_rate,
        target_coverage=run.config.calibration.coverage,
        is_in_sample=bool(results["in_sample"].any()),
        member_scores=member_rows[model.headline_metric.column].dropna().tolist(),
        has_labels=run.config.evaluation.has_labels,
        holdout=record.holdout,
        period_ids=predictions.test_period_ids,
        single_model_description=record.single_model_description,
        ood_predictions=_load_ood_predictions(predictions, model_name, task, temperature),
    )


def _load_comparison_models(
    run: RunDirectory, predictions: RunPredictions, model: ScoredPredictions
) -> dict[str, ScoredPredictions]:
    """Return the constant baseline of `run` and the other models in `predictions`, on the rows of `model`."""
    comparison_models = {}
    for name, stored_name in STORED_MODEL_NAMES.items():
        prediction = predictions.get_prediction(stored_name)
        is_saved_model = name == TEACHER and run.record.student is None
        if prediction is not None and not is_saved_model:
            comparison_models[name] = replace(model, prediction=prediction)
    comparison_models[BASELINE] = score_baseline(model, get_baseline(run, predictions))
    return comparison_models


def _load_ood_predictions(
    predictions: RunPredictions, model_name: str, task: Task, temperature: float
) -> dict[str, Prediction]:
    """Return the OOD rows' `predictions` by model name. Those of `model_name` are scaled by `temperature`."""
    saved_prediction = predictions.get_prediction(model_name, "ood")
    if saved_prediction is None:
        return {}
    ood_predictions = {model_name: task.apply_temperature(saved_prediction, temperature)}
    for name, stored_name in STORED_MODEL_NAMES.items():
        prediction = predictions.get_prediction(stored_name, "ood")
        if prediction is not None:
            ood_predictions[name] = prediction
    return ood_predictions
