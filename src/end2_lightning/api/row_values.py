"""Validate the arguments of `distill` and `fit` that have one value for each row: labels, groups, folds and weights."""

from collections.abc import Sized

import numpy as np
import pandas as pd
from torch import Tensor

from end2_lightning.utils.errors import UserError


def validate_row_values(
    values: object, inputs: Sized | None, argument_name: str, inputs_name: str
) -> np.ndarray:
    """Return `values` as an array [N].

    Args:
        values: An array-like or a tensor.
        inputs: The N rows that `values` belong to, or None if the user passed none.
        argument_name: The name of the argument `values`, for messages.
        inputs_name: The name of the argument `inputs`, for messages.

    Raises:
        UserError: If `values` does not have N elements, or one is missing.
    """
    if isinstance(values, Tensor):
        values = values.detach().cpu()
    array = np.asarray(values).reshape(-1)
    if inputs is None or array.size != len(inputs):
        raise UserError(
            f"{argument_name} has {array.size} values; expected one for each row of {inputs_name}.",
            code="length_mismatch",
        )
    is_missing = pd.isna(array)
    if is_missing.any():
        raise UserError(
            f"{argument_name} has no value in row {is_missing.argmax()}. Remove that row.",
            code="missing_value",
        )
    return array


def encode_row_ids(
    values: object, inputs: Sized, argument_name: str, inputs_name: str
) -> np.ndarray | None:
    """Return the index [N] of each of `values` among their sorted distinct values, or None if `values` is None.

    `inputs`, `argument_name` and `inputs_name` are passed to `validate_row_values`.
    """
    if values is None:
        return None
    array = validate_row_values(values, inputs, argument_name, inputs_name)
    ids, _ = pd.factorize(array, sort=True)
    return ids
