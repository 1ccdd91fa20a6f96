"""Parsing of missing values, numbers, durations and dates in individual cells."""

from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import make_loans_table
from hypothesis import given
from hypothesis import strategies as st
from table_helpers import (
    assert_same_fit,
    compute_object_features,
    fit_csv,
    fit_file,
    fit_frame,
    replace_cell,
)
from torch.testing import assert_close

from end2_lightning.tabular.date_parser import parse_datetime
from end2_lightning.tabular.number_parser import parse_number

LOANS = make_loans_table(80)


@pytest.mark.parametrize(("cell", "token"), [("refused", "Refused"), (-999.0, "-999")])
def test_declared_missing_token_matches_empty_cell(tmp_path, cell, token):
    actual = fit_csv(tmp_path / "a.csv", replace_cell(LOANS, "income", cell), missing=[token])
    expected = fit_csv(tmp_path / "b.csv", replace_cell(LOANS, "income", None))
    assert_same_fit(actual, expected)


@pytest.mark.parametrize(
    "negative_format", ["({:,.2f})", "(${:,.2f})", "$ ({:,.2f})", "{:.2f}-", "−{:.2f}"]
)
def test_accounting_negative_matches_plain_number(tmp_path, negative_format):
    balances = np.random.default_rng(0).normal(0, 900, len(LOANS)).round(2)
    cells = []
    for balance in balances:
        cell_format = negative_format if balance < 0 else "{:.2f}"
        cells.append(cell_format.format(abs(balance)))

    actual = fit_csv(tmp_path / "accounts.csv", LOANS.assign(balance=cells))
    expected = fit_csv(tmp_path / "plain.csv", LOANS.assign(balance=balances))
    assert_same_fit(actual, expected)


@given(st.lists(st.floats(-1e12, 1e12, allow_subnormal=False), min_size=1, max_size=8))
def test_parse_number_round_trips_under_both_decimal_marks(values):
    for value in values:
        point_value, _ = parse_number(repr(value))
        _, comma_value = parse_number(repr(value).replace(".", ","))
        assert point_value == value
        assert comma_value == value


@pytest.mark.parametrize(
    ("text", "expected"), [("15/03/65", "1965-03-15"), ("1-Feb-49 10:30", "2049-02-01 10:30")]
)
def test_two_digit_year_has_fixed_century(text, expected):
    assert parse_datetime(text, day_first=True) == datetime.fromisoformat(expected)


def write_durations(frame, path):
    """Save `frame` in the format of `path`. A workbook is written directly, as pandas stores durations as numbers."""
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    elif path.suffix == ".parquet":
        frame.to_parquet(path, index=False)
    else:
        workbook = openpyxl.Workbook()
        workbook.active.append(list(frame))
        cells = frame.astype(object).where(frame.notna(), None)
        for row in cells.to_numpy().tolist():
            workbook.active.append(row)
        workbook.save(path)


@pytest.mark.parametrize("file_name", ["a.parquet", "a.csv", "a.xlsx"])
def test_durations_are_read_as_seconds(tmp_path, file_name):
    loans = make_loans_table(200)
    seconds = pd.Series(np.random.default_rng(0).integers(1, 300_000, 200), dtype=float)
    seconds[4] = np.nan
    expected = fit_csv(tmp_path / "b.csv", loans.assign(wait=seconds)).features

    frame = loans.assign(wait=pd.to_timedelta(seconds, unit="s"))
    write_durations(frame, tmp_path / file_name)
    fitted = fit_file(tmp_path / file_name)
    assert_close(fitted.features, expected)

    arrow_frame = frame.convert_dtypes(dtype_backend="pyarrow")
    for new_rows in (frame, arrow_frame, frame.to_dict("records")):
        assert_close(compute_object_features(fitted.schema, new_rows), expected)
        assert_close(compute_object_features(fitted.schema, new_rows[:5]), expected[:5])


def test_day_counts_among_words_are_categories():
    payment_terms = np.resize(["30 days", "60 days", "90 days", "on receipt"], 200)
    fitted = fit_frame(pd.DataFrame({"terms": payment_terms}), np.arange(200) % 2)
    (column,) = fitted.schema
    assert len(column.categories) == 4
