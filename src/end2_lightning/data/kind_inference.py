"""Infer the default input kind of an array from its shape."""

from collections.abc import Sequence

from end2_lightning.data.arrays import RowKind
from end2_lightning.data.images import ImageKind
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.reader import create_reader


def infer_kind_from_shape(shape: Sequence[int], are_pixels: bool = True) -> InputKind:
    """Return an `ImageKind` for rows with three axes, and otherwise a `RowKind`.

    Args:
        shape: The shape of one raw row.
        are_pixels: Whether images hold integers from 0 to 255, so that a model of them can also read image files.
    """
    if len(shape) == 3:
        # `takes_files` is the name under which bundles store this field of the reader.
        return ImageKind(create_reader("reader/images", shape, takes_files=are_pixels))
    return RowKind(create_reader("reader/arrays", shape))
