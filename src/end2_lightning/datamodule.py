"""The DataModule that all four LightningModules share."""

import multiprocessing
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from end2_lightning import registry
from end2_lightning.data.loader_providers import LoaderProvider
from end2_lightning.data.teacher_outputs import UserSplit
from end2_lightning.data.user_datasets import UserDatasets, has_token_items
from end2_lightning.data.user_loaders import UserLoaderProvider


class TransferDataModule(pl.LightningDataModule):
    """Serves training inputs, with their labels and the teacher's outputs for them.

    Every hook delegates to a `LoaderProvider`. `UserLoaderProvider` reads the datasets passed here. An
    experiment passes a `BatchedLoaderProvider` as `train`, which gathers the batches of many models by index.

    Args:
        train: A Dataset or a DataLoader of `(x, y)` or of `x`, where `y` is a class index or a regression target.
            It may also be a LightningDataModule, which then provides `val` and `test` too. For a causal
            language model, its items or batches are dicts of `input_ids`, `attention_mask` and `labels`.
        teacher: The members (torch modules, objects with `predict_proba`, or a fitted scikit-learn ensemble), or
            their outputs [N, M, K] for `train` and then `auxiliary`, or a dict of such arrays by split name.
            For a language model, it is a PEFT model with an adapter for each member, or a list of causal models.
        auxiliary: More inputs for the teacher to label, or a Prior Network's OOD inputs. Labels are ignored.
        val: The validation set, in the same forms as `train`.
        test: The test set, in the same forms as `train`.
        ood: Inputs that should have high uncertainty, or a dict of such sets by name. Their metrics are logged.
        unpack: Converts any other batch to `(x, y)`. `x` may be a dict of tensors.
        batch_size: The batch size of each process, as usual in Lightning.
        num_workers: The number of DataLoader worker processes.
        cache: A directory for the members' outputs. With None, the members run on each batch.
        kind: What the torch modules or arrays in `teacher` return: "logits" or "probabilities".
        seed: The seed of the order of the training rows.

    >>> from torch.utils.data import TensorDataset
    >>> data = TransferDataModule(TensorDataset(torch.randn(100, 4), torch.arange(100) % 3), batch_size=32)
    >>> batch = next(iter(data.train_dataloader()))
    >>> batch.inputs.shape, batch.labels.shape
    (torch.Size([32, 4]), torch.Size([32]))
    """

    def __init__(
        self,
        train: Any,
        teacher: Any = None,
        *,
        auxiliary: Any = None,
        val: Any = None,
        test: Any = None,
        ood: Any = None,
        unpack: Callable[[Any], Any] | None = None,
        batch_size: int = 128,
        num_workers: int = 0,
        cache: str | os.PathLike[str] | None = None,
        kind: str = "logits",
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.teacher = teacher
        self.kind = kind
        self.cache: Path | None = None
        if cache is not None:
            self.cache = Path(cache).expanduser()
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.seed = seed
        if num_workers:
            # Python 3.14 starts workers from a fork server. Without this, each would import torch and Lightning again.
            multiprocessing.set_forkserver_preload(["__main__", __name__])
        if isinstance(train, LoaderProvider):
            self.provider = train
        elif unpack is None and has_token_items(train):
            sources = {"train": train, "val": val, "test": test, "auxiliary": auxiliary}
            self.provider = registry.load_extension("language_loader_provider")(self, sources, ood)
        else:
            datasets = UserDatasets(
                train,
                val=val,
                test=test,
                auxiliary=auxiliary,
                ood=ood,
                unpack=unpack,
                batch_size=batch_size,
                num_workers=num_workers,
            )
            self.provider = UserLoaderProvider(datasets, config=self)

    @property
    def sets(self) -> Mapping[str, UserSplit]:
        """The user's opened datasets, by split name."""
        return self.provider.splits

    def prepare_data(self) -> None:
        self.provider.prepare_data()

    def setup(self, stage: str) -> None:
        if self.trainer is not None:
            self.provider.setup(self.trainer, stage)

    def teardown(self, stage: str) -> None:
        self.provider.teardown(stage)

    def train_dataloader(self) -> Any:
        return self.provider.build_train_loader()

    def val_dataloader(self) -> Any:
        return self.provider.build_validation_loaders()

    def test_dataloader(self) -> Any:
        return self.provider.build_test_loaders()

    def predict_dataloader(self) -> Any:
        return self.provider.build_predict_loader()

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self.provider.on_before_batch_transfer(batch, dataloader_idx)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return self.provider.transfer_batch_to_device(batch, device, dataloader_idx)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self.provider.on_after_batch_transfer(batch, dataloader_idx)
