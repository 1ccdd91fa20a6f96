"""Read and validate a user's map-style torch Dataset, whose items are `(x, y)` or `x`."""

import hashlib
from collections.abc import Callable, Iterator, Sequence, Sized
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, default_collate

from end2_lightning.data.numpy_files import validate_inputs
from end2_lightning.data.sources import Source
from end2_lightning.data.streams import split_inputs_and_label
from end2_lightning.data.worker_loading import (
    ErrorForwardingLoader,
    collate_unless_error,
    read_items_or_error,
)
from end2_lightning.utils.errors import UserError

ROWS_PER_READ = 256
# This many items are read twice, to detect random transforms.
DETERMINISM_CHECK_ROWS = 16


class MapDatasetAdapter:
    """Presents each item of a map-style Dataset as an input tensor and its label, which may be None.

    Args:
        dataset: The user's Dataset.
        name: Its name in messages.
        num_workers: The number of worker processes of `iterate_chunks`.
        unpack: Converts a batch of the Dataset's own items to `(x, y)`.
        allow_spatial_labels: Whether a label may be a tensor, with a value for each pixel or token.

    Attributes:
        shape: The shape of the first input, which all must have.
        has_labels: Whether the first item has a label.
        label_shape: The shape of the first label if it has a value for each pixel or token, else None.
    """

    def __init__(
        self,
        dataset: Any,
        name: str,
        num_workers: int = 0,
        unpack: Callable[[Any], Any] | None = None,
        allow_spatial_labels: bool = False,
    ) -> None:
        is_map_style = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset | str) or not is_map_style:
            raise UserError(
                f"{name} is a {type(dataset).__name__}; expected a map-style Dataset, with len and indexing. "
                "For a directory of images, pass end2_lightning.ImageDirectory(path).",
                code="unsupported_dataset",
            )
        if len(dataset) == 0:
            raise UserError(
                f"{name} is empty; expected a Dataset with at least one item.", code="empty_input"
            )
        self.dataset = dataset
        self.name = name
        self.num_workers = num_workers
        self.unpack = unpack
        self.allow_spatial_labels = allow_spatial_labels
        first_input, first_label = self._read_item(0)
        self.shape = first_input.shape
        self.has_labels = first_label is not None
        self.label_shape = first_label.shape if isinstance(first_label, Tensor) else None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        x, label = self._read_item(index)
        if x.shape != self.shape:
            raise UserError(
                f"{self.name}[{index}] has shape {tuple(x.shape)}; expected that of the first item, "
                f"{tuple(self.shape)}. Resize or pad the inputs to one shape.",
                code="input_shape_mismatch",
            )
        return x, label

    def __getitems__(self, indices: Sequence[int]) -> list[Any] | UserError:
        return read_items_or_error(self, indices)

    def _read_item(self, index: int) -> tuple[Tensor, Any]:
        item = self.dataset[index]
        if self.unpack:
            batch = self.unpack(default_collate([item]))
            item = [None if values is None else values[0] for values in batch]
        x, label = split_inputs_and_label(item)
        if not isinstance(x, Tensor | np.ndarray):
            raise UserError(
                f"{self.name}[{index}] returns a {type(x).__name__}; expected a tensor x, or a pair (x, y). For "
                "images, add a transform such as ToTensor. TransferDataModule converts other items with unpack.",
                code="invalid_batch",
            )
        label = self._convert_label(label, index)
        if isinstance(x, np.ndarray):
            x = torch.tensor(x)
        return x, label

    def _convert_label(self, label: Any, index: int) -> Any:
        """Convert an array `label` to a scalar if it has one element, and otherwise to a tensor."""
        if not isinstance(label, Tensor | np.ndarray | np.generic):
            return label
        if np.prod(label.shape) == 1:
            return label.item()
        if not self.allow_spatial_labels:
            raise UserError(
                f"{self.name}[{index}] has a label of shape {tuple(label.shape)}; expected a single value.",
                code="invalid_label",
            )
        return torch.as_tensor(label)

    def read_items(self, indices: Tensor) -> tuple[Tensor, list[Any]]:
        """Return the inputs [B, ...] at `indices` [B], and their labels."""
        return _collate_items([self[index] for index in indices.tolist()])

    def iterate_chunks(self) -> Iterator[tuple[Tensor, list[Any]]]:
        """Return an iterator over the inputs and the labels of all items in order, `ROWS_PER_READ` at a time."""
        loader = ErrorForwardingLoader(
            cast(Dataset[Any], self),
            batch_size=ROWS_PER_READ,
            num_workers=self.num_workers,
            collate_fn=partial(collate_unless_error, _collate_items),
            generator=torch.Generator(),  # so that the loader does not advance the global generator
        )
        return iter(loader)

    def read_sample(self, max_rows: int) -> tuple[Tensor, list[Any]]:
        """Return up to `max_rows` inputs and their labels. They are evenly spaced, as a set may be sorted by class."""
        row_count = min(max_rows, len(self))
        sample_indices = torch.arange(row_count) * len(self) // row_count
        return self.read_items(sample_indices)

    def require_deterministic(self, hint: str) -> None:
        """Raise `UserError`, ending in `hint`, if two reads of the same items return different inputs."""
        with torch.random.fork_rng(devices=[]):
            first_inputs, _ = self.read_sample(DETERMINISM_CHECK_ROWS)
            second_inputs, _ = self.read_sample(DETERMINISM_CHECK_ROWS)
        if not torch.equal(first_inputs.nan_to_num(), second_inputs.nan_to_num()):
            raise UserError(
                f"{self.name} returns different inputs each time it is read, so stored teacher outputs would not "
                f"match them. {hint}",
                code="nondeterministic_dataset",
            )

    @cached_property
    def digest_and_labels(self) -> tuple[str, list[Any]]:
        """The SHA-256 digest of all inputs, and all labels, from one pass over the Dataset."""
        hasher = hashlib.sha256()
        labels = []
        for inputs, chunk_labels in self.iterate_chunks():
            hasher.update(f"{inputs.dtype}{self.shape}".encode())
            input_bytes = inputs.detach().cpu().flatten().view(torch.uint8)
            hasher.update(input_bytes.numpy().data)
            labels += chunk_labels
        return hasher.hexdigest(), labels


def _collate_items(items: list[tuple[Tensor, Any]]) -> tuple[Tensor, list[Any]]:
    inputs = [x for x, _ in items]
    labels = [label for _, label in items]
    return torch.stack(inputs), labels


class DatasetSource(Source):
    """The inputs of `adapter` as raw rows, in which images have their channels last."""

    def __init__(self, adapter: MapDatasetAdapter) -> None:
        self.adapter = adapter

    def __len__(self) -> int:
        return len(self.adapter)

    def fingerprint(self) -> str:
        digest, _ = self.adapter.digest_and_labels
        return digest

    def read(self, indices: Tensor) -> Tensor:
        inputs, _ = self.adapter.read_items(indices)
        array = validate_inputs(inputs.detach().cpu(), self.adapter.name)
        return torch.from_numpy(array)
