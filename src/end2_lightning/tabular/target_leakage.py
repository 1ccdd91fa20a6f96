"""Detect the columns of a training table that may leak its target."""

import numpy as np
import pandas as pd

from end2_lightning.tabular.schema import TableSchema
from end2_lightning.tabular.type_inference import LOW_CARDINALITY_THRESHOLD, MAX_LISTED_NAMES
from end2_lightning.utils import console, diagnostics

#: A column leaks the target if its error, relative to that of a random row order, is below this.
MAX_RELATIVE_ERROR = 0.02
MAX_SAMPLED_ROWS = 5_000


def report_leaking_columns(
    schema: TableSchema,
    codes: np.ndarray,
    train_indices: np.ndarray,
    labels: np.ndarray,
    exempt_names: list[str],
) -> None:
    """Report the columns by which the rows are sorted, and those that predict the target almost perfectly.

    Args:
        schema: The C fitted columns. A single column is never reported.
        codes: The codes [N, C] of all rows.
        train_indices: The indices [n] of the training rows.
        labels: The training labels, [n] or [n, L], with NaN for an unknown label.
        exempt_names: The columns that the user has declared as inputs. They are not reported as predicting the target.
    """
    if len(schema.names) < 2:
        return
    _report_ordered_columns(schema, codes)

    leaking_names = []
    for label_column in labels.reshape(len(labels), -1).T:
        has_label = ~np.isnan(label_column)
        labeled_codes = codes[train_indices[has_label]]
        for name in _find_predictive_columns(schema, labeled_codes, label_column[has_label]):
            if name not in exempt_names and name not in leaking_names:
                leaking_names.append(name)
    if leaking_names:
        diagnostics.emit_finding(_build_leakage_finding(schema, leaking_names))


def _report_ordered_columns(schema: TableSchema, codes: np.ndarray) -> None:
    names = []
    for index, column in enumerate(schema):
        if column.column_type == "number" and _is_monotonic_counter(codes[:, index]):
            names.append(repr(column.name))
    if names:
        diagnostics.emit_note(
            "ordered_column",
            f"The rows are in the order of {console.format_list(names, MAX_LISTED_NAMES)}.",
            "If such a column only numbers the rows, list it in data.drop.",
        )


def _is_monotonic_counter(values: np.ndarray) -> bool:
    """Return whether `values` [N] are strictly increasing or strictly decreasing integers."""
    if len(values) <= LOW_CARDINALITY_THRESHOLD:
        return False
    differences = np.diff(values)
    is_monotonic = (differences > 0).all() or (differences < 0).all()
    return bool(is_monotonic and not (values % 1).any())


def _find_predictive_columns(
    schema: TableSchema, codes: np.ndarray, labels: np.ndarray
) -> list[str]:
    """Return the columns for which rows with adjacent `codes` [n, C] nearly always have similar `labels` [n].

    The rows are sorted by each column, and the error is measured between neighbors: the squared difference in rank for
    float labels, and the number of label changes for classes.
    """
    # The sample is shuffled, so that rows with equal codes are in a random order.
    sample_indices = np.random.default_rng(0).permutation(len(codes))[:MAX_SAMPLED_ROWS]
    codes = codes[sample_indices]
    labels = labels[sample_indices]

    is_regression = labels.dtype.kind == "f"
    # `chance_error` is the expected error of one pair of neighbors if the rows are in a random order.
    if is_regression:
        labels = pd.Series(labels).rank().to_numpy()
        chance_error = 2 * labels.var()
        class_boundary_count = 0
    else:
        _, class_counts = np.unique(labels, return_counts=True)
        chance_error = 1 - np.square(class_counts / len(labels)).sum()
        class_boundary_count = len(class_counts) - 1

    # With few expected errors, a column could avoid them all by chance.
    expected_error_count = len(labels) * min(chance_error, 1)
    if expected_error_count < LOW_CARDINALITY_THRESHOLD + 2 * class_boundary_count:
        return []

    names = []
    for column, values in zip(schema, codes.T, strict=True):
        order = values.argsort(kind="stable")
        label_differences = np.diff(labels[order])
        tolerated_change_count = class_boundary_count
        if column.column_type == "category":
            label_differences = label_differences[_is_same_known_category(values[order])]
            tolerated_change_count = 0

        if is_regression:
            error = np.square(label_differences).sum()
        else:
            error = np.count_nonzero(label_differences) - tolerated_change_count
        pair_count = len(label_differences)
        covers_most_rows = 2 * pair_count > len(labels)
        if covers_most_rows and error < MAX_RELATIVE_ERROR * chance_error * pair_count:
            names.append(column.name)
    return names


def _is_same_known_category(sorted_codes: np.ndarray) -> np.ndarray:
    """Return whether each pair [n - 1] of neighbors in `sorted_codes` [n] has the same known category."""
    return (np.diff(sorted_codes) == 0) & (sorted_codes[1:] >= 0)


def _build_leakage_finding(schema: TableSchema, names: list[str]) -> diagnostics.Finding:
    listed_names = console.format_list([repr(name) for name in names], MAX_LISTED_NAMES, " or ")
    target = "the target"
    if schema.target:
        target += f", {schema.target!r}"
    return diagnostics.Finding(
        "giveaway_column",
        diagnostics.Severity.DOUBT,
        f"The column {listed_names} alone almost perfectly predicts {target}.",
        "If it is not available at prediction time, list it in data.drop. "
        "If it is, list it in data.numeric or data.categorical.",
        f"{listed_names} may be a copy of the target",
    )
