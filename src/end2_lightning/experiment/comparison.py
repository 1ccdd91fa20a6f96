"""`end2 compare`: run a new model and a baseline on the same labeled rows, test their difference, and write it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from end2_lightning.artifacts.comparison_record import ComparisonRecord, MetricComparisonRecord
from end2_lightning.artifacts.evaluation_record import DriftRecord
from end2_lightning.artifacts.manifest import COMPARISON_FILE, add_to_manifest
from end2_lightning.data.dataset import Labelled
from end2_lightning.deployment.decision_checks import describe_error_limit
from end2_lightning.deployment.evaluation_result import ScoredPredictions
from end2_lightning.deployment.model_comparison import (
    WORSE,
    ComparedModel,
    MetricComparison,
    ModelComparison,
    Priority,
    compare_models,
)
from end2_lightning.deployment.task_outputs import OutputColumns, decode_prediction
from end2_lightning.deployment.verdict import Verdict
from end2_lightning.experiment.comparison_checks import (
    check_compatible_models,
    find_unseen_rows,
    match_class_order,
)
from end2_lightning.experiment.saved_model import (
    NewLabels,
    SavedModel,
    constrain_rows,
    predict_labeled_rows,
)
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.ingestion.labeled_files import read_raw_dataset
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.reporting.comparison_report import (
    build_comparison_verdict,
    write_comparison_report,
)
from end2_lightning.tabular.table import Target
from end2_lightning.tabular.table_reader import TableReader
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.utils import diagnostics
from end2_lightning.utils.diagnostics import Finding, Severity
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.file_io import RESULTS_FORMAT, write_json

#: With fewer independent rows, groups or periods, a paired interval is unreliable.
MIN_BLOCK_COUNT = 5


@dataclass(frozen=True)
class ComparisonRequest:
    """The options of `end2 compare`.

    Attributes:
        input_path: The labeled rows.
        output_directory: Receives the results. It must have passed `check_comparison_directory`.
        target: The label columns, or None for the models' training target.
        group_column: A column of entities, in addition to those that either run held out.
        tolerance: The fraction of the baseline's loss that a clear difference exceeds.
    """

    input_path: Path
    output_directory: Path
    target: Target | None
    group_column: str | None
    tolerance: float


def compare_saved_models(
    new: SavedModel, baseline: SavedModel, request: ComparisonRequest
) -> tuple[ModelComparison, Verdict]:
    """Compare `new` with `baseline` as `request` specifies, and write comparison.json and the report.

    Raises:
        UserError: If the models solve different problems, or either was trained on the rows. Nothing is written.
    """
    check_compatible_models(new, baseline)
    with diagnostics.collect_findings() as emitted_findings:
        new_model, baseline_model, drifts = _predict_common_rows(new, baseline, request)
    comparison = compare_models(new_model, baseline_model, request.tolerance)

    findings = _collect_findings(new, baseline, comparison)
    verdict = build_comparison_verdict(comparison, new_model.scored, findings)
    notices = list(dict.fromkeys(emitted_findings))  # both models report how the file was read
    row_count = len(new_model.scored.labels)
    block_ids = new_model.scored.block_ids
    record = ComparisonRecord(
        format_version=RESULTS_FORMAT,
        run_path=str(new.path),
        baseline_path=str(baseline.path),
        input_path=str(request.input_path),
        row_count=row_count,
        block_count=row_count if block_ids is None else len(np.unique(block_ids)),
        outcome=comparison.outcome,
        headline=verdict.headline,
        metrics=[_build_metric_record(metric) for metric in comparison.metrics],
        findings=[*notices, *findings],
        drifts=drifts,
    )
    add_to_manifest(request.output_directory, [COMPARISON_FILE])
    write_comparison_report(
        request.output_directory, record, comparison, verdict, new_model, baseline_model, notices
    )
    # The record marks the comparison as complete, so it is written last.
    write_json(request.output_directory / COMPARISON_FILE, record.to_json())
    return comparison, verdict


def _predict_common_rows(
    new: SavedModel, baseline: SavedModel, request: ComparisonRequest
) -> tuple[ComparedModel, ComparedModel, list[DriftRecord]]:
    """Return both models' outputs for the labeled rows that neither was trained on, and the drift for `baseline`."""
    input_path = request.input_path
    target = request.target or new.default_target or baseline.default_target
    new_dataset, baseline_dataset = _read_rows(new, baseline, input_path, target)
    unmonitored_new = replace(new, drift_reference=None)
    _, new_labels = predict_labeled_rows(unmonitored_new, new_dataset, input_path)
    baseline_rows, baseline_labels = predict_labeled_rows(baseline, baseline_dataset, input_path)
    class_order = match_class_order(new.task, baseline.task)
    _check_same_labels(new_labels, baseline_labels, class_order, input_path)

    is_unseen = find_unseen_rows(new, new_labels.row_hashes, input_path)
    is_unseen &= find_unseen_rows(baseline, baseline_labels.row_hashes, input_path)
    row_mask = torch.from_numpy(is_unseen)
    dataset = _constrain_rows(new, baseline, new_labels, request)
    if dataset.weights is not None:
        row_mask &= dataset.weights > 0
    dataset = dataset[row_mask]
    block_ids = _assign_blocks(dataset, input_path)
    weights = None if dataset.weights is None else dataset.weights.numpy()
    task = _select_task(new.task, baseline.task, class_order)

    def build_compared_model(model: SavedModel, all_columns: OutputColumns) -> ComparedModel:
        output_columns = {name: values[row_mask] for name, values in all_columns.items()}
        prediction = decode_prediction(task, output_columns)
        scored = ScoredPredictions(prediction, dataset.labels.numpy(), task, block_ids, weights)
        return ComparedModel(scored, output_columns, model.decision_rule)

    baseline_columns = _reorder_classes(task, baseline_labels.output_columns, class_order)
    new_model = build_compared_model(new, new_labels.output_columns)
    baseline_model = build_compared_model(baseline, baseline_columns)
    return new_model, baseline_model, baseline_rows.find_drifts()


def _read_rows(
    new: SavedModel, baseline: SavedModel, input_path: Path, target: Target | None
) -> tuple[RawDataset, RawDataset]:
    """Read `input_path` for each model. A table that both would parse alike is read once."""
    new_dataset = read_raw_dataset(new.reader, input_path, new.task, target)
    table = new_dataset.table
    if table is None or not target or not _has_same_table_format(new, baseline):
        return new_dataset, read_raw_dataset(baseline.reader, input_path, baseline.task, target)
    return new_dataset, RawDataset.from_table(table, target, create_label_reader(baseline.task))


def _has_same_table_format(new: SavedModel, baseline: SavedModel) -> bool:
    parse_options = []
    for reader in (new.reader, baseline.reader):
        if not isinstance(reader, TableReader):
            return False
        parse_options.append(reader.columns.merge_parse_options(reader.parse_options))
    return parse_options[0] == parse_options[1]


def _check_same_labels(
    new_labels: NewLabels, baseline_labels: NewLabels, class_order: list[int], input_path: Path
) -> None:
    """Raise `UserError` unless both models read the same labels for the same rows of `input_path`."""
    labels = new_labels.labels
    other_labels = baseline_labels.labels
    if labels.ndim == 2:
        other_labels = other_labels[:, class_order]
    elif class_order:
        labels = torch.tensor(class_order)[labels]
    has_same_rows = np.array_equal(
        new_labels.raw_dataset.labeled_indices, baseline_labels.raw_dataset.labeled_indices
    )
    if not has_same_rows or not np.array_equal(labels, other_labels, equal_nan=True):
        raise UserError(
            f"The two models read different labels from {input_path}. "
            "Train them with the same data.missing, data.blank_label and data.label_separator.",
            code="incompatible_models",
        )


def _constrain_rows(
    new: SavedModel, baseline: SavedModel, new_labels: NewLabels, request: ComparisonRequest
) -> Labelled:
    """Return the labeled rows, with the groups of both runs and of `request`, and the first weights and timestamps."""
    table = new_labels.raw_dataset.table
    time_column = None
    for model in (baseline, new):
        if model.reference_metrics is not None and model.reference_metrics.time_column:
            time_column = model.reference_metrics.time_column

    group_columns = list(dict.fromkeys(new.group_columns + baseline.group_columns))
    if request.group_column:
        if table is None or not table.has_column(request.group_column):
            raise UserError(
                f"{request.input_path} has no column {request.group_column!r}. Correct or remove the key group.",
                code="missing_column",
            )
        group_columns.append(request.group_column)
    for name in group_columns:
        if table is None or not table.has_column(name):
            diagnostics.emit_warning(
                "missing_group_column",
                f"{request.input_path} lacks the group column {name!r}, so the intervals may be too narrow.",
                "Add it, if the file has several rows of one group.",
            )
    weight_column = new.weight_column or baseline.weight_column
    return constrain_rows(
        new.input_kind,
        new_labels.raw_dataset,
        new_labels.labels,
        weight_column,
        group_columns,
        time_column,
    )


def _assign_blocks(dataset: Labelled, input_path: Path) -> np.ndarray | None:
    """Return the block [N] of each row of `dataset`, or None if the rows are independent.

    Raises:
        UserError: If there are fewer than `MIN_BLOCK_COUNT` independent rows or groups.
    """
    group_count = len(dataset)
    if dataset.constraints is not None:
        group_count = len(dataset.constraints.group_ids.unique())
    if group_count < MIN_BLOCK_COUNT:
        raise UserError(
            f"{input_path} has too few independent rows or groups with a label: {group_count}; "
            f"expected at least {MIN_BLOCK_COUNT}. Add rows.",
            code="too_few_rows",
        )
    if dataset.constraints is None:
        return None
    block_ids = dataset.splitter.block_ids
    # Groups that recur in all periods begin in the same few periods.
    if len(block_ids.unique()) < MIN_BLOCK_COUNT:
        return dataset.constraints.group_ids.numpy()
    return block_ids.numpy()


def _select_task(new_task: Task, baseline_task: Task, class_order: list[int]) -> Task:
    """Return the task that judges both models: `new_task`, with the baseline's costs if it has none."""
    if new_task.miss_costs:
        return new_task
    return replace(new_task, miss_costs=_reorder_costs(baseline_task, class_order))


def _reorder_costs(baseline_task: Task, class_order: list[int]) -> list[float]:
    if not baseline_task.miss_costs:
        return []
    return [baseline_task.miss_costs[index] for index in class_order]


def _reorder_classes(
    task: Task, output_columns: OutputColumns, class_order: list[int]
) -> OutputColumns:
    """Return the baseline's `output_columns` with their classes in the order of `task`."""
    reordered_columns = dict(output_columns)
    for name, values in output_columns.items():
        if values.ndim == 2:
            reordered_columns[name] = values[:, class_order]
    if isinstance(task, ClassificationTask):
        new_indices = torch.tensor(class_order).argsort()
        reordered_columns["prediction"] = new_indices[output_columns["prediction"]]
    return reordered_columns


def _collect_findings(
    new: SavedModel, baseline: SavedModel, comparison: ModelComparison
) -> list[Finding]:
    """Return what a user should know before promoting `new`, beyond the outcome of `comparison`."""
    findings = []
    if comparison.violation is not None:
        limit_text = describe_error_limit(comparison.violation.rule)
        message = f"The rows that the new model accepts clearly break its limit of {limit_text}."
        findings.append(
            Finding("limit_broken", Severity.CARE, message, "Retrain with recent rows.")
        )
    if new.reference_metrics is not None and new.reference_metrics.rejection_message:
        message = f'The new model\'s run reported: "{new.reference_metrics.rejection_message}"'
        findings.append(Finding("run_failed", Severity.CARE, message, "See its report."))
    for metric in comparison.metrics:
        if metric.metric == "nll" and metric.outcome == WORSE and comparison.outcome != WORSE:
            message = "The new model's NLL is clearly higher, so its uncertainties are worse."
            hint = "If you use them, try `end2 calibrate` with calibration.temperature=true."
            findings.append(Finding("higher_nll", Severity.CARE, message, hint))

    class_order = match_class_order(new.task, baseline.task)
    if _reorder_costs(baseline.task, class_order) != new.task.miss_costs:
        owner = "new model's" if new.task.miss_costs else "baseline's"
        message = f"The models have different costs, and both are judged by the {owner}."
        hint = "To give them the same decision.miss_cost, use `end2 calibrate`."
        findings.append(Finding("different_costs", Severity.CARE, message, hint))
    return findings


def _build_metric_record(metric: MetricComparison) -> MetricComparisonRecord:
    return MetricComparisonRecord(
        metric=metric.metric,
        new=metric.new_value,
        baseline=metric.baseline_value,
        difference=metric.difference.mean,
        margin=metric.difference.margin,
        outcome=metric.outcome,
        is_criterion=metric.priority != Priority.NOT_A_CRITERION,
    )
