"""A user's Datasets, DataLoaders or LightningDataModule, validated and wrapped by split name."""

from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, Dataset

from end2_lightning.data.streams import BatchStream, BatchUnpacker, is_stream
from end2_lightning.data.teacher_outputs import UserSplit
from end2_lightning.data.torch_datasets import MapDatasetAdapter
from end2_lightning.utils.errors import UserError

LABELED_SPLITS = ("train", "val", "test")
# Auxiliary rows join the training batches, so both splits are read in the same way.
TRAINING_SPLITS = ("train", "auxiliary")
SPLITS_BY_STAGE = {"fit": ("train", "val"), "validate": ("val",)}


class UserDatasets:
    """Wraps each split in a `MapDatasetAdapter` if it can be read by index, and otherwise in a `BatchStream`.

    The arguments are those of `TransferDataModule`.

    Attributes:
        splits: The open splits by name. Those of a LightningDataModule appear when `open_stage` is called.
        ood_names: The split names of the OOD sets.
        datamodule: The user's LightningDataModule, if `train` is one.
    """

    def __init__(
        self,
        train: Any,
        *,
        val: Any = None,
        test: Any = None,
        auxiliary: Any = None,
        ood: Any = None,
        unpack: Callable[[Any], Any] | None = None,
        batch_size: int = 128,
        num_workers: int = 0,
    ) -> None:
        self.unpack = unpack
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.splits: dict[str, UserSplit] = {}
        self.datamodule: pl.LightningDataModule | None = None
        if isinstance(train, pl.LightningDataModule):
            self.datamodule = train
            train = None

        ood_sources = get_ood_sources(ood)
        self.ood_names = list(ood_sources)
        sources = {"train": train, "val": val, "test": test, "auxiliary": auxiliary, **ood_sources}
        self._argument_sources = {
            name: source for name, source in sources.items() if source is not None
        }
        if self.datamodule is None:
            self._wrap_sources(self._argument_sources)

    def prepare_data(self, trainer: pl.Trainer | None) -> None:
        """Run `prepare_data` of the user's LightningDataModule, if there is one."""
        if self.datamodule is not None:
            self.datamodule.trainer = trainer
            self.datamodule.prepare_data()

    def open_stage(self, stage: str, trainer: pl.Trainer | None) -> None:
        """Set up the user's LightningDataModule for `stage`, if there is one, and wrap that stage's loaders."""
        if self.datamodule is None:
            return
        self.datamodule.trainer = trainer
        self.datamodule.setup(stage)
        loaders = {}
        for split_name in SPLITS_BY_STAGE.get(stage, ("test",)):
            hook_name = f"{split_name}_dataloader"
            if not is_overridden(hook_name, self.datamodule):
                continue
            loader = getattr(self.datamodule, hook_name)()
            if isinstance(loader, list | tuple | Mapping):
                raise UserError(
                    f"{hook_name} returns several loaders; expected one. Pass the others as ood.",
                    code="invalid_batch",
                )
            loaders[split_name] = loader
        self._wrap_sources(loaders | self._argument_sources)

    def get_source_datamodule(self, split_name: str) -> pl.LightningDataModule | None:
        """Return the user's LightningDataModule if `split_name` comes from it, as its batch hooks then apply."""
        if split_name in self._argument_sources:
            return None
        return self.datamodule

    def _wrap_sources(self, sources: Mapping[str, Any]) -> None:
        """Add `sources` to `splits`. A constructor argument is wrapped only once."""
        trains_on_dicts = (
            self.unpack is not None and "train" in sources and _has_dict_items(sources["train"])
        )
        is_training_streamed = any(is_stream(sources.get(name)) for name in TRAINING_SPLITS)
        for name, source in sources.items():
            if name in self.splits and name in self._argument_sources:
                continue
            may_be_plain = name not in LABELED_SPLITS
            unpacker = BatchUnpacker(self.unpack, name, may_be_plain, trains_on_dicts)
            if is_stream(source) or (is_training_streamed and name in TRAINING_SPLITS):
                self.splits[name] = self._build_stream(name, source, unpacker)
            else:
                self.splits[name] = self._build_adapter(name, source, unpacker)

    def _build_stream(self, name: str, source: Any, unpacker: BatchUnpacker) -> BatchStream:
        loader = source
        if isinstance(source, Dataset) or not is_stream(source):
            shuffle = name in TRAINING_SPLITS and not is_stream(source)
            loader = DataLoader(source, self.batch_size, shuffle, num_workers=self.num_workers)
        if name in self._argument_sources:
            return BatchStream(loader, unpacker)
        return BatchStream(loader, unpacker, self._apply_batch_hooks)

    def _build_adapter(self, name: str, source: Any, unpacker: BatchUnpacker) -> MapDatasetAdapter:
        unpack = None if self.unpack is None else unpacker
        adapter = MapDatasetAdapter(
            source, name, self.num_workers, unpack, allow_spatial_labels=True
        )
        train = self.splits.get("train")
        if name == "train" or not isinstance(train, MapDatasetAdapter):
            return adapter
        if name in LABELED_SPLITS:
            _check_class_indices(source, train.dataset, name)
        if adapter.shape != train.shape:
            raise UserError(
                f"{name} has inputs of shape {tuple(adapter.shape)}; expected that of train, {tuple(train.shape)}.",
                code="input_shape_mismatch",
            )
        return adapter

    def _apply_batch_hooks(self, batch: Any) -> Any:
        """Apply the batch hooks of the user's LightningDataModule to a batch that is read outside the Trainer."""
        assert self.datamodule is not None
        batch = self.datamodule.on_before_batch_transfer(batch, 0)
        return self.datamodule.on_after_batch_transfer(batch, 0)


def _check_class_indices(dataset: object, train: object, split_name: str) -> None:
    """Raise `UserError` if the image directories `dataset` and `train` give a class different indices."""
    training_indices = getattr(train, "class_to_idx", {})
    for class_name, index in getattr(dataset, "class_to_idx", {}).items():
        expected_index = training_indices.get(class_name, index)
        if index != expected_index:
            raise UserError(
                f"{split_name} gives the class {class_name!r} the index {index}, and train {expected_index}. Create "
                "it as ImageDirectory(path, classes=train.classes).",
                code="class_mismatch",
            )


def get_ood_sources(ood: Any) -> dict[str, Any]:
    """Return the sets of the argument `ood` of `TransferDataModule`, by split name."""
    if ood is None:
        return {}
    if isinstance(ood, Mapping):
        return {f"ood/{name}": source for name, source in ood.items()}
    return {"ood": ood}


def _has_dict_items(source: Any) -> bool:
    """Return whether the first item or batch of `source` is a dict."""
    return isinstance(read_first_item(source), Mapping)


def has_token_items(source: Any) -> bool:
    """Return whether `source` is a Dataset or a loader of dicts with `input_ids`, as Transformers reads them."""
    is_readable = is_stream(source) or (
        isinstance(source, Sized) and hasattr(source, "__getitem__")
    )
    if not is_readable or isinstance(source, Mapping):
        return False
    if isinstance(source, Sized) and not is_stream(source) and len(source) == 0:
        return False
    first_item = read_first_item(source)
    return isinstance(first_item, Mapping) and "input_ids" in first_item


def read_first_item(source: Any) -> Any:
    """Return the first item or batch of `source`, without advancing the global generator. An iterator gives None."""
    if isinstance(source, Iterator):
        return None
    with torch.random.fork_rng(devices=[]):
        return next(iter(source), None) if is_stream(source) else source[0]
