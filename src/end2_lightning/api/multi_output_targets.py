"""Recognize the forms of `y` that have several labels or targets for each row."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd


def convert_multi_output_targets(y: Any) -> np.ndarray | None:
    """Return `y` as an array [N, L] with L > 1, or as an object array [N] of label collections.

    Return None if `y` has a single label or target for each row.
    """
    if _is_sequence_of_collections(y):
        y = list(y)
        if not _is_numeric_matrix(y):
            return pd.Series(y, dtype=object).to_numpy()
    is_sparse = hasattr(y, "toarray")
    array = y.toarray() if is_sparse else np.asarray(y)
    if array.ndim == 2 and array.shape[1] > 1:
        return array
    return None


def _is_sequence_of_collections(y: object) -> bool:
    if not isinstance(y, list | tuple | pd.Series) or len(y) == 0:
        return False
    return all(isinstance(row, list | tuple | set) for row in y)


def _is_numeric_matrix(rows: list[Any]) -> bool:
    """Return whether `rows` are ordered, have equal lengths and contain only numbers."""
    for row in rows:
        if isinstance(row, set) or len(row) != len(rows[0]):
            return False
        if not all(isinstance(cell, Real) for cell in row):
            return False
    return True
