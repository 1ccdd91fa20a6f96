"""Calendar periods are read as dates."""

import numpy as np
import pytest
from table_helpers import make_column_table


@pytest.mark.parametrize(
    "periods",
    [
        ["2023-07", "2024-01"],
        ["2023/7", "2024/1"],
        ["07/2023", "01/2024"],
        ["2023M07", "2024M01"],
        ["Jul 2023", "January 2024"],
        ["Jul-23", "Jan-24"],
        ["2023Q3", "2024-Q1"],
        ["Q3 2023", "Q1 2024"],
        ["2023-H2", "2024-H1"],
    ],
)
def test_period_is_read_as_its_first_day(periods):
    first_days = np.array(["2023-07-01", "2024-01-01", "NaT"], "datetime64[D]")
    expected = (first_days - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    table = make_column_table("period", [*periods, ""])
    np.testing.assert_array_equal(table.get_numeric_values("period"), expected)


def test_consecutive_iso_weeks_differ_by_seven_days():
    table = make_column_table("period", ["2023-W52", "2024W01"])
    first_day, second_day = table.get_numeric_values("period")
    assert second_day - first_day == 7


@pytest.mark.parametrize(
    "values", [["2011-12", "2012-13"], ["1234-05", "1234-06"], ["Mars 2020", "Apollo 1969"]]
)
def test_codes_that_resemble_periods_stay_categories(values):
    table = make_column_table("period", values)
    assert table.get_column_type("period") == "category"
