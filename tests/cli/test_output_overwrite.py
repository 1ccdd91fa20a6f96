"""`end2 predict` and `end2 export` never overwrite an input, a model or a file that belongs to a run."""

import re

import pytest
from helpers import raises_user_error

from end2_lightning.artifacts.manifest import check_output_file
from end2_lightning.cli import commands

EXISTING_FILES = [
    "run/run.json",
    "run/results.csv",
    "run/model/bundle.json",
    "run/scored.csv",
    "other/sweep.json",
    "other/tables/cost.csv",
    "photos/labels.csv",
    "new.csv",
    "train.csv",
    "model.onnx",
]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """The current directory, with a run that was trained on train.csv, a sweep, and a hard link to new.csv."""
    monkeypatch.chdir(tmp_path)
    for name in EXISTING_FILES:
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("existing content")

    train_path = tmp_path / "train.csv"
    config_yaml = (
        f"data: {{path: '{train_path}', test: null, ood: null}}\nauxiliary: {{path: null}}"
    )
    (tmp_path / "run/config.yaml").write_text(config_yaml)
    (tmp_path / "link.csv").hardlink_to("new.csv")
    return tmp_path


@pytest.mark.parametrize(
    ("input_name", "output_name", "reason"),
    [
        ("new.csv", "run/../new.csv", "is the input"),
        ("new.csv", "link.csv", "is the input"),
        ("new.csv", "train.csv", "trained"),
        ("photos", "photos/labels.csv", "inside the input"),
        ("new.csv", "run/results.csv", "run"),
        ("new.csv", "run/curves.csv", "run"),
        ("new.csv", "run/model/a.csv", "run"),
        ("new.csv", "other/tables/cost.csv", "run"),
    ],
)
def test_predict_raises_on_protected_output(working_directory, input_name, output_name, reason):
    expected_message = f"output={re.escape(output_name)} .*{reason}"
    with raises_user_error("output_overwrites_input", match=expected_message):
        commands.write_predictions(["run=run", f"input={input_name}", f"output={output_name}"])


def test_export_raises_if_output_is_its_model(working_directory):
    with raises_user_error("output_overwrites_input", match=r"output=model\.onnx is the model"):
        commands.export_model(["run=model.onnx", "output=model.onnx"])


@pytest.mark.parametrize(
    "output_name", ["run/scored.csv", "run/model/model.onnx", "photos/scored.csv", "results.csv"]
)
def test_check_output_file_accepts_unprotected_path(working_directory, output_name):
    check_output_file(
        working_directory / output_name, working_directory / "run", working_directory / "photos"
    )
