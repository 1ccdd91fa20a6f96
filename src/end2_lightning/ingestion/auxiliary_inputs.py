"""Read a user's auxiliary inputs, the unlabeled rows on which a student also learns from the teacher."""

import torch
from torch import Tensor

from end2_lightning.data.dataset import Dataset
from end2_lightning.data.sources import Source
from end2_lightning.ingestion.input_hashes import mark_shared_rows
from end2_lightning.ingestion.modalities import read_inputs
from end2_lightning.utils.errors import UserError

#: In an .npz file, the auxiliary inputs are `x` or `x_train`.
ARRAY_SUFFIXES = ("", "_train")


def read_auxiliary_inputs(dataset: Dataset, x: object, source_name: str) -> Tensor | Source:
    """Return the raw rows [N, ...] of `x`, in the dtype of the training inputs.

    Args:
        dataset: The dataset that the auxiliary inputs are for.
        x: A path, or an object that the dataset's reader accepts.
        source_name: The name of `x` in messages.

    Raises:
        UserError: If the values are not representable in that dtype, or a row is also in the OOD test set.
    """
    inputs = read_inputs(dataset.kind, x, source_name, ARRAY_SUFFIXES)
    if isinstance(inputs, Tensor):
        training_dtype = dataset.train.inputs[:1].dtype
        inputs = _convert_dtype(inputs, training_dtype, source_name)

    if dataset.ood is None:
        return inputs

    is_in_ood_set = mark_shared_rows(dataset.kind, inputs, dataset.ood)
    overlap_count = int(is_in_ood_set.sum())
    if overlap_count:
        raise UserError(
            f"{source_name} contains {overlap_count} rows of the OOD test set, {dataset.ood_name}; expected none. "
            "Remove them from the auxiliary inputs.",
            code="auxiliary_ood_overlap",
        )
    return inputs


def _convert_dtype(inputs: Tensor, dtype: torch.dtype, source_name: str) -> Tensor:
    """Return `inputs` in `dtype`. A conversion to an integer type must be lossless."""
    converted = inputs.to(dtype)
    if dtype.is_floating_point:
        return converted

    round_trip = converted.to(inputs.dtype)
    if not torch.equal(inputs, round_trip):
        raise UserError(
            f"{source_name} has other values than integers from 0 to 255, which the training images have. "
            "Save it as uint8.",
            code="invalid_pixel_range",
        )
    return converted
