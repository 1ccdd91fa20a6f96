"""The loader function of `data=datamodule`, which reads a user's LightningDataModule once into memory."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from end2_lightning import registry
from end2_lightning.config import DataModuleConfig
from end2_lightning.data.arrays import TensorKind
from end2_lightning.data.dataset import Dataset, Labelled
from end2_lightning.data.reader import create_reader
from end2_lightning.data.streams import BatchStream
from end2_lightning.data.user_datasets import UserDatasets
from end2_lightning.tasks.base import Task, get_task_class
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.utils import limits
from end2_lightning.utils.errors import UserError


def load_datamodule(config: DataModuleConfig, data_directory: Path) -> Dataset:
    """Return the training, validation and test rows of `config.module`, after its batch hooks.

    Its shuffling and augmentation are seeded by `config.seed`, so that repeating a command hits the cache.
    `data_directory` is unused.
    """
    if not config.module:
        raise UserError(
            "data=datamodule needs your LightningDataModule. Add data.module=package.Class.",
            code="missing_setting",
        )
    spec = config.module if isinstance(config.module, Mapping) else {registry.TARGET: config.module}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        splits = _read_splits(spec, config.unpack)
    if "train" not in splits or len(splits) < 2:
        raise UserError(
            f"{spec[registry.TARGET]} needs a train_dataloader, and a test_dataloader or a val_dataloader.",
            code="missing_data",
        )
    if "test" not in splits:
        # Test rows cannot come from the training rows, all of which the user's members may have seen.
        held_out = splits["val"]
        validation_indices, test_indices = held_out.splitter.split_halves()
        splits["val"] = held_out[validation_indices]
        splits["test"] = held_out[test_indices]

    all_labels = torch.cat([split.labels for split in splits.values()])
    task = _infer_task(config.task, all_labels)
    for split_name, split in splits.items():
        splits[split_name] = Labelled(split.inputs, task.validate_labels(split.labels))

    train = splits["train"][: config.train_size]
    validation = splits.get("val", train[:0])
    reader = create_reader("reader/tensors", tuple(train.inputs.shape[1:]))
    return Dataset(task.classes, train, validation, splits["test"], kind=TensorKind(reader))


def _read_splits(spec: Mapping[str, Any], unpack: list[Any] | str | None) -> dict[str, Labelled]:
    """Instantiate the DataModule that `spec` describes, and read each of its loaders."""
    datamodule = registry.instantiate_spec(spec, "data.module")
    if not isinstance(datamodule, pl.LightningDataModule):
        raise UserError(
            f"data.module={spec[registry.TARGET]} is not a LightningDataModule of pytorch_lightning. Name one.",
            code="invalid_plugin",
        )
    datasets = UserDatasets(datamodule, unpack=_resolve_unpack_function(unpack))
    datasets.prepare_data(trainer=None)
    datasets.open_stage("fit", trainer=None)
    datasets.open_stage("test", trainer=None)
    splits = {}
    for split_name, split in datasets.splits.items():
        if isinstance(split, BatchStream):
            splits[split_name] = _read_stream(split)
    return splits


def _resolve_unpack_function(unpack: list[Any] | str | None) -> Callable[[Any], Any] | None:
    """Resolve `data.unpack`: the keys or indices of the input and the label in a batch, or a function's import path."""
    if isinstance(unpack, list):
        return itemgetter(*unpack)
    if not unpack:
        return None
    return registry.import_target(unpack, "data.unpack")


def _read_stream(stream: BatchStream) -> Labelled:
    """Concatenate all batches of `stream`, or raise `UserError` if they are invalid or exceed the memory."""
    input_batches = []
    label_batches = []
    required_bytes = 0
    for inputs, labels in stream.iterate_chunks():
        is_float_tensor = isinstance(inputs, Tensor) and inputs.is_floating_point()
        if (
            not is_float_tensor
            or inputs.shape[1:] != stream.shape
            or labels is None
            or labels.ndim > 1
        ):
            raise UserError(
                f"data=datamodule needs floating-point inputs of one shape, each with one label, and {stream.name} has "
                "others. Check data.unpack, or use TransferDataModule in your own script.",
                code="invalid_batch",
            )
        required_bytes += 2 * inputs.nbytes  # concatenation makes a second copy
        limits.check_memory(
            required_bytes, f"Reading {stream.name}", "Use TransferDataModule instead."
        )
        input_batches.append(inputs.float())
        label_batches.append(labels.double())
    return Labelled(torch.cat(input_batches), torch.cat(label_batches))


def _infer_task(task_name: str, labels: Tensor) -> Task:
    """Return the task called `task_name`. Its classes, if it has any, are the indices up to the largest of `labels`."""
    task = get_task_class(task_name)()
    if not isinstance(task, ClassificationTask):
        return task
    class_count = int(labels.max()) + 1
    limits.check_limit("classes", class_count, "The data")
    class_count = max(2, class_count)
    return ClassificationTask(list(range(class_count)))
