"""Spreadsheet serial dates are recognized by the column's name, and amounts in the same range stay numbers."""

import numpy as np
import pytest
from helpers import make_loans_table
from table_helpers import (
    compute_object_features,
    convert_to_serial_dates,
    fit_csv,
    make_column_table,
)
from torch.testing import assert_close

LOANS = make_loans_table(200)
SERIAL_DATES = convert_to_serial_dates(LOANS["opened"])
INTEGERS_IN_SERIAL_RANGE = np.arange(40_000, 45_000, 50)
FLOATS_IN_SERIAL_RANGE = np.linspace(21_000, 59_000, 100).round(1)


def infer_column_type(name, values):
    return make_column_table(name, values).get_column_type(name)


def test_serial_dates_under_date_name_match_formatted_dates(tmp_path):
    formatted_frame = LOANS.rename(columns={"opened": "OrderDate"})
    serial_frame = formatted_frame.assign(OrderDate=SERIAL_DATES)
    fitted = fit_csv(tmp_path / "a.csv", serial_frame)
    expected = fit_csv(tmp_path / "b.csv", formatted_frame)

    assert_close(fitted.features, expected.features)
    for new_rows in (formatted_frame, serial_frame):
        assert_close(compute_object_features(fitted.schema, new_rows), fitted.features)


@pytest.mark.parametrize(
    "name", ["opened", "AccountOpened", "start", "end_time", "member_since", "order_dt"]
)
def test_serial_dates_under_event_name_are_dates(name):
    assert infer_column_type(name, INTEGERS_IN_SERIAL_RANGE) == "date"


@pytest.mark.parametrize("name", ["salary", "sales_to_date", "votes_candidate"])
def test_numbers_under_amount_name_stay_numbers(name):
    assert infer_column_type(name, SERIAL_DATES) == "number"


@pytest.mark.parametrize(
    "name",
    [
        "rpm",
        "field_7",
        "odometer_start",
        "end_altitude",
        "recorded_rpm",
        "cases_reported",
        "expended",
    ],
)
def test_numbers_without_date_name_stay_numbers(name):
    assert infer_column_type(name, INTEGERS_IN_SERIAL_RANGE) == "number"
    assert infer_column_type(name, FLOATS_IN_SERIAL_RANGE) == "number"
