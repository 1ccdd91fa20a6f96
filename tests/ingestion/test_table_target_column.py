"""The target column of a table: its classes, missing labels, outliers and total rows, and the stratified split."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_loans_table, raises_user_error

from end2_lightning.config import DataConfig
from end2_lightning.ingestion import loaders
from end2_lightning.ingestion.outlier_targets import find_outlier_targets
from end2_lightning.utils import diagnostics

LOANS = make_loans_table(200)
SMALL_LOANS = make_loans_table(80)


def load_dataset(path, frame, target="repaid", **options):
    """Save `frame` as the CSV file `path`, and load it with `options` as the other `DataConfig` fields."""
    frame.to_csv(path, index=False)
    config = DataConfig(name="table", path=str(path), target=target, validation_size=0.1, **options)
    return loaders.load_table(config, path.parent)


def replace_cell(frame, column, value):
    """Return a copy of `frame` with `value` at index 5 of `column`, which is row 7 of its CSV file."""
    frame = frame.astype({column: object})
    frame.loc[5, column] = value
    return frame


def get_sorted_row_indices(dataset):
    row_indices = [
        dataset.train.row_indices,
        dataset.validation.row_indices,
        dataset.test.row_indices,
    ]
    return sorted(torch.cat(row_indices).tolist())


def get_sorted_labels(dataset):
    labels = [dataset.train.labels, dataset.validation.labels, dataset.test.labels]
    return sorted(torch.cat(labels).tolist())


@pytest.mark.parametrize(
    ("frame", "options", "code", "expected_text"),
    [
        (
            replace_cell(SMALL_LOANS, "income", "lots"),
            {"target": "income"},
            "invalid_cell",
            "row 7, column 'income': 'lots'",
        ),
        (SMALL_LOANS, {"target": "income"}, "ambiguous_label", "data.task=regression"),
        (SMALL_LOANS, {"task": "regression"}, "invalid_cell", "not a number"),
        (LOANS.assign(repaid="yes"), {}, "constant_target", "class 'yes'"),
    ],
    ids=["word among numbers", "too many classes", "non-numeric regression target", "single class"],
)
def test_invalid_target_raises_with_cause(tmp_path, frame, options, code, expected_text):
    with raises_user_error(code, match=re.escape(expected_text)) as raised:
        load_dataset(tmp_path / "loans.csv", frame, **options)
    assert "loans.csv" in str(raised.value)


def test_split_is_stratified_and_complete(tmp_path):
    dataset = load_dataset(tmp_path / "loans.csv", LOANS)
    assert dataset.classes == ["no", "yes"]
    assert get_sorted_row_indices(dataset) == list(range(200))
    positive_count = (LOANS["repaid"] == "yes").sum()
    assert abs(dataset.test.labels.sum() - 0.2 * positive_count) <= 1


def test_categorical_target_keeps_missing_token_as_class(tmp_path):
    frame = LOANS.replace({"repaid": {"yes": "+", "no": "-"}})
    dataset = load_dataset(tmp_path / "loans.csv", frame, categorical=["repaid"])
    assert dataset.classes == ["+", "-"]


def test_unlabeled_row_is_reported(tmp_path):
    frame = replace_cell(SMALL_LOANS, "repaid", None)
    with pytest.warns(UserWarning, match="'repaid'.*row 7"):
        load_dataset(tmp_path / "loans.csv", frame)


def test_single_row_class_is_assigned_to_training(tmp_path):
    frame = replace_cell(SMALL_LOANS, "repaid", "late")
    with pytest.warns(UserWarning, match="lone_rows: .*'late'"):
        dataset = load_dataset(tmp_path / "late.csv", frame)
    is_late = dataset.train.labels == dataset.classes.index("late")
    assert is_late.sum() == 1


def test_class_only_in_test_file_raises(tmp_path):
    test_path = tmp_path / "late.csv"
    replace_cell(SMALL_LOANS, "repaid", "late").to_csv(test_path, index=False)
    with raises_user_error("unknown_class", match=r"late\.csv.*'late'"):
        load_dataset(tmp_path / "loans.csv", SMALL_LOANS, test=str(test_path))


def test_similar_test_label_raises_with_suggestion(tmp_path):
    frame = LOANS.replace({"repaid": {"yes": ">50K", "no": "<=50K"}})
    test_frame = frame[frame["repaid"] == "<=50K"].assign(repaid="<=50K.")
    test_path = tmp_path / "test.csv"
    test_frame.to_csv(test_path)
    with raises_user_error("unknown_class", match=r"'<=50K\.'.*'<=50K'"):
        load_dataset(tmp_path / "a.csv", frame, test=str(test_path))


def test_frequent_na_label_requires_declaration(tmp_path):
    path = tmp_path / "a.csv"
    frame = LOANS.assign(repaid=np.resize(["NA", "EMEA", "APAC"], 200))
    with raises_user_error(
        "ambiguous_label", match=r"'NA' in 67 rows.*data\.categorical.*data\.missing"
    ):
        load_dataset(path, frame)
    assert load_dataset(path, frame, categorical=["repaid"]).classes == ["APAC", "EMEA", "NA"]
    assert load_dataset(path, frame, missing=["NA"]).classes == ["APAC", "EMEA"]


def test_input_dependent_label_case_requires_exact_categories(tmp_path):
    path = tmp_path / "a.csv"
    labels = LOANS["city"].map({"Bern": "AA", "Genève": "Aa", "Zürich": "bb"})
    frame = LOANS.assign(repaid=labels)
    with raises_user_error("ambiguous_label", match=r"data\.exact_categories=true"):
        load_dataset(path, frame)
    assert load_dataset(path, frame, exact_categories=True).classes == ["AA", "Aa", "bb"]


def test_input_independent_label_case_is_merged(tmp_path):
    frame = LOANS.assign(repaid=np.resize(["AA", "Aa", "AA", "bb"], 200))
    assert load_dataset(tmp_path / "a.csv", frame).classes == ["AA", "bb"]


def test_duration_labels_keep_their_names(tmp_path):
    frame = LOANS.assign(repaid=np.resize(["1 day", "2 days"], 200))
    assert load_dataset(tmp_path / "a.csv", frame).classes == ["1 day", "2 days"]


def make_claims_table(row_count):
    generator = np.random.default_rng(0)
    claim_types = generator.choice(["glass", "theft", "Total loss"], row_count)
    ages = generator.uniform(18, 80, row_count).round(3)
    costs = generator.lognormal(6, 0.5, row_count).round()
    return pd.DataFrame({"kind": claim_types, "age": ages, "cost": costs})


def load_sorted_costs(directory, frame, **options):
    """Return the sorted targets of all rows of a claims table that are not dropped."""
    dataset = load_dataset(directory / "a.csv", frame, target="cost", **options)
    return get_sorted_labels(dataset)


def test_large_targets_are_kept_if_inputs_explain_them(tmp_path):
    frame = make_claims_table(3000)
    fire_indices = [7, 500, 1200, 2100, 2900]
    frame.loc[fire_indices, "cost"] = [190_000, 195_500, 200_100, 204_000, 210_000]
    with raises_user_error(
        "outlier_target", match=r"190000 in row 9.*data\.keep_wild_targets=true"
    ):
        load_sorted_costs(tmp_path, frame, task="regression")

    frame.loc[fire_indices, "kind"] = "fire"
    expected = sorted(frame["cost"].drop(40))
    frame.loc[40, "cost"] = 999_999_999
    assert load_sorted_costs(tmp_path, frame, task="regression") == expected


@pytest.mark.parametrize("keyword", ["Total", "Grand total:", "Summe", ""])
def test_total_row_is_not_a_class(tmp_path, keyword):
    frame = make_claims_table(200).assign(cost=np.arange(200) % 2)
    footer = pd.DataFrame([{"kind": keyword, "cost": 100}])
    assert load_sorted_costs(tmp_path, pd.concat([frame, footer])) == sorted(frame["cost"])


def make_total_row(keyword, frame):
    return pd.DataFrame([{"kind": keyword, "cost": frame["cost"].sum()}])


@pytest.mark.parametrize("last_row", ["subtotal", "total", "data"])
def test_subtotals_are_dropped_and_total_category_is_kept(tmp_path, last_row):
    frame = make_claims_table(200)
    blocks = []
    for start in range(0, 200, 20):
        block = frame[start : start + 20]
        blocks += [block, make_total_row("Subtotal", block)]
    if last_row == "total":
        blocks.append(make_total_row("Total", frame))
    elif last_row == "data":
        blocks.pop()

    costs = load_sorted_costs(tmp_path, pd.concat(blocks), task="regression")

    assert costs == sorted(frame["cost"])


@pytest.fixture
def targets_with_outlier():
    targets = np.linspace(10, 90, 200)
    targets[5] = 999_999_999
    return targets


def test_outlier_target_is_reported_and_dropped(tmp_path, targets_with_outlier):
    frame = LOANS.assign(repaid=targets_with_outlier)
    with diagnostics.collect_findings() as findings:
        dataset = load_dataset(tmp_path / "a.csv", frame, task="regression")
    assert any("999999999 in row 7" in str(finding) for finding in findings)
    assert get_sorted_row_indices(dataset) == [*range(5), *range(6, 200)]


def test_outlier_target_is_kept_on_request(tmp_path, targets_with_outlier):
    frame = LOANS.assign(repaid=targets_with_outlier)
    dataset = load_dataset(tmp_path / "a.csv", frame, task="regression", keep_wild_targets=True)
    assert len(get_sorted_labels(dataset)) == 200


def test_outlier_target_in_arrays_is_reported_and_dropped(tmp_path, targets_with_outlier):
    path = tmp_path / "a.npz"
    np.savez(path, x_train=np.arange(200.0), y_train=targets_with_outlier)
    config = DataConfig(path=str(path), task="regression", validation_size=9)
    with diagnostics.collect_findings() as findings:
        dataset = loaders.load_arrays(config, tmp_path)
    assert "999999999 in row 5" in str(findings[0])
    assert max(get_sorted_labels(dataset)) == 90
    assert dataset.file_row_counts == {"train": 200}


def sample_mostly_zero(generator, size):
    amounts = generator.lognormal(8, 1.5, size)
    return amounts * (generator.random(size) < 0.03)


def sample_bimodal(generator, size):
    is_large = np.arange(size) % 30 == 0
    return generator.lognormal(np.where(is_large, 12, 0), 0.5)


HEAVY_TAILED_SAMPLERS = {
    "log-normal": lambda generator, size: generator.lognormal(0, 2.5, size),
    "Pareto": lambda generator, size: generator.pareto(1, size),
    "Cauchy": lambda generator, size: generator.standard_cauchy(size),
    "mostly zero": sample_mostly_zero,
    "rare ones": lambda generator, size: 1.0 * (generator.random(size) < 0.01),
    "bimodal": sample_bimodal,
}


@pytest.mark.parametrize("distribution", HEAVY_TAILED_SAMPLERS)
def test_heavy_tail_has_no_outliers(distribution):
    generator = np.random.default_rng(0)
    sample_targets = HEAVY_TAILED_SAMPLERS[distribution]
    for size in (200, 1000, 5000):
        for _ in range(20):
            targets = sample_targets(generator, size)
            assert not find_outlier_targets(targets).any()


def test_multiple_sentinel_values_are_all_outliers():
    targets = np.random.default_rng(0).lognormal(3, 0.5, 1000)
    targets[0] = 999_999_999
    targets[1:3] = -99_999
    targets[3:23] = 99_999
    outlier_indices = np.flatnonzero(find_outlier_targets(targets))
    assert outlier_indices.tolist() == list(range(23))
