"""Record hashes of a run's training rows, and recognize those rows in `end2 evaluate`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from end2_lightning.artifacts.bundle import Bundle, BundleMetadata
from end2_lightning.artifacts.drift_reference import DriftReference
from end2_lightning.artifacts.predictions import read_predictions
from end2_lightning.artifacts.run_directory import RunDirectory
from end2_lightning.data.dataset import Labelled
from end2_lightning.data.numpy_files import read_array_shapes
from end2_lightning.data.preparation import PreparedData
from end2_lightning.deployment.overlap import (
    has_training_rows,
    hash_examples,
    matches_row_digests,
    summarize_rows,
)
from end2_lightning.ingestion.input_hashes import hash_training_rows


def hash_seen_rows(data: PreparedData) -> np.ndarray:
    """Return a hash [N] of each distinct row of `data`'s training file that trained or calibrated the saved model."""
    splits = [data.dataset.train]
    has_validation_file = bool(getattr(data.config, "validation", None))
    if not has_validation_file:
        splits.append(data.dataset.validation)
    return _hash_splits(data, splits)


def add_row_digests(bundle: Bundle, data: PreparedData, seen_hashes: np.ndarray | None) -> Bundle:
    """Return `bundle` with digests of all rows of the training file in its drift reference.

    Args:
        bundle: The saved model. It is returned unchanged if it has no drift reference.
        data: Supplies the test rows, if they were taken from the training file.
        seen_hashes: The result [N] of `hash_seen_rows`, or None for a benchmark.
    """
    if bundle.metadata.drift_reference is None or seen_hashes is None:
        return bundle
    has_test_file = "test" in data.dataset.file_row_counts
    test_splits = [] if has_test_file else [data.dataset.test]
    file_hashes = np.concatenate([seen_hashes, _hash_splits(data, test_splits)])
    reference = DriftReference.from_json(bundle.metadata.drift_reference)
    reference.row_digests = summarize_rows(file_hashes)
    return bundle.replace_metadata(drift_reference=reference.to_json())


def was_trained_on(
    row_hashes: np.ndarray, input_path: Path, metadata: BundleMetadata, run: RunDirectory | None
) -> bool:
    """Return whether the rows of `input_path` include training rows of a saved model.

    Args:
        row_hashes: The result [n] of `hash_examples` for the labeled rows of `input_path`.
        input_path: The evaluated file.
        metadata: The saved model's metadata.
        run: The model's run, or None for a bare bundle.
    """
    if metadata.drift_reference:
        digests = DriftReference.from_json(metadata.drift_reference).row_digests
        if digests is not None and matches_row_digests(row_hashes, digests):
            return True
    if run is None:
        return False
    training_hashes = read_predictions(run.path).train_row_hashes
    # A run of an earlier release stores only the path of its training file.
    if training_hashes is None:
        return _is_training_path(input_path, run.config.data.path)
    return has_training_rows(row_hashes, training_hashes)


def _hash_splits(data: PreparedData, splits: Sequence[Labelled]) -> np.ndarray:
    """Return a hash of the inputs and the label of each row in `splits`, except duplicates."""
    hash_chunks = [np.empty(0, np.uint64)]
    for split in splits:
        if len(split) == 0:
            continue
        input_hashes = hash_training_rows(data.dataset.kind, split)
        row_hashes = hash_examples(input_hashes, split.labels.numpy())
        # Duplicates would be mistaken for rows that are equal by chance.
        if split.constraints is not None and split.constraints.is_duplicate is not None:
            row_hashes = row_hashes[~split.constraints.is_duplicate.numpy()]
        hash_chunks.append(row_hashes)
    return np.concatenate(hash_chunks)


def _is_training_path(input_path: Path, training_path: str | None) -> bool:
    """Return whether evaluating `input_path` reads the training rows of the file `training_path`."""
    if not training_path or not Path(training_path).exists():
        return False
    if not input_path.samefile(training_path):
        return False
    if input_path.suffix.lower() != ".npz":
        return True
    # If an .npz file has test arrays, those are the ones that are evaluated.
    array_names = [name.lower() for name in read_array_shapes(input_path)]
    return "x_test" not in array_names
