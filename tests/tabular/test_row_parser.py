"""A new row gets the same features from a file and from an object, regardless of the other rows in its batch."""

from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_loans_table, raises_user_error
from hypothesis import given, settings
from hypothesis import strategies as st
from table_helpers import (
    compute_file_features,
    compute_object_features,
    convert_to_serial_dates,
    fit_csv,
    fit_file,
)
from torch.testing import assert_close

from end2_lightning import UserError
from end2_lightning.tabular import file_reader
from end2_lightning.tabular.object_encoding import MAX_ROWWISE_ROWS
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.row_parser import RowEncoder
from end2_lightning.tabular.schema import Column, TableSchema
from end2_lightning.tabular.table import Table
from end2_lightning.tabular.traced_preprocessing import TracedFeatures

LOANS = make_loans_table(80)
DATETIME_LOANS = LOANS.assign(opened=pd.to_datetime(LOANS["opened"]))


def compute_csv_features(schema, path, text, **options):
    """Write `text` to `path`, and return the features of its rows."""
    path.write_text(text, "utf-8")
    return compute_file_features(schema, path, **options)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """The fit of `LOANS`. It has no out-of-fold features, so its features also hold for new rows."""
    path = tmp_path_factory.mktemp("fitted") / "loans.csv"
    fitted_table = fit_csv(path, LOANS)
    assert np.array_equal(compute_file_features(fitted_table.schema, path), fitted_table.features)
    return fitted_table


def reverse_and_rename_columns(frame):
    reversed_frame = frame.iloc[:, ::-1]
    return reversed_frame.rename(columns=lambda name: f" {name.upper()}")


def convert_to_sparse_dicts(frame):
    return [row.dropna().to_dict() for _, row in frame.iterrows()]


OBJECT_CONVERTERS = {
    "DataFrame": lambda frame: frame,
    "nullable dtypes": lambda frame: frame.convert_dtypes(),
    "Arrow dtypes": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "categorical dtype": lambda frame: frame.astype("category"),
    "object dtype": lambda frame: frame.astype(object),
    "reversed upper-case names": reverse_and_rename_columns,
    "decomposed accents": lambda frame: frame.assign(city=frame["city"].str.normalize("NFD")),
    "dicts": lambda frame: frame.to_dict("records"),
    "dicts without missing values": convert_to_sparse_dicts,
    "dict of columns": lambda frame: frame.to_dict("list"),
}


@pytest.mark.parametrize("object_type", OBJECT_CONVERTERS)
@pytest.mark.parametrize("row_count", [5, 80])
def test_object_features_match_file_features(fitted, object_type, row_count):
    assert 5 <= MAX_ROWWISE_ROWS < 80  # so the row counts cover both encoding paths
    x = OBJECT_CONVERTERS[object_type](DATETIME_LOANS[:row_count])
    features = compute_object_features(fitted.schema, x)
    assert np.array_equal(features, fitted.features[:row_count])


@pytest.mark.parametrize(
    "row", [DATETIME_LOANS.iloc[3], LOANS.iloc[3].to_dict()], ids=["Series", "dict"]
)
def test_single_row_matches_file_features(fitted, row):
    features = compute_object_features(fitted.schema, row)
    assert np.array_equal(features, fitted.features[3:4])


def test_misspelled_key_raises_with_suggestion(fitted):
    record = LOANS.iloc[3].to_dict()
    record["room"] = record.pop("rooms")
    with raises_user_error("missing_column", match="'rooms'.*'room'"):
        compute_object_features(fitted.schema, record)


def test_traced_features_match_feature_map(fitted):
    codes = np.array([[4000.5, 2, 1, 0, 19000.25], [np.nan, np.nan, -1, 1, np.nan]])
    traced_features = TracedFeatures(fitted.schema.columns)(torch.tensor(codes))
    assert_close(traced_features.numpy(), fitted.schema.feature_map(codes), atol=1e-12, rtol=0)


NUMBER_COLUMN = Column("size", "number", fill_value=7.0, has_missing_values=True)
CATEGORY_COLUMN = Column("kind", "category", categories=["", "1", "1.5", "a", "true"])
DATE_COLUMN = Column("day", "date", fill_value=9.0, periods=[7.0], has_timezone=False)

MISSING_CELLS = [None, np.nan, "", "NA"]
NUMBER_CELLS = [
    *("1,234", "1.234", "1,5", "1.5", "1.234,5", "1,234.5", "12", "-999.0"),
    *(-999, 1.234, 3, Decimal("2.5"), True),
]
CATEGORY_CELLS = ["A", " a", "1,5", "1.50", "1,000", "yes", True, 1, 1.0, 1.5, "new"]
DATE_CELLS = [
    *("01/02/2024", "13/02/2024", "02/13/2024", "01.02.2024", "2024-02-01"),
    *(date(2024, 2, 1), datetime(2024, 2, 1, 9)),
]
RECORDS = st.fixed_dictionaries(
    {
        "size": st.sampled_from(NUMBER_CELLS + MISSING_CELLS),
        "kind": st.sampled_from(CATEGORY_CELLS + MISSING_CELLS),
        "day": st.sampled_from(DATE_CELLS + MISSING_CELLS),
    }
)


def compute_long_frame_features(schema, records):
    """Return the features of `records`, repeated to form a DataFrame that takes the vectorized path."""
    frame = pd.DataFrame(records * (MAX_ROWWISE_ROWS + 1), dtype=object)
    return compute_object_features(schema, frame)


def compute_chunked_file_features(schema, path, separator, records):
    """Return the features of `records` from a file with an unused column, which is read in chunks of two rows."""
    frame = pd.DataFrame(records, dtype=object).assign(other="1,5")
    text = frame.to_csv(index=False, sep=separator)
    with mock.patch.object(file_reader, "ROWS_PER_CHUNK", 2):
        return compute_csv_features(schema, path, text)


def collect_first_row_features(compute_features, records):
    """Return the distinct features of the first record, in each prefix of `records` that is not rejected."""
    results = set()
    for batch in (records[:1], records[:2], records):
        with suppress(UserError):
            features = compute_features(batch)
            results.add(tuple(features[0].tolist()))
    return results


@settings(max_examples=150)
@given(
    records=st.lists(RECORDS, min_size=2, max_size=4),
    decimal=st.sampled_from([{}, {",": "point"}, {";": "comma"}]),
    day_first=st.sampled_from([None, True, False]),
    separator=st.sampled_from(",;"),
)
def test_row_features_are_batch_independent(
    tmp_path_factory, records, decimal, day_first, separator
):
    columns = [NUMBER_COLUMN, CATEGORY_COLUMN, DATE_COLUMN]
    schema = TableSchema(columns, missing_values=["-999"], day_first=day_first, decimal=decimal)

    dict_results = collect_first_row_features(partial(compute_object_features, schema), records)
    frame_results = collect_first_row_features(
        partial(compute_long_frame_features, schema), records
    )
    assert len(dict_results | frame_results) <= 1

    path = tmp_path_factory.getbasetemp() / "batch.csv"
    compute_features = partial(compute_chunked_file_features, schema, path, separator)
    assert len(collect_first_row_features(compute_features, records)) <= 1


NUMBER_TEXTS = [
    "12",
    "-0.5",
    "1.5",
    "0.123",
    "1.234",
    "1,234",
    "1,5",
    "2e3",
    "1e999",
    "-999.0",
    " 7",
    "5%",
    "-",
    "",
]


def format_codes_or_error(encode, inputs):
    """Return the result of `encode(inputs)` as text, in which NaN equals NaN, or the message of its `UserError`."""
    try:
        return str(encode(inputs).tolist())
    except UserError as error:
        return str(error)


@settings(max_examples=400)
@given(
    texts=st.lists(st.sampled_from(NUMBER_TEXTS), min_size=1, max_size=3),
    decimal=st.sampled_from([None, "point", "comma"]),
    training_decimal=st.sampled_from([{}, {";": "comma"}]),
    missing=st.sampled_from([[], ["-999"]]),
)
def test_encode_table_matches_encode_rows(texts, decimal, training_decimal, missing):
    columns = [Column("size", "number")]
    options = ParseOptions(decimal, missing=missing, training_decimal=training_decimal)
    table = Table(pd.DataFrame({"size": texts}, dtype=object), "rows", ParseOptions())
    rows = [[text] for text in texts]

    table_result = format_codes_or_error(RowEncoder(columns, options, "rows").encode_table, table)
    rows_result = format_codes_or_error(RowEncoder(columns, options, "rows").encode_rows, rows)
    assert table_result == rows_result


def test_new_rows_use_inferred_decimal_mark(tmp_path):
    sizes = [f"{number}.500" for number in range(1, 40)]
    labels = [f"{number},75" for number in range(1, 40)]
    frame = pd.DataFrame({"size": sizes, "repaid": labels})
    path = tmp_path / "a.tsv"
    schema = fit_file(path, frame.to_csv(index=False, sep="\t")).schema

    features = compute_file_features(schema, path)
    assert features[:2, 0].tolist() == [1500, 2500]


@pytest.mark.parametrize(
    ("training_decimal", "text", "expected"),
    [
        ({",": "point"}, 'size,x\n"1,234",0\n', [1234]),
        ({";": "comma"}, "size;x\n1.234;0\n", [1234]),
        ({",": "point"}, "size;x\n1,234;0\n2,5;0\n", [1.234, 2.5]),
        ({",": "point"}, "size;x\n1.234;0\n2.5;0\n", [1.234, 2.5]),
    ],
)
def test_ambiguous_number_is_resolved_by_training_or_file(
    tmp_path, monkeypatch, training_decimal, text, expected
):
    monkeypatch.setattr(file_reader, "ROWS_PER_CHUNK", 2)
    schema = TableSchema([Column("size", "number")], decimal=training_decimal)
    features = compute_csv_features(schema, tmp_path / "new.csv", text)
    assert features[:, 0].tolist() == expected


@pytest.mark.parametrize(
    "text",
    ["size;x\n1.234;0\n", 'size,x\n"1,234",0\n7,0\n"2,5",0\n'],
    ids=["unconfirmed", "contradicted"],
)
def test_unresolved_decimal_mark_raises(tmp_path, monkeypatch, text):
    monkeypatch.setattr(file_reader, "ROWS_PER_CHUNK", 2)
    schema = TableSchema([Column("size", "number")], decimal={",": "point"})
    with raises_user_error("ambiguous_number", match=r"row 2, column 'size'.* decimal=comma"):
        compute_csv_features(schema, tmp_path / "new.csv", text)


def test_ambiguous_date_order_requires_day_first(fitted, tmp_path):
    path = tmp_path / "new.csv"
    text = DATETIME_LOANS.to_csv(index=False, date_format="%d/%m/%Y")
    with raises_user_error("ambiguous_date", match="day_first=true"):
        compute_csv_features(fitted.schema, path, text)

    features = compute_csv_features(fitted.schema, path, text, day_first=True)
    assert np.array_equal(features, fitted.features)


def test_serial_dates_raise_if_training_had_none(fitted):
    frame = LOANS.assign(opened=convert_to_serial_dates(LOANS["opened"]))
    with raises_user_error("invalid_cell", match=r"row 0, column 'opened'.*serial number"):
        compute_object_features(fitted.schema, frame)


NAIVE_LOANS = LOANS.assign(opened=DATETIME_LOANS["opened"] + pd.Timedelta(hours=9))
AWARE_LOANS = LOANS.assign(opened=NAIVE_LOANS["opened"].dt.tz_localize("Europe/Zurich"))


@pytest.mark.parametrize(
    ("train_frame", "new_frame"),
    [(AWARE_LOANS, NAIVE_LOANS), (NAIVE_LOANS, AWARE_LOANS)],
    ids=["aware", "naive"],
)
def test_timezone_mismatch_requires_timezone_option(tmp_path, train_frame, new_frame):
    train_path = tmp_path / "loans.csv"
    schema = fit_csv(train_path, train_frame).schema
    expected = compute_file_features(schema, train_path)
    assert np.array_equal(compute_object_features(schema, train_frame), expected)

    with raises_user_error("timezone_mismatch", match="'opened'"):
        compute_object_features(schema, new_frame)
    features = compute_csv_features(
        schema, tmp_path / "new.csv", new_frame.to_csv(), timezone="Europe/Zurich"
    )
    assert np.array_equal(features, expected)


def test_mixed_aware_and_naive_training_times_raise(tmp_path):
    aware_rows = AWARE_LOANS[:40].astype(object)
    naive_rows = NAIVE_LOANS[40:].astype(object)
    with raises_user_error("timezone_mismatch", match=r"row 42, column 'opened'.*data\.timezone"):
        fit_csv(tmp_path / "mixed.csv", pd.concat([aware_rows, naive_rows]))


def test_legacy_date_column_accepts_aware_and_naive_times():
    schema = TableSchema([replace(DATE_COLUMN, has_timezone=None)])
    records = [{"day": "1970-01-02 12:00"}, {"day": "1970-01-02 13:00+01:00"}]
    features = compute_object_features(schema, records)
    assert features[:, 0].tolist() == [1.5, 1.5]


@pytest.mark.parametrize("separator", [",", " "])
def test_headerless_file_is_read_by_position(fitted, tmp_path, separator):
    inputs = LOANS.drop(columns="repaid")
    labeled_frame = LOANS[["repaid", *inputs.columns]]
    csv_options = {"index": False, "header": False, "sep": separator, "na_rep": "?"}
    labeled_text = labeled_frame.to_csv(**csv_options)
    unlabeled_text = inputs.to_csv(**csv_options)

    train_path = tmp_path / "loans.data"
    with raises_user_error("missing_header", match=r"data\.header=false"):
        fit_file(train_path, labeled_text)
    schema = fit_file(train_path, header=False, target="c1").schema

    new_path = tmp_path / "new.data"
    for text in (labeled_text, unlabeled_text, "|a title\n" + unlabeled_text):
        assert np.array_equal(compute_csv_features(schema, new_path, text), fitted.features)
    with raises_user_error("missing_header", match=r"new\.data has 2 columns"):
        compute_csv_features(schema, new_path, "1,2\n")
