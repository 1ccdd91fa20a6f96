"""Replace the test rows of a loaded dataset with those of a file, to evaluate a sweep on new rows."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from end2_lightning.config import TableDataConfig
from end2_lightning.data.dataset import Dataset, Labelled
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.sources import take_rows
from end2_lightning.ingestion.input_hashes import hash_new_rows, hash_training_rows
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.ingestion.labeled_files import read_raw_dataset
from end2_lightning.ingestion.modalities import create_ingestor, read_inputs
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.ingestion.row_weights import read_sample_weights
from end2_lightning.ingestion.split_verification import (
    USER_HOLDOUT_DESCRIPTION,
    constrain_holdout_rows,
    mark_repeated_hashes,
    mark_training_duplicates,
)
from end2_lightning.tabular.array_reader import apply_reading_options
from end2_lightning.tasks.base import Task, get_task_class
from end2_lightning.tasks.label_format import apply_label_format
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.sample_weights import get_weights_or_ones


@dataclass(frozen=True)
class HoldoutFile:
    """A file of new labeled rows.

    Attributes:
        path: The file.
        ood_path: A file of OOD rows, or None to keep the dataset's OOD rows.
        target: The label column, or None for `data.target`.
        reading_options: Parse options, such as `encoding`, that override those of the training file.
    """

    path: Path
    ood_path: Path | None = None
    target: str | list[str] | None = None
    reading_options: dict[str, Any] = field(default_factory=dict)


def replace_test_rows(
    dataset: Dataset, data_config: TableDataConfig, holdout: HoldoutFile
) -> Dataset:
    """Return a copy of `dataset` whose test rows are those of `holdout`.

    Duplicates of training rows are dropped, and so are rows whose `data.weight` is 0.

    Args:
        dataset: One split of the training data.
        data_config: The configuration that `dataset` was loaded with.
        holdout: The new rows.

    Raises:
        UserError: If no row remains.
    """
    task_class = get_task_class(data_config.task)
    task = apply_label_format(task_class(dataset.classes), **dataset.label_format)

    input_kind = dataset.kind
    if holdout.reading_options:
        reader = apply_reading_options(input_kind.reader, holdout.reading_options)
        input_kind = replace(input_kind, reader=reader)

    target = holdout.target if holdout.target else data_config.target
    raw_dataset = read_raw_dataset(input_kind.reader, holdout.path, task, target)
    test_set = _encode_labeled_rows(raw_dataset, input_kind, task, data_config.weight)

    # `_encode_labeled_rows` has already reported on these rows.
    with diagnostics.suppress_findings():
        chunks = input_kind.reader.iterate_chunks(
            raw_dataset.inputs, raw_dataset.inputs_source_name
        )
        chunk_hashes = [hash_new_rows(dataset.kind, chunk.inputs) for chunk in chunks]
        duplicate_index = create_ingestor(input_kind).find_duplicates(raw_dataset, data_config)
    row_hashes = np.concatenate(chunk_hashes)[raw_dataset.labeled_indices]

    unseen_indices = _select_unseen_rows(test_set, row_hashes, dataset, holdout.path)
    test_set = constrain_holdout_rows(
        test_set[unseen_indices], duplicate_index, dataset.train.constraints
    )
    dataset = replace(
        dataset,
        test=test_set,
        row_numbers=torch.from_numpy(raw_dataset.get_row_numbers()),
        random_split=None,
        file_row_counts=dataset.file_row_counts | {"test": raw_dataset.row_count},
    )

    if dataset.is_user_data:
        dataset = replace(dataset, holdout_description=USER_HOLDOUT_DESCRIPTION)
    if holdout.ood_path:
        ood_inputs = read_inputs(input_kind, holdout.ood_path)
        dataset = dataset.with_ood_sets({holdout.ood_path.name: ood_inputs})
    return dataset


def _encode_labeled_rows(
    raw_dataset: RawDataset,
    input_kind: InputKind,
    task: Task,
    weight_column: str | None,
) -> Labelled:
    """Return the inputs, labels and weights of the labeled rows of `raw_dataset`."""
    row_indices = torch.from_numpy(raw_dataset.labeled_indices)
    all_inputs = read_inputs(input_kind, raw_dataset.inputs, raw_dataset.inputs_source_name)
    inputs = take_rows(all_inputs, row_indices)
    label_reader = create_label_reader(task)
    labels = label_reader.to_tensor(raw_dataset.labels, raw_dataset.labels_source_name)
    weights = read_sample_weights(raw_dataset, weight_column)
    return Labelled(inputs, labels, row_indices, weights=weights)


def _select_unseen_rows(
    test_set: Labelled, row_hashes: np.ndarray, dataset: Dataset, path: Path
) -> Tensor:
    """Return the indices into `test_set` of the rows with a positive weight that are not in `dataset.train`."""
    training_hashes = hash_training_rows(dataset.kind, dataset.train)
    is_distinctive = mark_repeated_hashes(dataset.train, training_hashes)
    duplicate_mask = mark_training_duplicates(row_hashes, training_hashes, is_distinctive)
    is_duplicate = torch.from_numpy(duplicate_mask)
    has_weight = get_weights_or_ones(test_set.weights, len(test_set)) > 0
    is_unseen = ~is_duplicate & has_weight
    if not is_unseen.any():
        raise UserError(
            f"Every row of {path} was trained on. Provide rows that are not in the training data.",
            code="no_unseen_rows",
        )

    duplicate_count = int(is_duplicate.sum())
    if duplicate_count > 0:
        diagnostics.emit_warning(
            "overlapping_rows",
            f"{duplicate_count:,} of the {len(test_set):,} rows in {path} are excluded, because they were trained on.",
        )
    return is_unseen.nonzero()[:, 0]
