"""Compute the figure data that needs the models: uncertainty maps, example rows and permutation importance."""

import math

import numpy as np
import torch
from torch import Tensor

from end2_lightning.artifacts.predictions import (
    ColumnImportance,
    ExampleGroup,
    RunPredictions,
    SimplexExamples,
)
from end2_lightning.cache.keys import STAGE_VERSIONS, compute_digest
from end2_lightning.cache.store import Cache, CacheEntry
from end2_lightning.data.dataset import Labelled
from end2_lightning.data.preparation import PreparedData
from end2_lightning.data.sources import concatenate_sources
from end2_lightning.deployment.feature_layout import build_feature_layout
from end2_lightning.deployment.label_errors import find_suspect_labels
from end2_lightning.experiment.cross_validation import Split
from end2_lightning.experiment.evaluation import SplitEvaluation
from end2_lightning.experiment.input_display import (
    build_example_group,
    count_map_axes,
    get_thumbnails,
)
from end2_lightning.experiment.map_layout import MAP_AXIS_COUNTS, arrange_maps, has_uncertainty_map
from end2_lightning.experiment.training_overlap import hash_seen_rows
from end2_lightning.losses.prediction import Prediction, concatenate_predictions
from end2_lightning.metrics.scorer import SplitPredictions
from end2_lightning.serving.inference_model import InferenceModel
from end2_lightning.utils import console
from end2_lightning.utils.sample_weights import compute_weighted_mean
from end2_lightning.utils.seeds import create_generator

GRID_ROWS_PER_CHUNK = 20_000
# With more classes, the members' outputs for the grid would take gigabytes.
MAX_MAPPED_CLASS_COUNT = 200
MAX_PLOTTED_POINT_COUNT = 3000
MAX_EXAMPLE_COUNT = 8
SIMPLEX_CLASS_COUNT = 3
MAX_PERMUTED_COLUMN_COUNT = 300
MAX_PERMUTED_ROW_COUNT = 2000


def collect_predictions(evaluation: SplitEvaluation, has_labels: bool) -> RunPredictions:
    """Return the content of predictions.npz: the held-out predictions of `evaluation`, and the report's examples.

    Without `has_labels`, the column importance and the suspected label errors are omitted.
    """
    split = evaluation.split
    dataset = split.data.dataset
    ensemble_predictions = evaluation.ensemble.predictions["ensemble"]
    student_predictions = evaluation.students.predictions.get("student")
    simplex_examples = select_simplex_examples(split, ensemble_predictions)
    example_groups = select_hard_examples(
        split, ensemble_predictions, student_predictions, has_labels
    )
    column_importance = None
    if evaluation.bundles and has_labels and dataset.is_user_data:
        test_split = split.predicting_splits["test"][0]
        model = InferenceModel(evaluation.bundles[test_split])
        column_importance = compute_column_importance(model, test_split.data.dataset.test)

    test = split.labeled_rows["test"]
    block_ids = None
    period_ids = None
    if test.constraints is not None:
        block_ids = test.splitter.block_ids.numpy()
        if test.constraints.timestamps is not None:
            period_ids = test.splitter.assign_periods().numpy()
    row_numbers = None
    if dataset.row_numbers is not None:
        row_numbers = dataset.row_numbers[test.row_indices].numpy()

    by_model = (
        evaluation.ensemble.predictions
        | evaluation.students.predictions
        | evaluation.controls.predictions
    )
    if evaluation.text_baseline is not None:
        by_model["svm"] = {"test": evaluation.text_baseline}
    return RunPredictions(
        by_model=by_model,
        classes=np.array(dataset.classes, str).tolist(),
        test_labels=test.labels.numpy(),
        validation_labels=split.labeled_rows["val"].labels.numpy(),
        test_block_ids=block_ids,
        test_period_ids=period_ids,
        test_weights=None if test.weights is None else test.weights.numpy(),
        test_row_numbers=row_numbers,
        simplex_examples=simplex_examples,
        example_groups=example_groups,
        column_importance=column_importance,
        train_row_hashes=hash_seen_rows(split.data) if dataset.is_user_data else None,
    )


def compute_uncertainty_maps(
    split: Split, student: InferenceModel | None, point_count: int, cache: Cache
) -> dict[str, Tensor]:
    """Evaluate the uncertainties on a regular grid over the inputs.

    Args:
        split: The data and its trained ensemble.
        student: The saved student, if there is one.
        point_count: The number P of grid points along each axis.
        cache: Stores the ensemble's maps.

    Returns:
        The content of maps.npz, which is empty unless the data has as many features as the task's map has axes. Each
        map is named `<model>_<uncertainty>`, and is [P], or [P, P] with its rows from the bottom up.
    """
    data = split.data
    task = data.task
    if not split.ensemble.accepts_new_inputs or task.output_size > MAX_MAPPED_CLASS_COUNT:
        return {}
    if not has_uncertainty_map(task, count_map_axes(data.input_kind)):
        return {}

    limits = _compute_map_limits(data)
    cell_centers = (torch.arange(point_count) + 0.5) / point_count
    axes = [lower + (upper - lower) * cell_centers for lower, upper in limits]
    coordinates = torch.meshgrid(*axes, indexing="xy")
    grid = torch.stack(coordinates, -1).reshape(-1, len(axes))

    def build_named_maps(model_name: str, prediction: Prediction) -> dict[str, Tensor]:
        model_maps = arrange_maps(task, prediction, point_count)
        return {f"{model_name}_{name}": values for name, values in model_maps.items()}

    def compute_ensemble_maps() -> CacheEntry:
        prediction = _predict_grid(split, grid)
        return CacheEntry(build_named_maps("ensemble", prediction), {})

    entry_name = compute_digest("maps", limits.tolist(), point_count, STAGE_VERSIONS["evaluation"])
    cache_directory = cache.get_directory("teachers", split.ensemble.key.name)
    maps = cache_directory.get_or_compute(entry_name, compute_ensemble_maps).tensors
    if student is not None:
        maps |= build_named_maps("student", student.predict(grid))

    plotted_rows = data.dataset.train[:MAX_PLOTTED_POINT_COUNT]
    return maps | {
        "train_inputs": plotted_rows.inputs[:],
        "train_labels": plotted_rows.labels,
        "auxiliary": data.auxiliary_inputs[:MAX_PLOTTED_POINT_COUNT],
        "limits": limits,
        "axis": axes[0],
    }


def _compute_map_limits(data: PreparedData) -> Tensor:
    """Return the minimum and the maximum [D, 2] of each axis. By default they span twice the training rows' range."""
    extent = data.dataset.map_extent
    if extent:
        axis_count = MAP_AXIS_COUNTS[data.task.name]
        return torch.tensor([[-extent, extent]] * axis_count)
    lower, upper = data.training_inputs.sample.float().aminmax(dim=0)
    margin = torch.where(upper > lower, (upper - lower) / 2, 1.0)
    return torch.stack([lower - margin, upper + margin], 1)


def _predict_grid(split: Split, grid: Tensor) -> Prediction:
    """Return the prediction of the ensemble of `split` for the points `grid` [N, D]."""
    task = split.data.task
    chunk_predictions = []
    with console.create_progress_bar("Mapping the ensemble", len(grid)) as progress_bar:
        for chunk in grid.split(GRID_ROWS_PER_CHUNK):
            member_outputs = split.ensemble.compute_outputs(chunk)
            chunk_predictions.append(task.predict_ensemble(member_outputs))
            progress_bar.update(len(chunk))
    return task.restore_units(concatenate_predictions(chunk_predictions))


def select_simplex_examples(split: Split, predictions: SplitPredictions) -> SimplexExamples | None:
    """Select four held-out inputs of `split` by the ensemble's `predictions`, or return None unless K = 3.

    K is the number of network outputs. The inputs are those with the lowest total uncertainty, and with the highest
    data, knowledge and total uncertainty.
    """
    # With cross-validation, the first fold's rows come first.
    test_split = split.predicting_splits["test"][0]
    data = test_split.data
    ensemble = test_split.ensemble
    if data.task.output_size != SIMPLEX_CLASS_COUNT or not ensemble.accepts_new_inputs:
        return None

    split_names = ("test",) if split.is_cross_tested else ("test", "ood")
    candidate_inputs = []
    candidate_predictions = []
    for split_name, split_inputs in data.evaluation_inputs.items():
        if split_name in split_names:
            candidate_inputs.append(split_inputs)
            candidate_predictions.append(predictions[split_name][: len(split_inputs)])

    uncertainties = concatenate_predictions(candidate_predictions).get_uncertainties()
    row_indices = torch.stack(
        [
            uncertainties["total"].argmin(),
            uncertainties["data"].argmax(),
            uncertainties["knowledge"].argmax(),
            uncertainties["total"].argmax(),
        ]
    )
    inputs = concatenate_sources(candidate_inputs)[row_indices]
    if not isinstance(inputs, Tensor):
        return None
    member_probabilities = ensemble.compute_outputs(inputs).softmax(-1).numpy()
    return SimplexExamples(
        row_indices.numpy(), member_probabilities, get_thumbnails(data.input_kind, inputs)
    )


def select_hard_examples(
    split: Split,
    ensemble_predictions: SplitPredictions,
    student_predictions: SplitPredictions | None,
    has_labels: bool,
) -> dict[str, ExampleGroup]:
    """Select the test texts or photos that the report displays.

    Args:
        split: The data.
        ensemble_predictions: The teacher's predictions.
        student_predictions: The saved student's predictions. For None, the result is empty.
        has_labels: Whether the test labels are the user's.

    Returns:
        The rows with the student's highest total uncertainty (`unsure`), those where it is furthest from its teacher
        (`differing`), and those with suspected label errors (`suspect`).
    """
    if student_predictions is None:
        return {}
    student_prediction = student_predictions["test"]
    test = split.labeled_rows["test"]
    example_count = min(MAX_EXAMPLE_COUNT, len(test))
    mean_differences = student_prediction.mean - ensemble_predictions["test"].mean
    teacher_distances = mean_differences.abs().sum(1)
    indices_by_group = {
        "unsure": student_prediction.total.topk(example_count).indices,
        "differing": teacher_distances.topk(example_count).indices,
    }
    if has_labels:
        suspect_indices = find_suspect_labels(split.data.task, student_prediction, test.labels)
        if len(suspect_indices) > 0:
            indices_by_group["suspect"] = suspect_indices[:MAX_EXAMPLE_COUNT]

    groups = {}
    for group_name, row_indices in indices_by_group.items():
        group = build_example_group(
            split.data.input_kind, test.inputs[row_indices], row_indices.numpy()
        )
        if group is not None:
            groups[group_name] = group
    return groups


def compute_column_importance(model: InferenceModel, test: Labelled) -> ColumnImportance | None:
    """Return the permutation importance (Breiman, 2001) of each column: the increase of `model`'s NLL on `test`.

    Return None if the inputs have no columns, only one, or more than `MAX_PERMUTED_COLUMN_COUNT`.
    """
    layout = build_feature_layout(model.input_kind)
    feature_to_column = layout.feature_to_column
    column_count = len(layout.column_names)
    if feature_to_column is None or not 1 < column_count <= MAX_PERMUTED_COLUMN_COUNT:
        return None

    stride = math.ceil(len(test) / MAX_PERMUTED_ROW_COUNT)
    sample = test[::stride]
    features = sample.inputs[:]
    permutation = torch.randperm(len(features), generator=create_generator(0, "importance"))
    permuted_features = features[permutation]

    def compute_mean_nll(inputs: Tensor) -> float:
        row_nlls = model.task.compute_nll(model.predict(inputs), sample.labels)
        return float(compute_weighted_mean(row_nlls, sample.weights))

    permuted_nlls = []
    for column_index in range(column_count):
        inputs = torch.where(feature_to_column == column_index, permuted_features, features)
        permuted_nlls.append(compute_mean_nll(inputs))
    nll_increases = np.array(permuted_nlls) - compute_mean_nll(features)
    return ColumnImportance(np.array(layout.column_names), nll_increases)
