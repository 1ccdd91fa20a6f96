"""Ingest tables: fit the schema to the training rows, and compute features without leaking labels."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from end2_lightning.config import TableDataConfig, UserDataConfig
from end2_lightning.data.dataset import Labelled
from end2_lightning.data.sources import Source
from end2_lightning.ingestion.duplicates import DuplicateIndex
from end2_lightning.ingestion.ingestor import FittedInputs, RowIngestor
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.ingestion.row_hashes import hash_array_rows
from end2_lightning.tabular.entity_columns import select_entity_columns
from end2_lightning.tabular.file_reader import read_table
from end2_lightning.tabular.input_kind import TableKind
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.preprocessing import (
    HELD_OUT_FOLD,
    EmbedFunction,
    append_text_tokens,
    compute_out_of_fold_features,
    fit_columns,
)
from end2_lightning.tabular.schema import TableSchema
from end2_lightning.tabular.table import Table, to_name_list
from end2_lightning.tabular.target_statistics import compute_encoding_targets
from end2_lightning.tabular.total_rows import drop_total_rows
from end2_lightning.tabular.type_inference import find_group_specific_columns
from end2_lightning.tasks.base import Task
from end2_lightning.utils.text_normalization import normalize_name

#: The keys under `data` that assign a role to columns. If several name one column, the last takes precedence.
ROLE_KEYS = ("drop", "text", "categorical", "numeric", "weight", "target")


@dataclass(frozen=True, eq=False)
class FittedTable(FittedInputs):
    """A fitted table, with the data that is needed to recompute its target encodings for a fold.

    Attributes:
        raw_dataset: All N rows of the file.
        task: The task that the labels are for.
        text_embeddings: The pretrained encoder's embeddings [N, E] of the text columns, if there are any.
    """

    input_kind: TableKind
    raw_dataset: RawDataset
    task: Task
    text_embeddings: np.ndarray | None

    def compute_fold_inputs(self, dataset: Labelled, train_count: int) -> Tensor | Source:
        """Recompute the target encodings and text scores of `dataset` from only its first `train_count` labels."""
        schema = self.input_kind.columns
        if not schema.feature_map.statistics and not schema.vocabulary:
            return dataset.inputs

        table = self.raw_dataset.table
        if not table:
            parse_options = self.input_kind.reader.parse_options
            table = Table(
                self.raw_dataset.inputs, self.raw_dataset.inputs_source_name, parse_options
            )

        assert dataset.row_indices is not None
        row_indices = dataset.row_indices.numpy()
        codes = _encode_training_table(schema, table)[row_indices]
        embeddings = None
        if self.text_embeddings is not None:
            embeddings = self.text_embeddings[row_indices]

        row_count = len(dataset)
        fold_ids = np.full(row_count, HELD_OUT_FOLD, int)
        fold_ids[:train_count] = dataset[:train_count].splitter.assign_target_encoding_folds()
        targets = compute_encoding_targets(self.task, dataset.labels)
        features = compute_out_of_fold_features(
            schema, codes, np.arange(row_count), targets, fold_ids, embeddings
        )
        return torch.from_numpy(features)


@dataclass(frozen=True, eq=False)
class TableIngestor(RowIngestor):
    """The `Ingestor` of rows with named columns. Its methods require a `TableDataConfig`."""

    input_kind: TableKind

    def find_duplicates(self, raw_dataset: RawDataset, config: UserDataConfig) -> DuplicateIndex:
        """Index `raw_dataset` by the fitted columns or, before the fit, by all columns that `config` does not drop."""
        is_dataframe = isinstance(raw_dataset.inputs, pd.DataFrame)
        if raw_dataset.table is None and not is_dataframe:
            return super().find_duplicates(raw_dataset, config)

        assert isinstance(config, TableDataConfig)
        table = _get_table(raw_dataset, config)
        dropped_columns = [
            table.resolve_name(name) for name in config.drop if table.has_column(name)
        ]
        schema = self.input_kind.columns
        # With `target=`, a file of new rows has its labels under another name.
        target_columns = [name for name in to_name_list(schema.target) if table.has_column(name)]
        input_table = table.drop_columns([*dropped_columns, *target_columns])

        cells = _collect_compared_cells(input_table, schema.names)
        if not cells:  # without a usable column, all rows are distinct
            cells[""] = pd.Series(np.arange(len(table), dtype=float))
        duplicate_index = DuplicateIndex.from_cells(pd.DataFrame(cells))
        return replace(duplicate_index, table=table, dropped_columns=dropped_columns)

    def fit(
        self,
        raw_dataset: RawDataset,
        train: Labelled,
        task: Task,
        config: UserDataConfig,
        embed: EmbedFunction | None = None,
    ) -> FittedTable:
        """Fit the schema to the training rows, and compute the features [N, F], each without its row's target.

        Args:
            raw_dataset: All rows of the file.
            train: The training rows. `train.row_indices` contains their indices in `raw_dataset`.
            task: The task that the labels are for.
            config: The keys under `data`.
            embed: A pretrained encoder for the text columns.
        """
        assert isinstance(config, TableDataConfig)
        assert train.row_indices is not None
        table = _get_table(raw_dataset, config)
        train_indices = train.row_indices.numpy()
        targets = compute_encoding_targets(task, train.labels)
        fold_ids = train.splitter.assign_target_encoding_folds()

        # Only the user's keys make a possible entity column an input. A pandas dtype, which is added below, does not.
        entity_reasons = select_entity_columns(table, config)
        for name in (*config.categorical, *config.numeric, *to_name_list(config.text)):
            entity_reasons.pop(table.resolve_name(name), None)

        time_column = None
        if train.constraints:
            time_column = train.constraints.time_column
            group_columns = find_group_specific_columns(
                table, train_indices, train.constraints, config
            )
            config = replace(config, drop=[*config.drop, *group_columns])
        if isinstance(raw_dataset.inputs, pd.DataFrame):
            config = _declare_categorical_dtypes(config, raw_dataset.inputs)

        schema, features, embeddings = fit_columns(
            table,
            self.input_kind.columns.target,
            config,
            train_indices,
            targets,
            train.labels.numpy(),
            fold_ids,
            train.privacy_group_ids,
            embed,
            entity_reasons,
        )
        schema = replace(schema, time_column=time_column)
        input_kind = TableKind.from_columns(
            schema, parse_options=table.parse_options, sheet=config.sheet
        )
        code_hashes = hash_array_rows(_encode_training_table(schema, table))
        input_kind = replace(input_kind, code_hashes=code_hashes)
        return FittedTable(input_kind, torch.from_numpy(features), raw_dataset, task, embeddings)


def open_table(
    path: Path, config: TableDataConfig, task: Task, is_categorical: bool
) -> tuple[TableKind, RawDataset]:
    """Read a table and its labels. The input columns are fitted later, after the rows have been split.

    Args:
        path: The table file.
        config: The keys under `data`.
        task: The task that the labels are for.
        is_categorical: Whether `data.categorical` lists the target.

    Returns:
        The unfitted input kind, and the rows.
    """
    parse_options = _build_parse_options(config)
    table = read_table(path, to_name_list(config.target), parse_options, config.sheet)
    target = table.resolve_target(config.target)
    table = drop_total_rows(table, target)

    reduced_table = table.drop_columns(config.drop, target)
    raw_dataset = RawDataset.from_table(
        reduced_table, target, create_label_reader(task), is_categorical
    )
    # The dropped columns are not inputs, but may still identify the entities to hold out.
    raw_dataset = replace(raw_dataset, inputs=table, table=table)
    input_kind = TableKind.from_columns(TableSchema([], target=target))
    return input_kind, raw_dataset


def attach_target_column(
    raw_dataset: RawDataset,
    config: TableDataConfig,
) -> tuple[TableKind, RawDataset, TableDataConfig]:
    """Join a DataFrame and its labels into one table.

    Args:
        raw_dataset: Rows whose inputs are a DataFrame, and whose labels have a name.
        config: The keys under `data`.

    Returns:
        The input kind, the rows and the configuration that a file with that table would have.
    """
    labels = raw_dataset.labels
    target: Any = labels.name
    if isinstance(target, tuple):
        target = list(target)
    if labels.dtype == object:
        labels = labels.map(str)

    target_columns = dict.fromkeys(to_name_list(target), labels)
    cells = raw_dataset.inputs.reset_index(drop=True).assign(**target_columns)
    config = replace(config.drop_weight_column(), target=target)
    table = Table(cells, raw_dataset.inputs_source_name, _build_parse_options(config))
    input_kind = TableKind.from_columns(TableSchema([], target=target))
    return input_kind, replace(raw_dataset, table=table), config


def _collect_compared_cells(table: Table, fitted_names: list[str]) -> dict[str, pd.Series]:
    """Return the parsed columns `fitted_names` of `table` or, if there are none, all columns except row IDs."""
    names = fitted_names if fitted_names else list(table.cells)
    cells = {}
    for name in names:
        column_type = table.get_column_type(name)
        if column_type == "category":
            column = pd.Series(table.get_categories(name))
        else:
            column = pd.Series(table.get_numeric_values(name))
        # A column of row IDs would make every duplicate look distinct.
        if fitted_names or not _is_row_id(column, column_type):
            cells[name] = column
    return cells


def _is_row_id(column: pd.Series, column_type: str) -> bool:
    """Return whether `column` has a different category or integer in every row."""
    if not column.is_unique:
        return False
    if column_type == "number":
        return not (column % 1).any()
    return column_type == "category"


def _declare_categorical_dtypes(config: TableDataConfig, frame: pd.DataFrame) -> TableDataConfig:
    """Return `config` with the columns of `frame` whose dtype is `category` as categorical, even if numeric."""
    category_columns = frame.select_dtypes("category")
    names = [name for name in category_columns if name not in config.drop]
    return replace(config, categorical=[*config.categorical, *names])


def _encode_training_table(schema: TableSchema, table: Table) -> np.ndarray:
    """Return the codes [N, C] of the training `table` under `schema`, followed by the tokens of its texts."""
    codes = np.transpose([table.get_codes(column) for column in schema])
    return append_text_tokens(schema.columns, codes, table)


def _get_table(raw_dataset: RawDataset, config: TableDataConfig) -> Table:
    """Return the table of `raw_dataset`, or one that wraps its DataFrame."""
    if raw_dataset.table:
        return raw_dataset.table
    cells = raw_dataset.inputs.reset_index(drop=True)
    return Table(cells, raw_dataset.inputs_source_name, _build_parse_options(config))


def _build_parse_options(config: TableDataConfig) -> ParseOptions:
    """Return the parse options of the training file, from the keys of `config`."""
    declared_roles = {}
    for role in ROLE_KEYS:
        for name in to_name_list(getattr(config, role)):
            declared_roles[normalize_name(name)] = role
    return ParseOptions(
        config.decimal,
        config.day_first,
        config.missing,
        timezone=config.timezone,
        training_header=config.header,
        encoding=config.encoding,
        declared_roles=declared_roles,
    )
