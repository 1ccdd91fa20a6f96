"""The training file determines the meaning of a blank multilabel cell, for every other file too."""

import numpy as np
import pandas as pd
import pytest
from helpers import raises_user_error

from end2_lightning.artifacts.bundle import read_bundle, write_bundle
from end2_lightning.data.preparation import prepare_split
from end2_lightning.hydra_app.compose import compose_config
from end2_lightning.ingestion.holdout_file import HoldoutFile, replace_test_rows
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.ingestion.loaders import load_table
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.serving.inference_model import InferenceModel, make_bundle
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.table import Table
from end2_lightning.tasks.label_format import get_label_format
from end2_lightning.tasks.multilabel import MultilabelTask

ROW_COUNT = 60


def make_frame(rust_cells, seed=0):
    """Return a table with the labels `dent` and `rust`. The column `rust` repeats `rust_cells`."""
    sizes = np.random.default_rng(seed).normal(size=ROW_COUNT)
    return pd.DataFrame(
        {
            "size": sizes,
            "dent": (sizes > 0).astype(int),
            "rust": np.resize(rust_cells, ROW_COUNT),
        }
    )


def read_rows(task, rust_cells):
    table = Table(make_frame(rust_cells), "rows.csv", ParseOptions())
    return RawDataset.from_table(table, ["dent", "rust"], create_label_reader(task))


def fit_task(rust_cells):
    task = MultilabelTask()
    raw_dataset = read_rows(task, rust_cells)
    return create_label_reader(task).fit_task(raw_dataset, merge_spellings=True)


@pytest.fixture
def blank_test_config(tmp_path):
    """The config of a training file whose blanks are unknown labels, and a test file whose `rust` is all blank."""
    make_frame(["1", "0", ""]).to_csv(tmp_path / "train.csv", index=False)
    make_frame([""], seed=1).to_csv(tmp_path / "test.csv", index=False)
    overrides = [
        "data=table",
        f"data.path={tmp_path}/train.csv",
        f"data.test={tmp_path}/test.csv",
        "data.text_encoder=null",
        "data.target=[dent,rust]",
        "data.task=multilabel",
    ]
    return compose_config(overrides)


@pytest.mark.parametrize(
    ("training_cells", "test_cells", "expected"),
    [
        (["1", "0", ""], ["", "", ""], [np.nan] * 3),
        (["1", "0", ""], ["1", "", ""], [1, np.nan, np.nan]),
        (["1", "", ""], ["1", "0", ""], [1, 0, 0]),
    ],
)
def test_blank_keeps_training_meaning(training_cells, test_cells, expected):
    task = fit_task(training_cells)
    raw_dataset = read_rows(task, test_cells)

    labels = create_label_reader(task).to_tensor(raw_dataset.labels, "rows.csv")

    np.testing.assert_array_equal(labels[:3, 1], expected)


def test_blank_raises_without_blanks_in_training():
    task = fit_task(["1", "0"])

    with raises_user_error("ambiguous_label", r"'rust' of rows\.csv.*data\.blank_label"):
        read_rows(task, ["1", ""])


def test_blank_meaning_applies_to_holdout_files(tmp_path, blank_test_config):
    data_config = blank_test_config.data

    dataset = load_table(data_config, tmp_path)
    rescored_dataset = replace_test_rows(dataset, data_config, HoldoutFile(tmp_path / "test.csv"))

    assert dataset.test.labels[:, 1].isnan().all()
    assert rescored_dataset.test.labels[:, 1].isnan().all()


def test_bundle_stores_blank_meaning(tmp_path, blank_test_config):
    dataset = load_table(blank_test_config.data, tmp_path)
    data = prepare_split(blank_test_config, dataset, uses_auxiliary=False, has_auxiliary=False)
    method = data.task.build_member_method(None)
    architecture = data.build_architecture({"_target_": "mlp"}, "net", method)
    weights = architecture.build_network().state_dict()
    bundle = make_bundle(
        "student", data.task, data.input_kind, method, architecture.spec, [weights], [1.0]
    )

    write_bundle(tmp_path / "model", bundle)
    model = InferenceModel(read_bundle(tmp_path / "model"))

    assert get_label_format(model.task)["blank_label"] == "unknown"
