"""Bundles, caches, runs and exports of released versions still work. Never rewrite these fixtures; add new ones.

Each directory's commands.txt has the commands that wrote it, in a copy of fixtures/v2/inputs. Only the public interface
is used.
"""

import html
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, raises_user_error

from end2_lightning import load

pytestmark = pytest.mark.usefixtures("without_figures")

FIXTURES = ROOT / "tests" / "fixtures"
V1 = FIXTURES / "v1"
V2 = FIXTURES / "v2"
V3 = FIXTURES / "v3"
V4 = FIXTURES / "v4"
V5 = FIXTURES / "v5"
INPUTS = V2 / "inputs"
CACHED = V2 / "cached"
RUNS = V2 / "runs"
# The overrides that restore a release's defaults, as the changelog lists them.
RELEASED_DEFAULTS = {"photos": ["student_net.tune=all", "ensemble.lr=0.01", "model.lr=0.005"]}


def read_cached_command(name):
    """Return the overrides of the command `name` that filled the released cache."""
    commands = {}
    for line in (CACHED / "commands.txt").read_text("utf-8").splitlines():
        label, *overrides = line.split()
        commands[label.removesuffix(":")] = overrides
    return commands[name]


def skip_without_extras(name):
    if name in ("text", "photos"):
        pytest.importorskip("transformers")
        pytest.importorskip("timm")


def run_successfully(workspace, *arguments):
    result = workspace.run_command(*arguments)
    assert result.exit_code == 0, result.stderr
    return result


def assert_predictions_unchanged(model, input_path, fixture_directory):
    """Compare `model`'s predictions for `input_path`, relative to `INPUTS`, with `fixture_directory`/expected.csv."""
    expected = pd.read_csv(fixture_directory / "expected.csv", keep_default_na=False)
    actual = model.predict(INPUTS / input_path)
    assert list(actual) == list(expected)
    for name in expected:
        expected_values = expected[name].tolist()
        if expected[name].dtype.kind == "f":
            tolerance = 1e-2 if name == "novelty" else 1e-4
            expected_values = pytest.approx(expected_values, rel=tolerance, abs=tolerance)
        assert actual[name].tolist() == expected_values, name


@pytest.fixture
def input_workspace(workspace):
    """A workspace with the input files of the released commands."""
    shutil.copytree(INPUTS, workspace.directory, dirs_exist_ok=True)
    return workspace


@pytest.mark.parametrize(
    ("name", "input_path"),
    [
        ("images", "new"),
        ("text", "new_texts.csv"),
        ("photos", "new"),
        ("ensemble", "new_loans.csv"),
        ("module", "points.npy"),
    ],
)
def test_format_2_bundle_predictions_are_unchanged(name, input_path, tmp_path):
    skip_without_extras(name)
    directory = V2 / "bundles" / name
    model = load(directory)
    assert_predictions_unchanged(model, input_path, directory)

    model.save(tmp_path / "copy")
    assert_predictions_unchanged(load(tmp_path / "copy"), input_path, directory)


@pytest.mark.parametrize(
    ("model_path", "input_path"),
    [
        ("bundles/ensemble", "new_loans.csv"),
        ("bundles/regression", "new_loans.csv"),
        ("bundles/text", "new_texts.csv"),
        ("bundles/images", "new"),
        ("bundles/photos", "new"),
        ("exports/columns/model.onnx", "new_loans.csv"),
        ("exports/text/model.onnx", "new_texts.csv"),
    ],
)
def test_format_3_predictions_are_unchanged(model_path, input_path):
    directory = V3 / model_path.removesuffix("/model.onnx")
    skip_without_extras(directory.name)
    if model_path.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    assert_predictions_unchanged(load(V3 / model_path), input_path, directory)


@pytest.mark.parametrize(
    ("name", "input_path"),
    [("labels", V4 / "new.csv"), ("targets", V4 / "new.csv"), ("words", "new_texts.csv")],
)
def test_format_4_bundle_predictions_are_unchanged(name, input_path):
    assert_predictions_unchanged(load(V4 / name), input_path, V4 / name)


@pytest.mark.parametrize("model_path", ["notes", "notes/model.onnx"])
def test_format_5_text_column_predictions_are_unchanged(model_path):
    if model_path.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    assert_predictions_unchanged(load(V5 / model_path), V5 / "new.csv", V5 / "notes")


def list_cache_entries(cache_directory):
    """Return the path and the modification time of each cached member, output and student."""
    entries = set()
    for namespace in ("members", "outputs", "students"):
        for path in (cache_directory / "v1" / namespace).rglob("*.safetensors"):
            entries.add((path, path.stat().st_mtime_ns))
    return entries


def run_with_released_cache(workspace, name):
    """Repeat the command `name` on a copy of its cache. Return the run, and the cache entries before and after it."""
    skip_without_extras(name)
    cache_directory = shutil.copytree(CACHED / "cache", workspace.directory / "cache")
    entries_before = list_cache_entries(cache_directory)
    run = run_successfully(workspace, *read_cached_command(name), *RELEASED_DEFAULTS.get(name, []))
    return run, entries_before, list_cache_entries(cache_directory)


@pytest.mark.parametrize("name", ["tabular", "trees", "text"])
def test_cached_models_with_outdated_encoding_are_kept_but_not_reused(input_workspace, name):
    """The release took the scaling parameters of tables from single rows, and truncated texts."""
    run, entries_before, entries_after = run_with_released_cache(input_workspace, name)
    assert run.trained_counts == (2, 1)
    assert entries_before < entries_after


@pytest.mark.parametrize("name", ["spiral", "convnet", "photos"])
def test_other_cached_models_are_reused(input_workspace, name):
    run, entries_before, entries_after = run_with_released_cache(input_workspace, name)
    assert run.trained_counts == (0, 0)
    # This also covers the controls, the members' outputs and the embeddings.
    assert entries_after == entries_before
    expected = pd.read_csv(CACHED / "expected.csv").query("command == @name")
    assert run.results["method"].tolist() == expected["method"].tolist()
    np.testing.assert_allclose(run.results["nll"], expected["nll"], rtol=1e-4)


def copy_released_run(workspace, name):
    return shutil.copytree(RUNS / name, workspace.directory / "runs" / name)


def read_expected_output(name):
    """Return the verdicts and the metrics that the release printed for the run `name`."""
    return json.loads((RUNS / f"{name}.json").read_text("utf-8"))


def rebuild_report(workspace, name):
    """Run `end2 report` on the released run `name`, check its verdict, and return the page's unescaped HTML."""
    directory = copy_released_run(workspace, name)
    expected_verdict = read_expected_output(name)["verdict"]
    (directory / "report.html").unlink()

    result = run_successfully(workspace, "report", f"run={directory}")

    assert expected_verdict in result.stdout.splitlines()
    assert (directory / "results.csv").read_bytes() == (RUNS / name / "results.csv").read_bytes()
    page = html.unescape((directory / "report.html").read_text("utf-8"))
    assert expected_verdict in page
    return page


def test_released_run_report_shows_warnings_and_notices(input_workspace):
    page = rebuild_report(input_workspace, "table")
    assert "The student does not match its teacher: its error is 60.0% against 13.3%" in page
    assert "The 80% prediction sets cover too little of the class 'no'" in page
    assert "Left out 'loan_id': it looks like an identifier" in page


def test_released_text_run_report_shows_same_examples(input_workspace):
    released_page = html.unescape((RUNS / "text" / "report.html").read_text("utf-8"))
    texts = pd.read_csv(INPUTS / "texts.csv")["message"]
    expected_texts = [text for text in texts if text in released_page]
    assert expected_texts

    page = rebuild_report(input_workspace, "text")

    assert [text for text in texts if text in page] == expected_texts


@pytest.mark.parametrize(("name", "input_path"), [("table", "later.csv"), ("text", "texts.csv")])
def test_released_run_evaluation_is_unchanged(input_workspace, name, input_path):
    skip_without_extras(name)
    directory = copy_released_run(input_workspace, name)
    expected = read_expected_output(name)["evaluation"]

    result = run_successfully(
        input_workspace, "evaluate", f"run={directory}", f"input={input_path}", "output=evaluation"
    )

    assert expected["verdict"] in result.stdout.splitlines()
    assert "the run's test rows" in result.stdout
    actual = pd.read_csv(input_workspace.directory / "evaluation" / "results.csv").iloc[0]
    assert actual["rows"] == expected["rows"]
    assert actual["nll"] == pytest.approx(expected["nll"], rel=1e-4)


def test_new_run_replaces_released_run_and_keeps_user_file(input_workspace):
    directory = copy_released_run(input_workspace, "table")
    (directory / "notes.txt").write_text("user content")

    run_successfully(input_workspace, *read_cached_command("spiral"), f"hydra.run.dir={directory}")

    assert set(pd.read_csv(directory / "results.csv")["data"]) == {"spiral"}
    assert len(load(directory).predict([[0.0, 0.0]])) == 1
    assert not list(directory.glob("figures/*"))
    assert (directory / "notes.txt").read_text() == "user content"


@pytest.mark.parametrize(
    ("name", "input_path"),
    [
        ("table", "new_loans.csv"),
        ("columns", "new_loans.csv"),
        ("regression", "new_loans.csv"),
        ("text", "new_texts.csv"),
        ("images", "new"),
    ],
)
def test_format_2_export_predictions_are_unchanged(name, input_path):
    pytest.importorskip("onnxruntime")
    skip_without_extras(name)
    directory = V2 / "exports" / name
    assert_predictions_unchanged(load(directory / "model.onnx"), input_path, directory)


def test_format_1_export_runs_in_onnxruntime_but_not_in_load():
    path = V1 / "export" / "model.onnx"
    expected = pd.read_csv(V1 / "expected_predictions.csv")
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    points = np.float32([[0, 0], [100, -50], [800, 0]])

    probabilities, knowledge = session.run(
        ["probabilities", "knowledge_uncertainty"], {"input": points}
    )

    np.testing.assert_allclose(probabilities, expected.filter(like="p_"), atol=1e-4)
    np.testing.assert_allclose(knowledge, expected["knowledge_uncertainty"], atol=1e-4)
    with raises_user_error("unsupported_run_format", match=r"format 1.*end2 export"):
        load(path)
