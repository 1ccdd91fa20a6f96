"""Helpers that fit a table's columns and encode new rows, without training a model."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd

from end2_lightning.config import TableDataConfig
from end2_lightning.tabular.file_reader import read_chunks, read_table
from end2_lightning.tabular.object_encoding import encode_object
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.preprocessing import fit_columns
from end2_lightning.tabular.row_parser import RowEncoder
from end2_lightning.tabular.schema import TableSchema
from end2_lightning.tabular.table import Table
from end2_lightning.utils.stored_names import deserialize_record, serialize_record

FOLD_COUNT = 10


@dataclass
class FittedTable:
    """A fitted schema, with the features [N, F], the labels [N] and the training mask [N] of its table."""

    schema: TableSchema
    features: np.ndarray
    labels: np.ndarray
    is_training: np.ndarray


def fit_table(table, target, labels, **options):
    """Fit the columns of `table` to the labeled rows, except every fifth row. `options` are keys under `data`."""
    is_held_out = np.arange(len(table)) % 5 == 4
    is_training = ~is_held_out & ~np.isnan(labels)
    train_indices = np.flatnonzero(is_training)
    train_labels = labels[train_indices]
    targets = train_labels[:, None].astype(float)
    folds = np.random.default_rng(0).permutation(len(train_indices)) % FOLD_COUNT
    config = TableDataConfig(keep_rare_categories=True, **options)
    schema, features, _ = fit_columns(
        table, target, config, train_indices, targets, train_labels, folds
    )
    return FittedTable(schema, features, labels, is_training)


def fit_frame(frame, labels, **options):
    """Fit the columns of the in-memory DataFrame `frame`, which has no target column."""
    table = Table(frame, "x", ParseOptions(key_prefix=""))
    return fit_table(table, None, labels, **options)


def fit_file(path, content=None, target="repaid", **options):
    """Fit the columns of the file `path`. If `content` is text or bytes, it is written to `path` first."""
    if isinstance(content, str):
        content = content.encode()
    if content is not None:
        path.write_bytes(content)

    parse_options = ParseOptions(
        missing=options.get("missing", []), training_header=options.get("header", True)
    )
    table = read_table(path, [target], parse_options)
    if table.get_column_type(target) == "number":
        labels = table.get_numbers_or_nan(target)
    else:
        labels = (table.get_categories(target) == "true").astype(int)
    return fit_table(table, target, labels, **options)


def fit_csv(path, frame, **options):
    """Save `frame` as the CSV file `path`, and fit its columns."""
    return fit_file(path, frame.to_csv(index=False), **options)


def compute_file_features(schema, path, **options):
    """Return the features of the new rows in the file `path`. `options` are the parse options of `predict`."""
    parse_options = schema.merge_parse_options(ParseOptions(key_prefix="", **options))
    encoder = RowEncoder(schema.columns, parse_options, str(path))
    features = []
    for chunk in read_chunks(path, schema.names, parse_options):
        codes = encoder.encode_table(chunk)
        features.append(schema.feature_map(codes))
    return np.concatenate(features)


def compute_object_features(schema, x):
    """Return the features of the in-memory rows `x`, after a JSON round trip of `schema`, as in a bundle."""
    stored_json = json.dumps(serialize_record(schema))
    schema = deserialize_record(TableSchema, json.loads(stored_json))
    parse_options = schema.merge_parse_options(ParseOptions(key_prefix=""))
    encoder = RowEncoder(schema.columns, parse_options, "x")
    codes = encode_object(encoder, x)
    encoder.emit_warnings()
    return schema.feature_map(codes)


def make_column_table(name, values):
    """Return a `Table` with the single column `name`."""
    return Table(pd.DataFrame({name: values}), "x", ParseOptions())


def convert_to_serial_dates(dates):
    """Return the Series `dates` as spreadsheet serial dates."""
    durations = pd.to_datetime(dates) - pd.Timestamp("1899-12-30")
    return durations.dt.days


def replace_cell(frame, column, value):
    """Return a copy of `frame` with `value` at index 5 of `column`, which is row 7 of its CSV file."""
    frame = frame.astype({column: object})
    frame.loc[5, column] = value
    return frame


def assert_same_fit(actual, expected):
    """Assert that two `FittedTable`s have the same categories, labels and features."""
    actual_categories = [column.categories for column in actual.schema]
    expected_categories = [column.categories for column in expected.schema]
    assert actual_categories == expected_categories
    assert np.array_equal(actual.labels, expected.labels)
    assert np.array_equal(actual.features, expected.features)
