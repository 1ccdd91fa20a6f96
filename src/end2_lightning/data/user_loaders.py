"""The loaders for a user's Trainer, whose batches get the teacher's outputs after every batch hook."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import move_data_to_device
from pytorch_lightning.utilities.model_helpers import is_overridden
from pytorch_lightning.utilities.types import EVAL_DATALOADERS, TRAIN_DATALOADERS
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler

from end2_lightning.data.batch import Batch
from end2_lightning.data.loader_providers import LoaderProvider, build_missing_test_set_error
from end2_lightning.data.streams import BatchStream, BatchUnpacker
from end2_lightning.data.targets import TargetConsumer, TargetSpec, add_targets
from end2_lightning.data.teacher_outputs import (
    MutationTracker,
    TeacherOutputProvider,
    UserSplit,
    are_inputs_equal,
    compute_sample_size,
)
from end2_lightning.data.torch_datasets import MapDatasetAdapter
from end2_lightning.data.user_datasets import UserDatasets
from end2_lightning.data.worker_loading import (
    ErrorForwardingLoader,
    collate_unless_error,
    read_items_or_error,
    seed_global_generators,
)
from end2_lightning.tasks.base import Task
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import (
    Inputs,
    concatenate_batches,
    get_components,
    map_tensors,
)


class LoaderConfig(Protocol):
    """The attributes of a `TransferDataModule` that are read on each use, as Lightning's Tuner changes `batch_size`."""

    trainer: pl.Trainer | None
    teacher: Any
    kind: str
    cache: Path | None
    batch_size: int
    num_workers: int
    seed: int


class UserLoaderProvider(LoaderProvider):
    """Provides the batches of a user's datasets, with auxiliary rows, the teacher's outputs and the targets."""

    def __init__(self, datasets: UserDatasets, config: LoaderConfig) -> None:
        self.datasets = datasets
        self.config = config
        self._output_provider: TeacherOutputProvider | None = None
        self._uses_teacher = True
        self._uses_auxiliary = True
        self._auxiliary_batches: Iterator[tuple[Inputs, Tensor | None]] | None = None

    @property
    def splits(self) -> Mapping[str, UserSplit]:
        return self.datasets.splits

    @property
    def ood_names(self) -> Sequence[str]:
        return self.datasets.ood_names

    # Setup.

    def prepare_data(self) -> None:
        self.datasets.prepare_data(self.config.trainer)

    def open_datasets(self, stage: str) -> None:
        self.datasets.open_stage(stage, self.config.trainer)

    def setup(self, trainer: pl.Trainer, stage: str) -> None:
        """Open the datasets of `stage`, check them against the module of `trainer`, and cache the teacher outputs."""
        self.open_datasets(stage)
        module = cast(TargetConsumer, trainer.lightning_module)
        spec = module.get_target_spec()
        self._uses_teacher = spec.method.uses_teacher
        self._uses_auxiliary = spec.method.uses_auxiliary
        if stage == "fit":
            self._check_training_data(spec, type(module).__name__)

        if self.config.teacher is not None and stage != "predict" and self.splits:
            self._prepare_teacher_outputs(spec.task, stage)

    def _prepare_teacher_outputs(self, task: Task, stage: str) -> None:
        """Create the output provider for `task` if needed, and load the stored outputs that `stage` reads."""
        config = self.config
        provider = self._output_provider
        if provider is None or provider.task.classes != task.classes:
            provider = TeacherOutputProvider(
                config.teacher, self.splits, task, config.kind, config.cache
            )
            self._output_provider = provider
        if stage == "fit" and self._uses_teacher:
            provider.prepare_outputs("train", is_required=True)
            if self._uses_auxiliary:
                provider.prepare_outputs("auxiliary", is_required=True)
        evaluation_split = "test" if stage == "test" else "val"
        provider.prepare_outputs(evaluation_split, is_required=False)

    def _check_training_data(self, spec: TargetSpec, module_name: str) -> None:
        """Raise `UserError` if `spec` needs a teacher, labels or auxiliary inputs that are missing."""
        if "train" not in self.splits:
            raise UserError(
                "There is nothing to train on. Add a train_dataloader to the DataModule.",
                code="missing_data",
            )
        if spec.method.uses_teacher and self.config.teacher is None:
            raise UserError(
                f"{module_name} learns from an ensemble. Pass a teacher to TransferDataModule.",
                code="missing_teacher",
            )
        if spec.uses_labels and not self.splits["train"].has_labels:
            raise UserError(
                f"{module_name} learns from labels, and train has none. Make its items pairs (x, y).",
                code="missing_labels",
            )
        if spec.method.needs_auxiliary and "auxiliary" not in self.splits:
            raise UserError(
                f"{module_name} needs out-of-distribution inputs. Pass an auxiliary set to TransferDataModule.",
                code="missing_auxiliary_data",
            )

    def teardown(self, stage: str) -> None:
        self._auxiliary_batches = None
        if self.datasets.datamodule is not None:
            self.datasets.datamodule.teardown(stage)

    def sample_labels(self, ignore_index: int) -> Tensor:
        """Return training labels [n] other than `ignore_index`, or the teacher's mean predictions if there are none."""
        train = self.splits["train"]
        if train.has_labels or self._output_provider is None:
            _, item_labels = train.read_sample(compute_sample_size(train))
            labels = _stack_labels(item_labels, train.name).flatten()
        else:
            member_means = self._output_provider.sample_outputs()[..., 0]
            labels = member_means.double().mean(1)
        may_have_positions = len(train.shape) > 1
        if may_have_positions:
            labels = labels[labels != ignore_index]
        return labels

    # Loaders.

    def build_train_loader(self) -> TRAIN_DATALOADERS:
        train = self.splits["train"]
        if isinstance(train, BatchStream):
            return train.loader
        auxiliary = self.splits.get("auxiliary") if self._uses_auxiliary else None
        assert not isinstance(auxiliary, BatchStream)
        dataset = IndexedDataset(train, auxiliary, self.config.seed)
        trainer = self.config.trainer
        world_size = 1 if trainer is None else trainer.world_size
        rank = 0 if trainer is None else trainer.global_rank
        # The order depends only on the seed and the epoch, so a resumed run sees the batches of an uninterrupted one.
        sampler: DistributedSampler[Any] = DistributedSampler(
            dataset, world_size, rank, seed=self.config.seed
        )
        # After a resume, workers start to prefetch before Lightning sets the epoch.
        sampler.set_epoch(0 if trainer is None else trainer.current_epoch)
        dataset.sampler = sampler
        # Batch norm rejects a batch of one row.
        ends_with_one_row = len(sampler) > 1 and len(sampler) % self.config.batch_size == 1
        return self._build_dataloader(dataset, sampler, drop_last=ends_with_one_row)

    def build_validation_loaders(self) -> EVAL_DATALOADERS:
        if "val" not in self.splits:
            return []
        return self._build_evaluation_loaders("val")

    def build_test_loaders(self) -> EVAL_DATALOADERS:
        return self._build_evaluation_loaders("test")

    def build_predict_loader(self) -> EVAL_DATALOADERS:
        datamodule = self.datasets.datamodule
        if datamodule is not None and is_overridden("predict_dataloader", datamodule):
            return datamodule.predict_dataloader()
        return self._build_split_loader("test")

    def _build_evaluation_loaders(self, split_name: str) -> EVAL_DATALOADERS:
        """Return the loader of `split_name`. With OOD sets, return a list of it followed by their loaders."""
        if not self.ood_names:
            return self._build_split_loader(split_name)
        return [self._build_split_loader(name) for name in (split_name, *self.ood_names)]

    def _build_split_loader(self, split_name: str) -> Iterable[Any]:
        if split_name not in self.splits:
            raise build_missing_test_set_error()
        split = self.splits[split_name]
        if isinstance(split, BatchStream):
            return split.loader
        return self._build_dataloader(IndexedDataset(split, seed=self.config.seed))

    def _build_dataloader(
        self, dataset: IndexedDataset, sampler: Sampler[Any] | None = None, drop_last: bool = False
    ) -> DataLoader[Any]:
        split_name = dataset.split.name
        auxiliary_fraction = 1 - len(dataset.split) / len(dataset)
        has_stored_outputs = (
            self._output_provider is not None and split_name in self._output_provider.stored_outputs
        )
        trainer = self.config.trainer
        collate = partial(_collate_items, split_name, auxiliary_fraction, has_stored_outputs)
        return ErrorForwardingLoader(
            dataset,
            batch_size=self.config.batch_size,
            sampler=sampler,
            num_workers=self.config.num_workers,
            collate_fn=partial(collate_unless_error, collate),
            pin_memory=trainer is not None and trainer.strategy.root_device.type == "cuda",
            drop_last=drop_last,
        )

    # Batch hooks, in the order in which they run.

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        datamodule = self._get_source_datamodule(dataloader_idx)
        if datamodule is None:
            return batch
        return datamodule.on_before_batch_transfer(batch, dataloader_idx)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Move `batch` to `device`, but keep its indices on the CPU, where the stored teacher outputs are."""
        if not isinstance(batch, Batch):
            datamodule = self._get_source_datamodule(dataloader_idx)
            if datamodule is None:
                return move_data_to_device(batch, device)
            return datamodule.transfer_batch_to_device(batch, device, dataloader_idx)
        device_batch = move_data_to_device(batch._replace(original_inputs=None), device)
        if (
            self._output_provider is not None
            and batch.original_inputs is not None
            and are_inputs_equal(batch.original_inputs, batch.inputs)
        ):
            # An inference tensor, as validation creates, has no version counter to reveal in-place changes.
            with torch.inference_mode(False):
                device_batch = device_batch._replace(inputs=device_batch.inputs.clone())
            self._output_provider.original_inputs = MutationTracker(device_batch.inputs)
        return device_batch._replace(indices=batch.indices)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        batch = self.convert_batch(batch, dataloader_idx)
        trainer = self.config.trainer
        if trainer is not None and trainer.predicting:
            return batch
        return self._add_teacher_outputs(batch)

    def finish_batch(self, batch: Any, module: TargetConsumer) -> Batch:
        batch = self.convert_batch(batch)
        if batch.targets is None:
            # A hook such as mixup may have changed the inputs since `on_after_batch_transfer`.
            batch = self._add_teacher_outputs(batch)
        return add_targets(batch, module)

    def convert_batch(self, batch: Any, dataloader_idx: int = 0) -> Batch:
        """Convert a `batch` of a user's loader to a `Batch`. In training, auxiliary rows are appended."""
        if isinstance(batch, Batch):
            return batch
        split_name = self._get_split_name(dataloader_idx)
        datamodule = self.datasets.get_source_datamodule(split_name)
        if datamodule is not None:
            batch = datamodule.on_after_batch_transfer(batch, dataloader_idx)
        unpacker = self._get_unpacker(split_name)
        converted_batch = Batch.from_loader_batch(unpacker(batch))
        converted_batch = converted_batch._replace(split_name=split_name)

        auxiliary = self.splits.get("auxiliary")
        if split_name == "train" and self._uses_auxiliary and isinstance(auxiliary, BatchStream):
            return _append_auxiliary_rows(converted_batch, self._read_auxiliary_inputs(auxiliary))
        return converted_batch

    def _get_unpacker(self, split_name: str) -> BatchUnpacker:
        split = self.splits.get(split_name)
        if isinstance(split, BatchStream):
            return split.unpacker
        return BatchUnpacker(self.datasets.unpack, split_name)

    def _read_auxiliary_inputs(self, auxiliary: BatchStream) -> Inputs:
        """Return the inputs of the next auxiliary batch, and restart the stream when it is exhausted."""
        auxiliary_batch = None
        if self._auxiliary_batches is not None:
            auxiliary_batch = next(self._auxiliary_batches, None)
        if auxiliary_batch is None:
            self._auxiliary_batches = auxiliary.iterate_chunks()
            auxiliary_batch = next(self._auxiliary_batches)
        inputs, _ = auxiliary_batch
        return inputs

    def _add_teacher_outputs(self, batch: Batch) -> Batch:
        """Set `batch.teacher` [B, M, K] for the current inputs, if the split needs it."""
        if self._output_provider is None or batch.split_name in self.ood_names:
            return batch
        if batch.split_name == "train" and not self._uses_teacher:
            return batch
        return batch._replace(teacher=self._output_provider.get_batch_outputs(batch))

    def _get_split_name(self, dataloader_idx: int) -> str:
        """Return the name of the split that the Trainer is reading."""
        trainer = self.config.trainer
        if trainer is None or trainer.training:
            return "train"
        if trainer.predicting:
            return "test"
        split_name = "test" if trainer.testing else "val"
        return [split_name, *self.ood_names][dataloader_idx]

    def _get_source_datamodule(self, dataloader_idx: int) -> pl.LightningDataModule | None:
        if self.datasets.datamodule is None:
            return None
        return self.datasets.get_source_datamodule(self._get_split_name(dataloader_idx))


class IndexedItem(NamedTuple):
    """One row of an `IndexedDataset`. `label` is None if the row has none."""

    inputs: Tensor
    label: Any
    is_auxiliary: bool
    row_index: int


class IndexedDataset(Dataset[IndexedItem]):
    """Yields the rows of `split` and then those of `auxiliary`, each with its index.

    The random transforms of a batch are seeded by `seed`, torch's random state at construction, the epoch and the
    batch's indices. They are therefore the same in any worker, and in the main process.

    Attributes:
        sampler: The sampler of a training loader, which holds the epoch.
    """

    def __init__(
        self, split: MapDatasetAdapter, auxiliary: MapDatasetAdapter | None = None, seed: int = 0
    ) -> None:
        self.split = split
        self.auxiliary = auxiliary
        self.sampler: DistributedSampler[Any] | None = None
        self._seeds = [seed, zlib.crc32(torch.get_rng_state().numpy().data)]

    def __getitems__(self, indices: Sequence[int]) -> list[IndexedItem] | UserError:
        epoch = 0 if self.sampler is None else self.sampler.epoch
        batch_key = np.array([*self._seeds, epoch, *indices], np.int64)
        with seed_global_generators(zlib.crc32(batch_key.data)):
            return read_items_or_error(self, indices)

    def __len__(self) -> int:
        if self.auxiliary is None:
            return len(self.split)
        return len(self.split) + len(self.auxiliary)

    def __getitem__(self, index: int) -> IndexedItem:
        if self.auxiliary is None or index < len(self.split):
            inputs, label = self.split[index]
            return IndexedItem(inputs, label, False, index)
        inputs, _ = self.auxiliary[index - len(self.split)]
        missing_label = None
        if self.split.label_shape is not None:
            # Without a teacher, the labels define the spatial shape, also in a batch of only auxiliary rows.
            missing_label = torch.full(self.split.label_shape, torch.nan)
        return IndexedItem(inputs, missing_label, True, index)


def _collate_items(
    split_name: str, auxiliary_fraction: float, copy_inputs: bool, items: list[IndexedItem]
) -> Batch:
    """Collate `items`. With `copy_inputs`, the batch also has `original_inputs`."""
    inputs, labels, is_auxiliary, row_indices = zip(*items, strict=True)
    return Batch(
        inputs=torch.stack(inputs),
        labels=_stack_labels(labels, split_name),
        is_auxiliary=torch.tensor(is_auxiliary),
        auxiliary_fraction=auxiliary_fraction,
        indices=torch.tensor(row_indices),
        split_name=split_name,
        original_inputs=torch.stack(inputs) if copy_inputs else None,
    )


def _stack_labels(labels: Sequence[Any], split_name: str) -> Tensor:
    """Stack `labels` as float64 [B], or [B, ...] for pixels or tokens. A label of None becomes NaN."""
    first_tensor = next((label for label in labels if isinstance(label, Tensor)), None)
    if first_tensor is not None:
        missing_label = torch.full(first_tensor.shape, torch.nan)
        tensors = [missing_label if label is None else label for label in labels]
        return torch.stack(tensors).double()

    values: list[Real | float] = []
    for label in labels:
        if label is None:
            values.append(math.nan)
        elif isinstance(label, Real) and math.isfinite(label):
            values.append(label)
        else:
            raise UserError(
                f"{split_name} has the label {label!r}; expected class indices from 0, or finite targets.",
                code="invalid_label",
            )
    return torch.tensor(values, dtype=torch.float64)


def _append_auxiliary_rows(batch: Batch, auxiliary_inputs: Inputs) -> Batch:
    """Append at most as many rows of `auxiliary_inputs` as `batch` has."""
    assert batch.labels is not None
    row_count = len(batch.labels)
    first_tensor = get_components(batch.inputs)[0]
    auxiliary_inputs = map_tensors(
        auxiliary_inputs[:row_count], lambda tensor: tensor.to(first_tensor.device)
    )
    auxiliary_shape = tuple(get_components(auxiliary_inputs)[0].shape[1:])
    expected_shape = tuple(first_tensor.shape[1:])
    if auxiliary_shape != expected_shape:
        raise UserError(
            f"auxiliary has inputs of shape {auxiliary_shape}; expected that of train, {expected_shape}.",
            code="input_shape_mismatch",
        )
    auxiliary_labels = torch.full_like(batch.labels[: len(auxiliary_inputs)], torch.nan)
    labels = torch.cat([batch.labels, auxiliary_labels])
    return Batch(
        inputs=concatenate_batches([batch.inputs, auxiliary_inputs]),
        labels=labels,
        is_auxiliary=torch.arange(len(labels), device=labels.device) >= row_count,
        auxiliary_fraction=len(auxiliary_inputs) / len(labels),
    )
