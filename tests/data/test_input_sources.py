"""Subsets and concatenations of sources."""

import torch

from end2_lightning.data.sources import ConcatSource, Source, TensorSource


class SquaresSource(Source):
    """Row i holds i². A worker process prefetches its batches."""

    workers = 1

    def __len__(self):
        return 10

    def fingerprint(self):
        return "squares"

    def read(self, indices):
        return indices[:, None].float() ** 2


def make_concat_source():
    """Return a source of the rows 9, 1, 4, -1 and -2."""
    squares = SquaresSource().select_rows(torch.tensor([3, 1, 2]))
    negative_values = TensorSource(torch.tensor([[-1.0], [-2.0]]))
    return ConcatSource([squares, negative_values])


def test_concat_source_preserves_index_order():
    rows = make_concat_source()[torch.tensor([4, 0, 3, 2])]
    assert rows.flatten().tolist() == [-2, 9, -1, 4]


def test_concat_source_splits_with_worker():
    chunks = make_concat_source().split(3)
    assert [chunk.flatten().tolist() for chunk in chunks] == [[9, 1, 4], [-1, -2]]
