"""Fitting a table's columns: column selection, target encoding, category variants and leakage detection."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_loans_table, raises_user_error
from table_helpers import (
    assert_same_fit,
    compute_file_features,
    compute_object_features,
    fit_csv,
    fit_frame,
    replace_cell,
)
from torch.testing import assert_close

from end2_lightning.tabular.traced_preprocessing import TracedFeatures
from end2_lightning.utils import diagnostics
from end2_lightning.utils.text_normalization import normalize_name

LOANS = make_loans_table(200)
SMALL_LOANS = make_loans_table(80)


def make_shops_table(row_count):
    """Return a table whose label is determined by one of 3,000 shops, and independent of one of 3,000 clerks."""
    generator = np.random.default_rng(0)
    shop_ids, clerk_ids = generator.integers(3000, size=(2, row_count))
    labels_by_shop = np.where(generator.random(3000) < 0.5, "yes", "no")
    clerks = [f"c{clerk_id}" for clerk_id in clerk_ids]
    return pd.DataFrame({"shop_id": shop_ids, "clerk": clerks, "repaid": labels_by_shop[shop_ids]})


def make_mixed_table(row_count):
    """Return the loans table with a high-cardinality category, timezone-aware times, free text and missing values."""
    frame = make_loans_table(row_count)
    row_indices = np.arange(row_count)
    clerks = make_shops_table(row_count)["clerk"]
    return frame.assign(
        clerk=clerks.where(row_indices % 7 > 0),
        opened=frame["opened"].where(row_indices % 9 > 0),
        seen=pd.date_range("2024-01-01", periods=row_count, freq="101min", tz="UTC"),
        remark=[f"called back, on day {day}" for day in range(row_count)],
    )


MIXED_TABLE = make_mixed_table(3000)


def get_column_types(schema):
    return {column.name: column.column_type for column in schema}


def join_messages(findings, code):
    return "\n".join(str(finding) for finding in findings if finding.code == code)


def test_fit_prints_column_summary(tmp_path, capsys):
    with pytest.warns(UserWarning, match="column_left_out: .*'loan_id'"):
        fit_csv(tmp_path / "loans.csv", SMALL_LOANS)
    stdout = capsys.readouterr().out
    assert "Numbers: income (8 missing), rooms" in stdout
    assert "Dates: opened" in stdout
    assert "Categories: city (3), owner (2)" in stdout


def test_declared_roles_override_type_inference(tmp_path):
    fitted = fit_csv(
        tmp_path / "loans.csv",
        SMALL_LOANS,
        drop=["City"],
        categorical=["rooms"],
        numeric=["loan_id"],
    )
    column_types = get_column_types(fitted.schema)
    assert column_types["rooms"] == "category"
    assert column_types["loan_id"] == "number"
    assert "city" not in column_types


def test_id_column_with_duplicate_is_dropped(tmp_path):
    first_id = SMALL_LOANS["loan_id"][0]
    actual = fit_csv(tmp_path / "a.csv", replace_cell(SMALL_LOANS, "loan_id", first_id))
    assert_same_fit(actual, fit_csv(tmp_path / "b.csv", SMALL_LOANS))


def test_dropped_column_does_not_affect_decimal_mark(tmp_path):
    comma_numbers = [f"{index},5" for index in range(200)]
    frame = LOANS.assign(a=comma_numbers, b=comma_numbers)
    schema = fit_csv(tmp_path / "a.csv", frame, drop=["A", "b", "repaid"]).schema
    assert schema.decimal == {",": "point"}
    assert schema.file_column_names == list(frame)
    assert schema.target == "repaid"


def test_frame_without_usable_column_raises():
    with raises_user_error("no_usable_features", match="^x "):
        fit_frame(MIXED_TABLE[["loan_id"]], np.arange(3000) % 2)


def test_schema_depends_only_on_training_rows(tmp_path):
    expected = fit_csv(tmp_path / "a.csv", SMALL_LOANS)
    frame = SMALL_LOANS.copy()
    frame.loc[~expected.is_training, ["income", "city"]] = [1e9, "Oslo"]
    assert fit_csv(tmp_path / "b.csv", frame).schema == expected.schema


def compute_feature_accuracy(fitted, row_mask, feature_index):
    """Return the accuracy on the rows `row_mask` of thresholding one feature at 0.5."""
    predictions = fitted.features[row_mask, feature_index] > 0.5
    return (predictions == fitted.labels[row_mask]).mean()


def test_target_encoding_keeps_signal_without_leakage(tmp_path):
    fitted = fit_csv(tmp_path / "shops.csv", make_shops_table(15_000))
    indices_by_column = fitted.schema.get_feature_indices("target_mean")
    assert list(indices_by_column) == ["shop_id", "clerk"]
    (shop_feature,) = indices_by_column["shop_id"]
    (clerk_feature,) = indices_by_column["clerk"]

    assert compute_feature_accuracy(fitted, fitted.is_training, shop_feature) > 0.96
    assert compute_feature_accuracy(fitted, ~fitted.is_training, shop_feature) > 0.96
    clerk_accuracy = compute_feature_accuracy(fitted, fitted.is_training, clerk_feature)
    assert abs(clerk_accuracy - 0.5) < 0.02


def test_rare_category_differs_from_unseen_category(tmp_path):
    schema = fit_csv(tmp_path / "shops.csv", make_shops_table(3000)).schema
    assert schema.names == ["shop_id", "clerk"]
    shop_column, clerk_column = schema
    rare_shop = shop_column.rare_categories[0]
    rare_clerk = clerk_column.rare_categories[0]
    assert clerk_column.get_codes_by_name()[rare_clerk] == 200

    new_rows = {"shop_id": [rare_shop, rare_shop], "clerk": [rare_clerk, "nobody"]}
    with pytest.warns(UserWarning, match="unseen_values: .*1 in 'clerk'"):
        features = compute_object_features(schema, new_rows)
    (frequency_index,) = schema.get_feature_indices("frequency")["clerk"]
    is_seen = features[:, frequency_index] > 0
    assert is_seen.tolist() == [True, False]

    codes = torch.tensor([[200, 200], [200, -1]])
    traced_features = TracedFeatures(schema.columns)(codes)
    assert_close(traced_features.numpy(), features)


@pytest.mark.parametrize("dtype", [int, float])
def test_training_features_are_independent_of_same_row_target(dtype):
    frame = make_shops_table(3000)[["clerk"]]
    labels = (np.arange(3000) % 30).astype(dtype)
    changed_labels = labels.copy()
    changed_labels[0] = 7

    features = fit_frame(frame, labels).features
    changed_features = fit_frame(frame, changed_labels).features
    assert np.array_equal(features[0], changed_features[0])
    assert not np.array_equal(features, changed_features)


def test_only_training_rows_get_out_of_fold_features(tmp_path):
    path = tmp_path / "a.csv"
    fitted = fit_csv(path, MIXED_TABLE)
    new_features = compute_file_features(fitted.schema, path)
    is_unchanged = (new_features == fitted.features).all(1)
    assert np.array_equal(is_unchanged, ~fitted.is_training)


FRAME_READERS = {
    "default": pd.read_csv,
    "parsed dates": lambda path: pd.read_csv(path, parse_dates=["opened", "seen"]),
    "nullable": lambda path: pd.read_csv(path, parse_dates=["opened", "seen"]).convert_dtypes(),
    "Arrow": lambda path: pd.read_csv(path, engine="pyarrow", dtype_backend="pyarrow"),
    "categorical": lambda path: pd.read_csv(path, parse_dates=["opened"]).astype("category"),
    "strings": lambda path: pd.read_csv(path, dtype=str),
    "duplicate index": lambda path: pd.read_csv(path).set_axis(["same"] * 3000),
}


@pytest.mark.parametrize("reader_name", FRAME_READERS)
def test_frame_features_match_file_features(tmp_path, reader_name):
    path = tmp_path / "a.csv"
    file_fit = fit_csv(path, MIXED_TABLE)
    column_types = get_column_types(file_fit.schema)
    assert column_types["remark"] == "text"
    assert column_types["opened"] == "date"
    assert column_types["seen"] == "date"

    frame = FRAME_READERS[reader_name](path)
    frame_fit = fit_frame(frame.drop(columns="repaid"), file_fit.labels)
    assert frame_fit.schema.names == file_fit.schema.names
    assert frame_fit.features.tobytes() == file_fit.features.tobytes()


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize(
    "variants", [["AA", "Aa", "aa"], ["AA", "Aa", "bb"], ["None", "", "Gas"], ["None", ""]]
)
def test_variants_that_predict_target_stay_distinct(variants, task):
    variant_indices = np.arange(200) % len(variants)
    frame = LOANS[["rooms"]].assign(kind=np.array(variants)[variant_indices])
    labels = (variant_indices == 1).astype(int)
    if task == "regression":
        labels = labels + np.linspace(0, 0.1, 200)

    schema = fit_frame(frame, labels).schema
    one_hot_indices = schema.get_feature_indices("one_hot")["kind"]
    one_hot = compute_object_features(schema, frame)[:, one_hot_indices]
    category_indices, _ = pd.factorize(one_hot.argmax(1))
    assert category_indices.tolist() == variant_indices.tolist()


@pytest.fixture
def mixed_case_loans():
    """`LOANS` with every third city in upper case."""
    is_upper_case = np.arange(200) % 3 == 0
    cities = LOANS["city"].mask(is_upper_case, LOANS["city"].str.upper())
    return LOANS.assign(city=cities)


def test_uninformative_variants_are_merged(tmp_path, mixed_case_loans):
    with diagnostics.collect_findings() as findings:
        schema = fit_csv(tmp_path / "a.csv", mixed_case_loans).schema
    assert "'BERN' and 'Bern'" in join_messages(findings, "merged_spellings")
    assert len(schema.get_feature_indices("one_hot")["city"]) == 3


def test_exact_categories_keeps_variants_distinct(tmp_path, mixed_case_loans):
    schema = fit_csv(tmp_path / "a.csv", mixed_case_loans, exact_categories=True).schema
    assert len(schema.get_feature_indices("one_hot")["city"]) == 6


@pytest.mark.parametrize(
    ("values", "target", "code"),
    [
        (LOANS["repaid"].map({"yes": "closed", "no": "open"}), "repaid", "giveaway_column"),
        ((LOANS["repaid"] == "yes") * (1.5 + LOANS["rooms"]), "repaid", "giveaway_column"),
        (np.log(LOANS["income"]), "income", "giveaway_column"),
        (np.arange(200)[::-1], "repaid", "column_left_out"),
        (LOANS["rooms"].cumsum(), "repaid", "ordered_column"),
    ],
)
def test_leaking_column_is_reported(tmp_path, values, target, code):
    with diagnostics.collect_findings() as findings:
        fit_csv(tmp_path / "a.csv", LOANS.assign(extra=values), target=target)
    assert "'extra'" in join_messages(findings, code)


def test_ordinary_columns_have_no_findings(tmp_path):
    with diagnostics.collect_findings() as findings:
        fit_csv(tmp_path / "a.csv", LOANS.drop(columns="loan_id"))
    assert findings == []


def count_name_normalizations(path, column_count):
    values = np.random.default_rng(0).random((30, column_count))
    frame = pd.DataFrame(values).add_prefix("f")
    frame = frame.assign(repaid=np.arange(30) % 2)
    with mock.patch(
        "end2_lightning.tabular.table.normalize_name", wraps=normalize_name
    ) as normalize_spy:
        fit_csv(path, frame)
    return normalize_spy.call_count


def test_name_lookup_cost_is_linear_in_column_count(tmp_path):
    narrow_call_count = count_name_normalizations(tmp_path / "a.csv", 20)
    wide_call_count = count_name_normalizations(tmp_path / "a.csv", 200)
    assert wide_call_count < 12 * narrow_call_count
