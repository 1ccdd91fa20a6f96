"""Load a public image dataset from `<paths.data>/<name>.npz`, which torchvision downloads if it is missing."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from end2_lightning.config import BenchmarkImageDataConfig
from end2_lightning.data.dataset import AuxiliarySet, Dataset, Labelled
from end2_lightning.data.numpy_files import read_arrays, select_array, validate_inputs
from end2_lightning.data.splitting import MIN_TRAINING_ROWS, Splitter, resolve_row_count
from end2_lightning.utils import console
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.file_io import write_arrays

DOWNLOAD_DIRECTORY_NAME = "downloads"
DOWNLOAD_TIMEOUT_SECONDS = 30
# If a file has no test images, one in this many training images is held out for testing.
IMAGES_PER_TEST_IMAGE = 5
# The error for an oversized validation set suggests holding out one in this many training images.
IMAGES_PER_VALIDATION_IMAGE = 10
TORCHVISION_CLASSES = {
    "mnist": "MNIST",
    "fashionmnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
}


class MissingDatasetError(UserError):
    """A named dataset has no file, and cannot be downloaded."""


def load_named_images(config: BenchmarkImageDataConfig, data_directory: Path) -> Dataset:
    """Load the image dataset that `config` names from `data_directory`.

    With `config.classes`, only those classes are learned, and the test images of the others form the OOD set.
    """
    name = config.source if config.source else config.name
    expected_contents = "uint8 images x_train and x_test, with labels y_train and y_test"
    path, arrays = load_first_available([name], data_directory, expected_contents)

    train = _read_labeled_split(arrays, "train", path, expected_shape=None)
    image_shape = train.inputs.shape[1:]
    file_row_counts = {"train": len(train)}
    if any(array_name.lower().endswith("_test") for array_name in arrays):
        test = _read_labeled_split(arrays, "test", path, image_shape)
        file_row_counts["test"] = len(test)
    else:
        test_count = len(train) // IMAGES_PER_TEST_IMAGE
        train, test = train.split_randomly(test_count, config.seed, "held-out test")
        console.print_message(
            f"{path.name} has no test images, so {len(test):,} of its training images are held out."
        )
    class_count = 1 + int(max(train.labels.max(), test.labels.max()))
    classes = _read_class_names(arrays, class_count, path)

    if config.classes:
        _check_class_subset(config.classes, len(classes))
        is_selected = torch.isin(test.labels, torch.tensor(config.classes))
        ood_sets = {"other classes": test.inputs[~is_selected]}
        train = _select_classes(train, config.classes)
        test = _select_classes(test, config.classes)
        classes = [classes[index] for index in config.classes]
    else:
        ood_sets = _load_ood_sets(config.ood_sets, data_directory, image_shape)

    train, validation = _split_validation(train, config, path)
    for ood_name, images in ood_sets.items():
        ood_sets[ood_name] = images[_sample_test_indices(len(images), config)]
    load_auxiliary = None
    if config.auxiliary_set:
        load_auxiliary = partial(_load_auxiliary_set, config, data_directory, image_shape)
    return Dataset(
        classes=classes,
        train=train[: config.train_size],
        validation=validation,
        test=test[_sample_test_indices(len(test), config)],
        ood=ood_sets if ood_sets else None,
        load_auxiliary=load_auxiliary,
        file_row_counts=file_row_counts,
    )


def get_dataset_path(name: str, data_directory: Path) -> Path:
    """Return the path of the dataset `name` in `data_directory`."""
    return data_directory / f"{name}.npz"


def load_first_available(
    names: Sequence[str], data_directory: Path, expected_contents: str
) -> tuple[Path, dict[str, np.ndarray]]:
    """Return the path and the arrays of the first dataset that has a file, or else of the first that downloads.

    Args:
        names: The candidate datasets, in order of preference.
        data_directory: The value of `paths.data`.
        expected_contents: Describes the arrays that the file must hold, for the error message.

    Raises:
        MissingDatasetError: If no dataset is available.
    """
    paths = [get_dataset_path(name, data_directory) for name in names]
    for path in paths:
        if path.exists():
            return path, read_arrays(path)

    download_directory = data_directory / DOWNLOAD_DIRECTORY_NAME
    for name, path in zip(names, paths, strict=True):
        if name not in TORCHVISION_CLASSES:
            continue
        download_directory.mkdir(parents=True, exist_ok=True)
        # The workers of a sweep may request the same dataset concurrently.
        with FileLock(download_directory / f"{name}.lock"):
            if path.exists():
                return path, read_arrays(path)
            arrays = _download_dataset(name, data_directory)
            if arrays is not None:
                write_arrays(path, arrays)
                return path, arrays

    file_names = " or ".join(path.name for path in paths)
    raise MissingDatasetError(
        f"{file_names} is not in {data_directory.resolve()} and could not be downloaded. "
        f"Put it there, or set paths.data to its directory; it holds {expected_contents}.",
        code="dataset_not_found",
    )


def _download_dataset(name: str, data_directory: Path) -> dict[str, np.ndarray] | None:
    """Download the dataset `name` through torchvision and return its arrays, or None if that fails."""
    from torchvision import datasets  # slow to import, and seldom needed

    console.print_message(f"Downloading {name} into {data_directory}")
    dataset_class = getattr(datasets, TORCHVISION_CLASSES[name])
    root = data_directory / DOWNLOAD_DIRECTORY_NAME
    previous_timeout = socket.getdefaulttimeout()
    # torchvision sets no timeout, so a firewall that drops packets would hang it.
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)
    try:
        if name == "svhn":
            test = dataset_class(root, split="test", download=True)
            return {"x_test": test.data.transpose(0, 2, 3, 1)}
        train = dataset_class(root, train=True, download=True)
        test = dataset_class(root, train=False, download=True)
    except (OSError, RuntimeError, HTTPException):
        return None
    finally:
        socket.setdefaulttimeout(previous_timeout)

    arrays = {
        "x_train": np.asarray(train.data),
        "x_test": np.asarray(test.data),
        "y_train": np.asarray(train.targets),
        "y_test": np.asarray(test.targets),
    }
    if name != "mnist":  # MNIST's class names read "0 - zero", so its indices are clearer
        arrays["classes"] = np.array(train.classes)
    return arrays


def _read_labeled_split(
    arrays: Mapping[str, np.ndarray],
    split_name: str,
    path: Path,
    expected_shape: Sequence[int] | None,
) -> Labelled:
    """Return the validated arrays `x_<split_name>` and `y_<split_name>`."""
    images = _read_images(arrays, f"x_{split_name}", path, expected_shape)
    label_array = select_array(arrays, [f"y_{split_name}"], path)
    labels = label_array.reshape(-1)
    if len(labels) != len(images) or not _are_class_indices(labels):
        raise UserError(
            f"y_{split_name} in {path} holds {label_array.dtype} of shape {label_array.shape}; expected one class "
            f"index, from 0, for each of the {len(images)} inputs.",
            code="invalid_label",
        )
    return Labelled(images, torch.from_numpy(labels.astype(np.int64)), torch.arange(len(images)))


def _are_class_indices(labels: np.ndarray) -> bool:
    if labels.dtype.kind not in "uif":
        return False
    is_valid = (labels >= 0) & (labels % 1 == 0)
    return bool(is_valid.all())


def _read_images(
    arrays: Mapping[str, np.ndarray],
    array_name: str,
    path: Path,
    expected_shape: Sequence[int] | None,
) -> Tensor:
    """Return the array `array_name` as validated uint8 images [N, H, W, C]."""
    source_name = f"{array_name} in {path}"
    array = select_array(arrays, [array_name], path)
    images = torch.from_numpy(validate_inputs(array, source_name, expected_shape))
    # Datasets are compared with each other, so one that was saved in [0, 1] would look nearly black.
    if images.dtype != torch.uint8 and not torch.equal(images, images.round().clamp(0, 255)):
        raise UserError(
            f"{source_name} does not hold integers from 0 to 255. Save the images as uint8.",
            code="invalid_pixel_range",
        )
    return images.to(torch.uint8)


def _read_class_names(arrays: Mapping[str, np.ndarray], class_count: int, path: Path) -> list[Any]:
    """Return the array `classes` as a list, or the class indices if the file has none."""
    if "classes" not in arrays:
        return list(range(class_count))
    names = arrays["classes"].reshape(-1)
    if len(set(names)) < max(class_count, len(names)):
        raise UserError(
            f"classes in {path} must hold a distinct name for each label from 0 to {class_count - 1}.",
            code="invalid_class_names",
        )
    if names.dtype.kind == "S":
        names = names.astype(str)
    return names.tolist()


def _check_class_subset(class_indices: list[int], class_count: int) -> None:
    unique_indices = set(class_indices)
    has_duplicates = len(unique_indices) != len(class_indices)
    is_proper_subset = unique_indices < set(range(class_count))
    if has_duplicates or len(unique_indices) < 2 or not is_proper_subset:
        raise UserError(
            f"data.classes={class_indices} must list at least 2, but not all, of the classes 0 to {class_count - 1}, "
            "each once.",
            code="invalid_value",
        )


def _select_classes(split: Labelled, class_indices: list[int]) -> Labelled:
    """Return the rows of `split` whose label is in `class_indices`, relabeled by its position in that list."""
    is_match = split.labels.unsqueeze(1) == torch.tensor(class_indices)
    row_indices, labels = is_match.nonzero(as_tuple=True)
    return replace(split[row_indices], labels=labels)


def _split_validation(
    train: Labelled, config: BenchmarkImageDataConfig, path: Path
) -> tuple[Labelled, Labelled]:
    """Return the remaining rows of `train`, and `config.validation_size` validation rows."""
    size = config.validation_size if config.validation_size else 0
    if resolve_row_count(size, len(train)) > len(train) - MIN_TRAINING_ROWS:
        suggested_size = max(1, len(train) // IMAGES_PER_VALIDATION_IMAGE)
        raise UserError(
            f"data.validation_size={config.validation_size} leaves too few of the {len(train)} training images "
            f"in {path}. Try data.validation_size={suggested_size}.",
            code="too_few_rows",
        )
    return train.split_randomly(size, config.seed, "validation")


def _sample_test_indices(row_count: int, config: BenchmarkImageDataConfig) -> Tensor:
    """Return the sorted indices of `config.test_size` random rows, or of all `row_count` if that is not set."""
    size = config.test_size if config.test_size else row_count
    _, indices = Splitter(row_count).split_randomly(size, config.seed, "test")
    return indices.sort().values


def _load_unlabeled_images(
    names: Sequence[str], data_directory: Path, array_name: str, image_shape: Sequence[int]
) -> tuple[str, Tensor]:
    """Return the name and the images [N, H, W, C] of the first of the datasets `names` that is available."""
    expected_contents = f"uint8 images {array_name}, each {image_shape[0]}×{image_shape[1]}"
    path, arrays = load_first_available(names, data_directory, expected_contents)
    return path.stem, _read_images(arrays, array_name, path, image_shape)


def _load_ood_sets(
    entries: Sequence[str], data_directory: Path, image_shape: Sequence[int]
) -> dict[str, Tensor]:
    """Return the test images by dataset name for the `entries` of `data.ood_sets`. `a|b` lists alternatives."""
    ood_sets = {}
    for entry in entries:
        name, images = _load_unlabeled_images(
            entry.split("|"), data_directory, "x_test", image_shape
        )
        ood_sets[name] = images
    return ood_sets


def _load_auxiliary_set(
    config: BenchmarkImageDataConfig, data_directory: Path, image_shape: Sequence[int]
) -> AuxiliarySet:
    name, images = _load_unlabeled_images(
        [str(config.auxiliary_set)], data_directory, "x_train", image_shape
    )
    return AuxiliarySet.from_inputs(name, images, config.seed)
