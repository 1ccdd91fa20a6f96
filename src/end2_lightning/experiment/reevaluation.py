"""`end2 evaluate`: score a saved model on new rows, compare it with its run, and write the results."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from end2_lightning.artifacts.deployment_record import DecisionSummary, DeploymentRecord, RuleRecord
from end2_lightning.artifacts.evaluation_record import EvaluationRecord, VerdictRecord
from end2_lightning.artifacts.manifest import EVALUATION_FILE, add_to_manifest
from end2_lightning.artifacts.run_directory import (
    RESULT_COLUMNS,
    RESULTS_FILE,
    write_table,
)
from end2_lightning.artifacts.run_record import BaselineRecord
from end2_lightning.data.dataset import Labelled
from end2_lightning.deployment.calibration import measure_coverage
from end2_lightning.deployment.decision_checks import (
    compute_acceptance_metrics,
    is_goal_clearly_met,
)
from end2_lightning.deployment.evaluation_result import (
    BASELINE,
    EvaluationResult,
    ReferenceMetrics,
    ScoredPredictions,
    score_baseline,
)
from end2_lightning.deployment.task_outputs import OutputColumns, decode_prediction
from end2_lightning.deployment.verdict import Verdict, compute_verdict
from end2_lightning.experiment.corruption_evaluation import (
    SavedClassifier,
    evaluate_corruptions,
    reject_options,
)
from end2_lightning.experiment.drift_checks import (
    build_drift_finding,
    build_rate_finding,
    build_unlabeled_verdict,
)
from end2_lightning.experiment.saved_model import (
    NewLabels,
    SavedModel,
    constrain_rows,
    open_saved_model,
    predict_input_file,
    predict_rows,
)
from end2_lightning.experiment.training_overlap import was_trained_on
from end2_lightning.ingestion.corruption_files import is_corruption_set
from end2_lightning.metrics.scorer import ModelScorer, compute_ood_detector_metrics
from end2_lightning.reporting.deployment_tables import build_drift_table
from end2_lightning.reporting.run_report import write_evaluation_report
from end2_lightning.reporting.table_format import ReportTable
from end2_lightning.serving.onnx_predictor import OnnxPredictor
from end2_lightning.serving.torch_predictor import Predictor
from end2_lightning.tabular.table import Target
from end2_lightning.tasks.multi_regression import MultiRegressionTask
from end2_lightning.tasks.regression import RegressionTask
from end2_lightning.utils import diagnostics
from end2_lightning.utils.diagnostics import Finding, Severity
from end2_lightning.utils.file_io import RESULTS_FORMAT, write_json
from end2_lightning.utils.stored_names import serialize_record


def evaluate_saved_model(
    predictor: Predictor | OnnxPredictor,
    model_path: Path,
    parse_overrides: dict[str, Any],
    input_path: Path,
    ood_path: Path | None,
    target: Target | None,
    output_directory: Path,
) -> tuple[ReportTable, Verdict]:
    """Evaluate a saved model on a file, and write evaluation.json, results.csv and the report.

    Args:
        predictor: The loaded model.
        model_path: The run, the bundle or the exported file that it was loaded from.
        parse_overrides: The options for parsing input tables, such as `decimal`.
        input_path: The new rows, with or without labels.
        ood_path: OOD rows, if there are any.
        target: The label columns of `input_path`. For None, the training target is used if the file has it.
        output_directory: Receives the results. It must have passed `check_evaluation_directory`.

    Returns:
        The table of the drifted columns or, for a corruption benchmark, of its severities, and the verdict.
    """
    model = open_saved_model(predictor, model_path, parse_overrides)
    if is_corruption_set(input_path):
        reject_options(parse_overrides | {"ood": ood_path, "target": target}, input_path)
        classifier = SavedClassifier(
            predictor, model.task, model.metadata.model_name, model_path, model.ece_bin_count
        )
        return evaluate_corruptions(classifier, input_path, output_directory)

    with diagnostics.collect_findings() as notices:
        rows, new_labels = predict_input_file(model, input_path, target)
        ood_columns = None
        if ood_path is not None:
            ood_columns = predict_rows(model, ood_path, str(ood_path)).output_columns
    drifts = rows.find_drifts()

    result = None
    result_row: dict[str, str | float | None] = {}
    if new_labels is None:
        verdict = build_unlabeled_verdict(rows, drifts, input_path.name)
        result_row["rows"] = len(rows)
        result_row |= compute_ood_detector_metrics(rows.output_columns, ood_columns)
        result_row |= rows.compute_flag_rates()
    else:
        result = _score_labeled_rows(model, new_labels, ood_columns, input_path)
        findings = [
            *_collect_training_findings(result),
            build_drift_finding(rows, drifts, Severity.NOTE),
        ]
        accepted_fraction = rows.compute_flag_rates().get("accepted_share")
        if accepted_fraction:
            findings.append(build_rate_finding(rows, "accepted_share", accepted_fraction))
        verdict = compute_verdict(result, findings)
        result_row["in_sample"] = int(result.is_in_sample)
        result_row["rows"] = len(new_labels.labels)
        result_row["coverage"] = result.deployment.coverage
        result_row |= result.metrics

    record = EvaluationRecord(
        format_version=RESULTS_FORMAT,
        run_path=str(model_path),
        input_path=str(input_path),
        ood_path=None if ood_path is None else str(ood_path),
        verdict=VerdictRecord(
            decision=verdict.decision, sentences=verdict.sentences, warnings=verdict.warnings
        ),
        notices=[str(notice) for notice in notices],
        findings=[*notices, *verdict.findings],
        drifts=drifts,
    )
    result_row["method"] = model.metadata.model_name
    result_row["data"] = input_path.name
    result_row["ood_set"] = None if ood_path is None else ood_path.name
    result_row["diverged"] = 0
    _write_evaluation(output_directory, record, result_row)

    drift_table = build_drift_table(drifts)
    write_evaluation_report(
        output_directory,
        input_path.name,
        result,
        drift_table,
        verdict,
        notices,
        model.ece_bin_count,
    )
    return drift_table, verdict


def _score_labeled_rows(
    model: SavedModel,
    new_labels: NewLabels,
    ood_columns: OutputColumns | None,
    input_path: Path,
) -> EvaluationResult:
    """Compute the metrics of `model` on the rows of `new_labels`."""
    task = model.task
    is_in_sample = was_trained_on(new_labels.row_hashes, input_path, model.metadata, model.run)
    dataset = constrain_rows(
        model.input_kind,
        new_labels.raw_dataset,
        new_labels.labels,
        model.weight_column,
        model.group_columns,
    )

    output_columns = new_labels.output_columns
    predictions = {"test": decode_prediction(task, output_columns)}
    ood_row_count = 0
    if ood_columns is not None:
        predictions["ood"] = decode_prediction(task, ood_columns)
        ood_row_count = len(ood_columns["is_ood"])

    weights = dataset.weights
    scorer_weights = {} if weights is None else {"test": weights}
    scorer = ModelScorer(
        task, {"test": dataset.labels}, model.ece_bin_count, weights=scorer_weights
    )
    predictive_metrics = scorer.compute_metrics(predictions)
    metrics = predictive_metrics | compute_ood_detector_metrics(output_columns, ood_columns)
    deployment, deployment_metrics = _measure_deployment(model, output_columns, dataset)

    weight_array = None if weights is None else weights.numpy()
    scored_predictions = ScoredPredictions(
        predictions["test"], dataset.labels.numpy(), task, _get_group_ids(dataset), weight_array
    )
    return EvaluationResult(
        model_name="model",
        task=task,
        model=scored_predictions,
        comparison_models=_score_baseline(model.reference_metrics, scored_predictions),
        metrics=metrics | deployment_metrics,
        deployment=deployment,
        ood_row_count=ood_row_count,
        false_alarm_rate=model.metadata.false_alarm_rate,
        target_coverage=model.metadata.coverage,
        is_in_sample=is_in_sample,
        are_new_rows=True,
        reference_metrics=model.reference_metrics,
    )


def _get_group_ids(dataset: Labelled) -> np.ndarray | None:
    if dataset.constraints is None:
        return None
    return dataset.constraints.group_ids.numpy()


def _measure_deployment(
    model: SavedModel, output_columns: OutputColumns, dataset: Labelled
) -> tuple[DeploymentRecord, dict[str, float]]:
    """Return the record of the coverage and of the decision rule on `dataset`, and their result columns."""
    task = model.task
    coverage = measure_coverage(task, output_columns, dataset.labels, dataset.weights)
    record = DeploymentRecord(coverage=coverage.overall, coverage_by_class=coverage.by_class)
    metrics = {}
    # The interval of a row that is flagged as OOD may be wider than its variance implies.
    is_regression = isinstance(task, RegressionTask | MultiRegressionTask)
    if is_regression and coverage.overall is not None and not model.metadata.coverage:
        metrics["coverage_95"] = coverage.overall

    rule = model.decision_rule
    if rule is not None:
        is_accepted = output_columns["accept"]
        test_metrics = compute_acceptance_metrics(
            rule,
            task,
            output_columns,
            is_accepted,
            dataset.labels,
            _get_group_ids(dataset),
            dataset.weights,
        )
        metrics |= test_metrics.to_json()
        record.decision = DecisionSummary(
            rule=RuleRecord.from_json(serialize_record(rule)), test_metrics=test_metrics
        )
    return record, metrics


def _score_baseline(
    reference_metrics: ReferenceMetrics | None, scored_predictions: ScoredPredictions
) -> dict[str, ScoredPredictions]:
    """Score the run's constant baseline on the rows of `scored_predictions`.

    If the run has no baseline, one is fitted on those rows' labels. The result is empty if they are all equal.
    """
    baseline: BaselineRecord | None
    if reference_metrics is not None and reference_metrics.baseline:
        baseline = BaselineRecord.from_json(reference_metrics.baseline)
    elif len(np.unique(scored_predictions.labels)) > 1:
        baseline = None
    else:
        return {}
    return {BASELINE: score_baseline(scored_predictions, baseline)}


def _collect_training_findings(result: EvaluationResult) -> list[Finding]:
    """Return a finding if the model's run rejected it, and one if it was trained on the evaluated rows."""
    findings = []
    reference_metrics = result.reference_metrics
    if reference_metrics is not None and reference_metrics.rejection_message:
        message = f'Its run reported: "{reference_metrics.rejection_message}"'
        # The teacher is not available here, so only the user's goal can outweigh the run's findings.
        severity = Severity.STOP
        hint = "New rows do not change that; see its report."
        if is_goal_clearly_met(result):
            severity = Severity.CARE
            hint = "See its report."
        findings.append(Finding("run_failed", severity, message, hint, "its run found a fault"))
    if result.is_in_sample:
        message = (
            "The model was trained on rows of this file, so the metrics are optimistically biased."
        )
        hint = "Evaluate on rows that it was not trained on."
        findings.append(
            Finding("in_sample", Severity.DOUBT, message, hint, "the metrics are in-sample")
        )
    return findings


def _write_evaluation(
    output_directory: Path, record: EvaluationRecord, result_row: Mapping[str, str | float | None]
) -> None:
    """Write `record` as evaluation.json, and `result_row` as results.csv."""
    add_to_manifest(output_directory, [EVALUATION_FILE, RESULTS_FILE])
    # evaluation.json identifies the directory as an evaluation's, so it is written first.
    write_json(output_directory / EVALUATION_FILE, record.to_json())
    per_output_columns = [name for name in result_row if "/" in name]
    columns = [*RESULT_COLUMNS, "rows", "coverage", *per_output_columns]
    write_table(output_directory / RESULTS_FILE, pd.DataFrame([result_row], columns=columns))
