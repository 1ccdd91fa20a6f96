"""`end2 evaluate` on a corruption benchmark such as CIFAR-10-C: the metrics by corruption and severity."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from end2_lightning.artifacts.evaluation_record import EvaluationRecord, VerdictRecord
from end2_lightning.artifacts.manifest import EVALUATION_FILE, add_to_manifest
from end2_lightning.artifacts.run_directory import RESULTS_FILE, write_table
from end2_lightning.deployment.task_outputs import OutputColumns, decode_prediction
from end2_lightning.deployment.verdict import UNDECIDED, Verdict
from end2_lightning.experiment.output_columns import concatenate_columns
from end2_lightning.ingestion.corruption_files import (
    SEVERITIES,
    STANDARD_CORRUPTIONS,
    VALIDATION_CORRUPTIONS,
    CorruptionSet,
    open_corruption_set,
)
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.metrics.predictive import score_predictions
from end2_lightning.pretrained.image_reader import ImageReader
from end2_lightning.reporting.corruption_report import (
    build_severity_table,
    summarize_corruptions,
    write_corruption_report,
)
from end2_lightning.reporting.table_format import ReportTable
from end2_lightning.serving.predictor import BasePredictor
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.file_io import RESULTS_FORMAT, write_json


@dataclass(frozen=True)
class SavedClassifier:
    """A saved model to evaluate.

    Attributes:
        predictor: The loaded model.
        task: Its task.
        name: Its `method` in results.csv.
        path: The run, the bundle or the file that it was loaded from.
        ece_bin_count: The number of calibration bins in its run.
    """

    predictor: BasePredictor
    task: Task
    name: str
    path: Path
    ece_bin_count: int


def reject_options(options: Mapping[str, object], input_path: Path) -> None:
    """Raise `UserError` if one of `options` is not None, as none applies to the benchmark `input_path`."""
    for key, value in options.items():
        if value is not None:
            raise UserError(
                f"{key} has no effect on the corruption benchmark {input_path}. Leave it out.",
                code="unsupported_setting",
            )


def evaluate_corruptions(
    classifier: SavedClassifier, input_path: Path, output_directory: Path
) -> tuple[ReportTable, Verdict]:
    """Score a classifier on each corruption and severity, and write evaluation.json, results.csv and the report.

    Args:
        classifier: The model.
        input_path: A path for which `is_corruption_set` is true.
        output_directory: Receives the results. It must have passed `check_evaluation_directory`.

    Returns:
        The table of the means by severity, and a verdict. Corrupted images decide nothing, so it only has a summary.
    """
    with diagnostics.collect_findings() as notices:
        results = _score_corruptions(classifier, input_path)
    results.insert(0, "method", classifier.name)
    results.insert(1, "data", input_path.name)

    verdict = Verdict(UNDECIDED, summarize_corruptions(results))
    record = EvaluationRecord(
        format_version=RESULTS_FORMAT,
        run_path=str(classifier.path),
        input_path=str(input_path),
        ood_path=None,
        verdict=VerdictRecord(decision=verdict.decision, sentences=verdict.sentences, warnings=[]),
        notices=[str(notice) for notice in notices],
        findings=[*notices],
        drifts=[],
    )
    add_to_manifest(output_directory, [EVALUATION_FILE, RESULTS_FILE])
    write_json(output_directory / EVALUATION_FILE, record.to_json())
    write_table(output_directory / RESULTS_FILE, results)
    write_corruption_report(output_directory, input_path.name, results, notices)
    return build_severity_table(results), verdict


def _score_corruptions(classifier: SavedClassifier, input_path: Path) -> pd.DataFrame:
    """Return a row of metrics for each `corruption` and `severity`. `in_mean` is 0 if published means exclude it."""
    predictor = classifier.predictor
    task = classifier.task
    if not isinstance(predictor.reader, ImageReader) or not isinstance(task, ClassificationTask):
        raise UserError(
            f"{input_path} holds corrupted images with class labels. Set run to a classifier of images.",
            code="modality_mismatch",
        )
    corruption_set = open_corruption_set(input_path)
    labels = _encode_labels(corruption_set, task)
    corruptions = list(corruption_set.image_paths)
    for corruption, path in corruption_set.image_paths.items():
        # A file of another resolution is reported before any is scored.
        _, images = next(corruption_set.iterate_images(corruption, SEVERITIES[0]))
        predictor.reader.encode_inputs(images, str(path))

    has_standard_corruption = not set(corruptions).isdisjoint(STANDARD_CORRUPTIONS)
    step_count = len(corruptions) * len(SEVERITIES)
    rows = []
    with console.create_progress_bar("Scoring corruptions", step_count) as progress_bar:
        for corruption in corruptions:
            is_excluded = has_standard_corruption and corruption in VALIDATION_CORRUPTIONS
            for severity in SEVERITIES:
                output_columns = _predict_images(predictor, corruption_set, corruption, severity)
                keys = {
                    "corruption": corruption,
                    "severity": severity,
                    "in_mean": int(not is_excluded),
                    "rows": len(labels),
                }
                metrics = _score_outputs(task, output_columns, labels, classifier.ece_bin_count)
                rows.append({**keys, **metrics})
                progress_bar.update()
    return pd.DataFrame(rows)


def _encode_labels(corruption_set: CorruptionSet, task: Task) -> Tensor:
    """Return the index [N] in `task.classes` of each label, and report how the labels were matched with those."""
    source_name = str(corruption_set.labels_path)
    label_reader = create_label_reader(task)
    raw_labels = corruption_set.labels
    class_names = label_reader.read_array(raw_labels, len(raw_labels), source_name)
    labels = label_reader.to_tensor(class_names, source_name)

    labeled_class_count = len(labels.unique())
    if labeled_class_count < len(task.classes):
        diagnostics.emit_warning(
            "classes_without_labels",
            f"{source_name} has only {labeled_class_count} of the model's {len(task.classes)} classes.",
            "Check that the model was trained on this benchmark's dataset.",
        )
    if class_names.tolist() != raw_labels.tolist():
        listed_classes = console.format_list([str(name) for name in task.classes], max_count=10)
        diagnostics.emit_note(
            "label_order", f"The labels 0, 1, … of {source_name} stand for {listed_classes}."
        )
    return labels


def _predict_images(
    predictor: BasePredictor, corruption_set: CorruptionSet, corruption: str, severity: int
) -> OutputColumns:
    source_name = str(corruption_set.image_paths[corruption])
    chunks = []
    for first_row, images in corruption_set.iterate_images(corruption, severity):
        inputs = predictor.reader.encode_inputs(images, source_name, first_row)
        arrays = predictor.compute_outputs(inputs)
        chunks.append({name: torch.tensor(array) for name, array in arrays.items()})
    output_columns = concatenate_columns(chunks)
    if not output_columns["probabilities"].isfinite().all():
        raise UserError(
            f"The model has no finite prediction for some images of {source_name} at severity {severity}. "
            "Check the range of their pixels.",
            code="nonfinite_prediction",
        )
    return output_columns


def _score_outputs(
    task: Task, output_columns: OutputColumns, labels: Tensor, bin_count: int
) -> dict[str, float]:
    """Return the predictive metrics, the mean uncertainties, and the rates of `is_ood` and of any decision rule."""
    prediction = decode_prediction(task, output_columns)
    metrics = score_predictions(task, bin_count, prediction, labels)
    for name, uncertainty in prediction.get_uncertainties().items():
        metrics[f"{name}_uncertainty"] = float(uncertainty.mean())
    metrics["ood_caught"] = float(output_columns["is_ood"].double().mean())
    if "accept" in output_columns:
        is_accepted = output_columns["accept"]
        is_wrong = output_columns["prediction"] != labels
        metrics["accepted_share"] = float(is_accepted.double().mean())
        metrics["accepted_error"] = float(is_wrong[is_accepted].double().mean())
    return metrics
