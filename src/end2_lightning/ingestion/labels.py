"""Steps that all label readers use: finding the labeled rows, inferring classes, and mapping labels to indices."""

import re
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.tabular.cell_parser import BOOLEAN_ALIASES, normalize_category
from end2_lightning.tabular.preprocessing import sort_by_frequency
from end2_lightning.tabular.table import Table
from end2_lightning.tasks.base import Task
from end2_lightning.utils import console, diagnostics, limits
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.label_names import normalize_label

#: With more distinct numeric labels than this, the target may be continuous.
MAX_NUMERIC_CLASS_COUNT = 20
#: Such a target is continuous if more than `MAX_RARE_CLASS_FRACTION` of its values have at most `RARE_CLASS_SIZE`
#: rows, or if the mean class size is below `MIN_MEAN_CLASS_SIZE`.
RARE_CLASS_SIZE = 2
MAX_RARE_CLASS_FRACTION = 0.2
MIN_MEAN_CLASS_SIZE = 4
#: The characters that may separate several labels in a cell, in order of precedence.
SEPARATORS = ("|", ";", ",")
#: Missing-value markers that are also plausible class names.
AMBIGUOUS_MISSING_VALUES = ("na", "n/a", "null", "missing", "nat", "-", "--")
#: Such a marker may be a class if it occurs in more than this fraction of the rows.
MIN_CLASS_FRACTION = 0.01
#: float64 represents all integers below this magnitude exactly.
MAX_EXACT_INTEGER = 2**53
#: The minimum `difflib` similarity at which an unknown label is reported as a possible misspelling.
MIN_NAME_SIMILARITY = 0.75

#: Maps a label to the text by which it is compared.
LabelNormalizer = Callable[[object], str]


def get_single_target(targets: list[str], task_name: str) -> str:
    """Return the only column in `targets`, or raise `UserError` if there are several for the task `task_name`."""
    if len(targets) > 1:
        raise UserError(
            f"The target lists {len(targets)} columns, and the task is {task_name}, which expects one. For numbers, "
            "train with data.task=regression. For yes-or-no columns, train with data.task=multilabel.",
            code="task_mismatch",
        )
    return targets[0]


def find_labeled_rows(
    table: Table, target: str, is_missing: np.ndarray, hint: str = ""
) -> np.ndarray:
    """Return the indices of the rows that have a label, and warn about the other rows.

    Args:
        table: The table.
        target: The name of the label column in messages.
        is_missing: A mask [N] of the rows without a label.
        hint: The next step to append to the warning.

    Raises:
        UserError: If no row has a label.
    """
    if is_missing.all():
        raise UserError(
            f"The column {target!r} of {table.source_name} is empty. Choose another data.target.",
            code="empty_input",
        )

    if is_missing.any():
        excluded_rows = console.format_count(int(is_missing.sum()), "row")
        row_numbers = [str(number) for number in table.cells.index[is_missing]]
        row_list = console.format_list(row_numbers)
        message = (
            f"Excluded {excluded_rows} of {table.source_name} without {target!r}: row {row_list}."
        )
        diagnostics.emit_warning("unlabelled_rows", message, hint)
    return np.flatnonzero(~is_missing)


def check_ambiguous_missing_value(table: Table, target: str, is_missing: np.ndarray) -> None:
    """Raise `UserError` if an undeclared missing-value marker such as NA is frequent enough to be a class.

    Args:
        table: The training table.
        target: The label column, which contains text.
        is_missing: A mask [N] of the cells that look like a missing value.
    """
    texts = table.get_texts(target)
    present_labels = set(texts[~is_missing].str.casefold())
    if present_labels <= set(BOOLEAN_ALIASES):
        return

    declared_markers = table.parse_options.missing_values.declared
    count_threshold = max(RARE_CLASS_SIZE, MIN_CLASS_FRACTION * len(texts))
    marker_counts = texts[is_missing].value_counts()
    for marker, count in marker_counts.items():
        folded_marker = marker.casefold()
        is_ambiguous = folded_marker in AMBIGUOUS_MISSING_VALUES
        is_declared = folded_marker in declared_markers
        if is_ambiguous and not is_declared and count > count_threshold:
            raise UserError(
                f"The column {target!r} of {table.source_name} has {marker!r} in {count:,} rows. If that is a class, "
                f"list {target!r} in data.categorical. If it is a missing value, list {marker!r} in data.missing.",
                code="ambiguous_label",
            )


def find_joined_class(classes: Sequence[object]) -> str | None:
    """Return the first of `classes` that looks like a list of labels, or None.

    A class looks like a list if one of its items is also a class, or occurs at another position in another class.

    >>> find_joined_class(["joy", "love|joy"]), find_joined_class(["Paris, France", "Lyon, France"])
    ('love|joy', None)
    """
    names = [name for name in classes if isinstance(name, str)]
    for separator in SEPARATORS:
        joined_name = _find_joined_name(names, separator)
        if joined_name is not None:
            return joined_name
    return None


def read_label_vector(
    array: np.ndarray,
    row_count: int,
    source_name: str,
    dtype_kinds: str,
    expected: str,
) -> pd.Series:
    """Validate an array of one label for each row.

    Args:
        array: The labels, [N] or [N, 1].
        row_count: The expected N.
        source_name: The name of `array` in messages.
        dtype_kinds: The accepted values of `array.dtype.kind`.
        expected: The description of one valid label in messages.

    Returns:
        The labels [N]. Bytes become strings, and floats that are all integral become integers.
    """
    has_expected_shape = array.size == row_count and array.shape[:1] == (row_count,)
    if array.dtype.kind not in dtype_kinds or not has_expected_shape:
        raise UserError(
            f"{source_name} contains {array.dtype} of shape {array.shape}. "
            f"Provide one {expected} for each of the {row_count} inputs.",
            code="invalid_label",
        )

    labels = array.reshape(-1)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, errors="replace")
    elif labels.dtype.kind == "f":
        is_finite = np.isfinite(labels)
        if not is_finite.all():
            raise UserError(
                f"{source_name} has no finite value in row {is_finite.argmin()}. Remove that row.",
                code="invalid_label",
            )
        is_in_exact_range = (np.abs(labels) < MAX_EXACT_INTEGER).all()
        if is_in_exact_range and not (labels % 1).any():
            labels = labels.astype(np.int64)
    return pd.Series(labels.tolist())


def check_similar_spellings(raw_dataset: RawDataset) -> None:
    """Raise `UserError` if similar labels of `raw_dataset`, such as `Aa` and `AA`, may be one class or several."""
    variants_by_name: dict[str, list[str]] = {}
    for label in pd.unique(raw_dataset.labels.to_numpy()):
        if isinstance(label, str):
            name = normalize_label(label).removesuffix(".")
            variants_by_name.setdefault(name, []).append(label)

    for name, variants in variants_by_name.items():
        if len(variants) > 1 and _can_be_distinct_classes(raw_dataset, name, variants):
            raise UserError(
                f"{raw_dataset.labels_source_name} has both {variants[0]!r} and {variants[1]!r}. If they are different "
                "classes, add data.exact_categories=true. If they are one class, spell them identically.",
                code="ambiguous_label",
            )


def has_similar_classes(classes: Sequence[object]) -> bool:
    """Return whether any two `classes` differ only in letter case or spacing."""
    normalized_names = set(map(normalize_label, classes))
    return len(normalized_names) < len(classes)


def merge_label_spellings(labels: pd.Series, normalize: LabelNormalizer) -> list[Any]:
    """Return the sorted distinct `labels`. Of those that `normalize` makes equal, only the most frequent remains."""
    class_by_name: dict[str, Any] = {}
    for label in sort_by_frequency(labels):
        class_label = class_by_name.setdefault(normalize(label), label)
        if class_label != label:
            diagnostics.emit_note(
                "merged_labels",
                f"The label {label!r} is read as {class_label!r}.",
                "To keep them distinct, add data.exact_categories=true.",
            )
    return sorted(class_by_name.values())


def infer_classes(labels: pd.Series, source_name: str, normalize: LabelNormalizer) -> list[Any]:
    """Return the sorted classes of the training labels.

    Args:
        labels: The labels [N].
        source_name: The name of `labels` in messages.
        normalize: Labels that this maps to the same text are one class.

    Raises:
        UserError: If the labels look continuous, are constant, or have too many classes.
    """
    classes = merge_label_spellings(labels, normalize)
    if _is_continuous(labels, classes):
        raise UserError(
            f"{source_name} has {len(classes):,} different numbers, and looks continuous. "
            "Add data.task=regression, or write the classes as text.",
            code="ambiguous_label",
        )
    if len(classes) < 2:
        raise UserError(
            f"{source_name} has only the class {classes[0]!r}. Provide rows of at least two classes.",
            code="constant_target",
        )
    limits.check_limit("classes", len(classes), source_name)
    return classes


def find_class_indices(
    labels: pd.Series,
    classes: Sequence[object],
    source_name: str,
    normalize: LabelNormalizer,
) -> np.ndarray:
    """Return the int64 index [N] in `classes` of each label.

    Args:
        labels: The labels [N].
        classes: The classes of the training data.
        source_name: The name of `labels` in messages.
        normalize: A label matches a class if this maps both to the same text.

    Raises:
        UserError: If a label matches no class.
    """
    codes, uniques = pd.factorize(labels)
    distinct_labels = uniques.tolist()
    class_names = pd.Index([normalize(name) for name in classes], object)
    label_names = [normalize(label) for label in distinct_labels]
    class_indices = class_names.get_indexer(label_names)

    if (class_indices < 0).any():
        unknown_label = distinct_labels[class_indices.argmin()]
        hint = "Add rows of that class to the training data, or move these rows to a file for data.ood."
        similar_class = _find_similar_class(unknown_label, classes)
        if similar_class is not None:
            hint = f"It nearly matches {similar_class!r}; if that is intended, correct the label."
        raise UserError(
            f"{source_name} has the class {unknown_label!r}, which the training data lacks. {hint}",
            code="unknown_class",
        )
    return class_indices[codes].astype(np.int64)


def create_tuple_series(
    rows: Iterable[Iterable[object]], index: pd.Index | None, names: Sequence[object]
) -> pd.Series:
    """Return the labels of a multi-output task as a Series of tuples.

    Args:
        rows: The labels or targets of each row.
        index: The row numbers, or None to count from 0.
        names: The names of the outputs, or empty. They are stored as `attrs["classes"]`.
    """
    tuples = [tuple(row) for row in rows]
    labels = pd.Series(tuples, index, object)
    labels.attrs["classes"] = list(names)
    return labels


def check_output_names(task: Task, names: Sequence[object], source_name: str) -> None:
    """Raise `UserError` if `source_name` has too few or too many output `names` for the multi-output `task`."""
    if not task.accepts_classes(names):
        raise UserError(
            f"{source_name} has only {names!s:.100}. Provide at least two distinct labels or targets.",
            code="constant_target",
        )
    limits.check_limit("labels or targets", len(names), source_name)


def create_directory_labels_error(source_name: str) -> UserError:
    """Return the error for a multi-output task whose labels are the class directories in `source_name`."""
    return UserError(
        f"{source_name} has one class for each directory, but the task has several outputs. "
        "Provide an .npz file with x and y, and use data=arrays.",
        code="task_mismatch",
    )


def _find_joined_name(names: list[str], separator: str) -> str | None:
    """Return the first of `names` that looks like labels joined by `separator`, or None."""
    items_by_name = {}
    contexts_by_item: dict[str, set[tuple[int, bool]]] = {}
    for name in names:
        items = [item.strip(" []{}()'\"") for item in name.split(separator)]
        items_by_name[name] = items
        is_single_item = len(items) == 1
        for position, item in enumerate(items):
            contexts = contexts_by_item.setdefault(item, set())
            contexts.add((position, is_single_item))

    for name, items in items_by_name.items():
        is_number = separator == "," and name.replace(",", "").isdecimal()
        if is_number or len(items) == 1 or not all(items):
            continue
        if any(len(contexts_by_item[item]) > 1 for item in items):
            return name
    return None


def _can_be_distinct_classes(raw_dataset: RawDataset, name: str, variants: list[str]) -> bool:
    """Return whether the `variants` of the normalized label `name` may be different classes in `raw_dataset`."""
    differ_by_period = len(set(map(normalize_label, variants))) > 1
    is_variant = raw_dataset.labels.isin(variants).to_numpy()
    if differ_by_period or is_variant.all():
        return True
    if name in BOOLEAN_ALIASES:
        return False
    labels = raw_dataset.labels.to_numpy()
    return raw_dataset.is_predictable_from_inputs(labels[is_variant], is_variant)


def _is_continuous(labels: pd.Series, classes: list[Any]) -> bool:
    """Return whether `labels`, whose distinct values are `classes`, look like a regression target."""
    if len(classes) <= MAX_NUMERIC_CLASS_COUNT or isinstance(classes[0], str):
        return False
    if any(label % 1 for label in classes):
        return True
    class_sizes = labels.value_counts()
    rare_fraction = (class_sizes <= RARE_CLASS_SIZE).mean()
    has_many_rare_classes = rare_fraction > MAX_RARE_CLASS_FRACTION
    has_small_classes = class_sizes.mean() < MIN_MEAN_CLASS_SIZE
    return bool(has_many_rare_classes or has_small_classes)


def _find_similar_class(label: object, classes: Sequence[object]) -> object | None:
    """Return the one of `classes` of which `label` may be a misspelling, or None. Its digits must be the same."""
    label_digits = _extract_digits(label)
    classes_by_name = {}
    for class_label in classes:
        if _extract_digits(class_label) == label_digits:
            classes_by_name[_strip_punctuation(class_label)] = class_label

    matches = get_close_matches(
        _strip_punctuation(label), classes_by_name, n=1, cutoff=MIN_NAME_SIMILARITY
    )
    if not matches:
        return None
    return classes_by_name[matches[0]]


def _extract_digits(label: object) -> list[str]:
    return re.findall("[0-9]+", normalize_category(str(label)))


def _strip_punctuation(label: object) -> str:
    return normalize_category(str(label).strip(" .,;:!'\""))
