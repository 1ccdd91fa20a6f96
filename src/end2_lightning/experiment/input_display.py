"""How reports and figures display the inputs of each modality."""

import numpy as np
import torch

from end2_lightning.artifacts.predictions import ExampleGroup
from end2_lightning.data.arrays import RowKind
from end2_lightning.data.images import ImageKind
from end2_lightning.data.input_kind import InputKind
from end2_lightning.pretrained.text_input import TextInputKind
from end2_lightning.tabular.input_kind import TableKind
from end2_lightning.utils.named_inputs import Inputs

# A report displays images of at least this height.
MIN_PHOTO_HEIGHT = 64
RGB_CHANNEL_COUNT = 3


def build_example_group(
    input_kind: InputKind, raw: Inputs, row_indices: np.ndarray
) -> ExampleGroup | None:
    """Return the batch `raw`, which holds the test rows `row_indices` [n], or None if a report cannot display it."""
    if isinstance(input_kind, TextInputKind):
        return ExampleGroup(row_indices, texts=raw["text"].astype(str))
    if isinstance(input_kind, ImageKind):
        _, height, _, channel_count = raw.shape
        is_rgb_photo = height >= MIN_PHOTO_HEIGHT and channel_count == RGB_CHANNEL_COUNT
        if is_rgb_photo and raw.dtype == torch.uint8:
            return ExampleGroup(row_indices, photos=raw.numpy())
    return None


def get_thumbnails(input_kind: InputKind, raw: Inputs) -> np.ndarray | None:
    """Return the batch `raw` as an array if it holds grayscale or RGB images, and otherwise None."""
    if isinstance(input_kind, ImageKind) and raw.shape[3] in (1, RGB_CHANNEL_COUNT):
        return raw.numpy()
    return None


def count_map_axes(input_kind: InputKind) -> int:
    """Return the feature count of `input_kind` if each feature is a plain number that can be a map's axis, else 0."""
    if not isinstance(input_kind, RowKind):
        return 0
    if isinstance(input_kind, TableKind):
        for column in input_kind.columns:
            if column.column_type != "number" or column.feature_count != 1:
                return 0
    return input_kind.row_size
