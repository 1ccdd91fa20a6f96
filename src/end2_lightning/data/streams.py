"""Read a user's DataLoader or IterableDataset, whose rows have no indices and no fixed order."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs, Named, concatenate_batches, get_components


def split_inputs_and_label(item: Any) -> tuple[Any, Any]:
    """Return `(x, y)` for an `item` that is `(x, y)`, `(x,)` or `x`. Without a label, y is None."""
    if isinstance(item, tuple | list):
        if len(item) == 2:
            return item[0], item[1]
        if len(item) == 1:
            return item[0], None
    return item, None


@dataclass(frozen=True)
class BatchUnpacker:
    """Converts a user's batch to its inputs and its labels, which are None if it has none.

    Attributes:
        unpack_function: The `unpack` argument of `TransferDataModule`.
        split_name: The name of the split in messages.
        may_be_plain: Whether a plain batch bypasses `unpack_function`, as auxiliary and OOD sets often have another
            format than the training set. A plain batch is a tensor or a sequence of one tensor.
        trains_on_dicts: Whether the training batches are dicts, in which case any sequence is a plain batch.
    """

    unpack_function: Callable[[Any], Any] | None
    split_name: str
    may_be_plain: bool = False
    trains_on_dicts: bool = False

    def __call__(self, batch: Any) -> tuple[Inputs, Tensor | None]:
        if self.unpack_function and not self._is_plain(batch):
            batch = self._apply_unpack_function(self.unpack_function, batch)
            is_pair = isinstance(batch, tuple | list) and len(batch) == 2
            inputs = batch[0] if is_pair else batch
            labels = batch[1] if is_pair else None
            if isinstance(inputs, Mapping):
                inputs = Named(**inputs)
        else:
            inputs, labels = split_inputs_and_label(batch)

        are_tensors = all(isinstance(component, Tensor) for component in get_components(inputs))
        if not are_tensors or not isinstance(labels, Tensor | None):
            raise UserError(
                f"A batch of {self.split_name} is a {type(batch).__name__}; expected tensors (x, y). Pass unpack, a "
                "function that converts a batch to those.",
                code="invalid_batch",
            )
        if labels is not None and labels.numel() == len(labels):
            labels = labels.reshape(-1)
        return inputs, labels

    def _is_plain(self, batch: object) -> bool:
        if not self.may_be_plain:
            return False
        if isinstance(batch, tuple | list):
            return len(batch) == 1 or self.trains_on_dicts
        return isinstance(batch, Tensor)

    def _apply_unpack_function(self, unpack_function: Callable[[Any], Any], batch: Any) -> Any:
        try:
            return unpack_function(batch)
        except (LookupError, TypeError, AttributeError) as error:
            raise UserError(
                f"unpack fails on a batch of {self.split_name} ({error!r}). Make it return (x, y), or (x, None) for a "
                "batch without labels.",
                code="invalid_batch",
            ) from error


def is_stream(dataset: object) -> bool:
    """Return whether `dataset` can be iterated but not indexed."""
    if isinstance(dataset, DataLoader | IterableDataset):
        return True
    return isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__")


class BatchStream:
    """A split that a user supplies as an iterable of batches.

    Args:
        loader: The user's loader, which is passed to Lightning unchanged.
        unpacker: Converts its batches to inputs and labels.
        apply_hooks: Applies the batch hooks of the user's DataModule, for batches that are read outside the Trainer.

    Attributes:
        name: The name of the split.
        shape: The shape of one input.
        has_labels: Whether the first batch has labels.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        unpacker: BatchUnpacker,
        apply_hooks: Callable[[Any], Any] | None = None,
    ) -> None:
        if isinstance(loader, Iterator):
            raise UserError(
                f"{unpacker.split_name} is an iterator, which can be read only once. Pass a DataLoader, or an "
                "IterableDataset.",
                code="unsupported_dataset",
            )
        self.loader = loader
        self.unpacker = unpacker
        self.apply_hooks = apply_hooks
        self.name = unpacker.split_name
        inputs, labels = self.read_sample(1)
        self.shape = _get_row_shape(inputs)
        self.has_labels = labels[0] is not None

    def iterate_chunks(self) -> Iterator[tuple[Inputs, Tensor | None]]:
        """Return an iterator over the inputs and the labels of each batch."""
        return map(self._convert_batch, self.loader)

    def _convert_batch(self, batch: Any) -> tuple[Inputs, Tensor | None]:
        if self.apply_hooks is not None:
            batch = self.apply_hooks(batch)
        return self.unpacker(batch)

    def read_sample(self, max_rows: int) -> tuple[Inputs, list[Any]]:
        """Return the first `max_rows` inputs and their labels, or fewer if the inputs' shape changes before then.

        The global random generator is not advanced, so the order of training is unaffected.
        """
        input_batches: list[Inputs] = []
        labels: list[Any] = []
        with torch.random.fork_rng(devices=[]):
            for inputs, batch_labels in self.iterate_chunks():
                if input_batches and _get_row_shape(inputs) != _get_row_shape(input_batches[0]):
                    break
                input_batches.append(inputs)
                labels += _unbatch_labels(batch_labels, len(inputs))
                if len(labels) >= max_rows:
                    break
        if not input_batches:
            raise UserError(
                f"{self.name} is empty; expected at least one batch.", code="empty_input"
            )
        return concatenate_batches(input_batches)[:max_rows], labels[:max_rows]


def _get_row_shape(inputs: Inputs) -> torch.Size:
    return get_components(inputs)[0].shape[1:]


def _unbatch_labels(labels: Tensor | None, row_count: int) -> list[Any]:
    """Return the label of each row: None, a number, or a tensor with a label for each pixel or token."""
    if labels is None:
        return [None] * row_count
    if labels.ndim == 1:
        return labels.tolist()
    return list(labels.unbind())
