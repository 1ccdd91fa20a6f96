"""Process data of many classes in bounded chunks: of rows, or of classes that have equally many rows."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

#: The number of values in a chunk. Temporaries of this size reuse freed memory, and larger ones cause page faults.
MAX_CHUNK_VALUES = 2**20


def compute_chunk_size(values_per_item: int) -> int:
    """Return the number of items, each of `values_per_item` values, that fit in a chunk. It is at least 1."""
    return max(1, MAX_CHUNK_VALUES // max(1, values_per_item))


class ClassGroup(NamedTuple):
    """C classes that have n rows each: their `class_indices` [C], and the `row_indices` [C, n] of each."""

    class_indices: Tensor
    row_indices: Tensor


def iterate_class_groups(labels: Tensor, values_per_class: int = 1) -> Iterator[ClassGroup]:
    """Group the classes by their row count, so that a computation for each class runs as a batch without padding.

    N rows have at most √(2N) distinct row counts, however many classes there are.

    >>> [group.row_indices.tolist() for group in iterate_class_groups(torch.tensor([7, 3, 7, 5]))]
    [[[1], [3]], [[0, 2]]]

    Args:
        labels: The class indices [N], on the CPU. A class without rows is in no group.
        values_per_class: The size of the caller's temporaries for one class, which limits the size of a group.
    """
    sorted_labels, order = labels.sort(stable=True)
    class_indices, row_counts = sorted_labels.unique_consecutive(return_counts=True)
    offsets = row_counts.cumsum(0) - row_counts
    for row_count in row_counts.unique().tolist():
        all_positions = (row_counts == row_count).nonzero()[:, 0]
        for positions in all_positions.split(compute_chunk_size(values_per_class)):
            sorted_indices = offsets[positions, None] + torch.arange(row_count)
            yield ClassGroup(class_indices[positions], order[sorted_indices])
