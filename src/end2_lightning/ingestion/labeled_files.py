"""Read a labeled file with an existing reader, as for `data.test`, `data.validation` and `end2 evaluate`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from end2_lightning.data.numpy_files import read_array_shapes
from end2_lightning.data.reader import DEFAULT_ARRAY_SUFFIXES, Reader
from end2_lightning.ingestion.corruption_files import is_corruption_set
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.pretrained.image_directories import (
    find_train_test_directories,
    split_labeled_path,
)
from end2_lightning.pretrained.image_reader import ImageFiles, ImageReader
from end2_lightning.tabular.array_reader import ArrayReader
from end2_lightning.tabular.file_types import is_image_path
from end2_lightning.tabular.table import Table, Target, to_name_list
from end2_lightning.tasks.base import Task
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError


def contains_labels(
    reader: ArrayReader, path: Path, table: Table | None, target: Target | None
) -> bool:
    """Return whether the file or directory `path` contains labels.

    Args:
        reader: The model's reader.
        path: A file, or a directory of images, which has labels if an image is in a subdirectory.
        table: The cells of `path`, or None if it is not a table.
        target: The label columns of the training file, or None if they are unknown.
    """
    if isinstance(reader, ImageReader) and path.is_dir():
        with diagnostics.suppress_findings():
            image_paths = reader.list_files(path)
            return any(image_path.parent != path for image_path in image_paths)

    if table is None:
        if path.suffix.lower() != ".npz" or not path.exists():
            return False
        array_names = _read_array_names(path)
        return any(f"y{suffix}" in array_names for suffix in DEFAULT_ARRAY_SUFFIXES)

    if target is None:
        return len(table.cells.columns) > reader.max_unlabeled_column_count

    for column in to_name_list(target):
        if not table.has_column(column):
            continue
        is_empty = table.get_texts(column) == ""
        if not is_empty.all():
            return True
    return False


def read_raw_dataset(
    reader: Reader,
    path: Path,
    task: Task,
    target: Target | None,
    is_categorical: bool = False,
) -> RawDataset:
    """Read the labeled rows in `path`.

    Args:
        reader: The reader of the training file.
        path: A table, an .npz file, or a directory with a subdirectory of images for each class. If the directory has
            a subdirectory for each split, the test split is read.
        task: The task that the labels are for.
        target: The label columns of a table, or None for those of the training file.
        is_categorical: Whether `data.categorical` lists the label column.

    Raises:
        UserError: If `path` does not exist or has no labels.
    """
    assert isinstance(reader, ArrayReader)
    if is_corruption_set(path):
        raise UserError(
            f"{path} is a corruption benchmark, which is scored for one saved model at a time. Run end2 evaluate with "
            "the directory of a run, or of one job of a sweep.",
            code="unsupported_setting",
        )
    if isinstance(reader, ImageReader) and path.is_dir():
        training_directories, test_directories = find_train_test_directories(path)
        if test_directories:
            return read_image_dataset(reader, test_directories, task)
        return read_image_dataset(reader, training_directories, task)

    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.", code="file_not_found")

    extension = path.suffix.lower()
    if extension == ".npz":
        # Only the suffix of the inputs is accepted, so that y_train is never paired with x.
        input_suffix = _find_input_suffix(path)
        return RawDataset.from_npz(path, create_label_reader(task), [input_suffix])
    if extension == ".npy" or is_image_path(path):
        raise UserError(
            f"{path} contains no labels. Provide a table, an .npz file with x and y, or a directory with a "
            "subdirectory for each class.",
            code="missing_labels",
        )

    if not target:
        target = reader.training_target
    if not target:
        raise UserError(
            f"The model does not record which column of {path} contains the labels. Add target=COLUMN.",
            code="missing_setting",
        )
    table, inputs = reader.read_labeled_table(path, target)
    raw_dataset = RawDataset.from_table(table, target, create_label_reader(task), is_categorical)
    return replace(raw_dataset, inputs=inputs)


def read_image_dataset(reader: ImageReader, directories: Sequence[Path], task: Task) -> RawDataset:
    """List image files with their labels, without decoding them.

    Args:
        reader: The reader that recognizes image files.
        directories: The directories to list. Each has a subdirectory for each class.
        task: The task that the labels are for.

    Raises:
        UserError: If an image is directly in one of `directories`.
    """
    relative_paths = {}
    for directory in directories:
        for path in reader.list_files(directory):
            relative_paths[path] = split_labeled_path(path, directory)
    class_names = [components[0] for components in relative_paths.values()]

    files = ImageFiles(relative_paths)
    files.relative_paths = list(relative_paths.values())
    source_name = " and ".join(map(str, directories))
    label_reader = create_label_reader(task)
    labels = label_reader.read_directory_names(pd.Series(class_names, dtype=object), source_name)
    return RawDataset.from_labeled_inputs(files, labels, source_name, source_name)


def _find_input_suffix(path: Path) -> str:
    """Return the first default suffix for which the .npz file `path` has an array `x<suffix>`, or the empty one."""
    array_names = _read_array_names(path)
    for suffix in DEFAULT_ARRAY_SUFFIXES:
        if f"x{suffix}" in array_names:
            return suffix
    return ""


def _read_array_names(path: Path) -> set[str]:
    """Return the lowercase names of the arrays in the .npz file `path`."""
    return {name.lower() for name in read_array_shapes(path)}
