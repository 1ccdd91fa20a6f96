"""The bundles, cache and results of the first release still work. Never rewrite these fixtures; add new ones."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, raises_user_error

from end2_lightning import UserError, load

FIXTURES = ROOT / "tests" / "fixtures" / "v1"
POINTS = [[0.0, 0.0], [100.0, -50.0], [800.0, 0.0]]


@pytest.fixture
def fixtures_copy(tmp_path):
    """A writable copy of the fixtures, in the directory of `workspace`."""
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    return tmp_path


def read_expected_predictions(path):
    """Return the first release's predictions in `path`, with the column `row` that `predict` adds."""
    predictions = pd.read_csv(path)
    return predictions.assign(row=range(len(predictions)))


def test_format_1_array_bundle_predictions_are_unchanged(fixtures_copy):
    run_directory = fixtures_copy / "sweep" / "0"
    expected = read_expected_predictions(fixtures_copy / "expected_predictions.csv")
    pd.testing.assert_frame_equal(load(run_directory).predict(POINTS), expected, atol=1e-6)

    load(run_directory / "model").save(fixtures_copy / "copy")
    pd.testing.assert_frame_equal(load(fixtures_copy / "copy").predict(POINTS), expected, atol=1e-6)


@pytest.mark.parametrize("name", ["table", "regression", "dropout"])
def test_format_1_table_bundle_predictions_are_unchanged(name):
    expected = read_expected_predictions(FIXTURES / name / "expected.csv")
    actual = load(FIXTURES / name).predict(FIXTURES / "rows.csv")
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4, atol=1e-5)


def test_format_1_cached_members_are_reused(workspace, fixtures_copy):
    overrides = (fixtures_copy / "command.txt").read_text().split()

    run = workspace.run_command(*overrides)

    assert run.trained_counts == (0, 1)
    expected = pd.read_csv(fixtures_copy / "sweep" / "0" / "results.csv")
    np.testing.assert_allclose(run.results["nll"][:3], expected["nll"][:3], atol=1e-5)


def test_format_1_results_support_report_command(workspace, fixtures_copy):
    sweep_directory = fixtures_copy / "sweep"
    expected = pd.read_csv(sweep_directory / "results.csv")
    student_nll = expected["nll"][3:].mean()

    for directory in (sweep_directory, sweep_directory / "0"):
        assert workspace.run_command("report", f"run={directory}").exit_code == 0
        assert f"{student_nll:.3f} ±" in (directory / "report.html").read_text("utf-8")

    actual = pd.read_csv(sweep_directory / "results.csv")
    pd.testing.assert_frame_equal(actual[expected.columns], expected)


@pytest.mark.parametrize(
    ("changes", "expected_code", "expected_text"),
    [
        ({"format": 99}, "newer_format", "Upgrade"),
        ({"net": {"_target_": "own_package.Net"}}, "untrusted_code", "trust=True"),
        ({"networks": 0}, "corrupt_bundle", "damaged"),
    ],
)
def test_load_raises_on_unusable_bundle(fixtures_copy, changes, expected_code, expected_text):
    path = fixtures_copy / "sweep" / "0" / "model" / "bundle.json"
    metadata = json.loads(path.read_text())
    path.write_text(json.dumps(metadata | changes))
    with raises_user_error(expected_code, match=expected_text):
        load(path.parent)


def test_predict_raises_on_wrong_input_shape():
    with pytest.raises(UserError, match=r"shape.*\(2,\)"):
        load(FIXTURES / "sweep" / "0").predict([[1, 2, 3]])


def test_load_and_predict_import_neither_lightning_nor_hydra():
    script = f"""
import sys, end2_lightning
end2_lightning.load({str(FIXTURES / "sweep" / "0")!r}).predict([[0, 0]])
print([name for name in ("torch", "pytorch_lightning", "hydra", "torchmetrics") if name in sys.modules])"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "['torch']\n"
