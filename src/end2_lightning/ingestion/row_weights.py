"""Read and validate a user's sample weights."""

import numpy as np
import torch
from torch import Tensor

from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.utils.errors import UserError


def read_sample_weights(
    raw_dataset: RawDataset,
    column: str | None,
    user_weights: np.ndarray | None = None,
) -> Tensor | None:
    """Read the weights of the labeled rows.

    Args:
        raw_dataset: The N rows, of which n have a label.
        column: The value of `data.weight`. It takes precedence over `user_weights`.
        user_weights: The `sample_weight` argument [N], if any.

    Returns:
        The weights [n], scaled so that the positive ones have a mean of 1, or None if there are no weights.

    Raises:
        UserError: If a weight is negative or not finite, or all weights are zero.
    """
    all_weights = user_weights
    source_name = "sample_weight"
    if column:
        table = raw_dataset.table
        if table is None:
            raise UserError(
                f"data.weight names a column, but {raw_dataset.inputs_source_name} is not a table file. "
                "Remove data.weight.",
                code="unsupported_setting",
            )
        all_weights = table.get_numbers(column)
        source_name = f"The column {column!r} of {table.source_name}"
    if all_weights is None:
        return None

    weights = np.asarray(all_weights, float)[raw_dataset.labeled_indices]
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        invalid_index = is_valid.argmin()
        row_number = raw_dataset.labels.index[invalid_index]
        raise UserError(
            f"{source_name} has no valid weight in row {row_number}. Replace {weights[invalid_index]:g} with a finite "
            "number of 0 or more.",
            code="invalid_weight",
        )
    if not weights.any():
        raise UserError(
            f"{source_name} has only weights of zero. Set a positive weight for at least one row.",
            code="invalid_weight",
        )

    mean_weight = weights[weights > 0].mean()
    return torch.from_numpy(weights / mean_weight)
