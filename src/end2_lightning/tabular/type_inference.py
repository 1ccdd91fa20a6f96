"""Select the usable columns of a training table, infer the type of each, and report why the others are dropped."""

import re
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from end2_lightning.config import TableDataConfig
from end2_lightning.tabular.association import has_association
from end2_lightning.tabular.cell_parser import normalize_category
from end2_lightning.tabular.schema import Column
from end2_lightning.tabular.table import Table, Target, to_name_list
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.privacy import MIN_SUPPORT_ROWS

if TYPE_CHECKING:
    from end2_lightning.data.splitting import SplitConstraints

ID_NAME_PATTERN = re.compile(r"(?i:(^|[ _.-])(uu|gu)?id$)|[a-z]I[Dd]$")
ROW_NUMBER_NAME_PATTERN = re.compile(
    r"(?i)^(unnamed.*|column \d+|__index.*|index|row|key|no\.?|nr\.?|#)$"
)

#: A column with at most this many distinct values is neither an identifier nor free text.
LOW_CARDINALITY_THRESHOLD = 20
#: A column is an identifier if a smaller fraction of its rows has a value that occurs more than once.
MIN_REPEATED_FRACTION = 0.3
#: A shorter run of consecutive integers may be a feature.
MIN_ROW_COUNTER_LENGTH = 10

#: A column is free text if more than this fraction of its first `TEXT_SAMPLE_SIZE` cells are phrases.
MIN_PHRASE_FRACTION = 0.3
TEXT_SAMPLE_SIZE = 1000
#: A phrase has this many words, or this many characters if it is not ASCII, as some scripts have no spaces.
MIN_PHRASE_WORDS = 3
MIN_PHRASE_CHARACTERS = 8

MAX_LISTED_NAMES = 30
MAX_LISTED_CATEGORIES = 5
MAX_LISTED_VARIANTS = 4

# The reasons for dropping a column, as they appear in messages.
_EMPTY_REASON = "it is empty"
_CONSTANT_REASON = "it is constant"
_IDENTIFIER_REASON = "it looks like an identifier"
_ROW_NUMBER_REASON = "it only numbers the rows"


def infer_column_types(
    table: Table, target: Target | None, config: TableDataConfig, case_sensitive_names: set[str]
) -> dict[str, str]:
    """Infer the type of each usable column, and report the columns that are dropped.

    Args:
        table: The cells of all rows.
        target: The label column or columns, which are not inputs.
        config: The columns in its `categorical`, `numeric` and `text` have that type, and are never dropped.
        case_sensitive_names: The result of `find_case_sensitive_columns`.

    Returns:
        `number`, `date`, `category` or `text` by column name, in the order of `table`.
    """
    declared_types = _get_declared_types(table, config)
    column_types = {}
    drop_reasons = {}
    for name in _list_input_names(table, target):
        if name in declared_types:
            column_types[name] = declared_types[name]
            continue

        column_type = _infer_base_type(table, name)
        reason = _find_drop_reason(table, name, column_type, name in case_sensitive_names)
        if reason == _IDENTIFIER_REASON and is_free_text(table, name):
            column_types[name] = "text"
        elif reason:
            drop_reasons[name] = reason
        elif column_type == "category" and _is_high_cardinality_text(table, name):
            column_types[name] = "text"
        else:
            column_types[name] = column_type

    _report_dropped_columns(table, drop_reasons)
    category_names = [name for name in column_types if column_types[name] == "category"]
    case_insensitive_names = [name for name in category_names if name not in case_sensitive_names]
    _report_merged_variants(table, case_insensitive_names)
    if not column_types:
        target_phrase = f" besides {target!r}" if target else ""
        raise UserError(
            f"{table.source_name} has no usable column{target_phrase}. List one in data.categorical or data.numeric.",
            code="no_usable_features",
        )
    return column_types


def find_group_specific_columns(
    table: Table, row_indices: np.ndarray, constraints: SplitConstraints, config: TableDataConfig
) -> list[str]:
    """Find and report the columns whose values only identify a split's groups, and so will not recur in new rows.

    Args:
        table: The cells of all rows.
        row_indices: The indices [n] of the training rows.
        constraints: The groups of those rows.
        config: The keys under `data`. A column with a declared role is never returned.

    Returns:
        The sorted column names.
    """
    declared_names = [
        *config.drop,
        *config.categorical,
        *config.numeric,
        *to_name_list(config.target),
        *to_name_list(config.text),
    ]
    declared_columns = {table.resolve_name(name) for name in declared_names if name}
    group_columns = (constraints.group_column, *constraints.other_group_columns)
    group_ids = constraints.group_ids.numpy()

    names = []
    for name in set(table.cells) - declared_columns:
        if _is_high_cardinality_text(table, name):  # its words recur, even if its values do not
            continue
        if name in group_columns or _is_group_specific(table, name, row_indices, group_ids):
            names.append(name)
    names.sort()

    if names:
        listed_names = console.format_list([repr(name) for name in names], MAX_LISTED_NAMES)
        diagnostics.emit_note(
            "entity_column",
            f"Left out {listed_names}, whose values will not recur in new rows.",
            "If they will, add data.split=random.",
        )
    return names


def find_case_sensitive_columns(
    table: Table,
    target: Target | None,
    config: TableDataConfig,
    train_indices: np.ndarray,
    labels: np.ndarray,
) -> set[str]:
    """Return the categorical columns whose variants, such as `AA` and `Aa` or `None` and empty, must not be merged.

    Variants stay distinct if their labels differ, or if merging them would leave the column without information.

    Args:
        table: The cells of all rows.
        target: The label column or columns, which are not inputs.
        config: If its `exact_categories` is true, all variants stay distinct.
        train_indices: The indices [n] of the training rows.
        labels: The training labels, [n] or [n, L].
    """
    declared_names = {table.resolve_name(name) for name in config.categorical}
    case_sensitive_names = set()
    for name in _list_input_names(table, target):
        is_categorical = name in declared_names or table.get_column_type(name) == "category"
        if not is_categorical or not _list_merged_variants(table, name):
            continue

        categories = table.get_categories(name)
        variants = table.get_categories(name, is_case_sensitive=True)
        train_categories = categories[train_indices]
        train_variants = variants[train_indices]
        if (
            config.exact_categories
            or _has_only_variants(categories, variants)
            or _has_label_dependent_variants(train_categories, train_variants, labels)
        ):
            case_sensitive_names.add(name)
    return case_sensitive_names


def is_free_text(table: Table, name: str) -> bool:
    """Return whether the column `name` of `table` is not constant, and enough of its cells are phrases."""
    sample = table.get_texts(name).head(TEXT_SAMPLE_SIZE)
    texts = [text for text in sample if text]
    if len(set(texts)) < 2:
        return False
    phrase_count = sum(map(_is_phrase, texts))
    return phrase_count > MIN_PHRASE_FRACTION * len(texts)


def create_unfitted_column(table: Table, name: str, column_type: str) -> Column:
    """Return a `Column` that can encode the column `name` of `table`, whose `column_type` is `number` or `date`."""
    if column_type != "date":
        return Column(name, column_type)
    return Column(
        name,
        column_type,
        has_timezone=table.has_timezone(name),
        has_serial_dates=table.parse_column(name).has_serial_dates,
    )


def _list_input_names(table: Table, target: Target | None) -> list[str]:
    target_names = to_name_list(target)
    return [name for name in table.cells if name not in target_names]


def _get_declared_types(table: Table, config: TableDataConfig) -> dict[str, str]:
    column_types = {}
    for name in config.categorical:
        column_types[table.resolve_name(name)] = "category"
    for name in config.numeric:
        column_types[table.resolve_name(name)] = "number"
    for name in to_name_list(config.text):
        column_types[table.resolve_name(name)] = "text"
    return column_types


def _infer_base_type(table: Table, name: str) -> str:
    """Return the type of the column's cells, except that integers under a name such as `store_id` are categories."""
    column_type = table.get_column_type(name)
    if column_type == "number" and ID_NAME_PATTERN.search(name):
        is_fractional = table.get_numbers_or_nan(name) % 1 > 0
        if not is_fractional.any():
            return "category"
    return column_type


def _find_drop_reason(
    table: Table, name: str, column_type: str, is_case_sensitive: bool
) -> str | None:
    """Return why the column `name` is not usable as a feature, or None if it is."""
    if column_type == "category":
        categories = table.get_categories(name, is_case_sensitive)
        values = categories[categories != ""]
    else:
        codes = table.get_codes(create_unfitted_column(table, name, column_type))
        values = codes[~table.get_missing_mask(name)]

    distinct_count = len(pd.unique(values))
    if distinct_count == 0:
        return _EMPTY_REASON
    if distinct_count == 1 and len(values) == len(table):
        return _CONSTANT_REASON

    is_unique = distinct_count == len(table) and len(table) > 2
    if column_type == "category":
        if is_unique or _is_mostly_unique(values):
            return _IDENTIFIER_REASON
        return None
    if column_type == "date" or (values % 1).any():
        return None

    is_consecutive = (
        distinct_count >= MIN_ROW_COUNTER_LENGTH and np.ptp(values) == distinct_count - 1
    )
    has_other_inputs = len(table.cells.columns) > 2
    if is_unique and is_consecutive and has_other_inputs:
        return _ROW_NUMBER_REASON
    if ROW_NUMBER_NAME_PATTERN.search(name) and (is_unique or _is_mostly_unique(values)):
        return _ROW_NUMBER_REASON
    return None


def _is_mostly_unique(values: np.ndarray) -> bool:
    """Return whether `values` [n] has a high cardinality, and few of its elements occur more than once."""
    value_indices, _ = pd.factorize(values)
    counts = np.bincount(value_indices)
    if len(counts) <= LOW_CARDINALITY_THRESHOLD:
        return False
    repeated_count = counts[counts > 1].sum()
    return bool(repeated_count < MIN_REPEATED_FRACTION * len(values))


def _is_group_specific(
    table: Table, name: str, row_indices: np.ndarray, group_ids: np.ndarray
) -> bool:
    """Return whether the column `name` has categories that repeat among `row_indices`, but seldom across groups."""
    if _infer_base_type(table, name) != "category":
        return False
    categories = table.get_categories(name)[row_indices]
    pairs = pd.DataFrame({"category": categories, "group_id": group_ids})
    distinct_pairs = pairs[pairs["category"] != ""].drop_duplicates()
    if not _is_mostly_unique(distinct_pairs["category"].to_numpy()):
        return False
    return not _is_mostly_unique(pairs["category"].to_numpy())


def _is_phrase(text: str) -> bool:
    if len(text.split()) >= MIN_PHRASE_WORDS:
        return True
    return len(text) >= MIN_PHRASE_CHARACTERS and not text.isascii()


def _is_high_cardinality_text(table: Table, name: str) -> bool:
    """Return whether the column `name` is free text, most of whose rows are too rare to be learned as categories."""
    if table.get_column_type(name) != "category" or not is_free_text(table, name):
        return False
    texts = table.get_texts(name)
    counts = texts[texts != ""].value_counts()
    if len(counts) <= LOW_CARDINALITY_THRESHOLD:
        return False
    rare_row_count = counts[counts < MIN_SUPPORT_ROWS].sum()
    return rare_row_count > counts.sum() / 2


def _has_only_variants(categories: np.ndarray, variants: np.ndarray) -> bool:
    """Return whether there is at most one of the `categories` [N], so that only its `variants` [N] are informative."""
    is_present = categories != ""
    if len(set(categories[is_present])) > 1:
        return False
    return len(set(variants[is_present])) != 1


def _has_label_dependent_variants(
    categories: np.ndarray, variants: np.ndarray, labels: np.ndarray
) -> bool:
    """Return whether `labels` depend on the `variants` [n] within one of the most frequent `categories` [n]."""
    summary = pd.Series(variants).groupby(categories).agg(["nunique", "size"])
    row_counts = summary["size"][summary["nunique"] > 1]
    tested_categories = row_counts.nlargest(LOW_CARDINALITY_THRESHOLD).index
    label_columns = np.nan_to_num(labels.reshape(len(labels), -1).T)
    for category in tested_categories:
        is_in_category = categories == category
        category_labels = list(label_columns[:, is_in_category])
        if has_association(variants[is_in_category], category_labels, len(tested_categories)):
            return True
    return False


def _list_merged_variants(table: Table, name: str) -> list[list[str]]:
    """Return each group of variants in the column `name` that normalizes to one category, or to a missing value."""
    variants = table.parse_column(name).get_category_names(table.decimal, is_case_sensitive=True)
    missing_values = table.parse_options.missing_values
    variants_by_category: dict[str, list[str]] = {}
    for variant in set(variants):
        category = "" if missing_values.is_missing(variant) else normalize_category(variant)
        variants_by_category.setdefault(category, []).append(variant)

    groups = [sorted(group) for group in variants_by_category.values() if len(group) > 1]
    return sorted(groups)


def _report_dropped_columns(table: Table, reasons: dict[str, str]) -> None:
    """Emit one note for each combination of reason and overriding key. `reasons` is keyed by column name."""
    grouped_names: dict[tuple[str, str], list[str]] = {}
    for name, reason in reasons.items():
        is_numeric = table.get_column_type(name) == "number"
        key = "data.numeric" if is_numeric else "data.categorical"
        grouped_names.setdefault((reason, key), []).append(repr(name))

    for (reason, key), names in grouped_names.items():
        subject = names[0]
        if len(names) > 1:
            subject = f"each of {console.format_list(names, MAX_LISTED_NAMES)}"
        hint = f"To use it, list it in {key}"
        if reason == _IDENTIFIER_REASON:
            hint += ", or in data.text if it has words"
        diagnostics.emit_note("column_left_out", f"Left out {subject}: {reason}.", f"{hint}.")


def _report_merged_variants(table: Table, names: list[str]) -> None:
    """Emit a note for each of the columns `names` in which variants are merged, up to `MAX_LISTED_NAMES` notes."""
    note_count = 0
    for name in names:
        descriptions = []
        for variants in _list_merged_variants(table, name):
            quoted_variants = [f"{variant!r:.40}" for variant in variants[:MAX_LISTED_VARIANTS]]
            descriptions.append(" and ".join(quoted_variants))
        if not descriptions:
            continue

        listed_variants = console.format_list(descriptions, MAX_LISTED_CATEGORIES, "; ")
        diagnostics.emit_note(
            "merged_spellings",
            f"In {name!r}, these are read as one category: {listed_variants}.",
            "To keep them distinct, add data.exact_categories=true.",
        )
        note_count += 1
        if note_count == MAX_LISTED_NAMES:
            return
