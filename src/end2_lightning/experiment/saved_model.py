"""Open a run, a bundle or an exported file for `end2 evaluate` and `end2 compare`, and predict a file of new rows."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from end2_lightning.artifacts.bundle import BundleMetadata
from end2_lightning.artifacts.drift_reference import DriftReference
from end2_lightning.artifacts.predictions import read_predictions
from end2_lightning.artifacts.run_directory import RUN_RECORD_FILE, RunDirectory
from end2_lightning.config import EvaluationConfig, TableDataConfig
from end2_lightning.data.dataset import Labelled
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.splitting import SplitConstraints
from end2_lightning.deployment.drift import assign_drift_bins, get_source_columns
from end2_lightning.deployment.evaluation_result import ReferenceMetrics
from end2_lightning.deployment.overlap import hash_examples
from end2_lightning.deployment.reference_metrics import load_reference_metrics
from end2_lightning.deployment.selective_prediction import DecisionRule
from end2_lightning.deployment.task_outputs import OutputColumns, decode_prediction
from end2_lightning.experiment.drift_checks import MonitoredRows
from end2_lightning.experiment.output_columns import concatenate_columns
from end2_lightning.ingestion.input_hashes import hash_new_rows
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.ingestion.labeled_files import contains_labels, read_raw_dataset
from end2_lightning.ingestion.modalities import create_ingestor
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.ingestion.row_weights import read_sample_weights
from end2_lightning.ingestion.split_verification import constrain_holdout_rows
from end2_lightning.serving.evaluation_metadata import EXPORT_AGAIN_HINT, read_evaluation_metadata
from end2_lightning.serving.inference_model import restore_bundle_task
from end2_lightning.serving.onnx_predictor import OnnxPredictor
from end2_lightning.serving.torch_predictor import Predictor
from end2_lightning.tabular.array_reader import ArrayReader, apply_reading_options
from end2_lightning.tabular.table import Table, Target
from end2_lightning.tasks.base import Task
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.stored_names import deserialize_record


@dataclass(frozen=True)
class SavedModel:
    """A saved model, with the references from its training.

    Attributes:
        path: The run, the bundle or the exported file.
        predictor: The loaded model.
        metadata: The content of its bundle.json.
        task: Its task, with its misclassification costs.
        reader: Its reader, with the user's parse options.
        input_kind: Unpacks the arrays of `reader`.
        run: Its run directory, or None for a bare bundle or an exported file.
        reference_metrics: The metrics of its run. A model that was trained in a user's own script has none.
        drift_reference: The distribution of its training rows, if it stores one.
    """

    path: Path
    predictor: Predictor | OnnxPredictor
    metadata: BundleMetadata
    task: Task
    reader: ArrayReader
    input_kind: InputKind
    run: RunDirectory | None
    reference_metrics: ReferenceMetrics | None
    drift_reference: DriftReference | None

    @property
    def default_target(self) -> Target | None:
        """The target columns of the training data."""
        if self.reference_metrics is not None and self.reference_metrics.target_columns:
            return self.reference_metrics.target_columns
        return self.reader.training_target

    @property
    def ece_bin_count(self) -> int:
        if self.reference_metrics is None:
            return EvaluationConfig.ece_bins
        return self.reference_metrics.ece_bin_count

    @property
    def weight_column(self) -> str | None:
        return None if self.reference_metrics is None else self.reference_metrics.weight_column

    @property
    def group_columns(self) -> list[str]:
        """The columns whose groups the run kept together."""
        if self.reference_metrics is None:
            return []
        names = [self.reference_metrics.group_column, *self.reference_metrics.other_group_columns]
        return [name for name in names if name]

    @property
    def decision_rule(self) -> DecisionRule | None:
        if not self.metadata.decision_rule:
            return None
        return deserialize_record(DecisionRule, self.metadata.decision_rule)

    def get_drift_importance(self) -> dict[str, float]:
        """Return the importance of each column of `drift_reference`. It is empty if the run did not measure it."""
        if self.drift_reference is None:
            return {}
        importance = self.drift_reference.column_importance
        if not importance and self.run is not None:  # the bundle of an earlier release stores none
            run_importance = read_predictions(self.run.path).column_importance
            importance = {} if run_importance is None else run_importance.compute_fractions()
        if not importance:
            return {}
        source_columns = get_source_columns(self.drift_reference, self.input_kind)
        return {name: importance[source_name] for name, source_name in source_columns.items()}


@dataclass(frozen=True)
class NewLabels:
    """The labels of the new rows.

    Attributes:
        raw_dataset: The N rows of the file, of which n have a label.
        labels: Those labels as a tensor, [n] or [n, L].
        row_hashes: The result [n] of `hash_examples` for those rows.
        output_columns: The model's outputs for those rows.
    """

    raw_dataset: RawDataset
    labels: Tensor
    row_hashes: np.ndarray
    output_columns: OutputColumns


def open_saved_model(
    predictor: Predictor | OnnxPredictor, path: Path, parse_overrides: dict[str, Any]
) -> SavedModel:
    """Return the `predictor` that was loaded from `path`, with a reader that applies `parse_overrides`."""
    if isinstance(predictor, OnnxPredictor):
        metadata, input_kind = read_evaluation_metadata(predictor, str(path))
    else:
        metadata = predictor.model.metadata
        input_kind = predictor.model.input_kind
    reader = apply_reading_options(input_kind.reader, parse_overrides)
    drift_reference = None
    if metadata.drift_reference:
        drift_reference = DriftReference.from_json(metadata.drift_reference)
    return SavedModel(
        path=path,
        predictor=predictor,
        metadata=metadata,
        task=restore_bundle_task(metadata),
        reader=reader,
        input_kind=replace(input_kind, reader=reader),
        run=RunDirectory(path) if (path / RUN_RECORD_FILE).is_file() else None,
        reference_metrics=load_reference_metrics(metadata, path),
        drift_reference=drift_reference,
    )


def predict_input_file(
    model: SavedModel, input_path: Path, target: Target | None
) -> tuple[MonitoredRows, NewLabels | None]:
    """Return the outputs of `model` for the rows of `input_path`, and their labels if the file has any.

    Without a `target`, the labels are those of the training target.
    """
    if not target:
        table = model.reader.try_read_table(input_path)
        target = model.default_target
        if not contains_labels(model.reader, input_path, table, target):
            return predict_rows(model, input_path, str(input_path), table), None
    raw_dataset = read_raw_dataset(model.reader, input_path, model.task, target)
    return predict_labeled_rows(model, raw_dataset, input_path)


def predict_labeled_rows(
    model: SavedModel, raw_dataset: RawDataset, input_path: Path
) -> tuple[MonitoredRows, NewLabels]:
    """Return the outputs of `model` for `raw_dataset`, which was read from `input_path`, and its labels.

    Raises:
        UserError: If a label is not one of the model's classes, or a labeled row has no finite prediction.
    """
    hash_chunks: list[np.ndarray] = []
    rows = predict_rows(
        model, raw_dataset.inputs, raw_dataset.inputs_source_name, raw_dataset.table, hash_chunks
    )
    labels = create_label_reader(model.task).to_tensor(raw_dataset.labels, str(input_path))
    labeled_indices = raw_dataset.labeled_indices
    input_hashes = np.concatenate(hash_chunks)[labeled_indices]
    output_columns = {name: values[labeled_indices] for name, values in rows.output_columns.items()}
    _check_predictions(model, output_columns, raw_dataset)
    row_hashes = hash_examples(input_hashes, labels.numpy())
    return rows, NewLabels(raw_dataset, labels, row_hashes, output_columns)


def predict_rows(
    model: SavedModel,
    inputs: object,
    source_name: str,
    table: Table | None = None,
    hash_chunks: list[np.ndarray] | None = None,
) -> MonitoredRows:
    """Predict rows chunk by chunk.

    Args:
        model: The saved model.
        inputs: A path, or an object that its reader accepts.
        source_name: The name of `inputs` in messages.
        table: The cells of `inputs`, if it is a table.
        hash_chunks: Unless it is None, the hashes of each chunk's rows are appended to it.
    """
    output_chunks = []
    bin_chunks = []
    for chunk in model.reader.iterate_chunks(inputs, source_name):
        if hash_chunks is not None:
            hash_chunks.append(hash_new_rows(model.input_kind, chunk.inputs))
        arrays = model.predictor.compute_outputs(chunk.inputs)
        output_columns = {name: torch.tensor(array) for name, array in arrays.items()}
        output_chunks.append(output_columns)
        if model.drift_reference is not None:
            bin_indices = assign_drift_bins(
                model.drift_reference, model.input_kind, chunk.inputs, output_columns
            )
            bin_chunks.append(bin_indices)
    return MonitoredRows(
        metadata=model.metadata,
        drift_reference=model.drift_reference,
        reference_metrics=model.reference_metrics,
        output_columns=concatenate_columns(output_chunks),
        bin_indices=np.concatenate(bin_chunks) if bin_chunks else None,
        table=table,
        column_importance=model.get_drift_importance(),
    )


def _check_predictions(
    model: SavedModel, output_columns: OutputColumns, raw_dataset: RawDataset
) -> None:
    """Raise `UserError` unless the `output_columns` for the labeled rows of `raw_dataset` can be scored."""
    prediction = decode_prediction(model.task, output_columns)
    row_sums = prediction.mean.sum(1) + prediction.total
    is_finite = row_sums.isfinite().numpy()
    if not is_finite.all():
        row_number = raw_dataset.labels.index[is_finite.argmin()]
        raise UserError(
            f"The model has no finite prediction for row {row_number} of {raw_dataset.inputs_source_name}. "
            "Correct or remove that row.",
            code="nonfinite_prediction",
        )

    if not isinstance(model.predictor, OnnxPredictor) or model.predictor.evaluation_metadata:
        return
    if (model.task.get_point_prediction(prediction) != output_columns["prediction"]).any():
        raise UserError(
            f"{model.path} decides by misclassification costs that it does not record. {EXPORT_AGAIN_HINT}",
            code="unsupported_run_format",
        )
    message = f"{model.path} is from an earlier release, and records neither its error limit nor its run's metrics."
    diagnostics.emit_warning("no_evaluation_metadata", message, EXPORT_AGAIN_HINT)


def constrain_rows(
    input_kind: InputKind,
    raw_dataset: RawDataset,
    labels: Tensor,
    weight_column: str | None,
    group_columns: list[str],
    time_column: str | None = None,
) -> Labelled:
    """Return the labeled rows, with the groups, timestamps and weights that they would have as `data.test`.

    Args:
        input_kind: Finds the duplicates among the rows.
        raw_dataset: The file. The inputs of the result are the rows' indices in it.
        labels: The labels of the rows that have any.
        weight_column: The column of their weights.
        group_columns: The columns of their entities. Those that the file lacks are ignored.
        time_column: The column of their timestamps, which is likewise ignored.
    """
    row_indices = torch.from_numpy(raw_dataset.labeled_indices)
    weights = read_sample_weights(raw_dataset, weight_column)
    dataset = Labelled(row_indices, labels, row_indices, weights=weights)
    constraints = SplitConstraints(
        row_indices, time_column=time_column, other_group_columns=tuple(group_columns)
    )
    with diagnostics.suppress_findings():  # predicting these rows has emitted the same findings
        duplicates = create_ingestor(input_kind).find_duplicates(raw_dataset, TableDataConfig())
    return constrain_holdout_rows(dataset, duplicates, constraints)
