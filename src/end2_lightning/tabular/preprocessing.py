"""Fit the encoding of a table's columns to its training rows, and compute the features of all its rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from end2_lightning.config import TableDataConfig
from end2_lightning.tabular.column_reports import (
    print_column_summary,
    report_coerced_cells,
    report_rare_categories,
    report_serial_dates,
    report_truncated_texts,
)
from end2_lightning.tabular.row_parser import RowEncoder
from end2_lightning.tabular.schema import (
    UNSEEN_CODE,
    Column,
    StatisticsLayout,
    TableSchema,
    TextLayout,
)
from end2_lightning.tabular.table import Table, Target
from end2_lightning.tabular.target_leakage import report_leaking_columns
from end2_lightning.tabular.text_features import (
    Vocabulary,
    compute_tf_idf,
    fit_term_weights,
    fit_terms,
)
from end2_lightning.tabular.type_inference import (
    create_unfitted_column,
    find_case_sensitive_columns,
    infer_column_types,
)
from end2_lightning.utils import diagnostics, limits
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.privacy import (
    MIN_SUPPORT_ROWS,
    has_min_support,
    microaggregate_values,
    partition_rows,
)

#: Returns the embeddings [n, E] of n texts, or None if no encoder applies.
EmbedFunction = Callable[[list[str]], np.ndarray | None]

#: A category's mean target is smoothed with this many pseudo-rows that have the global mean.
PRIOR_ROW_COUNT = 2.0
DAYS_PER_YEAR = 365.2425
DAYS_PER_WEEK = 7.0
#: The fold of the rows whose targets are excluded from every statistic.
HELD_OUT_FOLD = -1
#: The peak memory of a run for one feature of one row: five float64 copies.
BYTES_PER_FEATURE = 5 * 8
#: Prevents division by zero if all embeddings are equal.
_NORM_EPSILON = 1e-12


@dataclass(frozen=True)
class _TrainingRows:
    """The n training rows of a table. The fields are the arguments of `fit_columns`."""

    indices: np.ndarray
    targets: np.ndarray
    folds: np.ndarray
    group_ids: np.ndarray


def fit_columns(
    table: Table,
    target: Target | None,
    config: TableDataConfig,
    train_indices: np.ndarray,
    targets: np.ndarray,
    labels: np.ndarray,
    folds: np.ndarray,
    group_ids: np.ndarray | None = None,
    embed: EmbedFunction | None = None,
    entity_reasons: Mapping[str, str] | None = None,
) -> tuple[TableSchema, np.ndarray, np.ndarray | None]:
    """Fit the encoding of each usable column, and compute the features of all rows.

    Column types and cell formats are inferred from all N rows. All statistics are fitted to the n training rows.

    Args:
        table: The cells of all rows.
        target: The label column or columns, which are not inputs.
        config: The keys under `data`.
        train_indices: The indices [n] of the training rows.
        targets: The training targets [n, T] of target encoding and of the text models.
        labels: The training labels, [n] or [n, L], as class indices or floats. They are used to detect leakage.
        folds: The fold [n] of each training row. A row's target statistics are computed from the other folds.
        group_ids: The entity IDs of each training row, [n] or [n, K]. By default each row is its own entity.
        embed: A pretrained text encoder, from which the text models also learn.
        entity_reasons: The columns that may identify entities and must not be inputs, each with the reason.

    Returns:
        The fitted schema, the float64 features [N, F], and the text embeddings [N, E] if any were computed. The
        embeddings are zero outside the training rows.
    """
    file_column_names = table.cells.columns.tolist()
    if target:
        target = table.resolve_target(target)
    table = table.drop_columns(config.drop, target)
    if group_ids is None:
        group_ids = np.arange(len(train_indices))
    train = _TrainingRows(train_indices, targets, folds, group_ids)

    case_sensitive_names = find_case_sensitive_columns(table, target, config, train_indices, labels)
    column_types = infer_column_types(table, target, config, case_sensitive_names)
    if entity_reasons:
        column_types = _exclude_entity_columns(column_types, entity_reasons, table.source_name)

    text_names = [name for name in column_types if column_types[name] == "text"]
    text_columns, embeddings = _fit_text_columns(table, text_names, train, embed)
    columns, codes = _fit_each_column(
        table, column_types, text_columns, case_sensitive_names, config, train
    )
    columns, codes = _drop_featureless_columns(columns, codes, train_indices, table.source_name)
    codes = append_text_tokens(columns, codes, table)

    schema = _build_schema(table, columns, config, file_column_names, target)
    _check_feature_limits(table, schema)
    print_column_summary(table, schema)

    declared_names = [*config.categorical, *config.numeric]
    exempt_names = [table.resolve_name(name) for name in declared_names if table.has_column(name)]
    report_leaking_columns(schema, codes[:, : len(columns)], train_indices, labels, exempt_names)

    features = compute_out_of_fold_features(
        schema, codes, train_indices, targets, folds, embeddings
    )
    return schema, features, embeddings


def append_text_tokens(columns: list[Column], codes: np.ndarray, table: Table) -> np.ndarray:
    """Return `codes` [N, C], followed by the tokens of those `columns` of `table` that are texts."""

    def get_texts(column_index: int) -> list[str]:
        return table.get_texts(columns[column_index].name).tolist()

    encoder = RowEncoder(columns, table.parse_options, table.source_name)
    return encoder.append_tokens(codes, get_texts)


def sort_by_frequency(values: pd.Series) -> list:
    """Return the distinct `values` by descending count. Equal counts sort by value, so row order has no effect."""
    counts = values.value_counts().sort_index()
    return counts.sort_values(ascending=False, kind="stable").index.tolist()


def _exclude_entity_columns(
    column_types: dict[str, str], reasons: Mapping[str, str], source_name: str
) -> dict[str, str]:
    """Return `column_types` without the columns in `reasons`, and report each of those."""
    remaining_types = {}
    excluded_names = []
    for name, column_type in column_types.items():
        if name in reasons:
            excluded_names.append(name)
        else:
            remaining_types[name] = column_type

    hint = "If the saved model may store its values, list it in data.categorical, data.numeric or data.text."
    if not remaining_types:
        name = excluded_names[0]
        raise UserError(
            f"{source_name} has no usable column. {name!r} is left out: {reasons[name]}. {hint}",
            code="no_usable_features",
        )
    for name in excluded_names:
        diagnostics.emit_note(
            "column_left_out", f"Left out {name!r} for privacy: {reasons[name]}.", hint
        )
    return remaining_types


def _fit_text_columns(
    table: Table, names: list[str], train: _TrainingRows, embed: EmbedFunction | None
) -> tuple[dict[str, Column], np.ndarray | None]:
    """Fit the text columns `names`. Return those that have storable terms by name, and any embeddings [N, E]."""
    if not names:
        return {}, None
    texts_by_column = [table.get_texts(name).iloc[train.indices].tolist() for name in names]
    vocabulary = Vocabulary.fit(texts_by_column, train.group_ids)

    train_embeddings = None
    if embed and vocabulary.words:
        train_embeddings = _compute_embeddings(texts_by_column, embed)

    columns = {}
    for name, texts in zip(names, texts_by_column, strict=True):
        tokens, is_truncated = vocabulary.tokenize(texts)
        terms = fit_terms(
            tokens, vocabulary.size, train.targets, train.group_ids, train.folds, train_embeddings
        )
        if terms is None:
            diagnostics.emit_note(
                "column_left_out",
                f"Left out {name!r}: no word of its texts is in {MIN_SUPPORT_ROWS} training rows.",
            )
            continue
        has_empty_texts = not tokens.any(1).all()
        columns[name] = Column(
            name, "text", has_missing_values=has_empty_texts, vocabulary=vocabulary, terms=terms
        )
        report_truncated_texts(name, vocabulary.max_length, is_truncated)

    if train_embeddings is None:
        return columns, None
    embeddings = np.zeros((len(table), train_embeddings.shape[1]), np.float32)
    embeddings[train.indices] = train_embeddings
    return columns, embeddings


def _compute_embeddings(
    texts_by_column: list[list[str]], embed: EmbedFunction
) -> np.ndarray | None:
    """Return the embeddings [n, E] of each row's concatenated texts, centered and scaled to a unit RMS norm."""
    row_texts = [" ".join(texts) for texts in zip(*texts_by_column, strict=True)]
    embeddings = embed(row_texts)
    if embeddings is None:
        return None
    embeddings = embeddings - embeddings.mean(0)
    squared_norms = np.square(embeddings).sum(1)
    rms_norm = np.sqrt(squared_norms.mean())
    return embeddings / (rms_norm + _NORM_EPSILON)


def _fit_each_column(
    table: Table,
    column_types: dict[str, str],
    text_columns: dict[str, Column],
    case_sensitive_names: set[str],
    config: TableDataConfig,
    train: _TrainingRows,
) -> tuple[list[Column], np.ndarray]:
    """Return the C fitted columns in order, and their codes [N, C]. A text column that was not fitted is omitted."""
    names = [name for name in column_types if column_types[name] != "text" or name in text_columns]
    numeric_names = {table.resolve_name(name) for name in config.numeric}
    partitions = partition_rows(len(train.indices), train.group_ids)

    columns = []
    codes = np.zeros((len(table), len(names)))
    for index, name in enumerate(names):
        column_type = column_types[name]
        if column_type == "text":
            column = text_columns[name]
        elif column_type == "category":
            is_case_sensitive = name in case_sensitive_names
            column, column_codes = _fit_categories(
                table, name, train, is_case_sensitive, config.keep_rare_categories
            )
            codes[:, index] = column_codes
        else:
            column = create_unfitted_column(table, name, column_type)
            column = replace(column, coerces_text=name in numeric_names)
            column_codes = table.get_codes(column)
            codes[:, index] = column_codes
            report_serial_dates(column, column_codes)
            report_coerced_cells(table, column, column_codes)
            column = _fit_numeric_column(
                column, column_codes[train.indices], train.group_ids, partitions
            )
        columns.append(column)
    return columns, codes


def _fit_numeric_column(
    column: Column, codes: np.ndarray, group_ids: np.ndarray, partitions: list[np.ndarray]
) -> Column:
    """Fit a `column` of numbers or dates to its training `codes` [n]. `partitions` is `partition_rows` of all n."""
    is_present = ~np.isnan(codes)
    values = codes[is_present]
    has_missing_values = not is_present.all()

    periods = []
    if column.column_type == "date":
        periods = [DAYS_PER_YEAR, DAYS_PER_WEEK]
        has_time_of_day = (values % 1).any()
        if has_time_of_day:
            periods.append(1.0)  # the daily cycle

    if has_missing_values:
        # The median of too few rows would disclose their values.
        is_supported = has_min_support(is_present, group_ids)
        if not is_supported[is_present].any():
            return replace(column, fill_value=0.0, has_missing_values=True, periods=periods)
        partitions = partition_rows(len(values), group_ids[is_present])
    aggregated_values = microaggregate_values(values, partitions)
    median = float(np.median(aggregated_values))
    return replace(
        column, fill_value=median, has_missing_values=has_missing_values, periods=periods
    )


def _fit_categories(
    table: Table,
    name: str,
    train: _TrainingRows,
    is_case_sensitive: bool,
    keep_rare_categories: bool,
) -> tuple[Column, np.ndarray]:
    """Return the fitted categorical column `name` and its codes [N].

    Unless `keep_rare_categories` is true, a category or alias is stored only if enough rows and entities have it.
    """
    cells = table.parse_column(name)
    category_names = cells.get_category_names(table.decimal, is_case_sensitive)
    cell_indices = cells.distinct_indices[train.indices]

    train_categories = category_names[cell_indices]
    is_storable = has_min_support(train_categories, train.group_ids) | keep_rare_categories
    storable_categories = pd.Series(train_categories[is_storable], dtype=object)
    ranked_categories = sort_by_frequency(storable_categories)
    ranked_categories = ranked_categories[: limits.MAX_KNOWN_CATEGORIES]
    column = Column(
        name,
        "category",
        categories=sorted(ranked_categories[: limits.MAX_ONE_HOT_CATEGORIES]),
        rare_categories=sorted(ranked_categories[limits.MAX_ONE_HOT_CATEGORIES :]),
        is_case_sensitive=is_case_sensitive,
    )
    codes = table.get_codes(column)

    statistics = []
    if column.rare_categories:
        train_codes = codes[train.indices].astype(int)
        is_seen = train_codes != UNSEEN_CODE
        category_count = len(ranked_categories)
        statistics = _compute_statistics(
            train_codes[is_seen], category_count, train.targets[is_seen]
        ).tolist()

    is_storable_cell = has_min_support(cell_indices, train.group_ids) | keep_rare_categories
    categories_by_text = {}
    for index in np.unique(cell_indices[is_storable_cell]):
        categories_by_text[cells.texts[index]] = category_names[index]
    aliases = _select_aliases(column, categories_by_text)
    return replace(column, statistics=statistics, category_aliases=aliases), codes


def _select_aliases(column: Column, categories_by_text: dict[str, str]) -> dict[str, str]:
    """Return the sorted entries whose text differs from its known category by more than ASCII letter case."""
    aliases = {}
    for text, category in sorted(categories_by_text.items()):
        if not category or category not in column.category_codes:
            continue
        ascii_lower_text = text.encode().lower().decode()
        if category not in (text, ascii_lower_text):
            aliases[text] = category
    return aliases


def _compute_statistics(codes: np.ndarray, category_count: int, targets: np.ndarray) -> np.ndarray:
    """Return each category's smoothed mean `targets` [n, T] and log(1 + row count), as [category_count + 1, T + 1].

    The last row is for an unseen category.
    """
    row_counts = np.bincount(codes, minlength=category_count + 1)[:, None]
    target_sums = np.zeros((category_count + 1, targets.shape[1]))
    np.add.at(target_sums, codes, targets)
    prior_sums = PRIOR_ROW_COUNT * targets.mean(0)
    smoothed_means = (target_sums + prior_sums) / (row_counts + PRIOR_ROW_COUNT)
    return np.hstack([smoothed_means, np.log1p(row_counts)])


def _drop_featureless_columns(
    columns: list[Column], codes: np.ndarray, train_indices: np.ndarray, source_name: str
) -> tuple[list[Column], np.ndarray]:
    """Return `columns` and `codes` [N, C] without the columns whose categories are all too rare to be stored."""
    if not columns:
        raise UserError(
            f"{source_name} has only texts without common words. Add rows, or use data=text.",
            code="no_usable_features",
        )

    hint = "If the saved model may store their names and statistics, add data.keep_rare_categories=true."
    used_indices = [index for index, column in enumerate(columns) if column.feature_count]
    if not used_indices:
        raise UserError(
            f"{source_name} has only categories of fewer than {MIN_SUPPORT_ROWS} training rows or entities. {hint}",
            code="no_usable_features",
        )

    report_rare_categories(columns, codes, train_indices, hint)
    used_columns = [columns[index] for index in used_indices]
    return used_columns, codes[:, used_indices]


def _build_schema(
    table: Table,
    columns: list[Column],
    config: TableDataConfig,
    file_column_names: list[str],
    target: Target | None,
) -> TableSchema:
    has_dates = any(column.column_type == "date" for column in columns)
    return TableSchema(
        columns=columns,
        missing_values=config.missing,
        day_first=table.day_first if has_dates else None,
        decimal=table.get_confirmed_decimal(),
        timezone=config.timezone,
        header=config.header,
        file_column_names=file_column_names,
        target=target,
        encoding=table.parse_options.encoding,
    )


def _check_feature_limits(table: Table, schema: TableSchema) -> None:
    feature_count = schema.feature_map.feature_count
    limits.check_limit("features", feature_count, table.source_name)
    required_bytes = BYTES_PER_FEATURE * feature_count * len(table)
    limits.check_memory(
        required_bytes, table.source_name, "Use fewer rows, or list columns in data.drop."
    )


def compute_out_of_fold_features(
    columns: TableSchema,
    codes: np.ndarray,
    train_indices: np.ndarray,
    targets: np.ndarray,
    folds: np.ndarray,
    embeddings: np.ndarray | None = None,
) -> np.ndarray:
    """Return the features [N, F] of `codes`, such that no training row's features depend on its own target.

    Args:
        columns: The fitted schema.
        codes: The codes [N, C] of all rows, followed by their text tokens.
        train_indices: The indices [n] of the training rows.
        targets: The training targets [n, T].
        folds: The fold [n] of each training row. Rows in `HELD_OUT_FOLD` contribute to no other row's features.
        embeddings: The text embeddings [N, E] that `fit_columns` returned.
    """
    features = columns.feature_map(codes)
    for statistics_layout in columns.feature_map.statistics:
        train_codes = codes[train_indices, statistics_layout.column_index].astype(int)
        _write_category_statistics(
            features, statistics_layout, train_codes, train_indices, targets, folds
        )
    for text_layout in columns.feature_map.text_layouts:
        tokens = codes[train_indices, text_layout.token_slice]
        _write_text_scores(features, text_layout, tokens, train_indices, targets, folds, embeddings)
    return features


def _write_category_statistics(
    features: np.ndarray,
    layout: StatisticsLayout,
    train_codes: np.ndarray,
    train_indices: np.ndarray,
    targets: np.ndarray,
    folds: np.ndarray,
) -> None:
    """Overwrite the training rows' statistics of one categorical column in `features` with out-of-fold values."""
    is_seen = train_codes != UNSEEN_CODE
    for fold in np.unique(folds):
        is_in_fold = is_seen & (folds == fold)
        is_out_of_fold = is_seen & (folds != fold) & (folds != HELD_OUT_FOLD)
        statistics = _compute_statistics(
            train_codes[is_out_of_fold], len(layout.values), targets[is_out_of_fold]
        )
        fold_codes = train_codes[is_in_fold]
        features[train_indices[is_in_fold], layout.feature_slice] = statistics[fold_codes]

    # The frequency is leave-one-out, log(1 + other rows), as it is for a new row.
    seen_codes = train_codes[is_seen]
    row_counts = np.bincount(seen_codes)[seen_codes]
    frequency_index = layout.feature_slice.stop - 1
    features[train_indices[is_seen], frequency_index] = np.log(row_counts)


def _write_text_scores(
    features: np.ndarray,
    layout: TextLayout,
    tokens: np.ndarray,
    train_indices: np.ndarray,
    targets: np.ndarray,
    folds: np.ndarray,
    embeddings: np.ndarray | None,
) -> None:
    """Overwrite the training rows' scores of one text column in `features` with out-of-fold values."""
    terms = layout.terms
    matrix = compute_tf_idf(tokens, layout.vocabulary_size, terms)
    # The first feature is the fraction of known words, which does not depend on the targets.
    score_slice = slice(layout.feature_slice.start + 1, layout.feature_slice.stop)
    # Folds are merged in pairs, which halves the number of regressions.
    folds = np.where(folds < 0, folds, folds // 2)

    for fold in np.unique(folds):
        fold_rows = np.flatnonzero(folds == fold)
        fit_rows = np.flatnonzero((folds != fold) & (folds != HELD_OUT_FOLD))
        scores = np.zeros((len(fold_rows), targets.shape[1]))
        if len(fit_rows):
            fit_embeddings = None if embeddings is None else embeddings[train_indices[fit_rows]]
            weights = fit_term_weights(
                matrix[fit_rows],
                targets[fit_rows],
                fit_embeddings,
                terms.penalty,
                terms.teacher_weight,
            )
            scores = matrix[fold_rows] @ weights
        features[train_indices[fold_rows], score_slice] = scores
