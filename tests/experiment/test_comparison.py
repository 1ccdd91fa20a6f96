"""`end2 compare`, and `end2 evaluate` on exported files."""

import json
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TINY_HOLDOUT, merge_overrides, raises_user_error

from end2_lightning import load
from end2_lightning.artifacts.bundle import read_bundle, write_bundle
from end2_lightning.experiment import comparison
from end2_lightning.experiment.saved_model import open_saved_model, predict_input_file
from end2_lightning.metrics.specs import METRIC_FORMATS
from end2_lightning.serving.onnx_predictor import OnnxPredictor
from end2_lightning.utils import diagnostics

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")

FIXTURES = ROOT / "tests" / "fixtures"
HIGH_RISK = "<b>high</b>"
OVERRIDES = [
    *TINY_HOLDOUT,
    "data=table",
    "data.path=train.csv",
    "data.target=risk",
    "data.group=customer",
    "data.categorical=[branch]",
    "net=mlp",
    "net.width=16",
    "model=ensemble",
    "ensemble.steps=120",
    "data.validation_size=0.3",
    "decision.max_error=0.2",
]


def make_payments(row_count, seed):
    """Return five rows for each customer. `risk` depends mostly on `a`, and `branch` is target-encoded."""
    generator = np.random.default_rng(seed)
    branches = generator.integers(45, size=row_count)
    table = pd.DataFrame(
        {"branch": [f"branch {chr(65 + index // 9)}{index % 9}" for index in branches]}
    )
    table[["noise", "a", "b"]] = generator.normal(size=(row_count, 3)).round(3)
    table["customer"] = [f"C{seed}{index // 5:04}" for index in range(row_count)]
    scores = table["a"] + table["b"] / 3 + generator.normal(0, 0.3, row_count)
    table["risk"] = np.where(scores > 0.6, HIGH_RISK, "low")
    return table


TRAINING_TABLE = make_payments(1200, seed=0)
NEW_TABLE = make_payments(600, seed=1)


@pytest.fixture(scope="module")
def run_directory(shared_workspace):
    TRAINING_TABLE.to_csv(shared_workspace.directory / "train.csv", index=False)
    run = shared_workspace.run_command(*merge_overrides(*OVERRIDES))
    assert run.exit_code == 0, run.stderr
    return run.directory


@pytest.fixture(scope="module")
def exported_path(run_directory):
    path = run_directory.parent / "model.onnx"
    load(run_directory).export(path)
    return path


def save_edited_bundle(run_directory, directory, **fields):
    write_bundle(directory, read_bundle(run_directory).replace_metadata(**fields))
    return directory


def run_command(workspace, command, table, *overrides):
    """Write `table` as new.csv, run `command` on it, and return a result whose `directory` is the command's."""
    table.to_csv(workspace.directory / "new.csv", index=False)
    arguments = merge_overrides("input=new.csv", f"output={command}", *overrides)
    result = workspace.run_command(command, *arguments)
    result.directory = workspace.directory / command
    return result


def compare_models(workspace, new_path, baseline_path, *overrides, table=NEW_TABLE):
    return run_command(
        workspace, "compare", table, f"run={new_path}", f"baseline={baseline_path}", *overrides
    )


def read_record(result, file_name="comparison.json"):
    return json.loads((result.directory / file_name).read_text())


def test_export_has_no_difference_from_its_run(workspace, run_directory, exported_path):
    result = compare_models(workspace, run_directory, exported_path)

    assert result.exit_code == 0, result.stderr
    record = read_record(result)
    assert record["outcome"] == "no clear difference"
    assert (record["rows"], record["blocks"]) == (600, 120)
    metrics = {metric["metric"]: metric for metric in record["metrics"]}
    predictions = load(run_directory).predict(NEW_TABLE)
    is_wrong = predictions["prediction"] != NEW_TABLE["risk"]
    assert metrics["error"]["new"] == pytest.approx(is_wrong.mean())
    assert metrics["accepted_share"]["new"] == pytest.approx(predictions["accept"].mean())
    assert metrics["accepted_error"]["new"] == pytest.approx(is_wrong[predictions["accept"]].mean())
    assert [metric["difference"] for metric in metrics.values()] == pytest.approx(
        [0] * len(metrics), abs=1e-3
    )
    page = (result.directory / "report.html").read_text("utf-8")
    assert "&lt;b&gt;high" in page
    assert HIGH_RISK not in page


def test_exit_code_is_one_only_for_worse_model(workspace, run_directory):
    classes = read_bundle(run_directory).metadata.classes
    inverted = save_edited_bundle(
        run_directory, workspace.directory / "inverted", classes=classes[::-1]
    )

    result = compare_models(workspace, inverted, run_directory)
    assert result.exit_code == 1
    assert "clearly worse" in result.stdout
    errors = next(
        metric for metric in read_record(result)["metrics"] if metric["metric"] == "error"
    )
    assert errors["new"] == pytest.approx(1 - errors["baseline"])

    result = compare_models(workspace, run_directory, inverted)
    assert result.exit_code == 0
    assert read_record(result)["outcome"] == "better"


def test_broken_limit_exits_with_one_if_baseline_has_no_limit(workspace, run_directory):
    baseline = save_edited_bundle(run_directory, workspace.directory / "plain", decision_rule=None)
    table = NEW_TABLE.assign(risk=np.random.default_rng(0).permutation(NEW_TABLE["risk"]))

    result = compare_models(workspace, run_directory, baseline, table=table)

    record = read_record(result)
    assert (result.exit_code, record["outcome"]) == (1, "worse")
    assert "breaks its limit of at most 20% wrong" in record["headline"]
    assert "limit_broken" in [finding["code"] for finding in record["findings"]]


def test_failed_comparison_renames_earlier_result(workspace, run_directory):
    directory = compare_models(workspace, run_directory, run_directory).directory
    (directory / "notes.txt").write_text("A user's file.")
    earlier_contents = {
        directory / f".earlier-{name}": (directory / name).read_bytes()
        for name in ("comparison.json", "report.html")
    }

    for override in ("tolerance=2", "input=absent.csv"):
        result = compare_models(workspace, run_directory, run_directory, override)
        assert result.exit_code == 2
        assert ".earlier-comparison.json" in result.stderr
        assert not (directory / "comparison.json").exists()
        assert not (directory / "report.html").exists()
        assert {path: path.read_bytes() for path in earlier_contents} == earlier_contents

    result = compare_models(workspace, run_directory, run_directory)
    assert read_record(result)["outcome"] == "no clear difference"
    assert not any(path.exists() for path in earlier_contents)
    assert (directory / "notes.txt").read_text() == "A user's file."


def test_failed_comparison_keeps_unmanaged_files(workspace, run_directory):
    directory = workspace.directory / "compare"
    directory.mkdir()
    for name in ("comparison.json", "report.html"):
        (directory / name).write_text("{}")
    compare_models(workspace, run_directory, run_directory).assert_user_error("output_exists")
    assert sorted(path.name for path in directory.iterdir()) == ["comparison.json", "report.html"]


def test_failed_report_leaves_no_record(workspace, run_directory, monkeypatch):
    monkeypatch.setattr(comparison, "write_comparison_report", mock.Mock(side_effect=ValueError))
    result = compare_models(workspace, run_directory, run_directory)
    assert result.exit_code == 2
    assert not (result.directory / "comparison.json").exists()


def test_baseline_costs_apply_if_new_model_has_none(workspace, run_directory):
    baseline = save_edited_bundle(
        run_directory, workspace.directory / "costs", miss_costs=[30.0, 1.0], decision_rule=None
    )
    result = compare_models(workspace, run_directory, baseline)

    record = read_record(result)
    assert (result.exit_code, record["metrics"][0]["metric"]) == (1, "cost")
    assert "different_costs" in [finding["code"] for finding in record["findings"]]


def test_rows_are_weighted_and_paired_by_period(workspace, run_directory):
    reference_metrics = read_bundle(run_directory).metadata.reference_metrics
    reference_metrics |= {"weight": "amount", "time": "day"}
    weighted = save_edited_bundle(
        run_directory, workspace.directory / "weighted", reference_metrics=reference_metrics
    )
    days = np.datetime64("2025-01-01") + np.arange(600) // 5
    table = NEW_TABLE.assign(amount=np.arange(600) % 3, day=days.astype(str))

    record = read_record(compare_models(workspace, weighted, run_directory, table=table))

    is_wrong = load(run_directory).predict(table)["prediction"] != table["risk"]
    errors = next(metric for metric in record["metrics"] if metric["metric"] == "error")
    assert errors["baseline"] == pytest.approx(np.average(is_wrong, weights=table["amount"]))
    assert (record["rows"], record["blocks"]) == (400, 40)


def test_few_training_rows_are_excluded(workspace, run_directory):
    table = pd.concat([NEW_TABLE, TRAINING_TABLE[:25]])
    result = compare_models(workspace, run_directory, run_directory / "model", table=table)
    assert 600 <= read_record(result)["rows"] <= 615
    assert "which the comparison excludes" in result.stderr


def test_training_rows_of_either_model_are_refused(workspace, run_directory, exported_path):
    unknown_rows = save_edited_bundle(
        run_directory, workspace.directory / "bare", drift_reference=None
    )
    mixed_table = pd.concat([NEW_TABLE, TRAINING_TABLE[:200]])
    cases = [
        (run_directory, unknown_rows, mixed_table),
        (unknown_rows, run_directory / "model", mixed_table),
        (unknown_rows, exported_path, TRAINING_TABLE.sample(frac=1, random_state=0)),
    ]
    for new_path, baseline_path, table in cases:
        result = compare_models(workspace, new_path, baseline_path, table=table)
        assert (result.exit_code, result.error_code) == (2, "in_sample")
        assert not result.directory.exists()


def rename_first_column(metadata):
    reader = json.loads(json.dumps(metadata.reader))
    reader["columns"]["columns"][0]["name"] = "office"
    return {"reader": reader}


@pytest.mark.parametrize(
    ("edit_metadata", "expected_text"),
    [
        (lambda _: {"classes": ["low", "medium"]}, "only the new model has the class 'medium'"),
        (
            lambda metadata: {
                "reference_metrics": metadata.reference_metrics | {"target": "fraud"}
            },
            "the target 'fraud'",
        ),
        (rename_first_column, "only the baseline has the input column 'branch'"),
        (lambda _: {"decision_rule": None}, "no error limit"),
    ],
    ids=["classes", "target", "columns", "limit"],
)
def test_incompatible_model_is_refused(workspace, run_directory, edit_metadata, expected_text):
    fields = edit_metadata(read_bundle(run_directory).metadata)
    new_path = save_edited_bundle(run_directory, workspace.directory / "edited", **fields)
    result = compare_models(workspace, new_path, run_directory)
    assert expected_text in result.assert_user_error("incompatible_models")
    assert result.exit_code == 2


@pytest.mark.parametrize(
    ("table", "override", "code"),
    [
        (NEW_TABLE.drop(columns="risk"), "trust=false", "missing_column"),
        (NEW_TABLE[:15], "trust=false", "too_few_rows"),
        (NEW_TABLE, "group=shop", "missing_column"),
        (NEW_TABLE, "tolerance=2", "invalid_value"),
        (NEW_TABLE, "input=absent.csv", "file_not_found"),
        (NEW_TABLE, "baseline=", "missing_setting"),
        (NEW_TABLE, "baseline=model.pt2", "unsupported_run_format"),
        (NEW_TABLE, f"baseline={FIXTURES / 'v1' / 'regression'}", "incompatible_models"),
        (NEW_TABLE, "output=new.csv", "output_exists"),
    ],
    ids=[
        "no labels",
        "three groups",
        "group",
        "tolerance",
        "input",
        "no baseline",
        "pt2",
        "task",
        "output",
    ],
)
def test_invalid_input_exits_with_two(workspace, run_directory, table, override, code):
    result = compare_models(workspace, run_directory, run_directory, override, table=table)
    assert (result.exit_code, result.error_code) == (2, code)
    assert result.stderr.splitlines()[-1].startswith("Error: ")
    assert not result.directory.exists()


def test_unexpected_exception_exits_with_two(workspace, run_directory, monkeypatch):
    monkeypatch.setattr(comparison, "compare_saved_models", None)
    result = compare_models(workspace, run_directory, run_directory)
    assert result.exit_code == 2
    assert "TypeError" in result.stderr


def test_comparison_does_not_replace_run(workspace, run_directory):
    copy = shutil.copytree(run_directory, workspace.directory / "copy")
    result = compare_models(workspace, run_directory, copy, f"output={copy}")
    assert "holds a run" in result.assert_user_error("output_exists")


def test_evaluate_ranks_drift_by_importance_for_run_and_export(
    workspace, run_directory, exported_path
):
    table = NEW_TABLE.assign(a=NEW_TABLE["a"] + 0.7, noise=NEW_TABLE["noise"] + 2)
    records = []
    results = []
    for model_path in (run_directory, exported_path):
        result = run_command(workspace, "evaluate", table, f"run={model_path}")
        assert result.exit_code == 0, result.stderr
        records.append(read_record(result, "evaluation.json"))
        results.append(result.results)

    run_record, export_record = records
    drifts = {drift["what"]: drift for drift in run_record["moves"]}
    assert next(iter(drifts)) == "column a"
    assert int(drifts["column a"]["percent"]) < int(drifts["column noise"]["percent"])
    assert drifts["column a"]["importance"] > 0.5
    assert export_record["moves"] == run_record["moves"]
    assert export_record["verdict"]["decision"] == run_record["verdict"]["decision"]
    pd.testing.assert_frame_equal(*results, atol=0.005)


def make_labeled_rows(model, path, row_count=40):
    """Return rows that resemble those in the CSV file `path`, with random labels for `model` in the column `truth`."""
    generator = np.random.default_rng(0)
    table = pd.read_csv(path).dropna()
    rows = pd.DataFrame({name: generator.choice(table[name], row_count) for name in table})
    for name in table.columns.intersection(
        ["message", "note"]
    ):  # Equal texts would count as duplicates.
        words = " ".join(table[name]).split()
        rows[name] = [" ".join(generator.choice(words, 6)) for _ in range(row_count)]
    classes = model.signature.classes
    rows["truth"] = (
        generator.choice(classes, row_count) if classes else generator.normal(size=row_count)
    )
    return rows


def test_export_of_earlier_release_is_compared_with_warnings(workspace):
    bundle_path = FIXTURES / "v5" / "bundles" / "table_time"
    table = make_labeled_rows(load(bundle_path), bundle_path.parent / "new_shops.csv")

    result = compare_models(
        workspace, bundle_path, bundle_path / "model.onnx", "target=truth", table=table
    )

    assert result.exit_code == 0, result.stderr
    record = read_record(result)
    assert record["metrics"][0]["difference"] == pytest.approx(0, abs=1e-3)
    codes = {finding["code"] for finding in record["findings"]}
    assert {"no_evaluation_metadata", "training_rows_unknown"} <= codes
    result = run_command(
        workspace, "evaluate", table, f"run={bundle_path / 'model.onnx'}", "target=truth"
    )
    assert result.results["rmse"].item() == pytest.approx(record["metrics"][0]["baseline"], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bundle_name", "rows_name", "input_form"),
    [
        ("v5/bundles/text", "v2/inputs/new_texts.csv", "single"),
        ("v4/labels", "v4/new.csv", "columns"),
    ],
    ids=["text", "multilabel with a text column"],
)
def test_evaluate_gives_same_results_for_bundle_and_export(
    workspace, bundle_name, rows_name, input_form
):
    model = load(FIXTURES / bundle_name)
    model.export(workspace.directory / "model.onnx", inputs=input_form)
    table = make_labeled_rows(model, FIXTURES / rows_name)
    results = []
    drifts = []
    for path in (FIXTURES / bundle_name, "model.onnx"):
        result = run_command(workspace, "evaluate", table, f"run={path}", "target=truth")
        assert result.exit_code == 0, result.stderr
        results.append(result.results)
        drifts.append(read_record(result, "evaluation.json")["moves"])

    pd.testing.assert_frame_equal(*results, atol=0.01)
    assert drifts[0] == drifts[1]
    result = compare_models(
        workspace, "model.onnx", FIXTURES / bundle_name, "target=truth", table=table
    )
    assert result.exit_code == 0, result.stderr
    assert read_record(result)["outcome"] == "no clear difference"


def test_multiple_targets_are_compared_one_by_one(workspace):
    path = FIXTURES / "v4" / "targets"
    table = make_labeled_rows(load(path), FIXTURES / "v4" / "new.csv")
    table = table.assign(cost=np.linspace(1, 9, 40), dose=np.where(table.index % 4, 2.0, np.nan))
    result = compare_models(workspace, path, path, table=table)

    assert result.exit_code == 0, result.stderr
    errors = load(path).predict(table)["prediction_dose"] - table["dose"]
    expected_rmse = METRIC_FORMATS["rmse"].format_number(np.sqrt(errors.pow(2).mean()))
    assert f"dose</td><td>30</td><td>{expected_rmse}<" in (
        result.directory / "report.html"
    ).read_text("utf-8")


def test_earlier_export_with_unrecorded_costs_is_refused(workspace, run_directory):
    costly = save_edited_bundle(
        run_directory, workspace.directory / "costs", miss_costs=[30.0, 1.0]
    )
    torch_predictor = load(costly)
    predictor = mock.Mock(
        OnnxPredictor,
        evaluation_metadata=None,
        signature=torch_predictor.signature,
        reader=torch_predictor.reader,
        compute_outputs=torch_predictor.compute_outputs,
    )
    model = open_saved_model(predictor, workspace.directory / "old.onnx", {})
    NEW_TABLE.to_csv(workspace.directory / "new.csv", index=False)
    with (
        diagnostics.suppress_findings(),
        raises_user_error("unsupported_run_format", match="costs"),
    ):
        predict_input_file(model, workspace.directory / "new.csv", None)
