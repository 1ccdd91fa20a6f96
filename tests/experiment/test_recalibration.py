"""`end2 calibrate` writes the run that training with the same settings would write."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import ROOT, TINY_FOLDS, merge_overrides

from end2_lightning import load
from end2_lightning.artifacts.run_directory import HELD_OUT_FILE, RunDirectory
from end2_lightning.cache.store import read_entry, write_entry
from end2_lightning.deployment.verdict import compute_run_verdict
from end2_lightning.reporting.run_report import write_run_report

pytestmark = pytest.mark.usefixtures("short_detector_training", "tables_only")

FIXTURES = ROOT / "tests" / "fixtures"
BASE_OVERRIDES = [
    *TINY_FOLDS,
    "data=table",
    "data.path=rows.csv",
    "data.target=risk",
    "data.split=random",
    "teacher=networks",
    "net=mlp",
    "net.width=16",
    "auxiliary=none",
    "ensemble.steps=60",
    "model.steps=80",
    "evaluation.fold_steps=1",
]
HOLDOUT = ["data.validation_size=0.3", "calibration.temperature=true"]
COSTS = "decision.miss_cost={>high:4}"
#: For each case: the targets among the columns, the run's overrides, and the overrides of `calibrate`.
CASES = {
    "held-out split": (
        ["risk"],
        HOLDOUT,
        [COSTS, "decision.max_error=0.15", "calibration.coverage=0.9", "calibration.by_class=true"],
    ),
    "folds": (
        ["risk"],
        ["data.folds=2", "decision.max_error=0.001", "decision.miss_cost={low:2}"],
        ["decision.max_error=0.15", "decision.miss_cost=null", "calibration.false_alarm_rate=0.01"],
    ),
    "groups": (
        ["risk", "customer"],
        ["data.folds=2", "data.group=customer", "calibration.coverage=0.8"],
        [
            COSTS,
            "decision.max_error=0.2",
            "calibration.coverage=null",
            "calibration.temperature=true",
        ],
    ),
    "time": (
        ["amount", "day"],
        ["data.target=amount", "data.task=regression", "data.time=day"],
        ["decision.max_error=0.2", "decision.tolerance=1.5", "calibration.coverage=0.9"],
    ),
    "multilabel": (
        ["is_large", "is_late"],
        [*HOLDOUT, "data.target=[is_large,is_late]", "data.task=multilabel"],
        ["decision.miss_cost={is_late:3}", "decision.max_error=0.3", "calibration.coverage=0.9"],
    ),
    "multiple targets": (
        ["amount", "fee"],
        [*HOLDOUT, "data.target=[amount,fee]", "data.task=regression"],
        ["decision.max_error=0.3", "decision.tolerance=[1.5,1]", "calibration.coverage=0.8"],
    ),
}
SLOW_CASES = ("groups", "multilabel", "multiple targets")


def make_orders(row_count, seed=0):
    """Return three features, a group column, a time column and targets of every type."""
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(generator.normal(size=(row_count, 2)).round(3), columns=["a", "b"])
    table["shop"] = generator.choice(["north", "south"], row_count)
    table["customer"] = [f"C{index:04}" for index in generator.integers(300, size=row_count)]
    table["day"] = (np.datetime64("2024-01-01") + np.arange(row_count) // 5).astype(str)
    table["amount"] = table["a"] + table["b"] / 2 + generator.normal(0, 0.3, row_count)
    table["fee"] = table["b"] + generator.normal(0, 0.3, row_count)
    table["risk"] = np.where(table["amount"] > 0.6, ">high", "low")
    table["is_large"] = (table["amount"] > 0).astype(int)
    table["is_late"] = (table["fee"] > 0.5).astype(int)
    return table


def train_model(workspace, columns, *overrides):
    make_orders(900)[["a", "b", "shop", *columns]].to_csv(
        workspace.directory / "rows.csv", index=False
    )
    base_overrides = BASE_OVERRIDES
    if any(override.startswith(("data.group", "data.time")) for override in overrides):
        base_overrides = [name for name in BASE_OVERRIDES if name != "data.split=random"]
    run = workspace.run_command(*merge_overrides(*base_overrides, *overrides))
    assert run.exit_code == 0, run.stderr
    return run.directory


def calibrate_run(workspace, run_path, *overrides):
    """Run `end2 calibrate`, and return a result whose `directory` is calibrated/, the default of `output` here."""
    arguments = merge_overrides(f"run={run_path}", "output=calibrated", *overrides)
    result = workspace.run_command("calibrate", *arguments)
    result.directory = workspace.directory / "calibrated"
    return result


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_untimed_record(directory):
    record = json.loads((directory / "run.json").read_text())
    del record["deployment"]["serving"]
    return {key: record[key] for key in ("settings", "findings", "warnings", "task", "deployment")}


def assert_same_run(actual_directory, expected_directory):
    actual = RunDirectory(actual_directory)
    expected = RunDirectory(expected_directory)
    # bundle.json holds the rule, the thresholds and the checksum of all tensors.
    actual_bundle = json.loads((actual_directory / "model" / "bundle.json").read_text())
    assert actual_bundle == json.loads((expected_directory / "model" / "bundle.json").read_text())
    assert read_untimed_record(actual_directory) == read_untimed_record(expected_directory)
    assert compute_run_verdict(actual) == compute_run_verdict(expected)
    pd.testing.assert_frame_equal(actual.folds, expected.folds)

    # The second member has no stored predictions, so a metric that depends on the costs may be empty.
    is_stored = expected.results["member"] != 1
    pd.testing.assert_frame_equal(actual.results[is_stored], expected.results[is_stored])
    pd.testing.assert_frame_equal(actual.results.fillna(expected.results), expected.results)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case in SLOW_CASES)) for case in CASES]
)
def test_calibrate_equals_full_rerun(workspace, case):
    columns, run_overrides, new_overrides = CASES[case]
    source = train_model(workspace, columns, *run_overrides)
    rerun = train_model(workspace, columns, *run_overrides, *new_overrides)
    source_files = read_files(source)
    (workspace.directory / "rows.csv").unlink()
    shutil.rmtree(workspace.compose_config().paths.cache)

    result = calibrate_run(workspace, source, *new_overrides)

    assert result.exit_code == 0, result.stderr
    assert_same_run(result.directory, rerun)
    assert (result.directory / "config.yaml").read_text() == (rerun / "config.yaml").read_text()
    assert read_files(source) == source_files
    accepted_fraction = load(result.directory).predict(make_orders(500, seed=1))["accept"].mean()
    assert accepted_fraction > 0.3


@pytest.mark.slow
def test_calibrate_equals_full_rerun_on_images(workspace):
    generator = np.random.default_rng(0)
    labels = np.arange(300) % 3
    images = generator.integers(0, 200, (300, 6, 6, 1), dtype=np.uint8)
    images[np.arange(300), labels] += 50
    np.savez(workspace.directory / "images.npz", x=images, y=labels)
    overrides = [
        "data=arrays",
        "data.path=images.npz",
        "data.validation_size=0.3",
        "net=mlp",
        "model=ensemble",
        "ensemble.size=2",
        "ensemble.epochs=3",
    ]
    new_overrides = ["decision.miss_cost={2:9}", "calibration.temperature=true"]
    source = workspace.run_command(*overrides).directory
    rerun = workspace.run_command(*overrides, *new_overrides).directory

    assert_same_run(calibrate_run(workspace, source, *new_overrides).directory, rerun)


@pytest.fixture
def source(tmp_path):
    """A copy of a run with a held-out split, a temperature, and `gate.false_alarms=0.3`."""
    return shutil.copytree(FIXTURES / "held_out_v1", tmp_path / "source")


def test_calibrate_restores_stored_model_from_its_own_result(workspace, source):
    calibrate_run(workspace, source / "model", COSTS, "decision.max_error=0.2", "output=first")
    result = calibrate_run(workspace, "first", "decision.miss_cost=null", "decision.max_error=null")

    assert result.exit_code == 0, result.stderr
    table = make_orders(200, seed=1)
    assert "accept" in load(workspace.directory / "first").predict(table)
    pd.testing.assert_frame_equal(
        load(result.directory).predict(table), load(source).predict(table)
    )
    assert "Report: calibrated/report.html" in result.stdout


@pytest.mark.slow
def test_reused_figures_equal_redrawn_ones(workspace, source, monkeypatch, rendered_figures):
    monkeypatch.undo()  # enables the figures
    rendered_figures.clear()
    write_run_report(source)
    (source / "figures" / "curves.png").write_bytes(b"damaged")
    rendered_figures.clear()
    result = calibrate_run(workspace, source, COSTS, "calibration.temperature=false")
    drawn_names = {name for name, _ in rendered_figures}
    figures = read_files(result.directory / "figures")

    write_run_report(result.directory)

    assert read_files(result.directory / "figures") == figures
    assert {"confusion", "curves"} <= drawn_names
    assert "fidelity" not in drawn_names


def test_held_out_file_is_outside_model_and_holds_no_inputs(source):
    tensors = read_entry(source / HELD_OUT_FILE).tensors
    input_sizes = [tensor.numel() for name, tensor in tensors.items() if name.endswith(".inputs")]
    assert set(input_sizes) == {0}
    assert {path.name for path in (source / "model").iterdir()} == {
        "bundle.json",
        "weights.safetensors",
    }


def test_failed_gate_keeps_earlier_calibration(workspace, source):
    earlier_model = read_files(calibrate_run(workspace, source).directory / "model")

    result = calibrate_run(workspace, source, "calibration.false_alarm_rate=0.6")

    assert result.error_code == "gate_failed"
    assert read_files(result.directory / "model") == earlier_model
    config = yaml.safe_load((result.directory / "rejected" / "config.yaml").read_text())
    assert config["calibration"]["false_alarm_rate"] == 0.6
    result = calibrate_run(workspace, "calibrated/rejected")
    result.assert_user_error("output_overwrites_input")


@pytest.mark.parametrize(
    ("override", "code"),
    [
        ("decision.max_error=0.9", "invalid_value"),
        ("decision.max_error=low", "invalid_value"),
        ("decision.max_error=nan", "invalid_value"),
        ("decision.confidence=null", "invalid_value"),
        ("decision.tolerance=[", "invalid_value"),
        ("decision.miss_cost=4", "invalid_value"),
        ("decision.miss_cost={medium:2}", "unknown_class"),
        ("decision.tolerance=2", "unsupported_setting"),
        ("calibration.by_class=true", "missing_setting"),
        ("model.lr=0.1", "unknown_setting"),
        ("output=source", "output_overwrites_input"),
        ("output=source/model", "output_exists"),
        ("output=copy", "output_exists"),
        ("run=absent", "run_not_found"),
        (f"run={FIXTURES / 'v1' / 'regression'}", "run_not_found"),
        (f"run={FIXTURES / 'v1' / 'sweep'}", "unsupported_run_format"),
        (f"run={FIXTURES / 'v1' / 'sweep' / '0'}", "missing_held_out_outputs"),
    ],
    ids=lambda value: value[-30:],
)
def test_calibrate_writes_nothing_for_invalid_input(workspace, source, override, code):
    shutil.copytree(source, workspace.directory / "copy")
    files = read_files(workspace.directory)
    calibrate_run(workspace, source, override).assert_user_error(code)
    assert read_files(workspace.directory) == files


def test_calibrate_rejects_damaged_newer_or_unrelated_held_out_file(workspace, source):
    path = source / HELD_OUT_FILE
    entry = read_entry(path)
    path.write_bytes(path.read_bytes()[:-9])
    calibrate_run(workspace, source).assert_user_error("corrupt_run")

    write_entry(path, entry.tensors, entry.metadata | {"format": 99})
    calibrate_run(workspace, source).assert_user_error("newer_format")

    entry.metadata["record"]["weights_digest"] = "0"
    write_entry(path, entry.tensors, entry.metadata)
    assert "other weights" in calibrate_run(workspace, source).assert_user_error("corrupt_run")
