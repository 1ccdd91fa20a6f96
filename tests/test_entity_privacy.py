"""Stored statistics count entities under every split, and stored files contain no local path."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT

from end2_lightning import load
from end2_lightning.api.inputs import build_estimator_dataset
from end2_lightning.config import DataConfig, TableDataConfig
from end2_lightning.ingestion.loaders import load_table
from end2_lightning.ingestion.modality_inference import prepare_in_memory_inputs
from end2_lightning.serving.inference_model import make_bundle
from end2_lightning.utils.privacy import (
    MIN_SUPPORT_ROWS,
    compute_min_group_count,
    microaggregate_values,
    partition_rows,
)

pytestmark = pytest.mark.usefixtures("short_detector_training")

CUSTOMER_COUNT = 120
CLERK_COUNT = 30
ROW_COUNT = 15 * CUSTOMER_COUNT
BUNDLE_DIRECTORY = ROOT / "tests" / "fixtures" / "v2" / "bundles" / "module"


def make_orders():
    """Return the orders of recurring customers, each served by a random clerk. The `field_` columns identify them."""
    rng = np.random.default_rng(0)
    customer_ids = np.arange(ROW_COUNT) % CUSTOMER_COUNT
    clerk_ids = rng.integers(CLERK_COUNT, size=ROW_COUNT)
    nicknames = ["".join(rng.choice(list("bcdfghjklm"), 8)) for _ in range(CUSTOMER_COUNT)]
    order_nicknames = np.array(nicknames)[customer_ids]
    return pd.DataFrame(
        {
            "day": pd.date_range("2024-01-01", periods=ROW_COUNT, freq="6h"),
            "field_1": [f"zyxwv{customer_id}@example.org" for customer_id in customer_ids],
            "field_2": [f"zyxwv-{clerk_id:03}" for clerk_id in clerk_ids],
            "field_3": order_nicknames,
            "note": [
                f"parcel {index} was left with {nickname}"
                for index, nickname in enumerate(order_nicknames)
            ],
            "city": np.array(["Bern", "Basel", "Chur"])[customer_ids % 3],
            "salary": rng.lognormal(10, 1, CUSTOMER_COUNT)[customer_ids],
            "clerk_wage": rng.lognormal(8, 1, CLERK_COUNT)[clerk_ids],
            "spend": rng.normal(50, 9, ROW_COUNT),
        }
    )


def load_frame(directory, frame, **options):
    """Write `frame` to a CSV file in `directory`, and load it with the `data` settings in `options`."""
    path = directory / "rows.csv"
    frame.to_csv(path, index=False)
    config = TableDataConfig(path=str(path), validation_size=0.1, text_encoder=None, **options)
    return load_table(config, directory)


def load_orders(directory, orders, **options):
    return load_frame(directory, orders, target="spend", task="regression", **options)


def get_storable_values(dataset, column_name):
    """Return the values from which the quantiles, the range and the bin edges of `column_name` are computed."""
    train = dataset.train
    (feature_index,) = dataset.kind.columns.get_feature_indices("value")[column_name]
    partitions = partition_rows(len(train), train.privacy_group_ids)
    return microaggregate_values(train.inputs[:, feature_index].numpy(), partitions)


def assert_no_storable_value_is_original(dataset, frame, column_name):
    storable_values = get_storable_values(dataset, column_name)
    original_values = frame[column_name].unique()
    assert not np.isclose(storable_values[:, None], original_values, rtol=1e-9, atol=0).any()


@pytest.mark.parametrize(
    "options", [{"time": "day"}, {"split": "random"}, {"split": "random", "drop": ["field_1"]}]
)
def test_no_stored_value_identifies_entity(tmp_path, options):
    orders = make_orders()

    dataset = load_orders(tmp_path, orders, **options)

    reader_json = json.dumps(dataset.kind.reader.to_spec())
    assert "zyxwv" not in reader_json
    for nickname in orders["field_3"].unique():
        assert nickname not in reader_json
    # Values that many entities have are still stored.
    assert "basel" in reader_json
    assert "parcel" in reader_json
    for column_name in ("salary", "clerk_wage"):
        assert_no_storable_value_is_original(dataset, orders, column_name)


@pytest.mark.parametrize("column_name", ["salary", "reference"])
def test_recurring_precise_number_counts_as_entity(tmp_path, column_name):
    orders = make_orders()
    orders["reference"] = 100_003 + orders["salary"].rank(method="dense") ** 3 * 7

    dataset = load_orders(tmp_path, orders[[column_name, "day", "spend"]], split="random")

    assert not np.isin(get_storable_values(dataset, column_name), orders[column_name]).any()


def test_data_categorical_keeps_identifier_column(tmp_path):
    orders = make_orders()[["field_2", "city", "spend"]]

    dataset = load_orders(tmp_path, orders, split="random", categorical=["field_2"])

    clerk_column = dataset.kind.columns.columns[0]
    assert len(clerk_column.categories) == CLERK_COUNT


def test_store_code_column_is_not_dropped(tmp_path):
    orders = make_orders()[["field_2", "city", "spend"]].rename(columns={"field_2": "store"})

    dataset = load_orders(tmp_path, orders, split="random")

    assert "store" in dataset.kind.columns.names


def test_category_dtype_does_not_keep_identifier_column():
    orders = make_orders()
    x = orders[["field_1", "city", "clerk_wage"]].astype({"field_1": "category"})
    input_kind, inputs_by_name = prepare_in_memory_inputs({"x": x})
    config = DataConfig(
        _target_="data/table", task="regression", split="random", validation_size=0.1
    )

    dataset = build_estimator_dataset(
        input_kind, inputs_by_name["x"], orders["spend"], [], None, None, config
    )

    assert dataset.kind.columns.names == ["city", "clerk_wage"]


def test_oversampled_rows_count_once(tmp_path):
    rng = np.random.default_rng(0)
    # The last 8 of 508 people are the minority class, which is oversampled to 500 rows.
    people = pd.DataFrame({"salary": rng.lognormal(10, 1, 508), "age": rng.uniform(20, 65, 508)})
    people["label"] = people.index >= 500
    minority_indices = rng.integers(500, 508, 500)
    oversampled = people.iloc[[*range(500), *minority_indices]]

    dataset = load_frame(tmp_path, oversampled, target="label")

    assert_no_storable_value_is_original(dataset, people, "salary")


def test_partition_rows_enforces_min_group_count_in_every_column():
    """Any `MIN_SUPPORT_ROWS` rows of one partition must cover the minimum number of groups."""
    rng = np.random.default_rng(0)
    group_ids = np.column_stack(
        [rng.integers(group_count, size=2000) for group_count in (12, 45, 300)]
    )
    for row_indices in partition_rows(len(group_ids), group_ids):
        for column_ids in group_ids.T:
            descending_sizes = np.sort(np.bincount(column_ids[row_indices]))[::-1]
            insufficient_count = compute_min_group_count(column_ids) - 1
            assert descending_sizes[:insufficient_count].sum() < MIN_SUPPORT_ROWS


def test_pt2_export_contains_no_local_path(tmp_path):
    export_path = tmp_path / "model.pt2"
    load(BUNDLE_DIRECTORY).export(export_path)

    with zipfile.ZipFile(export_path) as archive:
        content = b"".join(archive.read(name) for name in archive.namelist())

    assert str(ROOT).encode() not in content
    assert b"site-packages" not in content


def test_bundle_omits_path_of_local_pretrained_model(tmp_path):
    model = load(BUNDLE_DIRECTORY).model
    backbone_directory = tmp_path / "bert"
    backbone_directory.mkdir()
    backbone_config = {"_name_or_path": str(tmp_path), "width": 8}
    network_spec = {"name": str(backbone_directory), "backbone": {"config": backbone_config}}

    bundle = make_bundle(
        "student", model.task, model.input_kind, model.method, network_spec, [], []
    )

    assert bundle.metadata.network == {"name": "bert", "backbone": {"config": {"width": 8}}}
