"""The typed content of a run's predictions.npz and maps.npz, from which verdicts and figures are computed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path

import numpy as np
import torch

from end2_lightning.artifacts.migrations.results import migrate_prediction_arrays
from end2_lightning.artifacts.run_directory import MAPS_FILE, PREDICTIONS_FILE
from end2_lightning.data.numpy_files import read_arrays
from end2_lightning.losses.prediction import Prediction
from end2_lightning.utils.file_io import create_corrupt_run_error, write_arrays

# These are components of the stored array names. `rival` is the single-model baseline, and `svm` the character SVM.
MODEL_NAMES = ("ensemble", "member", "rival", "svm", "student", "control")
SPLIT_NAMES = ("test", "val", "val_ood", "ood")
EXAMPLE_GROUP_NAMES = ("unsure", "differing", "suspect")
IMPORTANCE_DECIMALS = 3
MAP_NAMES = ("total", "data", "knowledge", "mean")


@dataclass(frozen=True)
class SimplexExamples:
    """Four inputs of a task with three classes, chosen by the ensemble's uncertainty.

    Attributes:
        row_indices: Their indices [4] among the test rows, followed by the OOD rows.
        member_probabilities: The members' probabilities [4, M, 3].
        images: The inputs [4, H, W, C], if they are images.
    """

    row_indices: np.ndarray
    member_probabilities: np.ndarray
    images: np.ndarray | None = None


@dataclass(frozen=True)
class ExampleGroup:
    """Test rows that a report shows: their `row_indices` [n], and either `texts` [n] or `photos` [n, H, W, 3]."""

    row_indices: np.ndarray
    texts: np.ndarray | None = None
    photos: np.ndarray | None = None


@dataclass(frozen=True)
class ColumnImportance:
    """The increase [C] of the held-out NLL when each of the columns `names` [C] is shuffled."""

    names: np.ndarray
    nll_increases: np.ndarray

    def compute_fractions(self) -> dict[str, float]:
        """Return each column's fraction of the total increase, by name. A decrease counts as 0."""
        increases = np.nan_to_num(self.nll_increases).clip(min=0)
        if increases.any():
            increases = increases / increases.sum()
        fractions = increases.round(IMPORTANCE_DECIMALS)
        return dict(zip(self.names.tolist(), fractions.tolist(), strict=True))


@dataclass(frozen=True)
class RunPredictions:
    """The content of predictions.npz, for the N test rows and the other held-out rows of a run's first split.

    Attributes:
        by_model: Each prediction, by one of `MODEL_NAMES` and then by one of `SPLIT_NAMES`.
        classes: The names of the classes, labels or targets.
        test_labels: The test labels, [N] or [N, L].
        validation_labels: The validation labels, of which there may be none.
        test_block_ids: The block [N] of each test row, if rows depend on each other.
        test_period_ids: The time period [N] of each test row, if the test rows are later ones.
        test_weights: The weights [N] of the test rows, if they differ.
        test_row_numbers: The number [N] of each test row in the user's file.
        simplex_examples: The inputs of the simplex figure.
        example_groups: The texts or photos that the report shows, by one of `EXAMPLE_GROUP_NAMES`.
        column_importance: The permutation importance of a table's columns.
        train_row_hashes: A hash of each row that trained or calibrated the saved model.
    """

    by_model: Mapping[str, Mapping[str, Prediction]]
    classes: list[str]
    test_labels: np.ndarray
    validation_labels: np.ndarray
    test_block_ids: np.ndarray | None = None
    test_period_ids: np.ndarray | None = None
    test_weights: np.ndarray | None = None
    test_row_numbers: np.ndarray | None = None
    simplex_examples: SimplexExamples | None = None
    example_groups: Mapping[str, ExampleGroup] = field(default_factory=dict)
    column_importance: ColumnImportance | None = None
    train_row_hashes: np.ndarray | None = None

    def get_prediction(self, model_name: str, split_name: str = "test") -> Prediction | None:
        """Return the prediction of `model_name` for `split_name`, or None if the run lacks either."""
        return self.by_model.get(model_name, {}).get(split_name)

    def get_uncertainties(self, model_name: str, split_name: str = "test") -> dict[str, np.ndarray]:
        """Return those of the total, data and knowledge uncertainty that `model_name` has for `split_name`."""
        prediction = self.get_prediction(model_name, split_name)
        if prediction is None:
            return {}
        return {name: tensor.numpy() for name, tensor in prediction.get_uncertainties().items()}


@dataclass(frozen=True)
class ModelMaps:
    """One model's arrays in maps.npz: its outputs on a grid of P points along each of D input axes.

    Attributes:
        values: Those of `MAP_NAMES` that the model has, each [P] or [P, P].
        limits: The lowest and the highest value [D, 2] on each axis.
        grid_points: The grid [P] along the first axis.
        train_inputs: Some training inputs [n, D].
        train_labels: Their labels [n].
        auxiliary_inputs: Some auxiliary inputs [m, D].
        class_count: The number of classes, or 0 for regression.
    """

    values: Mapping[str, np.ndarray]
    limits: np.ndarray
    grid_points: np.ndarray
    train_inputs: np.ndarray
    train_labels: np.ndarray
    auxiliary_inputs: np.ndarray
    class_count: int


def write_predictions(run_directory: Path, predictions: RunPredictions) -> None:
    """Write `predictions` as predictions.npz into `run_directory`. A field that is None has no array."""
    arrays: dict[str, np.ndarray | None] = {}
    for model_name, by_split in predictions.by_model.items():
        for split_name, prediction in by_split.items():
            for field_name, tensor in prediction.get_tensors().items():
                arrays[f"{model_name}_{split_name}_{field_name}"] = tensor.numpy()
    arrays["test_labels"] = predictions.test_labels
    arrays["val_labels"] = predictions.validation_labels
    arrays["test_blocks"] = predictions.test_block_ids
    arrays["test_periods"] = predictions.test_period_ids
    arrays["test_weights"] = predictions.test_weights
    arrays["test_row_numbers"] = predictions.test_row_numbers
    if predictions.simplex_examples is not None:
        arrays["example_rows"] = predictions.simplex_examples.row_indices
        arrays["example_members"] = predictions.simplex_examples.member_probabilities
        arrays["example_images"] = predictions.simplex_examples.images
    for group_name, group in predictions.example_groups.items():
        arrays[f"{group_name}_rows"] = group.row_indices
        arrays[f"{group_name}_texts"] = group.texts
        arrays[f"{group_name}_photos"] = group.photos
    if predictions.column_importance is not None:
        arrays["column_names"] = predictions.column_importance.names
        arrays["column_importance"] = predictions.column_importance.nll_increases
    arrays["train_row_hashes"] = predictions.train_row_hashes
    arrays["classes"] = np.array(predictions.classes, str)
    present_arrays = {name: array for name, array in arrays.items() if array is not None}
    write_arrays(run_directory / PREDICTIONS_FILE, present_arrays)


def read_predictions(run_directory: Path) -> RunPredictions:
    """Read the predictions.npz in `run_directory`, which may be from any release.

    Raises:
        UserError: If the file is unreadable, or lacks a required array.
    """
    path = run_directory / PREDICTIONS_FILE
    arrays = migrate_prediction_arrays(read_arrays(path))
    try:
        return RunPredictions(
            by_model={
                model_name: _parse_model_predictions(arrays, model_name)
                for model_name in MODEL_NAMES
            },
            classes=arrays["classes"].tolist(),
            test_labels=arrays["test_labels"],
            validation_labels=arrays["val_labels"],
            test_block_ids=arrays.get("test_blocks"),
            test_period_ids=arrays.get("test_periods"),
            test_weights=arrays.get("test_weights"),
            test_row_numbers=arrays.get("test_row_numbers"),
            simplex_examples=_parse_simplex_examples(arrays),
            example_groups=_parse_example_groups(arrays),
            column_importance=_parse_column_importance(arrays),
            train_row_hashes=arrays.get("train_row_hashes"),
        )
    except KeyError as error:
        raise create_corrupt_run_error(path, ValueError(f"it has no array {error}")) from error


def read_model_maps(run_directory: Path, model_name: str, class_count: int) -> ModelMaps | None:
    """Read one model's uncertainty maps, or return None if the run has no maps.npz.

    Args:
        run_directory: The run's output directory.
        model_name: "ensemble" or "student".
        class_count: The number of classes, or 0 for regression.
    """
    path = run_directory / MAPS_FILE
    if not path.exists():
        return None
    arrays = read_arrays(path)
    values = {}
    for map_name in MAP_NAMES:
        array_name = f"{model_name}_{map_name}"
        if array_name in arrays:
            values[map_name] = arrays[array_name]
    try:
        return ModelMaps(
            values=values,
            limits=arrays["limits"],
            grid_points=arrays["axis"],
            train_inputs=arrays["train_inputs"],
            train_labels=arrays["train_labels"],
            auxiliary_inputs=arrays["auxiliary"],
            class_count=class_count,
        )
    except KeyError as error:
        raise create_corrupt_run_error(path, ValueError(f"it has no array {error}")) from error


def _parse_model_predictions(
    arrays: Mapping[str, np.ndarray], model_name: str
) -> dict[str, Prediction]:
    predictions = {}
    for split_name in SPLIT_NAMES:
        tensors = {}
        for prediction_field in fields(Prediction):
            array_name = f"{model_name}_{split_name}_{prediction_field.name}"
            if array_name in arrays:
                tensors[prediction_field.name] = torch.from_numpy(arrays[array_name])
        if tensors:
            predictions[split_name] = Prediction(**tensors)
    return predictions


def _parse_simplex_examples(arrays: Mapping[str, np.ndarray]) -> SimplexExamples | None:
    if "example_rows" not in arrays:
        return None
    return SimplexExamples(
        arrays["example_rows"], arrays["example_members"], arrays.get("example_images")
    )


def _parse_example_groups(arrays: Mapping[str, np.ndarray]) -> dict[str, ExampleGroup]:
    groups = {}
    for name in EXAMPLE_GROUP_NAMES:
        if f"{name}_rows" in arrays:
            groups[name] = ExampleGroup(
                row_indices=arrays[f"{name}_rows"],
                texts=arrays.get(f"{name}_texts"),
                photos=arrays.get(f"{name}_photos"),
            )
    return groups


def _parse_column_importance(arrays: Mapping[str, np.ndarray]) -> ColumnImportance | None:
    if "column_importance" not in arrays:
        return None
    return ColumnImportance(arrays["column_names"], arrays["column_importance"])
