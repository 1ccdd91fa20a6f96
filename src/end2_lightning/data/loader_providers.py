"""The interface to which `TransferDataModule` delegates, and its implementation for experiments."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import EVAL_DATALOADERS, TRAIN_DATALOADERS
from torch import Tensor

from end2_lightning.data.batch import Batch, StepCounter
from end2_lightning.data.batched_loader import BatchedLoader, GeneratorLoader
from end2_lightning.data.targets import TargetConsumer, add_targets
from end2_lightning.data.teacher_outputs import UserSplit
from end2_lightning.utils.errors import UserError


class LoaderProvider:
    """Builds the loaders of a `TransferDataModule`, and adds the targets to their batches.

    This base class has no loaders. A module uses it directly when its Trainer was given plain DataLoaders.
    Methods that are named like a Lightning hook implement that hook.
    """

    @property
    def splits(self) -> Mapping[str, UserSplit]:
        """The user's datasets that are open, by split name."""
        return {}

    @property
    def ood_names(self) -> Sequence[str]:
        """The split names of the OOD loaders, which follow the first validation or test loader."""
        return ()

    def prepare_data(self) -> None:
        """Download or write any data, once for all processes."""

    def open_datasets(self, stage: str) -> None:
        """Add the datasets of a Trainer `stage` to `splits`."""

    def setup(self, trainer: pl.Trainer, stage: str) -> None:
        """Prepare the data for `stage`, on the device and for the module of `trainer`."""

    def teardown(self, stage: str) -> None:
        """Release what `setup` acquired for `stage`."""

    def sample_labels(self, ignore_index: int) -> Tensor:
        """Return a sample [n] of the training targets other than `ignore_index`, to fit their scale."""
        raise NotImplementedError

    def build_train_loader(self) -> TRAIN_DATALOADERS:
        raise NotImplementedError

    def build_validation_loaders(self) -> EVAL_DATALOADERS:
        return []

    def build_test_loaders(self) -> EVAL_DATALOADERS:
        raise build_missing_test_set_error()

    def build_predict_loader(self) -> EVAL_DATALOADERS:
        raise build_missing_test_set_error()

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return batch

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch

    def get_deferred_transform(self) -> Callable[[Batch], Batch] | None:
        """Return the function that the training step must apply to each batch, if the loader leaves that to it."""
        return None

    def convert_batch(self, batch: Any, dataloader_idx: int = 0) -> Batch:
        """Convert a `batch` of the loader `dataloader_idx` to a `Batch`."""
        return Batch.from_loader_batch(batch)

    def finish_batch(self, batch: Any, module: TargetConsumer) -> Batch:
        """Return the training `batch` with the targets for the loss of `module`. This runs after every batch hook."""
        return add_targets(self.convert_batch(batch), module)


class TokenProvider(LoaderProvider):
    """A provider for a causal language model. It also scores the batches, which `EvaluationMetrics` could not hold."""

    def score_batch(self, batch: Any, module: TargetConsumer, dataloader_idx: int) -> None:
        """Record the predictions of `module` for a validation or test `batch` of the loader `dataloader_idx`."""
        raise NotImplementedError

    def pop_metrics(self, trainer: pl.Trainer) -> dict[str, float]:
        """Return the metrics of the recorded batches of all processes of `trainer`, and reset."""
        raise NotImplementedError


class BatchedLoaderProvider(LoaderProvider):
    """Provides an experiment's batches, which `loader` yields with their targets and on the device.

    Args:
        loader: Gathers the batches.
        defers_transform: Whether training batches are raw, so that a compiled or captured step finishes them.
    """

    _trainer: pl.Trainer

    def __init__(self, loader: BatchedLoader, defers_transform: bool = False) -> None:
        self.loader = loader
        self._defers_transform = defers_transform

    def setup(self, trainer: pl.Trainer, stage: str) -> None:
        self._trainer = trainer
        self.loader.move_to(trainer.strategy.root_device)

    def build_train_loader(self) -> GeneratorLoader:
        return GeneratorLoader(self._iterate_epoch, self.loader.plan.steps_per_epoch)

    def _iterate_epoch(self) -> Iterator[Batch]:
        # As a generator, this reads `current_epoch` at the first batch. Lightning may create the iterator earlier.
        trainer = self._trainer
        epoch = trainer.current_epoch
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            epoch = 0  # Every epoch repeats the same rows and views.
        steps = StepCounter(
            trainer.global_step, trainer.estimated_stepping_batches, trainer.accumulate_grad_batches
        )
        batches = self.loader.iterate_raw_epoch(
            epoch, trainer.global_rank, trainer.world_size, steps
        )
        if self._defers_transform:
            yield from batches
        else:
            yield from map(self.loader.transform, batches)

    def get_deferred_transform(self) -> Callable[[Batch], Batch] | None:
        return self.loader.transform if self._defers_transform else None

    def build_validation_loaders(self) -> EVAL_DATALOADERS:
        validation = self.loader.first_split.dataset.validation
        if len(validation) == 0:
            return []
        return self.loader.build_validation_loader()

    def finish_batch(self, batch: Batch, module: TargetConsumer) -> Batch:
        return batch


def build_missing_test_set_error() -> UserError:
    """Return the error for `trainer.test` or `trainer.predict` without a test set."""
    return UserError(
        "There is no test set to test or predict on. Pass test= to TransferDataModule.",
        code="missing_data",
    )
