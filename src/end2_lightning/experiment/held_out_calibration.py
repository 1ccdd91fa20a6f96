"""Fit the saved model's calibration, OOD threshold and decision rule to held-out outputs, and measure them.

A run and `end2 calibrate` both call `calibrate_model` on the same outputs, so equal settings give equal models.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from end2_lightning.artifacts.bundle import Bundle
from end2_lightning.artifacts.deployment_record import DecisionSummary, DeploymentRecord
from end2_lightning.config import CalibrationConfig, DecisionConfig, ExperimentConfig
from end2_lightning.data.dataset import Labelled
from end2_lightning.deployment.calibration import calibrate_bundle, check_coverage, measure_coverage
from end2_lightning.deployment.conformal_scores import get_calibration_prediction
from end2_lightning.deployment.ood_calibration import (
    CalibratedModel,
    DetectorSample,
    UncalibratedOutputs,
    calibrate_detector,
    compute_knowledge_floor,
)
from end2_lightning.deployment.selective_prediction import compute_risk_scores
from end2_lightning.experiment.decision_rule import (
    VALIDATION_HINT,
    PredictedRows,
    SavedModelCheck,
    fit_decision_rules,
)
from end2_lightning.experiment.fold_transfer import (
    RiskMap,
    count_classes,
    describe_class_mismatch,
    fit_risk_maps,
)
from end2_lightning.experiment.held_out_outputs import FoldOutputs, HeldOutOutputs
from end2_lightning.experiment.output_columns import concatenate_columns
from end2_lightning.losses.prediction import Prediction, concatenate_predictions
from end2_lightning.metrics.predictive import score_predictions
from end2_lightning.metrics.scorer import compute_ood_detector_metrics
from end2_lightning.serving.inference_model import restore_bundle_task
from end2_lightning.tasks.base import Task
from end2_lightning.utils.diagnostics import Finding, Severity


@dataclass(frozen=True)
class CalibrationResult:
    """A calibrated model with its measurements.

    Attributes:
        bundle: The model.
        record: The `deployment` entry of run.json, without the serving costs.
        metrics: Further columns for this model's row of results.csv.
        findings: The findings of the calibration and of the decision rule.
        test_rows: The rows on which it was measured, with their outputs.
    """

    bundle: Bundle
    record: DeploymentRecord
    metrics: dict[str, float]
    findings: list[Finding]
    test_rows: PredictedRows


@dataclass(frozen=True)
class _HeldOutPredictions:
    """N rows, each predicted by a model that was not trained on it. Indexing selects rows.

    Attributes:
        dataset: The rows.
        prediction: Their predictions.
        relative_knowledge_uncertainty: For out-of-fold predictions, each row's knowledge uncertainty [N], divided by
            the median of its model on that model's training rows.
    """

    dataset: Labelled
    prediction: Prediction
    relative_knowledge_uncertainty: Tensor | None = None

    def __getitem__(self, row_indices: Tensor) -> _HeldOutPredictions:
        relative_uncertainty = self.relative_knowledge_uncertainty
        if relative_uncertainty is not None:
            relative_uncertainty = relative_uncertainty[row_indices]
        return _HeldOutPredictions(
            self.dataset[row_indices], self.prediction[row_indices], relative_uncertainty
        )


@dataclass(frozen=True)
class _ModelTestSet:
    """A calibrated model, and the rows to evaluate it on.

    Attributes:
        model: The saved model, or a fold's model.
        dataset: N labeled rows.
        outputs: The model's outputs for those rows.
        test_indices: The indices of those of them that did not calibrate it.
        ood: Its outputs for the OOD rows, if there are any.
        risk_maps: For a fold's model, the map of each risk score to the scale of the saved model.
    """

    model: CalibratedModel
    dataset: Labelled
    outputs: UncalibratedOutputs
    test_indices: Tensor | None = None
    ood: UncalibratedOutputs | None = None
    risk_maps: Mapping[str, RiskMap] | None = None

    def select_rows(self, only_test_rows: bool) -> Tensor:
        """Return the indices of all N rows or, with `only_test_rows`, of those that did not calibrate the model."""
        if only_test_rows and self.test_indices is not None:
            return self.test_indices
        return torch.arange(len(self.dataset))


def calibrate_model(
    bundle: Bundle, outputs: HeldOutOutputs, config: ExperimentConfig
) -> CalibrationResult:
    """Calibrate a model and measure it, without running a network.

    Args:
        bundle: The model, with its misclassification costs. Any calibration or decision rule in it is replaced.
        outputs: Its outputs, and those of the folds' models.
        config: Supplies the sections `calibration` and `decision`, and `evaluation.ece_bins`.
    """
    uncalibrated_bundle = bundle.replace_metadata(
        temperature=1.0, coverage=None, conformal_score=None, class_scores=None, decision_rule=None
    )
    task = restore_bundle_task(bundle.metadata)
    calibrator = _Calibrator(uncalibrated_bundle, task, config.calibration)
    held_out = _collect_held_out_predictions(task, outputs)
    in_sample_prediction = outputs.held_out.prediction if outputs.folds else None
    bundle, model, findings = calibrator.fit(
        held_out, in_sample_prediction, outputs.detector_sample, outputs.training_prediction
    )
    bundle = model.add_detector(bundle, outputs.detector)

    fold_test_sets = []
    for fold in outputs.folds:
        fold_test_sets.append(_build_fold_test_set(calibrator, fold, held_out, model))
    test_sets = fold_test_sets
    if outputs.test is not None:
        test_sets = [_ModelTestSet(model, outputs.test_rows, outputs.test, ood=outputs.ood)]
    test_rows = _predict_test_sets(test_sets, only_test_rows=True)

    record, metrics = _measure_detector(model, outputs, test_sets, test_rows)
    labels = test_rows.dataset.labels
    weights = test_rows.dataset.weights
    if config.calibration.temperature:
        record.temperature = model.temperature
        record.tempered_metrics = score_predictions(
            task, config.evaluation.ece_bins, _collect_test_predictions(test_sets), labels, weights
        )
    if config.calibration.coverage:
        coverage = measure_coverage(task, test_rows.output_columns, labels, weights)
        record.coverage_by_class = coverage.by_class
        if coverage.overall is not None:
            record.coverage = coverage.overall
        findings += check_coverage(record.coverage_by_class, config.calibration)

    needs_decision_rules = outputs.is_user_data or bool(config.decision.max_error)
    if needs_decision_rules and outputs.status.can_fit_decision_rule:
        record.decision, decision_findings = _fit_selective_prediction(
            model, outputs, fold_test_sets, test_rows, config.decision
        )
        findings += decision_findings
        if record.decision.test_metrics is not None:
            metrics |= record.decision.test_metrics.to_json()
    if record.decision.rule is not None:
        bundle = bundle.replace_metadata(decision_rule=record.decision.rule.to_json())
    return CalibrationResult(bundle, record, metrics, findings, test_rows)


@dataclass(frozen=True)
class _Calibrator:
    """Calibrates the saved model or a fold's model, which share the uncalibrated metadata in `bundle`."""

    bundle: Bundle
    task: Task
    config: CalibrationConfig

    def fit(
        self,
        held_out: _HeldOutPredictions,
        in_sample_prediction: Prediction | None,
        detector_sample: DetectorSample,
        training_prediction: Prediction | None,
    ) -> tuple[Bundle, CalibratedModel, list[Finding]]:
        """Fit one model's temperature, conformal thresholds and OOD threshold.

        Args:
            held_out: The predictions to calibrate on.
            in_sample_prediction: If other folds' models made those, this model's prediction for the same rows.
            detector_sample: The rows that calibrate its OOD detector.
            training_prediction: Its prediction for a sample of its training rows, if `held_out` has a relative
                knowledge uncertainty.

        Returns:
            `bundle` with the temperature and the conformal thresholds, the calibrated model, and the findings.
        """
        task = self.task
        prediction = held_out.prediction
        if in_sample_prediction is not None:
            prediction = get_calibration_prediction(task, prediction, in_sample_prediction)
        bundle, findings = calibrate_bundle(
            self.bundle, task, prediction, held_out.dataset, self.config, in_sample_prediction
        )

        expected_knowledge = None
        if held_out.relative_knowledge_uncertainty is not None:
            assert training_prediction is not None
            tempered = task.apply_temperature(training_prediction, bundle.metadata.temperature)
            median_uncertainty = _compute_median_knowledge_uncertainty(task, tempered)
            expected_knowledge = held_out.relative_knowledge_uncertainty * median_uncertainty
        model = calibrate_detector(
            bundle, task, detector_sample, self.config.false_alarm_rate, expected_knowledge
        )
        return bundle, model, findings


def _collect_held_out_predictions(task: Task, outputs: HeldOutOutputs) -> _HeldOutPredictions:
    """Return the saved model's prediction for the held-out rows or, with cross-validation, the out-of-fold one."""
    if not outputs.folds:
        return _HeldOutPredictions(outputs.held_out_rows, outputs.held_out.prediction)

    prediction = concatenate_predictions([fold.held_out.prediction for fold in outputs.folds])
    if outputs.training_prediction is None:
        return _HeldOutPredictions(outputs.held_out_rows, prediction)

    relative_uncertainties = []
    for fold in outputs.folds:
        median_uncertainty = _compute_median_knowledge_uncertainty(task, fold.training.prediction)
        uncertainty = fold.held_out.prediction.get_knowledge_or_total()
        relative_uncertainties.append(uncertainty / median_uncertainty)
    return _HeldOutPredictions(outputs.held_out_rows, prediction, torch.cat(relative_uncertainties))


def _compute_median_knowledge_uncertainty(task: Task, prediction: Prediction) -> Tensor:
    """Return the median knowledge uncertainty of `prediction`. It is always positive."""
    return prediction.get_knowledge_or_total().median().clamp(min=compute_knowledge_floor(task))


def _build_fold_test_set(
    calibrator: _Calibrator,
    fold: FoldOutputs,
    held_out: _HeldOutPredictions,
    saved_model: CalibratedModel,
) -> _ModelTestSet:
    """Calibrate the model of `fold` on other rows of `held_out`, and pair it with its own."""
    _, model, _ = calibrator.fit(
        held_out[fold.calibration_indices],
        fold.calibration_prediction,
        fold.detector_sample,
        fold.training.prediction,
    )
    risk_maps = fit_risk_maps(
        calibrator.task,
        fold_outputs=model.compute_outputs(fold.training),
        saved_outputs=saved_model.compute_outputs(fold.saved_model_training),
    )
    dataset = held_out.dataset[fold.row_indices]
    return _ModelTestSet(model, dataset, fold.held_out, fold.test_indices, fold.ood, risk_maps)


def _predict_test_sets(
    test_sets: Sequence[_ModelTestSet], only_test_rows: bool = False
) -> PredictedRows:
    """Concatenate the output columns and the risk scores of `test_sets`, for the rows that `select_rows` returns."""
    datasets = []
    output_chunks = []
    risk_chunks = []
    for test_set in test_sets:
        row_indices = test_set.select_rows(only_test_rows)
        all_columns = test_set.model.compute_outputs(test_set.outputs)
        output_columns = {name: values[row_indices] for name, values in all_columns.items()}
        risk_scores = compute_risk_scores(test_set.model.task, output_columns)
        if test_set.risk_maps:
            risk_scores = {
                name: risk_map(risk_scores[name]) for name, risk_map in test_set.risk_maps.items()
            }
        datasets.append(test_set.dataset[row_indices])
        output_chunks.append(output_columns)
        risk_chunks.append(risk_scores)
    return PredictedRows(
        Labelled.concatenate(datasets),
        concatenate_columns(output_chunks),
        concatenate_columns(risk_chunks),
    )


def _collect_test_predictions(test_sets: Sequence[_ModelTestSet]) -> Prediction:
    """Concatenate the predictions for the test rows of `test_sets`, after temperature scaling."""
    predictions = []
    for test_set in test_sets:
        prediction = test_set.model.predict(test_set.outputs)
        predictions.append(prediction[test_set.select_rows(only_test_rows=True)])
    return concatenate_predictions(predictions)


def _measure_detector(
    model: CalibratedModel,
    outputs: HeldOutOutputs,
    test_sets: Sequence[_ModelTestSet],
    test_rows: PredictedRows,
) -> tuple[DeploymentRecord, dict[str, float]]:
    """Return the record of the OOD detector's test results, and its result columns."""
    ood_chunks = []
    for test_set in test_sets:
        if test_set.ood is not None:
            ood_chunks.append(test_set.model.compute_outputs(test_set.ood))
    ood_columns = concatenate_columns(ood_chunks) if ood_chunks else None
    metrics = compute_ood_detector_metrics(test_rows.output_columns, ood_columns)

    record = DeploymentRecord(false_alarm_rate=metrics["false_alarms"])
    if ood_columns is None:
        detection_rates = {}
        for corrupted in outputs.corrupted:
            is_ood = model.compute_outputs(corrupted.outputs)["is_ood"]
            detection_rates[corrupted.description] = float(is_ood.double().mean())
        record.stress_detection_rates = detection_rates
    return record, metrics


def _fit_selective_prediction(
    model: CalibratedModel,
    outputs: HeldOutOutputs,
    fold_test_sets: Sequence[_ModelTestSet],
    test_rows: PredictedRows,
    config: DecisionConfig,
) -> tuple[DecisionSummary, list[Finding]]:
    """Fit the decision rules on the validation rows or, with cross-validation, on the out-of-fold predictions."""
    saved_model_rows = _predict_test_sets(
        [_ModelTestSet(model, outputs.held_out_rows, outputs.held_out)]
    )
    if not outputs.folds:
        return fit_decision_rules(
            model.task, saved_model_rows, test_rows, config, saved_model_check=None
        )

    out_of_fold = _predict_test_sets(fold_test_sets)
    is_cross_tested = outputs.test is None
    saved_model_test_rows = None if is_cross_tested else test_rows
    mismatch = _find_fold_mismatch(model.task, out_of_fold, saved_model_rows, saved_model_test_rows)

    findings = []
    if mismatch is not None and is_cross_tested:
        message = f"The saved model {mismatch}. The metrics are theirs, and do not describe it."
        reason = "the saved model differs from the models that were tested"
        findings.append(
            Finding("differs_from_folds", Severity.DOUBT, message, VALIDATION_HINT, reason)
        )
    saved_model_check = SavedModelCheck(saved_model_rows, matches_folds=mismatch is None)
    summary, rule_findings = fit_decision_rules(
        model.task, out_of_fold, test_rows, config, saved_model_check
    )
    return summary, findings + rule_findings


def _find_fold_mismatch(
    task: Task, out_of_fold: PredictedRows, in_sample: PredictedRows, test: PredictedRows | None
) -> str | None:
    """Describe a class whose predicted rate differs between the folds' models and the saved model, or return None.

    The saved model's rates are measured on `in_sample`, on its latest period, and on `test`.
    """
    dataset = in_sample.dataset
    predictions = in_sample.output_columns["prediction"]
    saved_counts = {"training rows": count_classes(task, dataset, predictions)}
    if dataset.constraints is not None and dataset.constraints.timestamps is not None:
        period_ids = dataset.splitter.assign_periods()
        latest_indices = (period_ids == period_ids.max()).nonzero()[:, 0]
        saved_counts["latest rows"] = count_classes(
            task, dataset[latest_indices], predictions[latest_indices]
        )
    if test is not None:
        saved_counts["test rows"] = count_classes(
            task, test.dataset, test.output_columns["prediction"]
        )

    fold_counts = count_classes(task, out_of_fold.dataset, out_of_fold.output_columns["prediction"])
    for rows_name, counts in saved_counts.items():
        mismatch = describe_class_mismatch(task, fold_counts, counts, rows_name)
        if mismatch is not None:
            return mismatch
    return None
