"""`Source`, the base class of inputs that are read by index, and its in-memory and composite implementations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from end2_lightning.cache.keys import compute_tensor_fingerprint
from end2_lightning.data.worker_loading import limit_worker_count, map_in_workers
from end2_lightning.utils.devices import CPU
from end2_lightning.utils.named_inputs import Inputs, Named, concatenate_batches, get_components

# For a source that is not in memory, preprocessing and synthetic inputs are fitted on a sample within these limits.
MAX_SAMPLE_ROWS = 4096
MAX_SAMPLE_VALUES = 2**25
# A source that needs at most this fraction of a GPU's memory is kept there. A larger one is uploaded batch by batch.
MAX_GPU_MEMORY_FRACTION = 0.25
BYTES_PER_UPLOAD = 2**26


class Source(ABC):
    """Raw inputs that are read by index, so that they need not fit in memory.

    A subclass implements `__len__`, `fingerprint` and `read`. Indexing, `shape`, `split` and `to` then work as those
    of a tensor do.

    >>> class Squares(Source):
    ...     def __len__(self):
    ...         return 1_000_000
    ...
    ...     def fingerprint(self):
    ...         return "squares"
    ...
    ...     def read(self, indices):
    ...         return indices[:, None].float() ** 2
    >>> Squares()[2:4].tolist()
    [[4.0], [9.0]]
    """

    #: The number of worker processes that prefetch batches.
    workers: int = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fingerprint(self) -> object:
        """Return a string, or other JSON values, that change whenever a row does. It enters the cache keys."""

    @abstractmethod
    def read(self, indices: Tensor) -> Inputs:
        """Return the rows at `indices` [B]: features [B, F], or images [B, H, W, C]."""

    def iterate_batches(self, batch_indices: Sequence[Tensor]) -> Iterator[Tensor]:
        """Return an iterator over the rows of each tensor in `batch_indices`, prefetched by the `workers`."""
        return map_in_workers(self.read, batch_indices, self._count_workers(batch_indices))

    def map_batches[Result](
        self, function: Callable[[Inputs], Result], batch_indices: Sequence[Tensor]
    ) -> Iterator[Result]:
        """Return `map(function, self.iterate_batches(batch_indices))`, with `function` run by the `workers` too."""
        read_and_apply = partial(self._read_and_apply, function)
        return map_in_workers(read_and_apply, batch_indices, self._count_workers(batch_indices))

    def _read_and_apply[Result](
        self, function: Callable[[Inputs], Result], indices: Tensor
    ) -> Result:
        return function(self.read(indices))

    def _count_workers(self, batch_indices: Sequence[Tensor]) -> int:
        """Return the number of `workers` to start for `batch_indices`, or 0 if they would have nothing to prefetch."""
        if not self.workers or len(batch_indices) <= self.workers:
            return 0
        row_bytes = sum(component.nbytes for component in get_components(self[:1]))
        return limit_worker_count(self.workers, row_bytes * max(map(len, batch_indices)))

    def __getitem__(self, index: Tensor | slice) -> Inputs:
        if isinstance(index, slice):
            index = torch.arange(len(self))[index]
        return self.read(index)

    @cached_property
    def shape(self) -> torch.Size:
        """The shape [N, ...] of all rows. For `Named` inputs it is [N]."""
        first_row = self[:1]
        row_shape = () if isinstance(first_row, Named) else first_row.shape[1:]
        return torch.Size([len(self), *row_shape])

    def split(self, size: int) -> Iterator[Tensor]:
        """Return an iterator over all rows in order, in chunks of `size`."""
        return self.iterate_batches(torch.arange(len(self)).split(size))

    def select_rows(self, indices: Tensor) -> Source:
        """Return a source of the rows at `indices`, which are read lazily."""
        return SubsetSource(self, indices)

    @cached_property
    def sample(self) -> Inputs:
        """Evenly spaced rows in memory, within `MAX_SAMPLE_ROWS` and `MAX_SAMPLE_VALUES`."""
        row_size = self.shape[1:].numel()
        memory_limit = max(2, MAX_SAMPLE_VALUES // row_size)
        sample_size = min(len(self), MAX_SAMPLE_ROWS, memory_limit)
        sample_indices = torch.arange(sample_size) * len(self) // sample_size
        return self[sample_indices]

    def to(self, device: torch.device) -> Source:
        """Return a source that holds these rows on the GPU `device`, or this source if they do not fit there."""
        if device.type != "cuda" or isinstance(self[:1], Named) or not self._can_fit_on(device):
            return self
        chunk_size = max(1, BYTES_PER_UPLOAD // self[:1].nbytes)
        chunks = [chunk.to(device) for chunk in self.split(chunk_size)]
        return TensorSource(torch.cat(chunks))

    def _can_fit_on(self, gpu: torch.device) -> bool:
        required_bytes = len(self) * self[:1].nbytes
        total_bytes = torch.cuda.get_device_properties(gpu).total_memory
        return required_bytes <= MAX_GPU_MEMORY_FRACTION * total_bytes


class TensorSource(Source):
    """The tensor `inputs` [N, ...] on the CPU or a GPU. Its `sample` is the entire tensor."""

    def __init__(self, inputs: Tensor) -> None:
        self.inputs = inputs
        self.sample = inputs
        self.shape = inputs.shape
        self._fingerprint: object = None

    def __len__(self) -> int:
        return len(self.inputs)

    def fingerprint(self) -> object:
        if self._fingerprint is None:
            self._fingerprint = compute_tensor_fingerprint(self.inputs)
        return self._fingerprint

    def read(self, indices: Tensor) -> Tensor:
        return self.inputs.index_select(0, indices.to(self.inputs.device))

    def split(self, size: int) -> Iterator[Tensor]:
        return iter(self.inputs.split(size))

    def select_rows(self, indices: Tensor) -> Source:
        return TensorSource(self.read(indices))

    def to(self, device: torch.device) -> Source:
        if self.inputs.device == device:
            return self
        if device.type == "cuda" and not self._can_fit_on(device):
            return self
        return TensorSource(self.inputs.to(device))


class SubsetSource(Source):
    """The rows at `indices` of the source `parent`."""

    def __init__(self, parent: Source, indices: Tensor) -> None:
        self.parent = parent
        self.indices = indices
        self.workers = parent.workers

    def __len__(self) -> int:
        return len(self.indices)

    def fingerprint(self) -> object:
        return [self.parent.fingerprint(), compute_tensor_fingerprint(self.indices)]

    def read(self, indices: Tensor) -> Tensor:
        return self.parent.read(self.indices[indices.cpu()])


class ConcatSource(Source):
    """The concatenation of `sources`."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self.workers = max(source.workers for source in sources)
        sizes = [len(source) for source in sources]
        self.offsets = torch.tensor([0, *sizes]).cumsum(0)

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def fingerprint(self) -> object:
        return [source.fingerprint() for source in self.sources]

    def read(self, indices: Tensor) -> Tensor:
        indices = indices.cpu()
        source_indices = torch.bucketize(indices, self.offsets, right=True) - 1
        chunks = []
        for source_index in source_indices.unique().tolist():
            local_indices = indices[source_indices == source_index] - self.offsets[source_index]
            chunks.append(self.sources[source_index].read(local_indices))
        # The chunks are grouped by source. The inverse permutation restores the order of `indices`.
        inverse_order = source_indices.argsort(stable=True).argsort()
        return concatenate_batches(chunks)[inverse_order]


def as_source(inputs: Tensor | Source) -> Source:
    """Wrap `inputs` in a `TensorSource` if it is a tensor."""
    return TensorSource(inputs) if isinstance(inputs, Tensor) else inputs


def get_source_device(source: Source) -> torch.device:
    """Return the device that holds the rows of `source`, on which its indices should be too."""
    return source.inputs.device if isinstance(source, TensorSource) else CPU


def concatenate_sources(sources: Sequence[Source]) -> Source:
    """Return the rows of `sources` in order, as a single tensor if all of them are in memory."""
    if len(sources) == 1:
        return sources[0]
    tensors = [source.inputs for source in sources if isinstance(source, TensorSource)]
    if len(tensors) == len(sources):
        return TensorSource(torch.cat(tensors))
    return ConcatSource(sources)


def take_rows(inputs: Tensor | Source, row_indices: Tensor | slice) -> Any:
    """Return the rows at `row_indices` of `inputs`: a tensor for a tensor, and a lazy source for a source."""
    if isinstance(inputs, Tensor):
        return inputs[row_indices]
    return inputs.select_rows(torch.arange(len(inputs))[row_indices])


class DeviceSourceCache:
    """Reuses the device copies of sources within a `keep_copies` block, so that each is uploaded once."""

    def __init__(self) -> None:
        # The key has the source's id, as a user's source need not be hashable. The value holds the source besides its
        # copy, so that the id is not reused.
        self._copies: dict[tuple[int, torch.device], tuple[Source, Source]] | None = None

    @contextmanager
    def keep_copies(self) -> Iterator[None]:
        """Cache the results of `get_copy` until the outermost block exits."""
        outer_copies = self._copies
        if outer_copies is None:
            self._copies = {}
        try:
            yield
        finally:
            self._copies = outer_copies

    def get_copy(self, source: Source, device: torch.device) -> Source:
        """Return `source.to(device)`."""
        if self._copies is None:
            return source.to(device)
        key = (id(source), device)
        if key not in self._copies:
            self._copies[key] = (source, source.to(device))
        _, device_copy = self._copies[key]
        return device_copy
